"""TVM's importers, taught to keep sparse matrices sparse. Their own make them dense, or fail."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from autosparse.api.tensor import SparseTensor
from autosparse.backends.codegen.compiler import tvm
from autosparse.errors import InputError
from autosparse.relax.emitting import emit
from autosparse.relax.linking import link, relax, shape_of
from autosparse.relax.operand import Sparse

_TORCH_PRODUCTS = ("_sparse_mm.default", "mm.default", "matmul.default")


def from_torch(program: Any, **where: Any) -> Any:
    """A module from what `torch.export.export` returns. `where` is `emit`'s `target`, `threads` and `db`."""
    import torch
    from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

    held = {**program.constants, **dict(program.named_buffers()), **dict(program.named_parameters())}
    constants = {
        spec.arg.name: held[spec.target]
        for spec in program.graph_signature.input_specs
        if spec.target in held
    }
    sparse = {name for name, tensor in constants.items() if tensor.layout is not torch.strided}
    for node in (node for node in program.graph.nodes if node.name in sparse):
        for user in node.users:
            if (
                user.target.__name__ not in _TORCH_PRODUCTS
                or user.args[0] is not node
                or user.args[1].name in sparse
            ):
                raise InputError(
                    f"the sparse tensor {node.name} can only multiply a dense one, but goes to {user.target}"
                )

    class Importer(ExportedProgramImporter):
        def create_input_vars(self, exported_program: Any) -> Any:
            variables, *others = super().create_input_vars(exported_program)
            return variables | {
                name: relax.Var(name, relax.TensorType((), "float32")) for name in sparse
            }, *others

        @staticmethod
        def _convert_pytorch_tensor_to_tvm(tensor_value: Any) -> Any:
            if tensor_value.layout is not torch.strided:
                return tvm.runtime.tensor(np.zeros((), np.float32))
            return ExportedProgramImporter._convert_pytorch_tensor_to_tvm(tensor_value)

    importer = Importer()

    def product(original: Any, node: Any) -> Any:
        if node.args[0].name not in sparse:
            return original(node)
        matrix = Sparse.constant(SparseTensor(constants[node.args[0].name].detach()))
        return _product(importer.block_builder, matrix, importer.env[node.args[1]], where)

    importer.convert_map |= {name: partial(product, importer.convert_map[name]) for name in _TORCH_PRODUCTS}
    ours = {f"{name}.default": partial(_convert_op, name, constants, where) for name in _OPS}
    return link(importer.from_exported_program(program, False, True, False, ours))


_OPS = ("pruned_linear", "gspmm", "linear", "sddmm", "gsddmm", "softmax", "attention", "add")


def _convert_op(name: str, constants: dict[str, Any], where: dict[str, Any], node: Any, importer: Any) -> Any:
    """One of `torch.ops.autosparse`, whose pattern must be a constant of the model."""
    builder, schema = importer.block_builder, node.target._schema
    if not schema.name.startswith("autosparse::"):  # torch has a `linear` too
        return importer._linear(node)
    names = [argument.name for argument in schema.arguments]
    nodes, given = (
        dict(zip(names, node.args, strict=True)),
        dict(zip(names, importer.retrieve_args(node), strict=True)),
    )
    if name == "pruned_linear":  # as a dense layer, for Sparsify to find
        weight = (
            given["weight"] if given["mask"] is None else relax.op.multiply(given["weight"], given["mask"])
        )
        return builder.emit(relax.op.linear(given["X"], weight, given["bias"]))
    if nodes["index"].name not in constants:
        raise InputError(
            f"the index of {name} must be a buffer or constant of the model, got {nodes['index'].name}"
        )
    operands = [given[key] for key in ("X", "bias", "D", "U", "Q", "K", "V") if given.get(key) is not None]
    sides = [shape_of(operand)[-1 if name == "linear" else 0] for operand in operands]
    shape = (given["rows"], given.get("cols", *sides[:1])) if "rows" in given else tuple(sides[:2])
    coords = constants[nodes["index"].name].numpy()[:: -1 if given.get("transposed") else 1]
    matrix, values = (
        Sparse.constant(SparseTensor.from_coo(coords, shape=shape)),
        nodes.get("values") or nodes.get("E"),
    )
    if values is not None and values.name in constants and matrix.known:
        matrix = Sparse.constant(matrix.known.with_values(constants[values.name].detach()))
    elif values is not None:
        matrix = matrix.with_values(importer.env[values])
    params = {key: given[key] for key in ("message", "reduce", "relu", "scale") if key in given}
    if (name, *params.values()) == ("gspmm", "mul", "sum"):
        return _product(builder, matrix, operands[0], where)
    result = emit(builder, name, matrix, *operands, **params, **where)
    return result.values if isinstance(result, Sparse) else result


def from_onnx(model: Any, **where: Any) -> Any:
    """A module from an ONNX model, whose sparse initializers may go to MatMul and Gemm."""
    import onnx
    from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

    graph = onnx.GraphProto()
    graph.CopyFrom(model.graph)
    sparse = {tensor.values.name: _from_onnx_tensor(tensor) for tensor in graph.sparse_initializer}
    graph.initializer.extend(onnx.numpy_helper.from_array(np.zeros((), np.float32), name) for name in sparse)
    del graph.sparse_initializer[:]

    class Importer(ONNXGraphImporter):
        def _convert_operator(self, op_name: str, inputs: Any, attrs: Any, opset: int) -> Any:
            given = [next((A for name, A in sparse.items() if x is self._nodes[name]), x) for x in inputs]
            if not any(isinstance(x, SparseTensor) for x in given):
                return super()._convert_operator(op_name, inputs, attrs, opset)
            if op_name not in ("MatMul", "Gemm") or sum(isinstance(x, SparseTensor) for x in given[:2]) != 1:
                raise InputError(
                    f"a sparse initializer can only multiply a dense tensor, but goes to {op_name}"
                )
            return _gemm(self.bb, attrs, where, *given)

    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    return link(Importer(shape_dict=None, dtype_dict="float32").from_onnx(graph, opset))


def _gemm(builder: Any, attrs: Any, where: dict[str, Any], left: Any, right: Any, addend: Any = None) -> Any:
    left, right = (
        (x.T if isinstance(x, SparseTensor) else builder.emit(relax.op.permute_dims(x)))
        if attrs.get(flag)
        else x
        for x, flag in ((left, "transA"), (right, "transB"))
    )
    if isinstance(left, SparseTensor):
        result = _product(builder, Sparse.constant(left), right, where)
    else:
        result = emit(builder, "linear", Sparse.constant(right.T), left, **where)

    def scaled(x: Any, name: str) -> Any:
        return x if attrs.get(name, 1) == 1 else x * relax.const(attrs[name], x.ty.dtype)

    return scaled(result, "alpha") if addend is None else scaled(result, "alpha") + scaled(addend, "beta")


def _from_onnx_tensor(tensor: Any) -> SparseTensor:
    from onnx.numpy_helper import to_array

    indices, shape = to_array(tensor.indices), tuple(tensor.dims)
    coords = np.unravel_index(indices, shape) if indices.ndim == 1 else indices.T
    return SparseTensor.from_coo(coords, to_array(tensor.values), shape=shape)


def _product(builder: Any, matrix: Sparse, X: Any, where: dict[str, Any]) -> Any:
    return emit(builder, "spmv" if builder.normalize(X).ty.ndim == 1 else "spmm", matrix, X, **where)
