"""What a KONECT edge list declares in its first comments, such as "% sym unweighted" and "% 78 34 34"."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass
from typing import Any

from autosparse.matrix.io.text import lines_of

PREFIX = "out."  # of the collection's file names

_WEIGHTS = "unweighted|positive|dynamic|(?:multi)?(?:posweighted|signed|weighted)"
_KIND = re.compile(rf"\s*%\s*(sym|asym|bip)(?:\s+({_WEIGHTS})\b.*)?[\s,;]*", re.IGNORECASE)
_COUNTS = re.compile(r"\s*%\s*(\d+)(?:\s+(\d+))?(?:\s+(\d+))?[\s,;]*")
_WITHOUT_REPEATS = ("unweighted", "posweighted", "signed", "weighted")
_HEAD_LINES = 20


@dataclass(frozen=True)
class Declaration:
    """The kind of a KONECT graph, whose ids count from 1, and its sizes if the file gives them."""

    kind: str  # "sym", "asym" or "bip"
    weights: str
    edges: int | None = None
    shape: tuple[int, int] | None = None

    @classmethod
    def find(cls, content: Any) -> Declaration | None:
        """Return the declaration among a file's first lines, if there is one."""
        texts = [line.text for line in itertools.islice(lines_of(content), _HEAD_LINES)]
        for text, following in itertools.pairwise([*texts, ""]):
            if declared := _KIND.fullmatch(text):
                kind, weights = declared[1].lower(), (declared[2] or "").lower()
                if not (counts := _COUNTS.fullmatch(following)):
                    return cls(kind, weights)
                edges, rows, cols = counts.groups()
                return cls(kind, weights, int(edges), (int(rows), int(cols or rows)) if rows else None)
        return None

    @property
    def allows_repeats(self) -> bool:
        return self.weights not in _WITHOUT_REPEATS
