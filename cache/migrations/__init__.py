"""The history of our tables, under Alembic."""
