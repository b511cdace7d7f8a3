"""Alembic runs this file, on a connection that is already in a transaction."""

from alembic import context

from autotune.cache import schema

context.configure(context.config.attributes["connection"], version_table=schema.version.name)
context.run_migrations()
