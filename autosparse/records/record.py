"""What a query of the log answers."""

from dataclasses import dataclass, fields
from typing import Any

from autosparse.knobs import Config


@dataclass(frozen=True)
class Record:
    """The best config of one workload, and the seconds that a call of it took."""

    matrix: str  # its name when it was first tuned, for people to read; the fingerprint identifies it
    fingerprint: str
    rows: int
    cols: int
    nnz: int
    op: str
    params: dict[str, Any]  # the operator's, and the operands' shapes that do not follow from the width
    width: int | None  # None for any
    dtype: str
    device: str
    threads: int
    format: str
    config: Config
    seconds: float
    baselines: dict[
        str, float
    ]  # seconds for "default", and for "scipy" or "cusparse" where they have the call

    def speedup(self, baseline: str) -> float | None:
        return self.baselines[baseline] / self.seconds if baseline in self.baselines else None

    def to_json(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)} | {
            "config": dict(self.config)
        }
