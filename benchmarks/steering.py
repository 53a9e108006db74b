"""What steering adds to the time of generation: `python -m benchmarks.steering FOLDER...`, for fitted steers."""

import argparse
from functools import partial
from pathlib import Path

import torch

import interp
from benchmarks.timing import compare, seconds

PROMPT = "Permission is hereby granted, free of charge, to any person"


def measure(folder: Path, tokens: int, pairs: int) -> None:
    steer = interp.open(folder)
    model = interp.load(steer.model["name"], device="cpu")
    ids, edits = torch.tensor([model.tokenize(PROMPT)[0].ids]), steer.edits(model)
    options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    plain = partial(model.module.generate, ids, attention_mask=torch.ones_like(ids), **options)

    def steered() -> None:
        with model.edit(edits):
            plain()

    timing = compare(steered, plain, pairs)
    # The check that this is the artifact's model is made once for each `with` block, whatever is generated in it.
    check = min(seconds(partial(steer.check, model)) for _ in range(3))
    print(f"{steer.analyzer} on {model.name}, {tokens} tokens: {timing}; {timing.ratio - 1:+.1%}")
    print(f"  checking the model takes {check:.3f} s more for each block", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--tokens", type=int, default=8)
    parser.add_argument("--pairs", type=int, default=15)
    arguments = parser.parse_args()
    for folder in arguments.folders:
        measure(folder, arguments.tokens, arguments.pairs)


if __name__ == "__main__":
    main()
