"""What steering adds to the time of generation: `python -m benchmarks.steering FOLDER...`, for fitted steers."""

import argparse
from functools import partial
from pathlib import Path

import torch

import interp
from benchmarks.timing import compare

PROMPT = "Permission is hereby granted, free of charge, to any person"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--pairs", type=int, default=21)
    arguments = parser.parse_args()
    for folder in arguments.folders:
        steer = interp.open(folder)
        model = interp.load(steer.model["name"], device="cpu")
        ids = torch.tensor([model.tokenize(PROMPT)[0].ids])
        options = {"max_new_tokens": arguments.tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}

        def plain(model: interp.Model = model, ids: torch.Tensor = ids, options: dict = options) -> None:
            model.module.generate(ids, attention_mask=torch.ones_like(ids), **options)

        def steered(edits: list, model: interp.Model = model, plain=plain) -> None:
            with model.edit(edits):
                plain()

        # The check that this is the artifact's model is made once for each `with` block, and is timed on its own.
        timing = compare(partial(steered, steer.edits(model)), plain, arguments.pairs)
        check = compare(partial(steer.check, model), lambda: None, 5).ours
        print(f"{steer.analyzer} on {model.name}, {arguments.tokens} tokens: {timing}; {timing.ratio - 1:+.1%}")
        print(f"  checking the model takes {check:.3f} s more for each block", flush=True)


if __name__ == "__main__":
    main()
