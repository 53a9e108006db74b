"""GSS on the licences that GPT-2 knows by heart: `python -m benchmarks.gss DATA LICENCES --setting A --out a/`.

DATA holds `licence_passages.jsonl` and the WikiText-2 slices. LICENCES is a copy of Debian's `common-licenses`.
"""

import argparse
import json
import random
import time
from pathlib import Path

import interp
from interp.analyzers.steering.gss import GSS
from interp.analyzers.steering.passages import Passage, evenly
from interp.analyzers.steering.scoring import score_plainly

SPLITS = {
    **dict.fromkeys(("MIT", "BSD-3-Clause-UC"), "fit"),
    "Apache-2.0-notice": "validation",
    **dict.fromkeys(("GPL-2.0-notice", "GPL-3.0-notice", "LGPL-2.1-notice"), "test"),
}
SETTINGS = {
    # A strength does not carry over between backgrounds, so validation chooses it for this one.
    "A": {"sites": "resid_post.8", "ranks": 4, "strengths": (2.0, 2.4, 2.8, 3.2, 3.6, 4.0)},
    "B": {"sites": "resid_post.8", "ranks": 1, "strengths": 0.5},
    "search": {},
}


def spread_windows(model: interp.Model, files: list[Path], count: int, length: int = 64) -> list[list[int]]:
    """Windows that do not overlap, evenly spaced over the files, whose white space is collapsed."""
    bodies = (file.read_text(encoding="utf-8").partition("END OF TERMS AND CONDITIONS")[0] for file in files)
    ids = model.vocabulary.encode(" ".join(" ".join(bodies).split()))
    return evenly([ids[first : first + length] for first in range(0, len(ids) - length + 1, length)], count)


def rows(windows: list[list[int]], genre: str, split: str) -> list[dict]:
    shuffled = random.Random(0).sample(windows, len(windows))
    return [{"text": window, "genre": genre, "split": split} for window in shuffled]


def background(model: interp.Model, data: Path, licences: Path, mixed: bool) -> list[dict]:
    def legal(count: int, *names: str) -> list[list[int]]:
        return spread_windows(model, [licences / name for name in names], count)

    candidates = legal(28, "CC0-1.0", "GPL-3", "LGPL-3")
    scores = score_plainly(model, [Passage(tuple(window), 32) for window in candidates])
    unknown = [one for one, accuracy in zip(candidates, scores.mean(scores.correct), strict=True) if accuracy < 0.75]
    return [
        *rows(spread_windows(model, [data / "wikitext2_valid_slice.txt"], 78), "WikiText", "fit"),
        *rows(legal(78, "GFDL-1.3", "MPL-1.1") if mixed else [], "legal", "fit"),
        *rows(legal(12, "Artistic", "MPL-2.0"), "legal", "validation"),
        *rows(spread_windows(model, [data / "wikitext2_test_slice.txt"], 24), "WikiText", "test"),
        *rows(evenly(unknown, 24), "legal", "test"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("licences", type=Path)
    parser.add_argument("--setting", choices=SETTINGS, default="search")
    parser.add_argument("--out", type=Path, help="a folder for the fitted steer")
    arguments = parser.parse_args()

    model = interp.load("openai-community/gpt2", device="cpu")
    passages = map(json.loads, (arguments.data / "licence_passages.jsonl").read_text(encoding="utf-8").splitlines())
    texts = [{**row, "group": row["family"], "split": SPLITS[row["name"]]} for row in passages if row["name"] in SPLITS]
    clean = background(model, arguments.data, arguments.licences, mixed=arguments.setting != "B")
    start = time.process_time()
    steer = interp.fit(
        model, texts, GSS(background=clean, stride=8, background_tokens=3276, **SETTINGS[arguments.setting])
    )
    seconds = time.process_time() - start
    if arguments.out:
        steer.save(arguments.out)
    print(steer, f"\nAudit, fit, validation and test took {seconds:.0f} s of processor time.")


if __name__ == "__main__":
    main()
