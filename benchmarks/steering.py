"""What steering adds to the time of generation: `python -m benchmarks.steering [FOLDER...]`.

Without folders, a steer of each kind is fitted briefly on GPT-2. How well one was fitted does not change its cost.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch

import interp
from benchmarks.timing import compare, seconds

PROMPT = "Permission is hereby granted, free of charge, to any person"


def brief_steers() -> list[interp.Artifact]:
    """GSS is fitted on the MIT licence, so its gate fires on the prompt."""
    model, clean = interp.load("openai-community/gpt2", device="cpu"), [" ".join(topics["specialnames"].split())]
    licence = " ".join((Path(__file__).parents[1] / "LICENSE").read_text(encoding="utf-8").split())
    things = ("film", "meal", "hotel", "book", "concert", "trip", "lesson", "game")
    endings = [{"text": f"The {thing} was", "positive": " good", "negative": " bad"} for thing in things]
    sides = [{side: row["text"] + row[side] for side in ("positive", "negative")} for row in endings]
    gss = {"sites": "resid_post.8", "ranks": 4, "strengths": 1.0, "background_tokens": 3072, "test_windows": 4}
    with warnings.catch_warnings(action="ignore", category=interp.InterpWarning):
        return [
            interp.fit(model, [licence[licence.index(PROMPT) :]], "gss", background=clean, **gss),
            interp.fit(model, endings, "dial", steps=2, film_rate=None, background=[clean[0][:1200]]),
            interp.fit(model, sides, "contrast", layers=8, strengths=0.5, test_windows=3),
        ]


def measure(steer: interp.Artifact, tokens: int, pairs: int) -> None:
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
    parser.add_argument("folders", type=Path, nargs="*")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--pairs", type=int, default=15)
    arguments = parser.parse_args()
    for steer in [*map(interp.open, arguments.folders)] or brief_steers():
        measure(steer, arguments.tokens, arguments.pairs)


if __name__ == "__main__":
    main()
