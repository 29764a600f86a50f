"""The tables, as of the newest migration. docs/log.md describes them."""

from sqlalchemy import (
    JSON,
    Column,
    DateTime,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
)

REVISION = "0002"
VERSION_TABLE = "autosparse_version"

metadata = MetaData()

devices = Table(
    "devices",
    metadata,
    Column("name", Text, primary_key=True),
    Column("isa", Text, nullable=False),
    *(Column(cache, Integer, nullable=False) for cache in ("l1", "l2", "l3")),
)

workloads = Table(
    "workloads",
    metadata,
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

trials = Table(
    "trials",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("workload_id", ForeignKey("workloads.id"), nullable=False),
    Column("created", DateTime(timezone=True), nullable=False),
    Column("generator", Integer, nullable=False),
    Column("format", Text, nullable=False),
    Column("config", JSON, nullable=False),
    Column("status", Text, nullable=False),
    Column("seconds", Double),
    Column("ratio", Double),
    Column("detail", Text, nullable=False),
    Index("ix_trials_merit", "workload_id", "status", "seconds"),
)

finalists = Table(
    "finalists",
    metadata,
    Column("runoff_id", String(32), primary_key=True),
    Column("place", Integer, primary_key=True),
    Column("workload_id", ForeignKey("workloads.id"), nullable=False, index=True),
    Column("created", DateTime(timezone=True), nullable=False),
    Column("generator", Integer, nullable=False),
    Column("format", Text, nullable=False),
    Column("config", JSON, nullable=False),
    Column("seconds", Double, nullable=False),
)
