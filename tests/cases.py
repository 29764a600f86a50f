"""A call of each operator, with its result worked out entry by entry in plain NumPy."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

import autosparse as asp

TOLERANCE = {"float32": 2e-5, "float64": 1e-13, "float16": 2e-3, "bfloat16": 1.6e-2}
ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


def values_of(A):
    values = np.asarray(A.values)
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def line_up(*arrays):
    """Broadcast the axes after the first."""
    axes = max(array.ndim for array in arrays)
    return [a.reshape(len(a), *[1] * (axes - a.ndim), *a.shape[1:]) for a in arrays]


def by_row(A, per_entry, reduce):
    result = np.zeros((A.shape[0], *per_entry.shape[1:]), per_entry.dtype)
    rows = A.coords[0]
    for row in np.unique(rows):
        result[row] = reduce(per_entry[rows == row], axis=0)
    return result


def gspmm(A, X, E=None, message="mul", reduce="sum"):
    x, e = line_up(X[A.coords[1]], values_of(A) if E is None else E)
    function = {"copy": lambda x, e: x, **ARITHMETIC}.get(message, message)
    return by_row(A, function(x, e), getattr(np, reduce) if isinstance(reduce, str) else reduce.reduce)


def gsddmm(A, U, V, message="add"):
    u, v = line_up(U[A.coords[0]], V[A.coords[1]])
    return {"dot": lambda u, v: (u * v).sum(-1), **ARITHMETIC}.get(message, message)(u, v)


def sddmm(A, U, V):
    return np.multiply(*line_up(values_of(A), gsddmm(A, U, V, "dot")))


def softmax(A, scores=None):
    scores, rows = values_of(A) if scores is None else scores, A.coords[0]
    weights = np.exp(scores - by_row(A, scores, np.max)[rows])
    return weights / by_row(A, weights, np.sum)[rows]


def attention(A, Q, K, V, scale=None):
    scale = max(Q.shape[-1], K.shape[-1]) ** -0.5 if scale is None else scale
    return gspmm(A, V, softmax(A, gsddmm(A, Q, K, "dot") * scale)[..., None])


def linear(A, X, bias=0, relu=False):
    product = np.moveaxis(gspmm(A, np.moveaxis(X, -1, 0)), 0, -1) + bias
    return np.maximum(product, 0) if relu else product


def add(A, D):
    dense = np.zeros(A.shape)
    np.add.at(dense, A.coords, values_of(A))
    return D + dense


def sqrt_n(items, axis):
    return items.sum(axis) / len(items) ** 0.5


REFERENCES = {
    "spmv": gspmm,
    "spmm": gspmm,
    **{function.__name__: function for function in (gspmm, gsddmm, sddmm, softmax, attention, linear, add)},
    "segment_sum": lambda A, data: by_row(A, data[A.coords[1]], np.sum),
    "segment_mean": lambda A, data: by_row(A, data[A.coords[1]], np.mean),
    "segment_sqrt_n": lambda A, data: by_row(A, data[A.coords[1]], sqrt_n),
}


@dataclass(frozen=True)
class Case:
    """In a shape, "m", "n" and "e" stand for the matrix's rows, columns and entries."""

    op: str
    shapes: dict[str, tuple]
    params: dict[str, str | float | Callable] = field(default_factory=dict)
    values: tuple = ()  # their feature axes

    @classmethod
    def at_width(cls, op, shapes, params, features, narrow):
        """With these features for each "w", except that the operand named `narrow` ends in an axis of 1."""
        widths = {name: (*features[:-1], 1) if name == narrow else features for name in shapes}
        filled = {n: tuple(x for s in shapes[n] for x in (widths[n] if s == "w" else [s])) for n in shapes}
        return cls(op, filled, params)

    def tensor(self, A, rng, dtype):
        return A.with_values(numbers(rng, (A.nnz, *self.values), dtype))

    def operands(self, A, rng, dtype):
        sizes = dict(zip("mne", (*A.shape, A.nnz), strict=True))
        return [numbers(rng, [sizes.get(n, n) for n in shape], dtype) for shape in self.shapes.values()]

    def declared(self):
        """The arguments that tell `compile` these shapes."""
        if self.op == "add":
            return {}
        if self.op == "linear":
            return {"width": int(np.prod(self.shapes["X"][:-1])), "bias": "bias" in self.shapes}
        return {name: shape[1:] for name, shape in self.shapes.items()}

    def expected(self, A, operands):
        with np.errstate(all="ignore"):
            doubles = [np.asarray(x).astype("c16" if x.dtype.kind == "c" else "f8") for x in operands]
            return REFERENCES[self.op](A, *doubles, **self.params)

    def __str__(self):
        settings = (getattr(value, "__name__", value) for value in self.params.values())
        shapes = ("x".join(map(str, shape)) for shape in (*self.shapes.values(), self.values))
        return "-".join(map(str, [self.op, *settings, *shapes])).strip("-")


def assert_result(result, case, A, operands):
    result = result.values if isinstance(result, asp.SparseTensor) else result
    expected, tolerance = case.expected(A, operands), TOLERANCE[A.dtype.name]
    assert (result.shape, result.dtype) == (expected.shape, A.dtype)
    np.testing.assert_allclose(result.astype("float64"), expected, tolerance, min(tolerance, 2e-5) * 8)


def call(case, A, operands):
    if case.op in ("linear", "add"):
        return getattr(asp, case.op)(operands[0], A, *operands[1:], **case.params)
    if case.op.startswith("segment"):
        order = np.argsort(A.coords[0], kind="stable")
        return getattr(asp, case.op)(*operands, A.coords[1][order], A.coords[0][order], A.shape[0])
    return getattr(asp, case.op)(A, *operands, **case.params)


def numbers(rng, shape, dtype):
    """Of either sign, and far enough from zero to divide by."""
    return np.asarray(rng.uniform(0.25, 1, shape) * rng.choice([-1, 1], shape)).astype(dtype)


def gated(x, e):
    return np.where(x > 0, x, 0.25 * x) * np.exp(-abs(e)) + np.tanh(e) ** 2


def distance(u, v):
    return np.sqrt(((u - v) ** 2).sum(-1))


CASES = [
    Case("spmv", {"x": ("n",)}),
    Case("spmm", {"X": ("n", 3, 7)}),
    Case("gspmm", {"X": ("n", 37)}, {"reduce": "max"}),
    Case("gspmm", {"X": ("n",)}, {"message": "add", "reduce": "min"}),
    Case("gspmm", {"X": ("n", 16)}, {"message": "copy", "reduce": "mean"}),
    Case("gspmm", {"X": ("n", 3, 1), "E": ("e", 5, 3, 4)}, {"message": "sub"}),
    Case("gspmm", {"X": ("n", 4, 8), "E": ("e", 4, 1)}),
    Case("gspmm", {"X": ("n", 2, 11)}, {"message": "div", "reduce": "max"}, values=(2, 1)),
    Case("gspmm", {"X": ("n", 9), "E": ("e", 9)}, {"message": gated, "reduce": np.multiply}),
    Case("sddmm", {"U": ("m", 45), "V": ("n", 45)}),
    Case("sddmm", {"U": ("m", 4, 16), "V": ("n", 4, 16)}, values=(4,)),
    Case("gsddmm", {"U": ("m", 3, 1), "V": ("n", 2, 1, 43)}, {"message": "div"}),
    Case("gsddmm", {"U": ("m",), "V": ("n",)}, {"message": "sub"}),
    Case("gsddmm", {"U": ("m", 6, 3), "V": ("n", 1, 3)}, {"message": distance}),
    Case("softmax", {}),
    Case("softmax", {}, values=(3, 4)),
    Case("attention", {"Q": ("m", 24), "K": ("n", 24), "V": ("n", 70)}),
    Case("attention", {"Q": ("m", 8, 8), "K": ("n", 8, 8), "V": ("n", 8, 8)}, {"scale": 2.0}),
    Case("attention", {"Q": ("m", 6, 5), "K": ("n", 1, 5), "V": ("n", 1, 3)}),
    Case("linear", {"X": (3, 15, "n"), "bias": ("m",)}, {"relu": True}),
    Case("linear", {"X": (5, "n")}),
    Case("linear", {"X": ("n",), "bias": ("m",)}),
    Case("add", {"D": ("m", "n")}),
    Case("add", {"D": (2, "m", 1)}),
    Case("segment_sum", {"data": ("n", 32)}),
    Case("segment_mean", {"data": ("n", 2, 3)}),
    Case("segment_sqrt_n", {"data": ("n",)}),
]
