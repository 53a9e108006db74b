"""Signals of IOI circuits: `python -m benchmarks.acc_signals {edits,describe} [--model NAME] [--corpus FILE]`."""

import argparse
from pathlib import Path

import interp
from interp.report import with_interval

WAYS = {
    "local": {},
    "global": {"scope": "global"},
    "source": {"keys": "src"},
}


def circuits(model: interp.Model, count: int) -> tuple[list[interp.Prompt], interp.Result]:
    """Of the first prompts that the model answers correctly."""
    drawn = interp.task(model, "ioi", n=4 * count, seed=1)
    prompts = [p for p, made in zip(drawn, model.predict(drawn), strict=True) if made.answer_rank == 1][:count]
    return prompts, interp.trace(model, prompts, "acc")


def edits(model: interp.Model, count: int, ways: list[str], controls: int, out: Path | None) -> None:
    prompts, traced = circuits(model, count)
    print(f"{len(prompts)} prompts, {sum(len(circuit['firings']) for circuit in traced['circuits'])} firings")
    for way in ways:
        settings = {"unit": "firing", "top": None, "controls": controls, **WAYS[way]}
        result = interp.trace(model, prompts, "signal-edits", circuit=traced, **settings)
        summary = result.found.summary
        print(f"{way}, {len(result['trials'])} firings")
        print(
            *(f"  {key}: {with_interval(getattr(summary, key), '.1%')}" for key in ("beats_mean", "beats_all")),
            sep="\n",
        )
        for name in ("attention", "answer"):
            signal, random = (
                with_interval(getattr(getattr(summary, name), key), "+.3f") for key in ("signal", "control")
            )
            print(f"  {name}: {signal}; random {random}", flush=True)
        if out:
            result.save(out / f"edits-{way}.json")


def describe(model: interp.Model, arguments: argparse.Namespace) -> None:
    prompts, traced = circuits(model, arguments.prompts)
    settings = {key: getattr(arguments, key) for key in ("corpus", "explainer", "top", "examples", "corpus_tokens")}
    result = interp.trace(model, prompts, "signals", circuit=traced, **settings)
    print(result)
    if arguments.out:
        result.save(arguments.out / "signals.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["edits", "describe"])
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--ways", nargs="+", default=list(WAYS), choices=list(WAYS))
    parser.add_argument("--controls", type=int, default=4)
    parser.add_argument("--corpus", type=Path)
    parser.add_argument("--explainer", help="a chat model; by default rules are learnt")
    parser.add_argument("--top", type=int, default=25)
    parser.add_argument("--examples", type=int, default=20)
    parser.add_argument("--corpus-tokens", type=int, default=32768)
    parser.add_argument("--out", type=Path, help="a folder for the results")
    arguments = parser.parse_args()
    model = interp.load(arguments.model, device="cpu")
    if arguments.part == "edits":
        edits(model, arguments.prompts, arguments.ways, arguments.controls, arguments.out)
    else:
        describe(model, arguments)


if __name__ == "__main__":
    main()
