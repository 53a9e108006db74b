"""How much faster a whole model reads a long prompt and decodes with DashAttention, in transformers' own `generate`.

    python -m benchmarks.dash_generation DATA [--tokens 8000] [--sparsity 0.75] [--rounds 3]

DATA is a folder with wikitext2_test_slice.txt. Two controls stand beside the dense model: dense attention on the
preallocated cache that DashAttention brings, and no attention at all, which is the limit for any kernel.
"""

import argparse
import copy
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from interp_kernels import SummaryCache
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import interp
from benchmarks.dash_attention import windows
from benchmarks.timing import counting_syncs
from interp.analyzers.dash_attention import DashAttention, calibrate
from interp.engine import CachedAttend

_UNTIMED = 3  # steps, in which a cache that was copied is taken over and kernels are built


@dataclass(frozen=True, eq=False, repr=False)
class Control(CachedAttend):
    """Attention to every key of unpadded prompts, or to none."""

    attends: bool

    def new_cache(self) -> SummaryCache:
        return SummaryCache()

    def append(self, cache: SummaryCache, query: Tensor, key: Tensor, value: Tensor, *more: Any) -> Tensor:
        return self.attend(query, *cache.append(key, value), *more)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, *_: Any) -> Tensor:
        if not self.attends:
            out = query
        elif query.shape[2] > 1:
            out = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
        else:  # with the group as the query axis, each key is read once
            folded = query.reshape(len(query), key.shape[1], -1, query.shape[3])
            out = scaled_dot_product_attention(folded, key, value, scale=scale).reshape(query.shape)
        return out.transpose(1, 2).contiguous()


def contestants(**sparse: DashAttention) -> dict[str, list[Any]]:
    """The edits of each."""
    controls = {"dense, preallocated": [Control("z.*", True)], "no attention": [Control("z.*", False)]}
    return {"dense": [], **controls, **{name: [edit] for name, edit in sparse.items()}}


@torch.no_grad()
def speeds(
    model: interp.Model, ids: Sequence[int], edits: Mapping[str, list[Any]], batches: Sequence[int], steps: int
) -> dict[str, dict[str, float]]:
    """For each contestant: seconds for the prompt, and milliseconds and waits for the device in a decode step."""
    prompt, figures = torch.tensor([ids], device=model.device), {}

    def now() -> float:
        float(prompt[0, 0])  # waits for the device
        return time.perf_counter()

    for name, own in edits.items():
        with model.edit(own):
            start = now()
            filled = model.module(prompt[:, :-1], logits_to_keep=1).past_key_values
            figures[name] = {"prefill, s": now() - start}
            for batch in batches:
                cache, marks = copy.deepcopy(filled), []
                cache.batch_repeat_interleave(batch)
                with counting_syncs(model.device) as syncs:

                    def mark(_: Tensor, scores: Tensor, marks: list = marks, syncs: list = syncs) -> Tensor:
                        marks.append((time.perf_counter(), len(syncs)))
                        return scores

                    model.module.generate(
                        prompt.expand(batch, -1),
                        attention_mask=torch.ones_like(prompt).expand(batch, -1),
                        past_key_values=cache,
                        max_new_tokens=_UNTIMED + steps + 1,
                        do_sample=False,
                        eos_token_id=None,
                        logits_processor=[mark],
                    )
                times, waits = torch.tensor(marks[_UNTIMED:], dtype=torch.float64).diff(dim=0).median(0).values.tolist()
                figures[name] |= {f"batch {batch}, ms a step": 1e3 * times, f"batch {batch}, syncs a step": waits}
                del cache
            del filled
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--sparsity", type=float, default=0.75)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    model = interp.load(options.model)
    (ids,) = windows(model, options.data / "wikitext2_test_slice.txt", options.tokens, 1)
    edits, rounds = contestants(DashAttention=calibrate(model, [ids], options.sparsity)), defaultdict(list)
    for _ in range(options.rounds):
        for name, figures in speeds(model, ids, edits, [1], 48).items():
            rounds[name].append((figures["prefill, s"], figures["batch 1, ms a step"]))
    for name, own in rounds.items():
        prefill, step = (statistics.median(times) for times in zip(*own, strict=True))
        gains = [[f"{a[part] / b[part]:.2f}" for a, b in zip(rounds["dense"], own, strict=True)] for part in (0, 1)]
        print(
            f"{name}: prefill {prefill:.1f} s ({', '.join(gains[0])}x), {step:.1f} ms a token ({', '.join(gains[1])}x)"
        )


if __name__ == "__main__":
    main()
