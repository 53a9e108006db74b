"""Computes a fitted probe's trajectory over the tokens that it reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float
from numpy.typing import NDArray
from torch import Tensor

from interp.analyzers.probes.data.examples import Example
from interp.analyzers.probes.data.spans import Spans
from interp.analyzers.probes.data.states import Block
from interp.analyzers.probes.probe.readouts import Pooled, Readout

Series = NDArray[np.float64]


@dataclass(frozen=True)
class TrajectoryScorer:
    """A fitted readout with its sites and the rule for which tokens it reads."""

    readout: Readout
    sites: Sequence[str]
    skip: int
    skip_prompt: bool
    prior: float
    """The share of positive training examples: the probability until a token has been read."""

    def first_read(self, prompt_length: int) -> int:
        return max(self.skip, prompt_length if self.skip_prompt else 0)

    def step(
        self, states: Float[Tensor, "batch token site d"], read: Bool[Tensor, "batch token"], before: Pooled | None
    ) -> tuple[Float[Tensor, "batch token"], Pooled]:
        return self.readout.follow(states, read, self.prior, before)

    def trajectory(self, example: Example, states: Block) -> Series:
        """From the states of the example's tokens, starting with its first."""
        read = torch.arange(len(states)) >= self.first_read(len(example.spans.prompt))
        return self.step(states[None], read[None], None)[0][0].numpy()


def series(trajectory: Sequence[float] | Series, spans: Spans, first_read: int) -> tuple[Series, Series]:
    """`q` and `c`: the trajectory over the prompt's tokens that were read, and over the reasoning."""
    values = np.asarray(trajectory, dtype=np.float64)
    return values[first_read : spans.prompt.stop], values[spans.reasoning.start : spans.reasoning.stop]
