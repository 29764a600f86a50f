"""What an operator says about itself."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Protocol

import numpy as np
import scipy.sparse as sp


class Entry(Protocol):
    """A stored entry, as a code generator hands it over. Its parts support Python's arithmetic."""

    @property
    def value(self) -> Any: ...

    @property
    def at_column(self) -> Any:
        """The dense operand's row for the entry's column."""


class Operator(ABC):
    """Row `i` of the result combines one message for each entry in row `i` of the matrix."""

    name: ClassVar[str]
    identity: ClassVar[float]  # the result for a row without entries

    @abstractmethod
    def message(self, entry: Entry) -> Any: ...

    @abstractmethod
    def combine(self, a: Any, b: Any) -> Any:
        """Join two partial results. Generators regroup them freely."""

    @abstractmethod
    def feature_shape(self, width: int | None) -> tuple[int, ...]:
        """The axes after the first, in the dense operand and the result. Refuses a wrong width."""

    @abstractmethod
    def reference(self, matrix: sp.csr_array, dense: np.ndarray) -> np.ndarray:
        """The result by SciPy, which shares no code with the kernels."""

    def __repr__(self) -> str:
        return self.name
