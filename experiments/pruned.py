"""Pretrained models, pruned by magnitude, against the dense kernels that a user could pick instead.

    python experiments/pruned.py FOLDER [--cases distilbert vit ...] [--sparsity 0.7] [--budget SECONDS]

FOLDER keeps the models that are exported for ONNX Runtime. docs/performance.md gives the method.
"""

import argparse
import statistics
import warnings
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import racing

ROUNDS, NEW_TOKENS = 9, 16
TEXT = (Path(__file__).parents[1] / "docs" / "design.md").read_text()


@dataclass(frozen=True)
class Case:
    checkpoint: str
    kind: str  # its class in transformers
    sparsity: float
    contestants: tuple[str, ...]  # the first is compared with each of the others
    shapes: tuple[tuple[int, int], ...] = ((1, 8),)  # of the tokens, if it takes text
    folder: Path = Path()
    budget: float | None = None


_BERT = "distilbert/distilbert-base-uncased", "AutoModel", 0.9
_BATCHES, _INT8 = ((1, 128), (8, 128)), ("compress int8", "torch int8")
CASES = {
    "distilbert": Case(*_BERT, (*_INT8, "ONNX Runtime int8"), _BATCHES),
    "distilbert_bfloat16": Case(*_BERT, ("compress bfloat16", "dense bfloat16"), _BATCHES),
    "distilbert_float32": Case(*_BERT, ("accelerate", "accelerate frozen", "dense float32"), _BATCHES),
    "vit": Case("google/vit-base-patch16-224", "AutoModelForImageClassification", 0.8, _INT8),
    "smollm": Case("HuggingFaceTB/SmolLM2-135M", "AutoModelForCausalLM", 0.8, _INT8),
    "gpt2": Case("openai-community/gpt2", "AutoModelForCausalLM", 0.8, _INT8),
    "resnet": Case(
        "microsoft/resnet-50",
        "AutoModelForImageClassification",
        0.9,
        ("compress float32", "accelerate", "dense float32"),
    ),
}


def pruned_model(case):
    """Prune each layer to the same sparsity, except for the one that gives the logits."""
    import numpy as np
    import torch
    import transformers

    model = getattr(transformers, case.kind).from_pretrained(case.checkpoint, dtype=torch.float32).eval()
    kinds = torch.nn.Conv2d if "resnet" in case.checkpoint else (torch.nn.Linear, transformers.Conv1D)
    for layer in model.base_model.modules():
        if isinstance(layer, kinds):
            sizes, count = layer.weight.detach().abs(), int(case.sparsity * layer.weight.numel())
            layer.weight.data[sizes < np.partition(sizes.numpy(), count, axis=None)[count]] = 0
    return model


def inputs_of(case):
    """Return real inputs by their labels: English text, or the photograph that comes with matplotlib."""
    import numpy as np
    import torch
    import transformers

    if "Image" in case.kind:
        from matplotlib import cbook
        from PIL import Image

        photo = np.array(Image.open(cbook.get_sample_data("grace_hopper.jpg")).resize((224, 224)))
        return {"1 image": (torch.tensor(photo).permute(2, 0, 1)[None] / 127.5 - 1).contiguous()}
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(case.checkpoint)(TEXT).input_ids)
    return {f"{rows}x{length}": ids[: rows * length].view(rows, length) for rows, length in case.shapes}


def generating(ids):
    """Return the arguments of `generate` for a prompt."""
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return {"inputs": ids, "attention_mask": ids.new_ones(ids.shape), "pad_token_id": 0, **lengths}


def compressed(precision, case, model, example):
    from autosparse.torch import compress

    if "Causal" in case.kind:
        compress(model, generating(example), precision, case.budget, method="generate")
    else:
        compress(model, example, precision, case.budget)
    packed = [weight.store for weight in model.base_model.parameters() if hasattr(weight, "store")]
    packed = [store for store in packed if store.exact is None]
    dense = sum(4 * store.rounded().values.numel() for store in packed)
    share = sum(store.nbytes for store in packed) / dense
    print(f"The pruned weights take {share:.3f} of float32's memory", flush=True)
    yield model


def accelerated(frozen, case, model, example):
    from autosparse.torch import accelerate

    yield accelerate(model, example, budget=case.budget, frozen=frozen, measure=False)


def torch_int8(case, model, example):
    """`quantize_dynamic` passes over GPT-2's layers, so they are made into `Linear`s first."""
    import torch
    import transformers

    for name, layer in list(model.named_modules()):
        if isinstance(layer, transformers.Conv1D):
            model.set_submodule(name, linear := torch.nn.Linear(layer.nx, layer.nf))
            linear.weight.data, linear.bias = layer.weight.T.contiguous(), layer.bias
    yield torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)


def dense_float32(case, model, example):
    import copy

    import torch

    yield model
    if example.dim() == 4:
        yield copy.deepcopy(model).to(memory_format=torch.channels_last)


def onnx_int8(case, model, example):
    """Yield the model as it is exported, and after the optimizer for transformers has fused what it can."""
    import onnxruntime
    import torch

    def run(session, ids):
        inputs = {"input_ids": ids.numpy(), "attention_mask": torch.ones_like(ids).numpy()}
        return [torch.from_numpy(session.run(None, inputs)[0])]

    paths = [case.folder / f"{model.config.model_type}-{case.sparsity}-{x}.onnx" for x in ("plain", "fused")]
    if not paths[-1].exists():
        export_int8(model, example, *paths)
    for path in paths:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = max(racing.THREAD_COUNTS)
        options.add_session_config_entry("session.force_spinning_stop", "1")  # the other session is next
        yield partial(run, onnxruntime.InferenceSession(path, options))


def export_int8(model, example, plain, fused):
    """The optimizer recognises attention only in its eager form, with a mask, from the older exporter."""
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    class Encoder(torch.nn.Sequential):
        def forward(self, input_ids, attention_mask):
            return self[0](input_ids=input_ids, attention_mask=attention_mask)[0]

    model.set_attn_implementation("eager")
    names, config = ["input_ids", "attention_mask"], model.config
    options = {"input_names": names, "dynamic_axes": {name: {0: "batch"} for name in names}, "dynamo": False}
    torch.onnx.export(Encoder(model).eval(), (example, torch.ones_like(example)), plain, **options)
    optimized = optimize_model(
        str(plain), "bert", config.num_attention_heads, config.hidden_size, opt_level=0
    )
    assert optimized.get_fused_operator_statistics()["Attention"] == config.num_hidden_layers
    optimized.save_model_to_file(str(fused))
    for path in (plain, fused):
        quantize_dynamic(path, path, extra_options={"DefaultTensorType": 1})


CONTESTANTS = {
    "compress int8": partial(compressed, "int8"),
    "compress bfloat16": partial(compressed, "bfloat16"),
    "compress float32": partial(compressed, None),
    "accelerate": partial(accelerated, False),
    "accelerate frozen": partial(accelerated, True),
    "torch int8": torch_int8,
    "dense bfloat16": lambda case, model, example: [model.bfloat16()],
    "dense float32": dense_float32,
    "ONNX Runtime int8": onnx_int8,
}


def library(name, case):
    """Yield a contestant's calls as `racing` takes them, with each input's label and output's error."""
    import torch

    warnings.simplefilter("ignore")
    model, inputs = pruned_model(case), inputs_of(case)
    torch.set_grad_enabled(False)
    expected = {label: model(x)[0] for label, x in inputs.items()}
    for variant in CONTESTANTS[name](case, model, next(iter(inputs.values()))):
        for label, x in inputs.items():
            error = float((variant(x)[0] - expected[label]).norm() / expected[label].norm())
            call = (
                partial(variant.generate, **generating(x)) if "Causal" in case.kind else partial(variant, x)
            )
            yield label, error, None, call


def race(title, case):
    """Print a row for each input and contestant: the median of alternating rounds, for its best variant."""
    with ExitStack() as stack:
        peers = {name: stack.enter_context(racing.Peer(partial(library, name))) for name in case.contestants}
        times = {(name, key): [] for name, peer in peers.items() for key in peer.ask("prepare", case)}
        for _ in range(ROUNDS):
            for (name, key), seconds in times.items():
                seconds.append(peers[name].ask("time", key))
    results = [
        (label, name, statistics.median(seconds), error)
        for (name, (label, error, _)), seconds in times.items()
    ]
    for label in dict.fromkeys(result[0] for result in results):
        best = {name: min(r[2:] for r in results if r[:2] == (label, name)) for name in case.contestants}
        for name, (seconds, error) in best.items():
            ratio = seconds / best[case.contestants[0]][0]
            cells = f"{title} {case.sparsity:.0%}, {label}", name, f"{seconds * 1e3:.1f} ms"
            print("|", " | ".join([*cells, f"{ratio:.2f}x", f"{error:.2g}"]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--sparsity", type=float, help="in place of each case's own")
    parser.add_argument("--budget", type=float, help="seconds to tune each model for")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for title in args.cases:
        sparsity = CASES[title].sparsity if args.sparsity is None else args.sparsity
        race(title, replace(CASES[title], sparsity=sparsity, folder=args.folder, budget=args.budget))


if __name__ == "__main__":
    main()
