"""Processors' caches for the cost model, a view of the best configs, and an index that finds them."""

from alembic import op
from sqlalchemy import Column, Integer, Text

revision = "0002"
down_revision = "0001"

_BEST_CONFIGS = """
CREATE VIEW best_configs AS
SELECT w.id AS workload_id, w.name, w.op, w.params, w.width, w.dtype, w.device, w.threads,
       ranked.format, ranked.config, ranked.seconds
FROM workloads w JOIN (
    SELECT timed.*, ROW_NUMBER() OVER (
        PARTITION BY workload_id ORDER BY tier, runoff_at DESC, runoff_id, place, seconds
    ) AS merit
    FROM (
        SELECT workload_id, format, config, seconds, created,
               1 AS tier, created AS runoff_at, runoff_id, place
        FROM finalists
        UNION ALL
        SELECT workload_id, format, config, seconds, created, 2, NULL, NULL, NULL
        FROM trials WHERE status = 'ok' AND seconds > 0
    ) timed
    WHERE NOT EXISTS (
        SELECT 1 FROM trials failed
        WHERE failed.workload_id = timed.workload_id AND failed.created > timed.created
          AND failed.status IN ('wrong', 'error', 'crash', 'timeout')
          AND REPLACE(CAST(failed.config AS TEXT), ' ', '') = REPLACE(CAST(timed.config AS TEXT), ' ', '')
    )
) ranked ON ranked.workload_id = w.id AND ranked.merit = 1
"""


def upgrade() -> None:
    op.create_table(
        "devices",
        Column("name", Text, primary_key=True),
        Column("isa", Text, nullable=False),
        *(Column(cache, Integer, nullable=False) for cache in ("l1", "l2", "l3")),
    )
    op.drop_index("ix_trials_workload_id", "trials")
    op.drop_index("ix_trials_created", "trials")
    op.create_index("ix_trials_merit", "trials", ["workload_id", "status", "seconds"])
    op.execute(_BEST_CONFIGS)
