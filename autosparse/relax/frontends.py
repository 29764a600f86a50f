"""TVM's importers, extended to keep sparse matrices sparse. The originals make them dense, or fail."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from autosparse.api.tensor import SparseTensor
from autosparse.backends.codegen.compiler import tvm
from autosparse.errors import InputError
from autosparse.ops.registry import operator_from_json
from autosparse.relax.emitting import RelaxCall, emit
from autosparse.relax.linking import link, relax
from autosparse.relax.operand import Sparse

_TORCH_PRODUCTS = ("_sparse_mm.default", "mm.default", "matmul.default")


def from_torch(program: Any, **where: Any) -> Any:
    """Convert the result of `torch.export.export` to a module.

    It takes `emit`'s `target`, `threads` and `db`.
    """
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
            placeholders = {name: relax.Var(name, relax.TensorType((), "float32")) for name in sparse}
            return variables | placeholders, *others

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
    ours = {"pruned_linear.default": _convert_pruned, "apply.default": partial(_convert_op, constants, where)}
    return link(importer.from_exported_program(program, False, True, False, ours))


def _convert_pruned(node: Any, importer: Any) -> Any:
    """Convert a pruned layer to a dense one, for Sparsify to find."""
    X, weight, mask, bias, inputs_first, _ = importer.retrieve_args(node)
    masked = weight if mask is None else relax.op.multiply(weight, mask)
    masked = relax.op.permute_dims(masked) if inputs_first else masked
    return importer.block_builder.emit(relax.op.linear(X, masked, bias))


def _convert_op(constants: dict[str, Any], where: dict[str, Any], node: Any, importer: Any) -> Any:
    """Convert `torch.ops.autosparse.apply`, whose pattern must be a constant of the model."""
    from autosparse.torch.graphs import read_pattern

    tensors, rows, cols, transposed, text, values, operands, _ = node.args
    op = operator_from_json(text)
    if variables := [tensor.name for tensor in tensors if tensor.name not in constants]:
        raise InputError(
            f"the index of {op.name} must be a buffer or constant of the model, got {variables[0]}"
        )
    pattern = read_pattern([constants[tensor.name] for tensor in tensors], rows, cols, transposed)
    is_constant = values is not None and values.name in constants
    known = SparseTensor.from_pattern(pattern, constants[values.name].detach() if is_constant else None)
    matrix = Sparse.constant(known)
    if values is not None and not is_constant:
        matrix = matrix.with_values(importer.env[values])
    builder = importer.block_builder
    arrays = [builder.normalize(importer.env[operand]) for operand in operands]
    call = RelaxCall.of(op, matrix, arrays, where.get("target", "cpu"), where.get("threads"))
    result = call.emit(builder, where.get("db"))
    return result.values if isinstance(result, Sparse) else result


def from_onnx(model: Any, **where: Any) -> Any:
    """Convert an ONNX model to a module. Its sparse initializers may be inputs of MatMul and Gemm."""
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
    def transposed(x: Any) -> Any:
        return x.T if isinstance(x, SparseTensor) else builder.emit(relax.op.permute_dims(x))

    if attrs.get("transA"):
        left = transposed(left)
    if attrs.get("transB"):
        right = transposed(right)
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
