"""What a probe costs: `python -m benchmarks.probe_costs live`, or `memory` (on Linux; it writes 4.3 GB)."""

import argparse
import resource
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from random import Random

import torch

import interp
from benchmarks.timing import compare, timed
from interp.analyzers.probes import arithmetic_stories
from interp.engine import tiny_module

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WAYS = ["generate", "watch"]
ROWS, TOKENS, WIDTH, LIMIT = 2048, 512, 1024, 2.5e9


def live(tokens: int, pairs: int, ways: list[str]) -> None:
    """The default probe, with a callback. Making a monitor checks the model, once for any number of calls."""
    model, stories = interp.load(MODEL), arithmetic_stories(20)
    with warnings.catch_warnings(action="ignore"):
        probe = interp.fit(model, stories, "probe", columns={"label": "operation"}, positive="add", epochs=1)
    texts = [story["text"] for story in stories]

    making, monitor = timed(probe.monitor, model, on_token=[].append)
    ours = partial(model.generate, texts[:4], max_new_tokens=tokens, stop_ids=[])

    def theirs() -> None:
        inputs = model.tokenizer(texts[0], return_tensors="pt").to(model.device)
        model.module.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)

    def theirs_watched() -> None:
        with model.watch(monitor):
            theirs()

    print(f"{tokens} new tokens, {pairs} pairs, {torch.get_num_threads()} threads; a monitor takes {making:.2f} s")
    compared = {
        "generate": ("model.generate, 4 prompts", partial(ours, monitor=monitor), ours),
        "watch": ("transformers' generate under model.watch", theirs_watched, theirs),
    }
    for name, watched, plain in map(compared.__getitem__, ways):
        found = compare(watched, plain, pairs)
        low, high = (ratio - 1 for ratio in found.quartiles)
        print(f"{name}: {found.ratio - 1:+.1%} (quartiles {low:+.1%} to {high:+.1%}) of {found.peer:.1f} s", flush=True)


def fit_within_limit(store: Path) -> str:
    """The limit counts the heap and every mapped shard, whether or not it is resident."""
    resource.setrlimit(resource.RLIMIT_DATA, (int(LIMIT), int(LIMIT)))
    settings = {"widths": (16,), "epochs": 1, "batch_size": 8, "learning_rate": 0.01, "permutations": 1}
    taken, probe = timed(interp.fit, None, store, "probe", pool="mean", **settings)
    try:
        interp.open(store).read("resid_pre.0")
        whole = "works too"
    except (MemoryError, RuntimeError):
        whole = "fails"
    found, permuted = probe["auroc"]["value"], probe["controls"]["permuted"]["auroc"]["value"]
    return f"AUROC {found:.3f} (permuted {permuted:.3f}) in {taken:.0f} s. Loading the store whole {whole}."


def memory() -> None:
    """Random tokens' embeddings, in which a token that fills one position in twenty is the label."""
    random = Random(0)
    rows = [{"text": random.choices(range(2, 90), k=TOKENS), "label": index % 2} for index in range(ROWS)]
    for row in rows[1::2]:
        for position in random.sample(range(1, TOKENS), TOKENS // 20):
            row["text"][position] = 1
    model = interp.load(tiny_module("llama", hidden_size=WIDTH, max_position_embeddings=TOKENS))
    with tempfile.TemporaryDirectory() as folder:
        interp.capture(model, rows, "resid_pre.0", out=folder)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        print(f"A store of {size / 1e9:.1f} GB, and a process limited to {LIMIT / 1e9:.1f} GB", flush=True)
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(process.submit(fit_within_limit, Path(folder)).result())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("live", "memory"))
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--pairs", type=int, default=15)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    given = parser.parse_args()
    live(given.tokens, given.pairs, given.ways) if given.part == "live" else memory()


if __name__ == "__main__":
    main()
