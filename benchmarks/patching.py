"""Sweeps over GPT-2's 144 heads against hook loops: `python -m benchmarks.patching [--memory]`.

A loop's passes all cost the same, so each loop is timed on a few heads and scaled; its results there must equal
ours. Our times are whole sweeps, the two baseline passes and the statistics included.
"""

import argparse
import json
import statistics
from pathlib import Path

import torch

import interp
from benchmarks.patching_loops import NAME_MOVERS, PlainHooks, TransformerLens
from benchmarks.timing import peak_gigabytes, seconds, timed

NAME = "openai-community/gpt2"
GOLDEN = Path(__file__).parents[1] / "tests/analyzers/patching/golden"
SAMPLED = [(0, 1), (5, 5), (7, 9), (8, 6), (9, 9)]
# The loop's method, the heads that it must go through, and our call. Heads above layer 9 cannot reach a query.
SWEEPS = {
    "heads": (144, "activation-patching", {}),
    "to_logits": (144, "path-patching", {}),
    "to_queries": (120, "path-patching", {"receivers": [f"q.{layer}.{head}" for layer, head in NAME_MOVERS]}),
}


def speed(model: interp.Model) -> None:
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(NAME, device="cpu")
    for name, sweeps in (("ioi_B", ["heads"]), ("ioi_A", list(SWEEPS))):
        pairs = json.loads((GOLDEN / f"{name}.json").read_text())["pairs"]
        prompts = [interp.Prompt(p["clean_ids"], p["answer"], p["wrong_answer"], p["corrupt_ids"]) for p in pairs]
        answers = torch.tensor([model.tokenizer(p["answer"] + p["wrong_answer"]).input_ids for p in pairs])
        loops = {
            "TransformerLens": TransformerLens(bridge, pairs, answers),
            "plain hooks": PlainHooks(model.module, pairs, answers, answers_only=False),
            "plain hooks, answers only": PlainHooks(model.module, pairs, answers, answers_only=True),
        }
        for sweep in sweeps:
            count, analyzer, settings = SWEEPS[sweep]
            times = []
            for onednn in (False, True):
                torch.backends.mkldnn.enabled = onednn
                took, result = timed(interp.trace, model, prompts, analyzer, **settings)
                times.append(took)
            print(f"{name} {sweep}: {times[1]:.1f} s ({times[0]:.1f} s without oneDNN)")
            for label, loop in loops.items():
                runs = [timed(getattr(loop, sweep), *head) for head in SAMPLED]
                gap = max(abs(value - result["values"][i][h]) for (_, value), (i, h) in zip(runs, SAMPLED, strict=True))
                total = statistics.median(took for took, _ in runs) * count
                print(f"  {label}: {total:.0f} s, {total / times[1]:.1f}x ({total / times[0]:.1f}x), within {gap:.0e}")


def memory(model: interp.Model) -> None:
    prompts = interp.task(model, "ioi", n=160)
    took = seconds(lambda: interp.trace(model, prompts, "activation-patching"))
    print(f"160 pairs, every head: {took:.0f} s, peak {peak_gigabytes():.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true", help="measure peak memory at 160 pairs instead")
    run = memory if parser.parse_args().memory else speed
    torch.set_grad_enabled(False)
    model = interp.load(NAME, device="cpu")
    model.check()
    print(f"{NAME}, {torch.get_num_threads()} threads")
    run(model)


if __name__ == "__main__":
    main()
