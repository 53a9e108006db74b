"""Continues beginnings of replies, and counts the outcomes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from interp.analyzers.base.generation_batches import generate_in_steps
from interp.analyzers.probes.data.examples import Example, verdict
from interp.analyzers.probes.data.transcripts import Transcriber
from interp.engine import Model, OneDNNMatmul, Prompt, Tokenized
from interp.errors import InterpError
from interp.stats import Ints


@dataclass(frozen=True)
class Prefix:
    """A prompt, and the tokens that its reply is made to begin with."""

    trace: Example
    ids: list[int]

    @property
    def reply_tokens(self) -> int:
        return max(len(self.ids) - len(self.trace.spans.prompt), 0)


@dataclass(frozen=True)
class Resampler:
    model: Model
    reader: Transcriber
    outcome: Callable[..., Any]
    max_new_tokens: int
    """For a whole reply, its prefix included."""
    sampling: Mapping[str, Any]

    def continued(self, prefixes: Sequence[Prefix], seed: int) -> list[Example]:
        if not prefixes:
            return []
        fed = [Tokenized(Prompt(one.ids), one.ids, None, {}, one.reply_tokens) for one in prefixes]
        limits = [max(self.max_new_tokens - one.reply_tokens, 1) for one in prefixes]
        with OneDNNMatmul(self.model.device):
            out = generate_in_steps(self.model, fed, limits, seed=seed, **self.sampling)
        return [
            self.reader.example(
                [*one.ids, *ids],
                len(one.trace.spans.prompt),
                one.trace.reply.prompt,
                one.trace.index,
                row=one.trace.reply.row,
                finished=stopped,
            )
            for one, (ids, stopped) in zip(prefixes, out, strict=True)
        ]

    def counts(self, prefixes: Sequence[Prefix], samples: int, seed: int) -> tuple[Ints, Ints]:
        """For each prefix, how many continuations have the outcome, and how many were judged."""
        continuations = self.continued([one for one in prefixes for _ in range(samples)], seed)
        found = np.array([verdict(self.outcome, "label", one) for one in continuations], dtype=float)
        found = found.reshape(len(prefixes), samples)
        return (found == 1).sum(1), np.isfinite(found).sum(1)

    def require_judged(self, judged: Ints) -> None:
        if judged.max() < 2:
            raise InterpError(
                "`label` left out nearly every continuation. If they were cut off, raise `max_new_tokens` from "
                f"{self.max_new_tokens}."
            )
