import copy
import gc
import io
import pickle
import time
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.ao.pruning import WeightNormSparsifier
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize, prune
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.pytorch_utils import Conv1D

from autosparse.backends.cpu.layers import knobs
from autosparse.errors import InputError
from autosparse.torch import accelerate, compress, layer_tuning, restore
from autosparse.torch.layer_kernels import DenseKernel, Product, Rounded, SparseKernel, timing_products

TOLERANCES = {None: 1e-5, "bfloat16": 0.01, "int8": 0.03}


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@torch.no_grad()
def zeroed(model, share=0.9):
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.mul_(torch.rand_like(parameter) > share)
    return model.eval()


def mlp(share=0.9):
    return zeroed(nn.Sequential(nn.Linear(40, 70), nn.Tanh(), nn.Linear(70, 30)), share)


def masked_by_prune():
    model = mlp(0)
    for layer in model[::2]:
        prune.l1_unstructured(layer, "weight", 0.9)
    return model


def masked_by_sparsifier(model=None, sparsity=0.9):
    model, sparsifier = model or mlp(0), WeightNormSparsifier(sparsity, (1, 1), 1)
    sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}, {"tensor_fqn": "2.weight"}])
    sparsifier.step()
    return model


class Attention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.attention = nn.MultiheadAttention(40, 4, **options)

    def forward(self, x):
        keys, values = x[..., : self.attention.kdim].cos(), x[..., : self.attention.vdim].sin()
        is_padding = torch.arange(x.shape[0]).expand(x.shape[1], -1) > 0
        return self.attention(x, keys, values, key_padding_mask=is_padding.triu(2))[0]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 40), nn.Linear(40, 50)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.embedding(ids))


def encoder():
    return zeroed(nn.TransformerEncoder(nn.TransformerEncoderLayer(40, 4, 70, batch_first=True), 2))


def convolutions():
    first = nn.Conv2d(3, 20, (2, 3), padding="same", dilation=(1, 2))
    return zeroed(nn.Sequential(first, nn.Conv2d(20, 9, 3, 2, 1, padding_mode="reflect")), 0.8)


MODELS = {
    "zeros": mlp,
    "prune": masked_by_prune,
    "sparsifier": masked_by_sparsifier,
    "gpt2": lambda: zeroed(nn.Sequential(Conv1D(70, 40), Conv1D(30, 70))),
    "cross attention": lambda: zeroed(Attention(add_bias_kv=True)),
    "narrow keys": lambda: zeroed(Attention(kdim=30, vdim=20)),
    "encoder": encoder,
    "convolutions": convolutions,
}


def example_for(name, batch=3):
    return torch.randn(batch, 3, 9, 11) if name == "convolutions" else torch.randn(batch, 11, 40)


def error_of(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def kernels_in(call):
    with timing_products() as products:
        call()
    return [product.kernel for product in products]


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", MODELS)
def test_a_compressed_model_is_saved_loaded_and_restored(name, precision):
    model, x = MODELS[name](), example_for(name)
    expected, keys = model(x), sorted(model.state_dict())
    report = compress(model, x, precision, measure=False).autosparse_report
    assert all(layer.replaced for layer in report) and "relative error" in str(report)
    assert [kernel.kind for kernel in kernels_in(lambda: model(x))] == ["sparse"] * len(report)
    assert report.error == pytest.approx(error_of(model(x), expected), abs=1e-6)
    assert report.error < TOLERANCES[precision]

    torch.save(model.state_dict(), file := io.BytesIO())
    other = compress(MODELS[name](), x, precision, measure=False)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for twin in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), model(x))

    assert sorted(restore(model).state_dict()) == keys
    assert not any("autosparse" in type(module).__module__ for module in model.modules())
    assert not kernels_in(lambda: model(x)) and error_of(model(x), expected) < TOLERANCES[precision]
    with torch.enable_grad():
        model(x).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("name", MODELS)
def test_accelerate_covers_the_same_layers(name):
    original, x = MODELS[name](), example_for(name)
    model = accelerate(copy.deepcopy(original), x, measure=False)
    assert all(layer.replaced for layer in model.autosparse_report) and kernels_in(lambda: model(x))
    torch.testing.assert_close(model.state_dict(), original.state_dict())
    for edit in (lambda p: None, lambda p: p.data.neg_(), lambda p: p.data[0].fill_(0.1)):
        for parameter in (*model.parameters(), *original.parameters()):
            edit(parameter)
        assert error_of(model(x), original(x)) < 1e-5
    with torch.enable_grad():
        gradients = [torch.autograd.grad(m(x).sin().sum(), list(m.parameters())) for m in (model, original)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert [type(m).__name__ for m in restore(model).modules()] == [
        type(m).__name__ for m in original.modules()
    ]
    assert torch.equal(model(x), original(x))


def test_torch_can_remove_its_parametrization_after_accelerate():
    model, x = masked_by_sparsifier(), example_for("")
    expected = model(x)
    parametrize.remove_parametrizations(accelerate(model, x, measure=False)[0], "weight")
    assert len(kernels_in(lambda: model(x))) == 2 and error_of(model(x), expected) < 1e-5
    assert type(restore(model)[0]) is nn.Linear


@pytest.mark.parametrize("change", [accelerate, compress])
def test_autocast_keeps_the_kernels(change):
    original, x = mlp(), example_for("")
    model = change(copy.deepcopy(original), x, measure=False)
    with torch.autocast("cpu"):
        assert error_of(model(x), original(x)) < 0.01
        precisions = [kernel.packed.precision for kernel in kernels_in(lambda: model(x))]
    assert precisions == ["bfloat16" if change is accelerate else "float32"] * 2


@pytest.mark.parametrize("change", [accelerate, compress])
def test_inputs_come_in_any_layout_and_wrong_ones_raise(change):
    for name in ("zeros", "convolutions"):
        original, x = MODELS[name](), example_for(name)
        model = change(copy.deepcopy(original), x, measure=False)
        layouts = [x[0], x[:0], x.transpose(0, -1).contiguous().transpose(0, -1), x[:1].expand_as(x)]
        if x.dim() == 4:
            layouts.append(x.contiguous(memory_format=torch.channels_last))
        for given in layouts:
            torch.testing.assert_close(model(given), original(given), check_stride=given.numel() > 0)
        for wrong in (x.double(), x[:, :2, :39] if x.dim() == 3 else x[:, :2], x.sum()):
            with pytest.raises((RuntimeError, InputError)):
                model(wrong)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_the_dense_kernel_rounds_as_the_sparse_one_does(precision):
    weight, x, bias = Rounded.of(mlp()[0].weight, precision), torch.randn(33, 40), torch.randn(70)
    x[5, 3], x[6] = torch.inf, 0
    kernels = SparseKernel.of(weight), DenseKernel(weight)
    ours, theirs = (kernel.run(x, bias, None, None, torch.float32) for kernel in kernels)
    assert not ours[5].isfinite().any() and not theirs[5].isfinite().any()
    assert error_of(ours[6:], theirs[6:]) < (0.005 if precision == "bfloat16" else 1e-6)


def test_the_dense_int8_kernel_takes_a_single_input():
    layer, x = nn.Linear(1, 8), torch.randn(33, 1)
    kernel = DenseKernel(Rounded.of(layer.weight, "int8"))
    assert error_of(kernel.run(x, layer.bias, None, None, torch.float32), layer(x)) < 1e-5


@pytest.mark.parametrize(
    "misuse",
    [
        lambda model: model[0].weight.mul_(2),
        lambda model: model[0].weight.data.zero_(),
        lambda model: model[0].weight.T[0].fill_(1),
        lambda model: model[0].weight.__setitem__(0, 1.0),
        lambda model: setattr(model[0].weight, "data", torch.zeros(70, 40)),
        lambda model: torch.add(torch.ones(70, 40), 1, out=model[0].weight),
        lambda model: nn.init.normal_(model[0].weight),
        lambda model: model.half(),
        lambda model: model.load_state_dict(mlp().state_dict()),
        lambda model: model.requires_grad_(True),
        lambda model: model(torch.ones(33, 40)).sum().backward(),
        lambda model: torch.autograd.grad(model(torch.ones(33, 40)).sum(), model[0].weight),
        lambda model: compress(model, torch.ones(33, 40)),
    ],
)
def test_writes_and_gradients_are_refused(misuse):
    model, x = mlp(), example_for("")
    weight = model[0].weight.clone()
    compress(model, x, measure=False)
    with torch.enable_grad(), pytest.raises((InputError, RuntimeError), match="restore"):
        misuse(model)
    assert torch.equal(model.to("cpu").float().share_memory()[0].weight, weight) and kernels_in(
        lambda: model(x)
    )


def test_the_packed_weight_is_the_only_copy_and_small():
    layer = zeroed(nn.Linear(770, 770))
    dense = weakref.ref(layer.weight.untyped_storage())
    report = compress(layer, torch.randn(33, 770), "int8", measure=False).autosparse_report
    gc.collect()
    assert dense() is None and report.bytes_after < 0.1 * report.bytes_before
    assert sum(tensor.nbytes for tensor in layer.state_dict().values()) < 0.1 * report.bytes_before


def test_a_tied_weight_stays_tied():
    model, other, ids = Tied(), Tied(), torch.arange(33)
    compress(model, ids, "int8", measure=False)
    with pytest.raises(InputError, match="restore"):
        model.embedding.weight.data.zero_()
    model.load_state_dict(other.state_dict())
    assert error_of(model(ids), other(ids)) < 0.02
    model.load_state_dict(model.state_dict())
    assert restore(model).head.weight is model.embedding.weight and torch.equal(model(ids), other(ids))


def test_a_tied_weight_is_saved_where_its_first_holder_is_not():
    model, ids = zeroed(Tied()), torch.randint(50, (33,))
    whole = compress(model, ids, measure=False).state_dict()
    assert "head.weight" not in whole
    assert torch.equal(model.head.state_dict()["weight"], whole["embedding.weight"])
    model.embedding = nn.Embedding(50, 40)
    assert torch.equal(model.state_dict()["head.weight"], whole["embedding.weight"])


def test_a_model_that_is_not_pruned_loads_one_that_is():
    x = example_for("")
    source = compress(mlp(), x, measure=False)
    with pytest.warns(UserWarning, match="compressed no layer"):
        fresh = compress(mlp(0), x, measure=False)
    fresh.load_state_dict(source.state_dict())
    assert torch.equal(fresh(x), source(x))


class Shared(nn.Module):
    """Its head has the weight of its embedding, and two of its layers have one weight."""

    def __init__(self, pruning, head_first):
        super().__init__()
        parts = [("embedding", nn.Embedding(50, 40)), ("head", nn.Linear(40, 50))]
        for name, part in parts[:: -1 if head_first else 1]:
            self.add_module(name, part)
        self.first, self.second = nn.Linear(40, 40), nn.Linear(40, 40)
        self.head.weight, self.second.weight = self.embedding.weight, self.first.weight
        if pruning == "zeros":
            zeroed(self)
        elif pruning == "mask":
            prune.l1_unstructured(self.head, "weight", 0.9)

    def forward(self, ids):
        return self.head(self.second(self.first(self.embedding(ids))))


@pytest.mark.filterwarnings("ignore:autosparse compressed no layer")
@pytest.mark.parametrize("head_first", [False, True])
@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize("pruning", ["zeros", "mask"])
def test_tied_weights_are_loaded_into_a_model_that_is_not_pruned_and_restored(pruning, precision, head_first):
    ids, source = torch.arange(33), Shared(pruning, head_first)
    names, dense = [name for name, _ in source.named_parameters()], source(ids)
    saved = compress(source, ids, precision, measure=False)
    for _ in range(2):
        fresh = compress(Shared(None, head_first), ids, precision, measure=False)
        fresh.load_state_dict(saved.state_dict())
        assert error_of(fresh(ids), source(ids)) < 1e-5
        saved = fresh
    assert [name for name, _ in restore(source).named_parameters()] == names
    assert error_of(source(ids), dense) < TOLERANCES[precision]


def test_a_weight_is_saved_and_read_in_inference_mode():
    x = example_for("")
    model = compress(mlp(), x, measure=False)
    expected = x @ model[0].weight.T
    with torch.inference_mode():
        model.load_state_dict(model.state_dict())
        assert torch.equal(x @ model[0].weight.T, expected)
        assert torch.equal(x @ model[0].weight.data.t()[:, :], expected)


def test_a_model_that_is_pruned_again_can_be_restored():
    x = example_for("")
    model = compress(mlp(), x, measure=False)
    prune.l1_unstructured(model[0], "weight", 0.95)
    expected = model(x)
    assert all(type(parameter) is nn.Parameter for parameter in restore(model).parameters())
    assert error_of(model(x), expected) < 1e-5


@pytest.mark.filterwarnings("ignore:autosparse compressed no layer")
def test_masked_layers_that_are_left_dense_are_loaded_into_a_model_that_is_not_pruned():
    def network():
        return nn.Sequential(nn.Conv2d(4, 4, 1, groups=2), nn.Flatten(), nn.Linear(36, 40), nn.Linear(40, 70))

    source, x = network(), torch.randn(33, 4, 3, 3)
    for position, share in ((0, 0.75), (2, 0.3), (3, 0.9)):
        prune.l1_unstructured(source[position], "weight", share)
    compress(source, x, measure=False)
    fresh = compress(network(), x, measure=False)
    for _ in range(2):
        fresh.load_state_dict(source.state_dict())
        assert torch.equal(fresh[2].weight, source[2].weight) and error_of(fresh(x), source(x)) < 1e-5


@pytest.mark.filterwarnings("ignore:autosparse compressed no layer")
@pytest.mark.parametrize("fresh", [lambda: mlp(0), lambda: masked_by_sparsifier(sparsity=0.5)])
def test_a_sparsifiers_layers_that_are_left_dense_are_saved_with_their_masks_applied(fresh):
    x = example_for("")
    source = compress(masked_by_sparsifier(sparsity=0.3), x, measure=False)
    other = compress(fresh(), x, measure=False)
    other.load_state_dict(source.state_dict())
    assert torch.equal(other(x), source(x))


@pytest.mark.filterwarnings("ignore:autosparse compressed no layer")
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_sparsifiers_zeros_are_not_loaded_into_a_tied_embedding(is_masked):
    source, fresh, ids = Tied(), Tied(), torch.arange(33)
    for model in (source, fresh)[: 1 + is_masked]:
        sparsifier = WeightNormSparsifier(0.5, (1, 1), 1)
        sparsifier.prepare(model, [{"tensor_fqn": "head.weight"}])
        sparsifier.step()
    compress(fresh, ids, measure=False).load_state_dict(compress(source, ids, measure=False).state_dict())
    assert torch.equal(fresh(ids), source(ids))


def test_a_weight_that_is_no_longer_tied_is_saved():
    model = compress(Tied(), torch.arange(33), "int8", measure=False)
    model.embedding.weight = nn.Parameter(torch.randn(50, 40))
    assert torch.equal(model.state_dict()["head.weight"], model.head.weight)


def test_a_model_that_is_not_compressed_refuses_packed_weights_even_if_lenient():
    state = compress(mlp(), example_for(""), measure=False).state_dict()
    with pytest.raises(RuntimeError, match="size mismatch"):
        mlp().load_state_dict(state, strict=False)


def test_a_refused_conversion_changes_nothing():
    model, x = nn.Sequential(nn.LayerNorm(40), masked_by_prune()), example_for("")
    expected = compress(model, x, measure=False)(x)
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        for part in (twin, twin[1], twin[1][0]):
            with pytest.raises(InputError, match="restore"):
                part.half()
        assert torch.equal(twin(x), expected)
    assert restore(model).half()(x.half()).dtype == torch.float16


def small_gpt2():
    config = GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return zeroed(GPT2LMHeadModel(config))


@pytest.mark.parametrize("precision", [None, "int8"])
def test_save_pretrained_writes_what_from_pretrained_reads(precision, tmp_path):
    model, ids = small_gpt2(), torch.randint(50, (1, 33))
    compress(model, ids, precision, measure=False).save_pretrained(tmp_path)
    assert "transformer.h.0.mlp.c_fc.weight.values" in model.state_dict()
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), restore(model).state_dict(), rtol=0, atol=0)


def test_save_pretrained_applies_the_masks_of_what_is_left_dense(tmp_path):
    model, ids = small_gpt2(), torch.randint(50, (1, 33))
    layer = model.transformer.h[0].mlp.c_fc
    for name in ("weight", "bias"):
        getattr(layer, name).normal_()
        prune.l1_unstructured(layer, name, 0.5)
    sparsifier = WeightNormSparsifier(0.95, (1, 1), 1)
    sparsifier.prepare(model, [{"tensor_fqn": "transformer.wpe.weight"}])
    sparsifier.step()
    compress(model, ids, measure=False).save_pretrained(tmp_path)
    assert error_of(GPT2LMHeadModel.from_pretrained(tmp_path)(ids).logits, model(ids).logits) < 1e-5


def test_the_report_has_an_error_for_a_method_that_gives_only_tokens():
    model, ids = small_gpt2(), torch.randint(1, 50, (1, 33))
    example = {"input_ids": ids, "max_new_tokens": 2, "pad_token_id": 0}
    expected = model(ids).logits[:, -1]
    report = compress(model, example, "int8", method="generate", measure=False).autosparse_report
    assert 0.99 * error_of(model(ids).logits[:, -1], expected) <= report.error < TOLERANCES["int8"]


def test_the_first_version_of_the_format_is_read():
    layer = compress(nn.Linear(3, 2), torch.ones(33, 3), "int8", measure=False)
    state = {
        "weight.version": torch.tensor(1),
        "weight.shape": torch.tensor([2, 3]),
        "weight": torch.tensor([0b110001], dtype=torch.uint8),
        "weight.values": torch.tensor([127, -127, 5], dtype=torch.int8),
        "weight.scales": torch.tensor([1.0, 2.0]),
        "bias": torch.zeros(2),
    }
    layer.load_state_dict(state)
    assert layer.weight.tolist() == [[127, 0, 0], [0, -254, 10]]
    torch.testing.assert_close(dict(layer.state_dict()), state)
    faults = {
        "version 2": {"weight.version": torch.tensor(2)},
        "shape": {"weight.shape": torch.tensor([3, 2])},
        "do not fit": {"weight": torch.tensor([1], dtype=torch.uint8)},
        "precision=None": {"weight.values": torch.ones(3)},
        "a scale for each": {"weight.scales": torch.ones(1)},
    }
    for message, fault in faults.items():
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state | fault)


def test_a_failure_leaves_the_model_as_it_was():
    model = masked_by_sparsifier().train()
    state, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    with pytest.raises(RuntimeError):
        compress(model, torch.randn(3, 41), "int8")
    with pytest.raises(InputError, match="precision"):
        compress(model, torch.randn(3, 40), "int4")
    torch.testing.assert_close(model.state_dict(), state)
    assert model.training and list(map(id, model.parameters())) == list(map(id, parameters))


@pytest.mark.parametrize("change", [accelerate, compress])
@pytest.mark.parametrize("name", ["zeros", "convolutions", "encoder"])
def test_the_compiler_keeps_the_kernels(name, change):
    model, x = MODELS[name](), example_for(name)
    expected = model(x)
    torch.compiler.reset()
    compiled = torch.compile(change(model, x, measure=False), fullgraph=True, backend="aot_eager")
    assert error_of(compiled(x), expected) < 1e-5
    assert len(kernels_in(lambda: compiled(x))) == len(kernels_in(lambda: model(x))) > 0


@pytest.mark.parametrize("change", [accelerate, compress])
def test_a_traced_graph_holds_the_layers_and_checks_its_input(change):
    original, x = mlp(), example_for("")
    model = change(copy.deepcopy(original), x, measure=False)
    graph = make_fx(model)(x)
    assert error_of(graph(x + 1), original(x + 1)) < 1e-5
    with pytest.raises(InputError, match="cannot take"):
        graph(x[..., :39])


def test_a_compiled_model_refuses_gradients_only_when_asked():
    model, x = compress(mlp(), example_for(""), measure=False), example_for("")
    with torch.enable_grad():
        loss = torch.compile(model, backend="aot_eager")(x).sum()
    with pytest.raises(InputError, match="restore"):
        loss.backward()


def test_kernels_are_chosen_and_tuned_by_measuring():
    model, x = mlp(), example_for("")
    expected = model(x)
    report = compress(model, x, "int8", budget=0.5).autosparse_report
    assert report.gain and "the dense one's speed" in str(report) and error_of(model(x), expected) < 0.03


@pytest.mark.parametrize("model_gains", [False, True])
def test_a_tuned_config_stays_only_if_the_model_gains(model_gains, monkeypatch):
    def run():
        is_tuned = product.kernel.packed.matrix.panel == 128
        clock.return_value += 0.09 if is_tuned == model_gains else 0.1

    clock = mock.Mock(return_value=0.0)
    weight = Rounded.of(zeroed(nn.Linear(41, 17 + model_gains)).weight, "int8")
    product = Product(SparseKernel.of(weight))
    monkeypatch.setattr(layer_tuning, "race", lambda run, old, new: [{product: 1.0}, {product: 0.5}])
    monkeypatch.setattr(layer_tuning, "time", mock.Mock(perf_counter=clock, monotonic=time.monotonic))
    monkeypatch.setattr(knobs, "search_space", lambda precision: {"panel": [128]})
    layer_tuning.tune_layers(run, {product: 1.0}, 0.5)
    for kernel in (product.kernel, SparseKernel.of(weight)):
        assert kernel.packed.matrix.panel == (128 if model_gains else 256)


def test_an_activation_runs_in_the_kernel_unless_a_hook_could_tell():
    original = nn.Sequential(convolutions()[0], nn.ReLU(), zeroed(nn.Linear(11, 40)), nn.GELU("tanh"))
    x, seen = example_for("convolutions"), []
    model = compress(copy.deepcopy(original), x, measure=False)
    with mock.patch.object(nn.ReLU, "forward"), mock.patch.object(nn.GELU, "forward"):
        result = model(x)
    assert error_of(result, original(x)) < 1e-5
    model[0].register_forward_hook(lambda layer, args, output: seen.append(output))
    assert error_of(model(x), result) < 1e-5 and error_of(seen[0], original[0](x)) < 1e-5
    assert type(restore(model)) is nn.Sequential
