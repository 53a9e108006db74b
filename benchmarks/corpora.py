"""Capture to a store against a TransformerLens loop, and at ten times the rows.

python -m benchmarks.corpora DATA            # DATA holds wikitext2_test_slice.txt and banking77.jsonl.gz
python -m benchmarks.corpora DATA --scaling
"""

import argparse
import json
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

import interp
from benchmarks.timing import peak_gigabytes, timed
from interp.inputs import read_records

NAME, LAYER = "openai-community/gpt2", 2
WIKITEXT, BANKING = "wikitext2_test_slice.txt", "banking77.jsonl.gz"


def write_rows(source: Path, count: int, target: Path, repeats: int = 1) -> list[str]:
    texts = [row.values["text"] for row in islice(read_records(source, {"text": ()}), count)]
    with target.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in islice(cycle(texts), len(texts) * repeats))
    return texts


def ours(model: interp.Model, data: Path | list[str]) -> list[torch.Tensor]:
    """Everything is timed: reading, tokenising, the fingerprint, writing, checksums, and reading it all back."""
    site = f"resid_post.{LAYER}"
    with tempfile.TemporaryDirectory() as out:
        return [row[site] for row in interp.capture(model, data, site, out=out)]


def padded_loop(bridge: Any, texts: list[str], size: int) -> list[torch.Tensor]:
    """In file order, each batch padded to its longest row, stopping after the layer. It writes nothing."""
    name, rows = f"blocks.{LAYER}.hook_resid_post", []
    for start in range(0, len(texts), size):
        batch = bridge.tokenizer(
            texts[start : start + size],
            padding=True,
            padding_side="right",
            add_special_tokens=False,
            return_tensors="pt",
        )
        _, cache = bridge.run_with_cache(
            batch["input_ids"], attention_mask=batch["attention_mask"], names_filter=name, stop_at_layer=LAYER + 1
        )
        rows += [acts[real.bool()] for acts, real in zip(cache[name], batch["attention_mask"], strict=True)]
    return rows


def speed(data: Path, scratch: Path, count: int, rounds: int) -> None:
    from transformer_lens.model_bridge import TransformerBridge

    model, bridge = interp.load(NAME, device="cpu"), TransformerBridge.boot_transformers(NAME, device="cpu")
    texts = write_rows(data / WIKITEXT, count, scratch / "rows.jsonl")
    lengths = [len(prompt) for prompt in model.tokenize(texts)]
    print(f"{count} rows of {min(lengths)} to {max(lengths)} tokens, {sum(lengths):,} in all; resid_post.{LAYER}")
    runs = {
        "interp": partial(ours, model, scratch / "rows.jsonl"),
        **{f"TransformerLens, batches of {size}": partial(padded_loop, bridge, texts, size) for size in (1, 8, 32)},
    }
    ours(model, texts[:4]), padded_loop(bridge, texts[:4], 4)  # the first call imports much
    times: dict[str, list[float]] = {name: [] for name in runs}
    found = {}
    for turn in range(rounds):
        for name in list(runs)[:: -1 if turn % 2 else 1]:
            taken, found[name] = timed(runs[name])
            times[name].append(taken)
    for name, taken in times.items():
        gap = max(float((a - b).abs().max() / b.abs().max()) for a, b in zip(found[name], found["interp"], strict=True))
        middle = statistics.median(taken)
        print(
            f"{name}: {sum(lengths) / middle:,.0f} tokens/s ({min(taken):.1f} to {max(taken):.1f} s); interp is "
            f"{middle / statistics.median(times['interp']):.2f}x as fast; largest gap {gap:.0e}"
        )


def one_capture(data: Path, options: dict[str, Any]) -> tuple[float, float, int]:
    model = interp.load(NAME, device="cpu")
    with tempfile.TemporaryDirectory() as out:
        taken, store = timed(interp.capture, model, data, out=out, **options)
        return taken, peak_gigabytes(), store.manifest.data["tokens"]


def scaling(data: Path, scratch: Path) -> None:
    """Each capture in a process of its own. The second case is nearly all bookkeeping."""
    cases = ((WIKITEXT, 150, {"sites": "resid_post.0"}), (BANKING, 3000, {"sites": "embed", "pool": "mean"}))
    for name, count, options in cases:
        measured = []
        for repeats in (1, 10):
            rows = len(write_rows(data / name, count, scratch / "rows.jsonl", repeats)) * repeats
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                taken, peak, tokens = process.submit(one_capture, scratch / "rows.jsonl", options).result()
            measured.append((taken, peak))
            print(f"{name}, {options}: {rows:,} rows, {tokens:,} tokens, {taken:.1f} s, peak {peak:.3f} GB")
        (time_once, peak_once), (time_tenfold, peak_tenfold) = measured
        print(f"  time {time_tenfold / time_once:.1f}x, peak memory {peak_tenfold / peak_once - 1:+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--scaling", action="store_true")
    parser.add_argument("--rows", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    print(f"{NAME}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.scaling:
            scaling(arguments.data, Path(scratch))
        else:
            speed(arguments.data, Path(scratch), arguments.rows, arguments.rounds)


if __name__ == "__main__":
    main()
