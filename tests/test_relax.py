"""Kernels inside Relax modules, against NumPy and torch."""

import numpy as np
import onnx
import pytest
import scipy.sparse as sp
import torch
from cases import CASES, Case, assert_result
from support import generator_for, logged, random_matrix, run_python
from torch.nn.utils import prune

import autosparse as asp
from autosparse.backends.codegen.compiler import tvm
from autosparse.relax import Sparse, Sparsify, emit, from_onnx, from_torch, link
from autosparse.relax.linking import relax

A = random_matrix(np.random.default_rng(0), 30, 40, 200)
CSR = A.to_scipy()


def machine(module):
    function = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]

    def run(*arrays):
        result = function(*(tvm.runtime.tensor(np.asarray(array)) for array in arrays))
        return result.numpy() if hasattr(result, "numpy") else [part.numpy() for part in result]

    return run


def built(body, *types):
    builder, variables = (
        relax.BlockBuilder(),
        [relax.Var(f"x{n}", relax.TensorType(*t)) for n, t in enumerate(types)],
    )
    with builder.function("main", variables):
        with builder.dataflow():
            result = body(builder, *variables)
            result = builder.emit_output(result.values if isinstance(result, Sparse) else result)
        builder.emit_func_output(result)
    return builder.get()


def symbol(name):
    return tvm.tirx.Var(name, "int64")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_operator_on_a_constant_or_a_run_time_matrix(case):
    rng = generator_for(str(case))
    format = rng.choice(["csr", "bsr", "sell", "run time", "run time", "run time values"])
    B = case.tensor(asp.SparseTensor(CSR) if format == "run time" else A, rng, "float32")
    operands, count = case.operands(B, rng, "float32"), symbol("count") if format == "run time" else B.nnz
    for operand in operands[-1:]:
        operand.flat[0] = np.inf
    shapes = [
        (count, *x.shape[1:]) if name == "E" else x.shape
        for name, x in zip(case.shapes, operands, strict=True)
    ]

    def body(builder, indptr, indices, values, *dense):
        matrix = Sparse.constant(B.asformat(None if "run" in format else str(format)))
        if "run" in format:
            csr = Sparse.from_csr(builder, indptr, indices, values, B.shape)
            matrix = csr if format == "run time" else matrix.with_values(values)
        return emit(builder, case.op, matrix, *dense, **case.params)

    types = ((31,), "int32"), ((count,), "int64"), ((count, *case.values), "float32")
    run = machine(link(built(body, *types, *((shape, "float32") for shape in shapes))))
    assert_result(run(CSR.indptr, CSR.indices.astype("int64"), B.values, *operands), case, B, operands)


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("spmm", {"X": ("n", "w")}),
        ("attention", dict.fromkeys("QKV", ("n", "w", 4))),
        ("linear", {"X": ("w", 2, "n")}),
    ],
)
def test_symbolic_sizes(op, shapes):
    B, rng, size = random_matrix(np.random.default_rng(0), 40, 40, 200), generator_for(op), symbol("w")
    types = [([{"n": 40, "w": size}.get(n, n) for n in shape], "float32") for shape in shapes.values()]
    run = machine(link(built(lambda builder, *dense: emit(builder, op, Sparse.constant(B), *dense), *types)))
    for width in (1, 3, 70):
        case = Case(
            op, {name: tuple(width if n == "w" else n for n in shape) for name, shape in shapes.items()}
        )
        operands = case.operands(B, rng, "float32")
        assert_result(run(*operands), case, B, operands)


def test_sizes_that_depend_on_the_data():
    def body(builder, indptr, indices, values, ids):
        matrix = emit(builder, "transpose", Sparse.from_csr(builder, indptr, indices, values, (30, 40)))
        filled, empty = emit(builder, "fill_empty_rows", emit(builder, "reshape", matrix, (120, -1)), 9)
        means = emit(builder, "segment_mean", values, indices, ids)
        return relax.Tuple([filled.values, filled.indices, filled.indptr, empty, means])

    count = symbol("count")
    run = machine(
        link(built(body, ((31,), "int32"), ((count,), "int32"), ((count,), "float32"), ((count,), "int32")))
    )
    for nnz in (60, 300):
        matrix = sp.random_array((30, 40), density=nnz / 1200, format="csr", dtype="float32", rng=nnz)
        ids = np.arange(nnz, dtype="int32") // 7
        *csr, empty, means = run(matrix.indptr, matrix.indices, matrix.data, ids)
        dense = matrix.toarray().T.reshape(120, 10).copy()
        assert (empty.tolist(), len(csr[0])) == ((~dense.any(1)).tolist(), nnz + empty.sum())
        dense[empty, 0] = 9
        np.testing.assert_array_equal(sp.csr_array(tuple(csr), shape=(120, 10)).toarray(), dense)
        np.testing.assert_allclose(means, asp.segment_mean(matrix.data, matrix.indices, ids), rtol=1e-5)
    with pytest.raises(ValueError, match="ascend below 40"):
        run(matrix.indptr, matrix.indices + 1, matrix.data, ids)
    with pytest.raises(ValueError, match="must be sorted"):
        run(matrix.indptr, matrix.indices, matrix.data, ids[::-1].copy())


def mlp():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(40, 64), torch.nn.ReLU(), torch.nn.Linear(64, 32), torch.nn.Linear(32, 4)]
    for layer in layers[0], layers[2]:
        prune.l1_unstructured(layer, "weight", 0.9)
    prune.remove(layers[2], "weight")
    return torch.nn.Sequential(*layers).eval()


def test_a_pruned_model_runs_in_a_process_without_autosparse(tmp_path, db):
    model, x = mlp(), torch.randn(5, 40)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    module = Sparsify(budget=6)(from_torch(program))
    text = module["main"].script()
    assert (text.count("R.matmul"), text.count("relu"), len(logged(db, "workloads")) > 0) == (1, 0, True)
    tvm.compile(module, "llvm").export_library(tmp_path / "model.so")
    np.save(tmp_path / "x.npy", x := torch.randn(77, 40))
    code = """
        import sys
        sys.modules["autosparse"] = sys.modules["torch"] = None
        import numpy as np, tvm
        from tvm import relax
        machine = relax.VirtualMachine(tvm.runtime.load_module(sys.argv[1] + "/model.so"), tvm.cpu())
        x = tvm.runtime.tensor(np.load(sys.argv[1] + "/x.npy"))
        np.save(sys.argv[1] + "/y.npy", machine["main"](x).numpy())
    """
    run_python(code, str(tmp_path))
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), model(x).detach(), atol=1e-5)


def test_a_product_that_is_read_twice_keeps_its_own_value():
    W, bias = CSR.toarray(), np.ones(40, "float32")

    def body(builder, x):
        product = builder.emit(relax.op.matmul(x, relax.const(W)))
        return relax.op.nn.relu(product + relax.const(bias)) * product

    x = np.random.default_rng(1).normal(size=(3, 30)).astype("float32")
    module = Sparsify()(built(body, (x.shape, "float32")))
    assert "R.matmul" not in module["main"].script()
    np.testing.assert_allclose(machine(module)(x), np.maximum(x @ W + 1, 0) * (x @ W), atol=1e-4)


class Graph(torch.nn.Module):
    """Its adjacency would take 4 TB as a dense matrix."""

    nodes = 1 << 20

    def __init__(self, through_autosparse):
        super().__init__()
        adjacency = torch.sparse_coo_tensor(np.array(A.coords), A.values.copy(), (self.nodes, self.nodes))
        self.matrix = asp.SparseTensor(adjacency) if through_autosparse else None
        self.register_buffer("adjacency", None if through_autosparse else adjacency.coalesce())

    def forward(self, x):
        return (torch.sparse.mm(self.adjacency, x) if self.matrix is None else self.matrix @ x).relu()


@pytest.mark.parametrize("through_autosparse", [False, True])
def test_an_adjacency_from_torch_is_never_dense(through_autosparse):
    model, x = Graph(through_autosparse), torch.randn(Graph.nodes, 2)
    result = machine(from_torch(torch.export.export(model, (x,))))(x)
    np.testing.assert_allclose(result, model(x), atol=1e-5)


def test_onnx_with_sparse_and_pruned_weights():
    helper, tensor, coo = onnx.helper, onnx.numpy_helper.from_array, sp.coo_array(CSR.toarray())
    cells = (coo.row * 40 + coo.col).astype("int64")
    graph = helper.make_graph(
        [
            helper.make_node("Gemm", ["x", "A", "bias"], ["h"], transB=1, alpha=2.0),
            helper.make_node("MatMul", ["h", "W"], ["y"]),
        ],
        "model",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 40])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", 40])],
        [tensor(coo.toarray(), "W"), tensor(np.ones(30, "float32"), "bias")],
        sparse_initializer=[helper.make_sparse_tensor(tensor(coo.data, "A"), tensor(cells), [30, 40])],
    )
    module = Sparsify()(from_onnx(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])))
    assert "R.matmul" not in module["main"].script()
    x = np.random.default_rng(1).random((9, 40), "float32")
    np.testing.assert_allclose(machine(module)(x), (2 * x @ CSR.T + 1) @ CSR, atol=1e-3)


@pytest.mark.parametrize("format", ["sbsr", "ubsr", "window"])
def test_spmv_on_a_symmetric_matrix_in_a_format_made_for_it(format):
    S = asp.load("gen:fem:side=5,block=3").to_scipy()
    matrix, x = Sparse.constant(asp.SparseTensor(S).asformat(format)), np.arange(S.shape[1], dtype="float32")
    run = machine(link(built(lambda builder, x: emit(builder, "spmv", matrix, x), (x.shape, "float32"))))
    np.testing.assert_allclose(run(x), S @ x, rtol=1e-4, atol=0.1)


def test_pruned_convolutions_take_their_bias_and_relu():
    torch.manual_seed(0)
    layers = [
        torch.nn.Conv2d(3, 20, (3, 2), 2, (2, 1), (1, 2)),
        torch.nn.ReLU(),
        torch.nn.Conv2d(20, 8, 3, padding=1, bias=False),
        torch.nn.Conv2d(8, 8, 1, groups=2),
    ]
    for layer in (layers[0], *layers[2:]):
        prune.remove(prune.l1_unstructured(layer, "weight", 0.8), "weight")
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(3, 3, 19, 22)
    module = Sparsify()(
        from_torch(torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("n")}]))
    )
    text = module["main"].script()
    assert (text.count("nn.conv2d"), text.count("R.add"), text.count("nn.relu")) == (1, 1, 0)
    run = machine(module)
    for images in (x, x[:1]):
        np.testing.assert_allclose(run(images.numpy()), model(images).detach(), atol=1e-5)
