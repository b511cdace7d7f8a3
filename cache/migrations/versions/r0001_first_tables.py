"""Studies, trials, probes and links."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    json = sa.Text().with_variant(sa.Text(2**32 - 1), "mysql", "mariadb")
    studies = "autotune_studies"
    op.create_table(
        studies,
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", sa.String(64), nullable=False),
        sa.Column("started", sa.DateTime, nullable=False),
        sa.Column("finished", sa.DateTime),
        sa.Column("owner", sa.Text),
        sa.Column("heartbeat", sa.DateTime),
        sa.Column("fingerprint", sa.String(64), nullable=False),
        sa.Column("scope_key", sa.String(16), nullable=False),
        sa.Column("model_key", sa.String(16), nullable=False),
        sa.Column("topology_key", sa.String(16), nullable=False),
        sa.Column("workload_key", sa.String(16), nullable=False),
        sa.Column("trainer", sa.Text, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("cluster", sa.Text, nullable=False),
        sa.Column("trials", sa.Integer, nullable=False),
        sa.Column("device_hours", sa.Double, nullable=False),
        sa.Column("tokens_per_second", sa.Double),
        sa.Column("gain", sa.Double),
        sa.Column("record", json, nullable=False),
        sa.Column("fingerprint_text", json, nullable=False),
    )
    op.create_index("autotune_by_name", studies, ["name"], unique=True)
    op.create_index("autotune_by_start", studies, ["started"])
    op.create_index("autotune_by_scope", studies, ["fingerprint", "scope_key", "finished"])
    near = (
        ["fingerprint"],
        ["model_key", "topology_key", "workload_key"],
        ["model_key", "topology_key"],
        ["model_key", "workload_key"],
        ["topology_key", "workload_key"],
        ["model_key"],
        ["topology_key"],
    )
    for rank, keys in enumerate(near):
        op.create_index(f"autotune_near_{rank}", studies, [*keys, "id"])
    for findings in ("autotune_trials", "autotune_probes"):
        op.create_table(
            findings,
            sa.Column("study_id", sa.Integer, sa.ForeignKey(f"{studies}.id"), primary_key=True),
            sa.Column("number", sa.Integer, primary_key=True),
            sa.Column("record", json, nullable=False),
        )
    op.create_table(
        "autotune_links",
        sa.Column("hardware_key", sa.String(16), primary_key=True),
        sa.Column("record", json, nullable=False),
    )
