"""DIAL against FiLM on distilgpt2, between an archaic and a modern Bible: `python -m benchmarks.dial DATA --out dial/`.

DATA holds `verses-10-translations.jsonl.gz` and the WikiText-2 slices.
"""

import argparse
import gzip
import json
import re
import time
from pathlib import Path

import interp
from benchmarks.gss import rows, spread_windows
from interp.analyzers.steering.dial import DIAL
from interp.analyzers.steering.passages import evenly

SPLITS = {"Matthew": "fit", "Mark": "fit", "Luke": "fit", "Acts": "test"}
ARCHAIC = re.compile(r"\b(unto|thee|thou|thy|ye|hath|saith|shalt)\b", re.IGNORECASE)


def verse_pairs(model: interp.Model, data: Path) -> list[dict]:
    pairs = []
    with gzip.open(data / "verses-10-translations.jsonl.gz", "rt", encoding="utf-8") as lines:
        for verse in map(json.loads, lines):
            old, new = (verse["en"][name].replace('"', "").strip() for name in ("ASV", "BSB"))
            if verse["book"] in SPLITS and max(len(model.vocabulary.encode(text)) for text in (old, new)) <= 20:
                pairs.append({"positive": old, "negative": new, "split": SPLITS[verse["book"]]})
    # Acts quotes one verse as Luke does. It is not among the 40 that are tested, and a split may not hold it twice.
    tested = evenly([pair for pair in pairs if pair["split"] == "test"], 40)
    return [*(pair for pair in pairs if pair["split"] != "test"), *tested]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-film", action="store_true")
    parser.add_argument("--out", type=Path, help="a folder for the fitted adapter")
    arguments = parser.parse_args()

    model = interp.load("distilbert/distilgpt2", device="cpu")
    neutral = [
        *rows(spread_windows(model, [arguments.data / "wikitext2_valid_slice.txt"], 60, 24), "WikiText", "fit"),
        *rows(spread_windows(model, [arguments.data / "wikitext2_test_slice.txt"], 12, 24), "WikiText", "test"),
    ]
    film_rate = None if arguments.no_film else 0.05
    settings = DIAL(site="resid_post.4", scale=32, background=neutral, film_rate=film_rate, seed=arguments.seed)
    start = time.process_time()
    dial = interp.fit(model, verse_pairs(model, arguments.data), settings)
    seconds = time.process_time() - start
    if arguments.out:
        dial.save(arguments.out)
    print(dial, f"\nTraining and test took {seconds:.0f} s of processor time.", flush=True)

    controls, count = (-2, 0, 2), 12
    with model.edit(dial.with_control([control for control in controls for _ in range(count)])):
        starts = [[model.tokenizer.bos_token_id]] * (count * len(controls))
        texts = model.generate(starts, max_new_tokens=24, temperature=1.0, seed=0).text
    for index, control in enumerate(controls):
        own = texts[index * count : (index + 1) * count]
        archaic = sum(bool(ARCHAIC.search(text)) for text in own)
        print(f"c = {control}: archaic words in {archaic} of {count} samples. The first: {own[0]!r}")


if __name__ == "__main__":
    main()
