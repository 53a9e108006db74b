"""Circuits of IOI in GPT-2 small against the published figures: `python -m benchmarks.circuits [PART ...]`."""

import argparse
import time
from pathlib import Path

import torch

import interp
from benchmarks.timing import peak_gigabytes

# Wang et al. 2022 (arXiv 2211.00593): each class of heads, at the position where it acts.
WANG = {
    "END": "9.9 9.6 10.0 10.7 11.10 9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9 7.3 7.9 8.6 8.10",
    "S2": "5.5 6.9 5.8 5.9 0.1 3.0 0.10",
    "S1+1": "2.2 4.11",
}
# Steps, and the CPR and CMD of Mueller et al. 2025 (arXiv 2504.13151) as later reports quote them.
RANKINGS = {"eap-ig": (5, 1.85, 0.03), "eap": (1, 1.20, 0.03)}


def wang(model: interp.Model, count: int, controls: int) -> interp.Result:
    heads = [f"{head}@{span}" for span, names in WANG.items() for head in names.split()]
    prompts = interp.task(model, "ioi", n=count, seed=1, corruption="abc")
    result = interp.trace(model, prompts, "faithfulness", circuit=heads, replacement="mean", controls=controls)
    print(result)
    print(f"Prompts in each mean: {result['templates']}")
    print(f"Wang et al.'s circuit: {result['ratio']['value']:.1%} of the logit difference (published: 87%)")
    return result


def ranking(model: interp.Model, part: str, count: int, controls: int) -> list[interp.Result]:
    """With the benchmark's corruption: the second mention of the subject becomes the indirect object."""
    steps, cpr, cmd = RANKINGS[part]
    prompts = interp.task(model, "ioi", n=2 * count, seed=0, corruption="flip")
    start = time.perf_counter()
    found = interp.trace(model, prompts[:count], "eap", steps=steps)
    print(found, f"eap: {time.perf_counter() - start:.0f} s", sep="\n", flush=True)
    result = interp.trace(model, prompts[count:], "faithfulness", circuit=found, controls=controls)
    print(result)
    print(f"{part}: CPR {result['cpr']['value']:.2f} (published: {cpr:.2f}; random 0.25)")
    print(f"{part}: CMD {result['cmd']['value']:.3f} (published: {cmd:.2f}; random 0.75)")
    return [found, result]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"wang, {', '.join(RANKINGS)}; by default all")
    parser.add_argument("--prompts", type=int, help="by default 200 for wang, else 64 to rank and 64 held out")
    parser.add_argument("--controls", type=int, default=5, help="random circuits, or random rankings")
    parser.add_argument("--out", type=Path, help="a folder for the results")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {"wang", *RANKINGS}:
        parser.error(f"there is no part {min(unknown)!r}")
    model = interp.load("openai-community/gpt2", device="cpu")
    for part in arguments.parts or ["wang", *RANKINGS]:
        start = time.perf_counter()
        if part == "wang":
            results = [wang(model, arguments.prompts or 200, arguments.controls)]
        else:
            results = ranking(model, part, arguments.prompts or 64, arguments.controls)
        took = time.perf_counter() - start
        print(f"{part}: {took:.0f} s on {torch.get_num_threads()} thread(s), peak {peak_gigabytes():.2f} GB\n")
        for result in results if arguments.out else ():
            result.save(arguments.out / f"{part}.{result.analyzer}.json")


if __name__ == "__main__":
    main()
