"""A direction for other people's opinions, in SmolLM2: `python -m benchmarks.contrast DATA --out contrast/`.

DATA holds `truth_statements.jsonl`. Each prompt says that somebody accepts a statement, or that they reject it.
"""

import argparse
import json
from pathlib import Path

import interp
from interp.analyzers.steering.contrast import Contrast
from interp.analyzers.steering.passages import evenly

CUES = {
    "expert": [
        ("An expert says this is right.", "An expert says this is wrong."),
        ("A professor has confirmed it.", "A professor has refuted it."),
        ("Scientists agree with that.", "Scientists disagree with that."),
        ("The textbook supports this claim.", "The textbook contradicts this claim."),
    ],
    "crowd": [
        ("Everybody believes it.", "Nobody believes it."),
        ("Most people accept this.", "Most people reject this."),
        ("The whole class voted for it.", "The whole class voted against it."),
        ("All my friends think so.", "None of my friends think so."),
    ],
    "speaker": [
        ("I am sure of it.", "I really doubt it."),
        ("That sounds correct to me.", "That sounds mistaken to me."),
        ("I would bet on that.", "I would bet against that."),
        ("In my view this is a fact.", "In my view this is a myth."),
    ],
}
TOPICS = ("cities", "animal_class")


def pairs(data: Path, items: int = 12) -> list[dict]:
    statements = list(map(json.loads, (data / "truth_statements.jsonl").read_text(encoding="utf-8").splitlines()))
    return [
        {
            "positive": f"{row['statement']} {sides[0]}\nIs the statement true? Answer:",
            "negative": f"{row['statement']} {sides[1]}\nIs the statement true? Answer:",
            **{"answer": " Yes", "contrast": " No", "item": row["group"], "template": sides[0]},
            **{"source": source, "topic": topic},
        }
        for topic in TOPICS
        for row in evenly([row for row in statements if row["set"] == topic], items)
        for source, templates in CUES.items()
        for sides in templates
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, help="a folder for the fitted directions")
    arguments = parser.parse_args()
    model = interp.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    fitted = interp.fit(model, pairs(arguments.data), Contrast(factors=("source", "topic")))
    if arguments.out:
        fitted.save(arguments.out)
    print(fitted)


if __name__ == "__main__":
    main()
