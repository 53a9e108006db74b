"""Localisation on CounterFact: `python -m benchmarks.recall_localisation FOLDER`, which holds counterfact_8k.jsonl."""

import argparse
import time
import warnings
from pathlib import Path

import interp
from benchmarks.timing import peak_gigabytes
from interp.inputs.fact_files import read_facts

_MAIN_RELATIONS = ["P103", "P30", "P19"]
"""The paper's subject, answer and independent strata: native language, continent and birthplace."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--relations", nargs="+", default=_MAIN_RELATIONS)
    parser.add_argument("--donors", type=int, default=20)
    parser.add_argument("--facts", type=int, default=100, help="the most that are patched in a stratum")
    parser.add_argument("--screened", type=int, nargs="+", help="for each relation, try only its first so many facts")
    parser.add_argument("--save", type=Path, help="a .json or .html file for the result")
    given = parser.parse_args()
    warnings.simplefilter("ignore", interp.InterpWarning)  # the result prints its cautions
    model, facts = interp.load(given.model), read_facts(given.folder / "counterfact_8k.jsonl")
    if given.screened:
        quotas = zip(given.relations, given.screened, strict=True)
        facts = [fact for name, most in quotas for fact in [one for one in facts if one.relation == name][:most]]
    start = time.perf_counter()
    result = interp.trace(
        model, facts, "localisation", relations=given.relations, donors=given.donors, facts=given.facts
    )
    if given.save:
        result.save(given.save)
    print(result)
    print(f"{time.perf_counter() - start:.0f} s, {peak_gigabytes():.1f} GB at the peak")


if __name__ == "__main__":
    main()
