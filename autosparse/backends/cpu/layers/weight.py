"""A layer's packed weight, which makes the programs that multiply by it."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autosparse.backends.cpu import modules
from autosparse.backends.cpu.layers import knobs
from autosparse.backends.cpu.layers.layout import SLICE, WORD, TiledMatrix
from autosparse.backends.cpu.layers.spec import Call, Geometry, LayerSpec, Sizes, Source, zero_point
from autosparse.dtypes import name_of
from autosparse.hardware.devices import Cpu
from autosparse.knobs import Config
from autosparse.matrix.integers import ceil_div
from autosparse.runtime.arrays import address_of, aligned_empty
from autosparse.runtime.launch import Launch

_CONVOLUTION_ROWS = 128
_LEAST_TASK = 100_000  # entries for one token. Fewer do not repay waking a thread
_PACKING_IN_ENTRIES = 8  # packing a column takes about as long as multiplying by so many entries


@dataclass(frozen=True)
class Stage:
    """One launch of a kernel. Its arguments go on with the bias, if any, the operand, result and scratch."""

    spec: LayerSpec
    tasks: Any
    arguments: tuple[np.ndarray, ...]
    scratch_words: int  # for each thread


@dataclass(frozen=True, eq=False)
class LayerWeight:
    """The weight of a linear layer or of a convolution, as int8, bfloat16 or float32."""

    shape: tuple[int, ...]  # with torch's axes
    matrix: TiledMatrix
    row_arrays: tuple[np.ndarray, ...]  # for int8, the scales and what undoes the activations' zero point
    device: Cpu
    threads: int
    config: Config
    key: str  # under which a tuned config is remembered

    @classmethod
    def of(cls, values: np.ndarray, scales: np.ndarray | None, device: Cpu, threads: int) -> LayerWeight:
        """Pack a weight. If it is int8, each output has one of the `scales`."""
        dense = _as_matrix(values)
        usual = knobs.usual_config(dense)
        sparsity = round(2 * math.log2((dense.size + 1) / (np.count_nonzero(dense) + 1)))
        key = f"layer {values.shape} {values.dtype} {sparsity} {usual['blocks']} {device} {threads}"
        config = knobs.remembered(key) or usual
        row_arrays = () if scales is None else (scales, -zero_point(device) * dense.sum(1, np.int32))
        return cls(
            values.shape,
            _tiled(dense, values.shape, config, threads),
            row_arrays,
            device,
            threads,
            config,
            key,
        )

    def with_config(self, config: Config) -> LayerWeight:
        if all(config[name] == self.config[name] for name in ("chunk_rows", "panel", "blocks")):
            return replace(self, config=config)
        return replace(
            self, config=config, matrix=_tiled(self.matrix.to_dense(), self.shape, config, self.threads)
        )

    @property
    def precision(self) -> str:
        return name_of(self.matrix.values.dtype)

    @property
    def scales(self) -> np.ndarray | None:
        return self.row_arrays[0] if self.row_arrays else None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.matrix.arrays, *self.row_arrays))

    def values(self) -> np.ndarray:
        """Return the array that was packed."""
        rows, channels, *taps = self.shape
        return np.moveaxis(self.matrix.to_dense().reshape(rows, *taps, -1)[..., :channels], -1, 1)

    def linear(self, call: Call, tokens: int) -> list[Stage]:
        """Return the stages that compute `X @ weight.T`. A few last tokens get a kernel of their own."""
        many = knobs.band_schedule(self.device, self.precision, self.config)
        rest = tokens % many["band"] if tokens % many["band"] <= knobs.FEW_TOKENS else 0
        few = knobs.short_schedule(self.device, self.precision, self.config, rest)
        spans = (many, 0, tokens - rest), (few, tokens - rest, tokens)
        return [
            self._stage(self._spec(call, "rows", schedule), first, end, 1)
            for schedule, first, end in spans
            if end > first
        ]

    def convolution(self, call: Call, shape: Sequence[Any], geometry: Geometry) -> list[Stage]:
        """Return the stages that convolve images of this shape, whose batch axis may be a symbol."""
        down, across = geometry.windows(shape[-2:], self.shape[2:])
        is_shift = down.stride == across.stride == 1 and across.size == across.outputs
        schedule = knobs.band_schedule(self.device, self.precision, self.config)
        spec = self._spec(call, "shifted" if is_shift else "gathered", schedule)
        return [self._stage(spec, 0, down.outputs * across.outputs, math.prod(shape[:-3]), (*down, *across))]

    def program(self, stages: Sequence[Stage]) -> Callable[[Sequence[Any]], None]:
        """Return a function that runs the stages on the bias, if any, the operand and the result."""
        launches = [
            Launch(modules.load_layer(s.spec), s.tasks, self.threads, s.arguments, follows_limits=True).run
            for s in stages
        ]
        words = self.threads * max((stage.scratch_words for stage in stages), default=0)

        def run(arrays: Sequence[Any]) -> None:
            if _scratch.words < words:
                _scratch.grow(words)
            for launch in launches:
                launch(arrays, _scratch.argument, True)

        return run

    def _spec(self, call: Call, source: Source, schedule: dict[str, Any]) -> LayerSpec:
        return LayerSpec(
            device=self.device,
            precision=self.precision,
            call=call,
            source=source,
            panel=self.matrix.panel,
            blocks=self.matrix.blocks,
            is_ragged=source == "rows" and any(size % SLICE for size in self.shape[:2]),
            prefetch=self.config["prefetch"],
            **schedule,
        )

    def _stage(
        self, spec: LayerSpec, first: int, end: int, images: Any, windows: Sequence[int] = ()
    ) -> Stage:
        matrix, bands = self.matrix, images * ceil_div(end - first, spec.band)
        parts = self._parts(spec, end - first, images if isinstance(images, int) else 1)
        rows, channels = self.shape[:2]
        sizes = Sizes(rows, channels, matrix.height, matrix.chunks, matrix.panels, parts, first, end)
        arguments = np.array([*sizes, *windows], np.int64), *matrix.arrays, *self.row_arrays
        return Stage(spec, bands * parts, arguments, sum(sizes.scratch_words(spec).values()))

    def _parts(self, spec: LayerSpec, tokens: int, images: int) -> int:
        """Return among how many tasks a band is best shared. Each of them packs the band."""
        chunks, entries = self.matrix.chunks, self.matrix.values.size + self.shape[0] * _PACKING_IN_ENTRIES
        bands, work = (
            images * ceil_div(tokens, spec.band),
            entries * (tokens if spec.looks_up else spec.band / 4),
        )
        most = min(chunks, self.threads, math.ceil(work / _LEAST_TASK))
        packing = 0 if spec.looks_up else self.matrix.shape[1] * _PACKING_IN_ENTRIES

        def duration(parts: int) -> float:
            return ceil_div(bands * parts, self.threads) * (
                packing + entries / chunks * ceil_div(chunks, parts)
            )

        return min(range(1, most + 1), key=duration)


def _as_matrix(weight: np.ndarray) -> np.ndarray:
    """Return a weight with a row for each output. Each tap's channels lie together, and fill whole words."""
    if weight.ndim == 2:
        return weight
    gap = -weight.shape[1] % (WORD // weight.itemsize)
    return np.pad(np.moveaxis(weight, 1, -1), [(0, 0)] * 3 + [(0, gap)]).reshape(len(weight), -1)


def _tiled(dense: np.ndarray, shape: Sequence[int], config: Config, threads: int) -> TiledMatrix:
    """Pack a matrix in chunks that the threads can share equally."""
    chunks = threads * ceil_div(len(dense), threads * config["chunk_rows"])
    if len(shape) > 2:  # a convolution with few channels has many pixels, which the threads share instead
        chunks = min(chunks, ceil_div(len(dense), min(config["chunk_rows"], _CONVOLUTION_ROWS)))
    return TiledMatrix.of(
        dense, SLICE * ceil_div(len(dense), SLICE * chunks), config["panel"], config["blocks"]
    )


class _Scratch(threading.local):
    """One calling thread's scratch. All layers share it, so it stays in the caches."""

    words = 0

    def grow(self, words: int) -> None:
        self._memory = aligned_empty((words,), np.dtype(np.int32))
        self._memory.fill(0)  # lanes past the last token are computed too, and subnormals there would be slow
        self.words, self.argument = words, (address_of(self._memory), words)


_scratch = _Scratch()
