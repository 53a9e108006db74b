"""Probes on real data and held-out groups: `python -m benchmarks.probes DATA WORK PART`.

DATA holds truth_statements.jsonl, banking77.jsonl.gz and verses-10-translations.jsonl.gz. Activations are kept in
WORK, with a page for each part.
"""

import argparse
import gzip
import json
from collections.abc import Sequence
from pathlib import Path
from random import Random
from statistics import mean
from typing import Any

import interp
from interp.analyzers.probes import Reply
from interp.stats.splits import split_groups

MODEL, OTHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
LAYERS = (14, 19, 24)
SITES = [f"resid_post.{layer}" for layer in LAYERS]
POOLS, SEEDS = ("max", "mean", "last"), range(3)
Rows = list[dict[str, Any]]


def read(path: Path) -> Rows:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def cities(data: Path) -> Rows:
    return [row for row in read(data / "truth_statements.jsonl") if row["set"] in ("cities", "neg_cities")]


def queries(data: Path) -> Rows:
    """Banking77 in a fixed random order, each wording once."""
    rows = {" ".join(row["text"].casefold().split()): row for row in read(data / "banking77.jsonl.gz")}
    return [{"text": row["text"], "label": row["label"]} for row in Random(0).sample(list(rows.values()), len(rows))]


def intents(rows: Rows, *words: str) -> list[str]:
    return sorted({row["label"] for row in rows if any(word in row["label"] for word in words)})


def stored(rows: Rows, folder: Path, sites: Sequence[str] = SITES, **options: Any) -> interp.Store:
    return interp.capture(MODEL, rows, list(sites), out=folder, **options)


def report(name: str, probes: Sequence[interp.Artifact], work: Path) -> None:
    """The mean over seeds, and their range."""

    def spread(values: Sequence[float]) -> str:
        return f"{mean(values):.3f} ({min(values):.3f} to {max(values):.3f})"

    figures = {"AUROC": [probe["auroc"]["value"] for probe in probes]}
    for control in probes[0]["controls"]:
        figures[control] = [probe["controls"][control]["auroc"]["value"] for probe in probes]
    figures["gain over tfidf"] = [probe["controls"]["tfidf"]["gain"]["value"] for probe in probes]
    sites = [probe["site"] for probe in probes if "site" in probe.metrics]
    print(f"{name}: {', '.join(f'{key} {spread(values)}' for key, values in figures.items())}", *sites, flush=True)
    (work / f"{name.replace(' ', '-')}.html").write_text(probes[0].to_html(), encoding="utf-8")


def city_states(data: Path, work: Path) -> interp.Store:
    """Every layer, and for each seed a column that splits the cities."""
    rows = cities(data)
    for seed in SEEDS:
        parts = split_groups([row["group"] for row in rows], (0.6, 0.15, 0.25), seed)
        for row, part in zip(rows, parts, strict=True):
            row[f"part_by_seed_{seed}"] = ("train", "validation", "test")[part]
    return stored(rows, work / "cities", ["resid_post.*"], shard_tokens=4096)


def by_seed(store: interp.Store, **settings: Any) -> list[interp.Artifact]:
    """One permutation for each seed, so that the control is a mean of three."""
    return [interp.fit(None, store, "probe", seed=seed, permutations=1, **settings) for seed in SEEDS]


def truth(data: Path, work: Path) -> None:
    store = city_states(data, work)
    for pool in POOLS:
        report(f"truth {pool}", by_seed(store, layers=LAYERS, pool=pool), work)


def negation(data: Path, work: Path) -> None:
    """Trained on some cities' statements, and tested on the negations of the others'."""

    def label(reply: Reply) -> bool | None:
        return reply.row["label"] if (reply.row["set"] == "neg_cities") == (reply.row["split"] == "test") else None

    store, settings = city_states(data, work), {"layers": LAYERS, "label": label, "permutations": 1}
    splits = {seed: {"split": f"part_by_seed_{seed}"} for seed in SEEDS}
    probes = [interp.fit(None, store, "probe", columns=splits[seed], seed=seed, **settings) for seed in SEEDS]
    report("negation", probes, work)


def banking(data: Path, work: Path) -> None:
    rows = queries(data)
    top_up = intents(rows, "top_up", "topping_up")
    sides = [[row for row in rows if (row["label"] in top_up) == side][:300] for side in (True, False)]
    store = stored([*sides[0], *sides[1]], work / "top-up")
    for pool in POOLS:
        report(f"banking {pool}", by_seed(store, pool=pool, positive=top_up), work)


def sweep(data: Path, work: Path) -> None:
    report("linear sweep", [interp.fit(None, city_states(data, work), "probe", kind="linear")], work)


def stable(data: Path, work: Path) -> None:
    store = city_states(data, work)
    for degree in (1, 2):
        report(f"stable degree {degree}", by_seed(store, kind="stable", layers=LAYERS[1], degree=degree), work)


def transfer(data: Path, work: Path) -> None:
    """A bank of four topics, fitted on 500 queries and moved to GPT-2 on 500 others."""
    rows = queries(data)
    first, second = rows[:500], rows[500:1000]
    topics = (("top_up", "topping_up"), ("card",), ("transfer",), ("exchange",))
    store, settings = stored(first, work / "topics", SITES[1:2]), {"kind": "linear", "pool": "mean"}
    bank = [interp.fit(None, store, "probe", positive=intents(first, *words), **settings) for words in topics]
    moved = interp.fit(OTHER, second, "probe-transfer", probe=bank[0], bank=bank, positive=intents(second, *topics[0]))
    (work / "transfer.html").write_text(moved.to_html(), encoding="utf-8")
    print(moved, moved["by_pairs"], sep="\n")


def profiles(data: Path, work: Path) -> None:
    """Which of two translations a verse is from: Young's literal one, or that in Basic English."""
    verses = Random(0).sample(read(data / "verses-10-translations.jsonl.gz"), 50)
    rows = [
        {
            "text": verse["en"][version],
            "label": version,
            "group": f"{verse['book']} {verse['chapter']}",
            "book": verse["book"],
        }
        for verse in verses
        for version in ("YLT", "BBE")
    ]
    fitted = interp.fit(MODEL, rows, "attention-profile", positive="YLT", against="book", steps=12)
    (work / "profiles.html").write_text(fitted.to_html(), encoding="utf-8")
    print(fitted)


def main() -> None:
    parts = {part.__name__: part for part in (truth, negation, banking, sweep, stable, transfer, profiles)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    for name in given.parts:
        parts[name](given.data, given.work)


if __name__ == "__main__":
    main()
