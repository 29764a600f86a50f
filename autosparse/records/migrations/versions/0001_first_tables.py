"""Workloads, their trials, and the finalists of their run-offs."""

from alembic import op
from sqlalchemy import JSON, Column, DateTime, Double, ForeignKey, Integer, String, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "workloads",
        Column("id", String(32), primary_key=True),
        Column("op", Text, nullable=False),
        Column("params", JSON, nullable=False),
        Column("fingerprint", String(32), nullable=False, index=True),
        Column("dtype", Text, nullable=False),
        Column("width", Integer),
        Column("device", Text, nullable=False),
        Column("threads", Integer, nullable=False),
        Column("name", Text, nullable=False),
        Column("features", JSON, nullable=False),
        Column("thumbnail", JSON, nullable=False),
        Column("row_histogram", JSON, nullable=False),
        Column("baselines", JSON, nullable=False),
    )
    op.create_table(
        "trials",
        Column("id", String(32), primary_key=True),
        Column("workload_id", String(32), ForeignKey("workloads.id"), nullable=False, index=True),
        Column("created", DateTime(timezone=True), nullable=False, index=True),
        Column("generator", Integer, nullable=False),
        Column("format", Text, nullable=False),
        Column("config", JSON, nullable=False),
        Column("status", Text, nullable=False),
        Column("seconds", Double),
        Column("ratio", Double),
        Column("detail", Text, nullable=False),
    )
    op.create_table(
        "finalists",
        Column("runoff_id", String(32), primary_key=True),
        Column("place", Integer, primary_key=True),
        Column("workload_id", String(32), ForeignKey("workloads.id"), nullable=False, index=True),
        Column("created", DateTime(timezone=True), nullable=False),
        Column("generator", Integer, nullable=False),
        Column("format", Text, nullable=False),
        Column("config", JSON, nullable=False),
        Column("seconds", Double, nullable=False),
    )
