"""Writing to the log. Each call is one transaction, so a kill loses nothing that has finished."""

import uuid
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

from sqlalchemy import insert, select, update

from autosparse.features import row_histogram, thumbnail
from autosparse.knobs import Config
from autosparse.measure.result import Result
from autosparse.records.connection import writing
from autosparse.records.location import Database
from autosparse.records.schema import finalists, trials, workload_id, workload_key, workloads
from autosparse.workload import Workload


@dataclass(frozen=True)
class Writer:
    """Logs the measurements of one workload."""

    db: Database
    workload: Workload
    generator: int

    def add_workload(self, name: str) -> None:
        pattern, key = self.workload.pattern, workload_id(self.workload)
        facts = {
            "name": name.encode(errors="replace").decode(),  # a file's name need not be valid text
            "features": asdict(self.workload.features),
            "thumbnail": thumbnail(pattern),
            "row_histogram": row_histogram(pattern),
        }
        with writing(self.db) as connection:
            if connection.scalar(select(workloads.c.id).filter_by(id=key)) is None:
                connection.execute(
                    insert(workloads).values(id=key, baselines={}, **workload_key(self.workload), **facts)
                )

    def add_baselines(self, baselines: dict[str, float]) -> None:
        """Keep these, unless the workload has some already: those go with its latest run-off."""
        key = workload_id(self.workload)
        with writing(self.db) as connection:
            if not connection.scalar(select(workloads.c.baselines).filter_by(id=key)):
                connection.execute(update(workloads).filter_by(id=key).values(baselines=baselines))

    def add_trial(self, config: Config, result: Result) -> None:
        with writing(self.db) as connection:
            row = {"id": uuid.uuid4().hex, **self._stamp(), **_columns(config), **asdict(result)}
            connection.execute(insert(trials), row)

    def add_runoff(self, seconds: dict[Config, float], baselines: dict[str, float]) -> None:
        shared = {"runoff_id": uuid.uuid4().hex, **self._stamp()}
        ranked = enumerate(sorted(seconds, key=seconds.__getitem__), start=1)
        rows = [
            {"place": place, "seconds": seconds[config], **shared, **_columns(config)}
            for place, config in ranked
        ]
        with writing(self.db) as connection:
            connection.execute(insert(finalists), rows)
            connection.execute(
                update(workloads).filter_by(id=shared["workload_id"]).values(baselines=baselines)
            )

    def _stamp(self) -> dict[str, object]:
        return {
            "workload_id": workload_id(self.workload),
            "created": datetime.now(UTC),
            "generator": self.generator,
        }


def _columns(config: Config) -> dict[str, object]:
    return {"format": config.format, "config": dict(config)}
