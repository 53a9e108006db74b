"""Perplexity of a pretrained model on WikiText-2 with DashAttention swapped in, beside top-k blocks.

    python -m benchmarks.dash_attention DATA dense                       # gamma = 0 against the dense logits
    python -m benchmarks.dash_attention DATA fit --queries queries/      # on the validation slice
    python -m benchmarks.dash_attention DATA loss [--queries queries/]   # on the test slice

DATA is a folder with wikitext2_valid_slice.txt and wikitext2_test_slice.txt.
"""

import argparse
import time
from pathlib import Path

import interp
from interp.analyzers.dash_attention import DashAttention


def windows(model: interp.Model, path: Path, tokens: int, count: int) -> list[list[int]]:
    """The first `count` runs of tokens."""
    ids = model.vocabulary.encode(path.read_text(encoding="utf-8"))
    if len(ids) < tokens * count:
        raise SystemExit(f"{path} has {len(ids)} tokens, too few for {count} windows of {tokens}.")
    return [ids[first : first + tokens] for first in range(0, tokens * count, tokens)]


def compare_with_dense(model: interp.Model, ids: list[int]) -> None:
    dense = model.capture(ids, "logits")["logits"]
    with model.edit(DashAttention(gamma=0.0)):
        swapped = model.capture(ids, "logits")["logits"]
    agreeing = (swapped.argmax(-1) == dense.argmax(-1)).sum()
    print(f"gamma = 0: logits up to {dense.abs().max():.1f} differ by at most {(swapped - dense).abs().max():.1e}")
    print(f"the top token is the same at {agreeing} of {len(ids)} positions")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=["dense", "fit", "loss"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--sparsities", type=float, nargs="+", default=[0.5, 0.75])
    parser.add_argument("--queries", type=Path, help="the folder of fitted summary queries")
    parser.add_argument("--save", type=Path, help="where to keep the result, as .json or .html")
    options = parser.parse_args()

    model, start = interp.load(options.model), time.perf_counter()
    text = options.data / f"wikitext2_{'valid' if options.part == 'fit' else 'test'}_slice.txt"
    prompts = windows(model, text, options.tokens, options.windows)
    if options.part == "dense":
        compare_with_dense(model, prompts[0])
    elif options.part == "fit":
        queries = interp.fit(model, prompts, "dash-attention")
        fitted, mean_keys = (
            queries.metrics["by_layer"][name] for name in ("held_out_loss", "held_out_loss_of_mean_keys")
        )
        better = sum(ours < theirs for ours, theirs in zip(fitted, mean_keys, strict=True))
        print(
            f"held-out routing loss {queries.metrics['held_out_loss']:.3f}, lower in {better} of {len(fitted)} layers"
        )
        print(f"with mean keys {queries.metrics['held_out_loss_of_mean_keys']:.3f}")
        if options.queries:
            queries.save(options.queries)
    else:
        result = interp.trace(
            model, prompts, "dash-attention", sparsities=options.sparsities, summary_queries=options.queries
        )
        print(result)
        if options.save:
            result.save(options.save)
    print(f"{time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
