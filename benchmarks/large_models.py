"""Half-precision weights, bounded memory and waits for a device: `python -m benchmarks.large_models PART`."""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import interp
from benchmarks.gpu.large_model import LLAMA, random_llama
from benchmarks.timing import compare, extra_gigabytes, seconds, timed
from interp.analyzers.conformance import sample_prompts
from interp.engine import OneDNNMatmul
from tests.analyzers.needs import needs
from tests.findings import numbers
from tests.pretend_devices import CountingWaits, spread

SMALL = {"HuggingFaceTB/SmolLM2-135M": "bfloat16", "EleutherAI/pythia-160m": "float16"}
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GEMMA = dict(zip(LLAMA, (5376, 21504, 62, 32, 16, 262144), strict=True)) | {"head_dim": 128}
WORK: dict[str, tuple[str, dict[str, Any]]] = {
    "acc": ("acc", {}),
    "lens": ("lens", {}),
    "attribution": ("attribution", {}),
    "path patching": ("path-patching", {}),
    "path patching, kl": ("path-patching", {"metric": "kl"}),
    "activation patching": ("activation-patching", {}),
    "activation patching, kl": ("activation-patching", {"metric": "kl"}),
    "eap": ("eap", {}),
}
PAIR = interp.Prompt("The capital of France is", " Paris", " Rome", "The capital of Italy is")


def trace(model: interp.Model, prompts: Any, work: str, **more: Any) -> interp.Result:
    name, settings = WORK[work]
    return interp.trace(model, prompts, name, **settings | more)


def forward(model: interp.Model, ids: list[int]) -> Callable[[], object]:
    """The model's own pass, by the same matrix routines as the analyzers'."""

    def run() -> object:
        with torch.no_grad(), OneDNNMatmul(model.device):
            return model.module(torch.tensor([ids]))

    return run


def accuracy(_: Path | None) -> None:
    """The largest difference from the float32 load, on 8 IOI prompts."""
    readings: dict[str, Callable[[Any], Any]] = {
        "lens": lambda result: [[row["logit_diff"] for row in one["layers"]] for one in result["lenses"]],
        "attribution": lambda result: result["values"],
        "path patching": lambda result: result["per_prompt"],
        "activation patching": lambda result: result["per_prompt"],
        "eap": lambda result: result["scores"],
    }

    def gap(ours: Any, theirs: Any) -> str:
        return f"{max(abs(a - b) for a, b in zip(numbers(ours), numbers(theirs), strict=True)):.1e}"

    for name, dtype in SMALL.items():
        half, full = models = [interp.load(name, dtype=one, device="cpu") for one in (dtype, "float32")]
        prompts = interp.task(full, "ioi", n=8)
        print(f"{name} in {dtype}")
        print("  logit differences:", gap(*([one.logit_diff for one in model.predict(prompts)] for model in models)))
        for work, read in readings.items():
            print(f"  {work}:", gap(*(read(trace(model, prompts, work)) for model in models)), flush=True)
        circuits = [trace(model, prompts, "acc").found.circuits for model in (half, full)]
        shares = [
            len(a & b) / len(a | b) for a, b in zip(*(map(_edges, own) for own in circuits), strict=True) if a | b
        ]
        print(f"  ACC++ edge Jaccard: mean {sum(shares) / len(shares):.3f}, least {min(shares):.3f}")


def _edges(circuit: Any) -> set[Any]:
    nodes = [node.node for node in circuit.nodes]
    return {(nodes[e.upstream], e.downstream is not None and nodes[e.downstream], e.side) for e in circuit.edges}


def cost(_: Path | None) -> None:
    """The 1.7B model on one short pair. Times are medians over interleaved pairs of calls."""
    half, full = (interp.load(LARGE, dtype=dtype, device="cpu") for dtype in ("bfloat16", "float32"))
    forward(half, [1])()  # the weights are mapped from disk, and count once they have been read
    print(f"the first call, with its self-checks: +{extra_gigabytes(partial(trace, half, PAIR, 'acc')):.2f} GB")
    for work in WORK:
        narrow, wide = (partial(trace, model, PAIR, work) for model in (half, full))
        print(f"{work}: +{extra_gigabytes(narrow):.2f} GB; {compare(narrow, wide, 2 if 'patching' in work else 5)}")
    (pair,) = interp.task(full, "ioi", n=1)
    plain = forward(full, full.tokenize(pair)[0].ids)
    for label, model in (("float32", full), ("bfloat16", half)):
        print(
            f"plain EAP in {label}, in float32 passes:",
            compare(partial(trace, model, pair, "eap", steps=1, verify=0), plain, 3),
        )


def depth(_: Path | None) -> None:
    """Random models of large widths and vocabularies, in bfloat16: the peak above the weights at two depths."""
    for label, sizes in (("Llama-8B", LLAMA), ("Gemma-27B", GEMMA)):
        for layers in (2, 4):
            model, pair = (
                random_llama(sizes | {"num_hidden_layers": layers}, "cpu", compute="float32"),
                sample_prompts()[0],
            )
            peaks = {work: extra_gigabytes(partial(trace, model, pair, work)) for work in WORK}
            print(
                f"{label}, {layers} layers:",
                ", ".join(f"{work} {peak:.2f}" for work, peak in peaks.items()),
                flush=True,
            )
            del model


def fits(_: Path | None) -> None:
    """The same for `dial` and `gss` at the first block, with the fewest tokens of background that `gss` accepts."""
    for label, sizes in (("Llama-8B", LLAMA), ("Gemma-27B", GEMMA)):
        background = torch.randint(1, 1000, (64, sizes["hidden_size"] // 8), generator=torch.manual_seed(0)).tolist()
        more: dict[str, dict[str, Any]] = {
            "dial": {"site": "resid_post.0"},
            "gss": {"sites": "resid_post.0", "background": background, "background_tokens": 4 * sizes["hidden_size"]},
        }
        for layers in (2, 4):
            model = random_llama(sizes | {"num_hidden_layers": layers}, "cpu", compute="float32")
            for name, own in more.items():
                settings = needs(name, model) | own
                peak = extra_gigabytes(partial(interp.fit, model, settings.pop("data"), name, **settings))
                print(f"{label}, {layers} layers: {name} {peak:.2f}", flush=True)
            del model


def long(folder: Path | None) -> None:
    """WikiText: the peak above the weights on GPT-2 at 1,000 tokens, and ACC++'s time on SmolLM2-135M at 300."""
    assert folder is not None, "give the folder that holds wikitext2_test_slice.txt"
    text = (folder / "wikitext2_test_slice.txt").read_text(encoding="utf-8")[:60000]
    model = interp.load("openai-community/gpt2", device="cpu")
    ids = model.tokenizer(text).input_ids[:1001]
    pair = interp.Prompt(ids[:-1], ids[-1], ids[-2], [ids[0], ids[1] + 1, *ids[2:-1]])
    interp.trace(model, ids[:20], "acc")
    for work, settings in (("acc", {}), ("lens", {"last": 1000}), ("eap", {})):
        took, peak = timed(extra_gigabytes, partial(trace, model, pair, work, **settings))
        print(f"{work}: +{peak:.2f} GB, {took:.0f} s", flush=True)
    model = interp.load(next(iter(SMALL)), device="cpu")
    ids = model.tokenizer(text).input_ids
    interp.trace(model, ids[:20], "acc")
    for start in (0, 1000, 3000, 4000):
        took, result = timed(interp.trace, model, ids[start : start + 300], "acc")
        passes = took / min(seconds(forward(model, ids[start : start + 300])) for _ in range(2))
        print(f"from token {start}: {len(result['circuits'][0]['firings'])} firings, {took:.1f} s, {passes:.1f} passes")


def waits(_: Path | None) -> None:
    """A narrow model with Llama-8B's 32 layers of 32 heads, on the pretended device, after a first call."""
    sizes = LLAMA | {"hidden_size": 128, "intermediate_size": 64, "vocab_size": 300}
    made, vector, pair = random_llama(sizes, "cpu"), torch.randn(128), sample_prompts()[0]
    with CountingWaits() as mode:
        model = interp.load(spread(made.module, "xpu:0", "xpu:0"), tokenizer=made.tokenizer)

        def counted(work: Callable[[], object]) -> tuple[int, int]:
            mode.operations = mode.waits = 0
            work()
            return mode.operations, mode.waits

        print("self-checks: {:,} operations, {:,} waits".format(*counted(partial(trace, model, pair, "lens"))))
        for work in WORK:
            print(
                "{}: {:,} operations, {:,} waits".format(work, *counted(partial(trace, model, pair, work))), flush=True
            )
        for edits in ([], [interp.Add("resid_post.*", vector)], [interp.Ablate("resid_post.*", vector)]):
            with model.edit(edits):
                few, more = (counted(partial(model.generate, pair, max_new_tokens=n, stop_ids=[])) for n in (2, 3))
            print(f"a token under {edits}: {more[0] - few[0]:,} operations, {more[1] - few[1]} waits")


def main() -> None:
    parts = {part.__name__: part for part in (accuracy, cost, depth, fits, long, waits)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path, nargs="?", help="of the data, for `long`")
    given = parser.parse_args()
    warnings.simplefilter("ignore", interp.InterpWarning)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    parts[given.part](given.folder)


if __name__ == "__main__":
    main()
