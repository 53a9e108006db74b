"""Choosing the next token, so that a prompt's sample does not depend on what it is batched with."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.engine.prompts.tokenization import Tokenized
from interp.engine.runtime.transfers import upload, widest
from interp.errors import InterpError


@dataclass(frozen=True)
class Sampler:
    """Chooses next tokens: greedily without a temperature. The checkpoint's sampling defaults are never applied."""

    temperature: float | None
    top_k: int | None
    top_p: float | None

    def __post_init__(self) -> None:
        if self.temperature is not None and not (isinstance(self.temperature, Real) and self.temperature >= 0):
            raise InterpError(f"`temperature` is positive (or 0 for greedy), not {self.temperature!r}.")
        if self.top_k is not None and not (isinstance(self.top_k, Integral) and self.top_k >= 1):
            raise InterpError(f"`top_k` is a positive whole number, not {self.top_k}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InterpError(f"`top_p` is above 0 and at most 1, not {self.top_p}.")
        if not self.temperature and (self.top_k or self.top_p):
            raise InterpError("`top_k` and `top_p` have no effect on greedy decoding: give a `temperature`.")

    def choose(self, logits: Float[Tensor, "batch vocab"], draws: Float[Tensor, "batch"]) -> Int[Tensor, "batch"]:
        """The next tokens, on the host. Reading them is the only wait for the device."""
        broken = logits.isnan().any(-1)
        chosen = self._sample(logits, draws) if self.temperature else logits.argmax(-1)
        chosen = chosen.masked_fill(broken.to(chosen.device), -1).cpu()
        if (chosen < 0).any():
            raise InterpError("The model's logits are NaN. Is an edit too strong, or the precision too low?")
        return chosen

    def _sample(self, logits: Float[Tensor, "batch vocab"], draws: Float[Tensor, "batch"]) -> Int[Tensor, "batch"]:
        """Inverts each row's distribution at its uniform draw."""
        from transformers import TopKLogitsWarper, TopPLogitsWarper

        logits = logits.float() / (self.temperature or 1)
        if self.top_k is not None:
            logits = TopKLogitsWarper(self.top_k)(None, logits)
        if self.top_p is not None:
            logits = TopPLogitsWarper(self.top_p)(None, logits)
        cumulative = widest(logits.softmax(-1)).cumsum(-1)
        drawn = upload(draws, cumulative.device)[:, None] * cumulative[:, -1:]
        return torch.searchsorted(cumulative, drawn, right=True)[:, 0]


def uniform_draws(prompts: Sequence[Tokenized], steps: int, seed: int) -> Float[Tensor, "prompt step"]:
    """One stream for each prompt, from the seed and its tokens. Repeats of a prompt get further streams."""
    if not isinstance(seed, Integral) or seed < 0:
        raise InterpError(f"`seed` is a whole number, 0 or more, not {seed!r}.")
    repeats: Counter[tuple[int, ...]] = Counter()
    streams = []
    for ids in (tuple(prompt.ids) for prompt in prompts):
        streams.append(np.random.default_rng([seed, repeats[ids], len(ids), *ids]).random(steps))
        repeats[ids] += 1
    return torch.from_numpy(np.stack(streams))
