"""Dividing many prompts among calls of `generate`, each of which can be a resumable step."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from interp.analyzers.base.resuming import resumable_call
from interp.engine import Model, Tokenized
from interp.progress import progress_bar

Row = TypeVar("Row")
_ON_A_CPU, _ON_AN_ACCELERATOR = 32, 512
_REPEATED = 4
"""A batch of repeated prompts, which share their cache, may be so many times as large."""


def generation_batches(model: Model, prompts: Sequence[Tokenized]) -> list[list[int]]:
    """Indexes of prompts, the longest first. Repeats of a prompt stay in one call, which samples each differently."""
    repeats: dict[tuple[int, ...], list[int]] = {}
    for index, prompt in enumerate(prompts):
        repeats.setdefault(tuple(prompt.ids), []).append(index)
    size = _ON_A_CPU if model.device.type == "cpu" else _ON_AN_ACCELERATOR
    batches: list[list[int]] = []
    for ids in sorted(repeats, key=len, reverse=True):
        if not batches or len(batches[-1]) >= size * min(len(repeats[ids]), _REPEATED):
            batches.append([])
        batches[-1] += repeats[ids]
    return [sorted(batch) for batch in batches]


def generate_in_steps(
    model: Model, prompts: Sequence[Tokenized], max_new_tokens: int | Sequence[int], **sampling: Any
) -> list[tuple[list[int], bool]]:
    """Each prompt's new tokens, and whether a stop token ended them."""
    limits = [max_new_tokens] * len(prompts) if isinstance(max_new_tokens, int) else max_new_tokens
    limit_of = {id(prompt): limit for prompt, limit in zip(prompts, limits, strict=True)}

    def generated(batch: list[Tokenized]) -> list[tuple[list[int], bool]]:
        out = model.generate(batch, max_new_tokens=[limit_of[id(prompt)] for prompt in batch], **sampling)
        return list(zip(out.token_ids, out.stopped, strict=True))

    return in_generation_steps(generated, model, prompts)


def in_generation_steps(
    generated: Callable[[list[Tokenized]], list[Row]], model: Model, prompts: Sequence[Tokenized]
) -> list[Row]:
    """What `generated` gives for each prompt, with a call and a step for each batch."""
    batches = generation_batches(model, prompts)
    found: dict[int, Row] = {}
    with progress_bar(len(prompts) if batches[1:] else 1, "generate", "prompt") as bar:
        for rows in batches:
            found.update(zip(rows, resumable_call(generated, [prompts[row] for row in rows]), strict=True))
            bar.update(len(rows))
    return [found[row] for row in range(len(prompts))]
