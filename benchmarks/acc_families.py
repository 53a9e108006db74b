"""Circuits of many IOI prompts: `python -m benchmarks.acc_families {trace,study,languages} FOLDER [--model NAME]`.

`trace` times the first 208 prompts that the model answers correctly, and saves their circuits for `study`.
"""

import argparse
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from scipy.stats import hypergeom
from sklearn.metrics import adjusted_rand_score

import interp
from benchmarks.circuits import WANG
from benchmarks.timing import peak_gigabytes, timed
from interp.analyzers.acc.families.clusters import grow_tree


def correct_prompts(model: interp.Model, count: int) -> list[interp.Prompt]:
    drawn = interp.task(model, "ioi", n=3 * count, seed=2)
    made = (one for start in range(0, len(drawn), 50) for one in model.predict(drawn[start : start + 50]))
    kept = list(islice((index for index, one in enumerate(made) if one.answer_rank == 1), count))
    print(f"{len(kept)} of the first {kept[-1] + 1} prompts are answered correctly")
    return [drawn[index] for index in kept]


def trace(model: interp.Model, folder: Path, count: int) -> None:
    prompts = correct_prompts(model, count)
    rows = [torch.tensor([prompt.ids]) for prompt in model.tokenize(prompts)]

    @torch.no_grad()
    def passes(rows: list[torch.Tensor]) -> None:
        for ids in rows:
            model.module(ids)

    before = timed(passes, rows[::2])[0]
    took, result = timed(interp.trace, model, prompts)  # the first trace, so the SVDs are part of it
    plain = before + timed(passes, rows[1::2])[0]
    result.save(folder / "ioi.json")
    edges = np.mean([len(circuit["edges"]) for circuit in result["circuits"]])
    print(f"{len(prompts)} circuits of {edges:.0f} edges on average, on {torch.get_num_threads()} thread(s)")
    print(f"traced in {took:.1f} s; a forward pass of each takes {plain:.1f} s: {took / plain:.2f}x")
    print(f"peak {peak_gigabytes():.2f} GB")


def study(model: interp.Model, folder: Path) -> None:
    circuits = interp.open(folder / "ioi.json")
    fields = ("text", "answer", "contrast", "spans")
    prompts = [interp.Prompt(**{key: prompt[key] for key in fields}) for prompt in circuits.prompts]
    result = report(interp.trace(model, prompts, "circuit-families", circuit=circuits), folder / "families")
    for grain, found in result["grains"].items():
        clusters = grow_tree(result.distances(grain), 2).clusters
        index = adjusted_rand_score(clusters, [result["labels"][prompt] for prompt in result["counted"]])
        print(f"{grain}: {found['main']} clusters; with clusters=2 the ARI is {index:.2f}")
    shares = np.array(result["head_shares"])
    wang = np.zeros_like(shares, dtype=bool)
    for head in " ".join(WANG.values()).split():
        wang[tuple(map(int, head.split(".")))] = True
    print(f"Wang et al.'s {wang.sum()} heads; a circuit has {shares[wang].sum():.1f} of them among {shares.sum():.1f}")
    for least in (1 / len(result["counted"]), 0.05, 0.25, 0.5):
        found = shares >= least
        hits, chance = (found & wang).sum(), hypergeom(wang.size, wang.sum(), found.sum())
        print(
            f"in {least:.1%} of the circuits or more: {found.sum()} heads, {hits} of Wang et al.'s; random heads would "
            f"give {chance.mean():.1f} (p = {chance.sf(hits - 1):.1g})"
        )
    print("shares:", {f"{layer}.{head}": round(float(shares[layer, head]), 3) for layer, head in np.argwhere(wang)})


def languages(model: interp.Model, folder: Path, count: int, correct: str) -> None:
    prompts = interp.task(model, "ioi-languages", n=count)
    result = interp.trace(model, prompts, "circuit-families", labels="language", correct=correct)
    report(result, folder / "languages")


def report(result: interp.Result, stem: Path) -> interp.Result:
    print(result)
    for suffix in (".json", ".html"):
        result.save(stem.with_suffix(suffix))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["trace", "study", "languages"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--prompts", type=int, default=208, help="a few have no circuit, and 200 should be left")
    parser.add_argument("--correct", default="top", choices=["top", "contrast"])
    arguments = parser.parse_args()
    model = interp.load(arguments.model, device="cpu")
    if arguments.part == "trace":
        trace(model, arguments.folder, arguments.prompts)
    elif arguments.part == "study":
        study(model, arguments.folder)
    else:
        languages(model, arguments.folder, arguments.prompts, arguments.correct)


if __name__ == "__main__":
    main()
