"""A sentiment direction of distilgpt2, tried in two other models: `python -m benchmarks.alignment_carry DATA WORK`.

DATA holds `wikitext2_valid_slice.txt`. The maps see only WikiText. The sentences below are model-written.
"""

import re
from pathlib import Path

import torch

import interp
from benchmarks.alignment_stores import arguments, kept

SOURCE, LAYER = "distilbert/distilgpt2", 3
TARGETS = {"gpt2": "openai-community/gpt2", "pythia": "EleutherAI/pythia-160m"}
TARGET_SITE = "resid_post.7"
"""Two thirds of the depth, as LAYER is."""
THINGS = ("film", "meal", "hotel", "book", "concert", "trip", "lesson", "game")
FEELINGS = (
    ("loved", "hated"),
    ("enjoyed", "regretted"),
    ("adored", "despised"),
    ("liked", "disliked"),
    ("praised", "mocked"),
)
OPENINGS = ("The weather today is", "Her new song is", "I think this phone is", "Their service was", "The ending was",
            "This coffee tastes", "My first week was", "The view from here is", "His plan sounds", "Our seats were",
            "The news looks", "That answer seems")  # fmt: skip
SIDES = {"answer": " good", "contrast": " bad"}


def fragments(data: Path, count: int = 2400) -> list[str]:
    """Runs of 4 to 8 words that begin a clause."""
    clauses = re.split(r" [.,;] |\n", (data / "wikitext2_valid_slice.txt").read_text(encoding="utf-8"))
    runs = [clause.split()[: 4 + index % 5] for index, clause in enumerate(clauses)]
    texts = [" ".join(words) for words in runs if len(words) >= 4 and not re.search("[<@=]", "".join(words))]
    return list(dict.fromkeys(texts))[:count]


def main() -> None:
    given = arguments(__doc__, *TARGETS)
    source, texts = interp.load(SOURCE, device="cpu"), fragments(given.data)
    pairs = [
        {"item": thing, **SIDES}
        | {side: f"I {verb} the {thing}. It was" for side, verb in zip(("positive", "negative"), verbs, strict=True)}
        for thing in THINGS
        for verbs in FEELINGS
    ]
    contrast = kept(interp.fit(source, pairs, "contrast", layers=LAYER), given.work, "contrast")
    ours = interp.capture(source, texts, f"resid_post.{LAYER}", pool="last", out=given.work / "distilgpt2")
    for key in given.only:
        model = interp.load(TARGETS[key], device="cpu")
        theirs = interp.capture(model, texts, TARGET_SITE, pool="last", out=given.work / key)
        alignment = kept(interp.fit(None, ours, "alignment", target=theirs), given.work, f"into-{key}")
        prompts = [{"text": opening, **SIDES} for opening in OPENINGS]
        settings = {"alignment": alignment, "vector": contrast, "strength": contrast["strength"]}
        carried = kept(interp.fit(model, prompts, "carry", **settings), given.work, f"carried-{key}")
        positive, negative = (
            model.capture([pair[side] for pair in pairs], TARGET_SITE, at=-1)[TARGET_SITE]
            for side in ("positive", "negative")
        )
        own = (positive - negative).mean(0)
        for name, vector in (("carried", carried.vector), ("not carried", contrast.vector)):
            print(f"Cosine with {key}'s own direction, {name}: {torch.cosine_similarity(vector, own, dim=0):.2f}")


if __name__ == "__main__":
    main()
