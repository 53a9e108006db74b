"""Splits the final logit difference among the components that wrote to the last position."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.attribution.view import AttributionResult
from interp.analyzers.predictions import record_prediction
from interp.analyzers.settings import checked
from interp.analyzers.spreading import Spread
from interp.engine import Answers, Component, Model, Prompt, Tokenized, Unembedding, capped, tolerance
from interp.errors import InterpError
from interp.progress import progress_bar
from interp.stats import mean_interval, percentile_interval

_PROMPTS_AT_ONCE = 64
_CONTROL_DRAWS = 200


@checked
@dataclass(frozen=True, kw_only=True)
class Attribution:
    """Direct logit attribution: what each head and MLP adds to the answer's logit, relative to the contrast."""

    fold_value_biases: bool = True
    """Count the constant part of each head's output with `attn_bias`, as ACC++ and TransformerLens do."""
    seed: int = 0

    name: ClassVar[str] = "attribution"
    result_type: ClassVar[type] = AttributionResult

    def run(self, model: Model, prompts: Sequence[Prompt], spread: Spread = map) -> AttributionResult:
        tokenized = model.tokenize(prompts)
        answers = [model.answers(prompt) for prompt in tokenized]
        unembedding, random = model.weights.unembedding(), np.random.default_rng(self.seed % 2**64)
        drawn = (random.integers(unembedding.vocab_size, size=2 * _CONTROL_DRAWS).tolist() for _ in tokenized)
        cases = zip(tokenized, answers, drawn, strict=True)
        chunks = iter(lambda: list(islice(cases, _PROMPTS_AT_ONCE)), [])
        found = []
        with progress_bar(len(tokenized), "attribution", "prompt") as bar:
            for chunk in spread(lambda chunk: self._chunk(model, unembedding, chunk), chunks):
                found += chunk
                bar.update(len(chunk))
        components, predictions, values, totals, controls = map(list, zip(*found, strict=True))

        by_prompt = torch.stack(values).numpy()
        findings: dict[str, Any] = {
            "components": [
                *components[0],
                *[Component("soft_cap")] * (unembedding.cap is not None),
                Component("unembed_bias"),
            ],
            "values": by_prompt,
            "totals": totals,
            "mean": by_prompt.mean(0),
            "interval": mean_interval(by_prompt, self.seed % 2**64),
            "control": percentile_interval(torch.stack(controls).mean(0).numpy()),
        }
        return AttributionResult.of(self, model, tokenized, predictions=predictions, **findings)

    def _chunk(
        self, model: Model, unembedding: Unembedding, cases: list[tuple[Tokenized, Answers, list[int]]]
    ) -> list[tuple[Any, ...]]:
        """For each prompt: the components, its prediction, their values, the total, and the control."""
        parts = model.decompose([case[0] for case in cases], folded=self.fold_value_biases, capture=["logits"])
        shares = parts.vectors / unembedding.norm.scale(parts.total)[:, None, None]
        found = []
        for (prompt, given, drawn), share, logits in zip(cases, shares, parts.activations["logits"], strict=True):
            target, prediction = record_prediction(model, prompt, given, logits)
            value, total = _attribute(model, unembedding, share, logits, target)
            found.append((parts.components, prediction, value, total, _random_pairs(unembedding, share, drawn)))
        return found


def _attribute(
    model: Model, unembedding: Unembedding, shares: Float[Tensor, "component d_model"], logits: Tensor, target: Answers
) -> tuple[Float[Tensor, "component+1"], float]:
    """Each share's part of the logit difference, then the bias's; and the difference itself."""
    weights = target.readout(len(logits))
    direction = unembedding.direction(weights)
    values = torch.cat([shares.to(direction) @ direction, unembedding.bias(weights)[None]]).cpu().double()
    if unembedding.cap is not None:  # the cap is no sum, so what it takes away is shown by itself
        uncapped = unembedding.read(shares.sum(0)).cpu().double()
        values = torch.cat([values[:-1], ((capped(uncapped, unembedding.cap) - uncapped) @ weights)[None], values[-1:]])
    total = float(logits.cpu().double() @ weights)
    missing = total - float(values.sum())
    if model.edits:  # those after the last block act on the logits directly
        values[len(shares) - 1] += missing
    elif abs(missing) > tolerance(model.precision) * max(float(logits.abs().max()), float(values.abs().sum())):
        raise InterpError(
            f"The components sum to {values.sum():.4f}, but the model's logit difference is {total:.4f}. Something "
            "outside interp changes the logits, such as a hook of your own; express it with `model.edit` instead."
        )
    return values, total


def _random_pairs(
    unembedding: Unembedding, shares: Float[Tensor, "component d_model"], drawn: list[int]
) -> Float[Tensor, "draw component+1"]:
    """The same attribution for pairs of tokens drawn uniformly from the vocabulary."""
    tokens = unembedding.folded(drawn)
    read = einsum(shares.to(tokens.weight), tokens.weight, "component d_model, d_model token -> token component")
    uncapped = read.sum(1) + tokens.bias
    cap = [] if unembedding.cap is None else [(capped(uncapped, unembedding.cap) - uncapped)[:, None]]
    first, second = torch.cat([read, *cap, tokens.bias[:, None]], dim=1).cpu().chunk(2)
    return first - second
