"""Splits the final logit difference among the components that wrote to the last position."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.attribution.view import AttributionResult
from interp.analyzers.predictions import record_prediction
from interp.engine import Answers, Component, Model, Prompt, Unembedding, tolerance
from interp.errors import InterpError
from interp.progress import progress_bar
from interp.stats import mean_interval, percentile_interval

_PROMPTS_AT_ONCE = 64
_CONTROL_DRAWS = 200


@dataclass(frozen=True)
class Attribution:
    """Direct logit attribution: what each head and MLP adds to the answer's logit, relative to the contrast."""

    fold_value_biases: bool = True
    """Count the constant part of each head's output with `attn_bias`, as ACC++ and TransformerLens do."""
    seed: int = 0

    name: ClassVar[str] = "attribution"
    result_type: ClassVar[type] = AttributionResult

    def run(self, model: Model, prompts: Sequence[Prompt]) -> AttributionResult:
        tokenized = model.tokenize(prompts)
        answers = [model.answers(prompt) for prompt in tokenized]
        unembedding, random = model.weights.unembedding(), np.random.default_rng(self.seed % 2**64)
        predictions, values, totals, controls = [], [], [], []
        with progress_bar(len(tokenized), "attribution", "prompt") as bar:
            for start in range(0, len(tokenized), _PROMPTS_AT_ONCE):
                chunk = slice(start, start + _PROMPTS_AT_ONCE)
                parts = model.decompose(tokenized[chunk], folded=self.fold_value_biases, capture=["logits"])
                shares = parts.vectors / unembedding.norm.scale(parts.total)[:, None, None]
                for prompt, given, share, logits in zip(
                    tokenized[chunk], answers[chunk], shares, parts.activations["logits"], strict=True
                ):
                    target, prediction = record_prediction(model, prompt, given, logits)
                    value, total = _attribute(model, unembedding, share, logits, target)
                    predictions.append(prediction)
                    values.append(value)
                    totals.append(total)
                    controls.append(_random_pairs(unembedding, share, random))
                    bar.update()

        by_prompt = torch.stack(values).numpy()
        findings: dict[str, Any] = {
            "components": [*parts.components, Component("unembed_bias")],
            "values": by_prompt,
            "totals": totals,
            "mean": by_prompt.mean(0),
            "interval": mean_interval(by_prompt, self.seed % 2**64),
            "control": percentile_interval(torch.stack(controls).mean(0).numpy()),
        }
        return AttributionResult.of(self, model, tokenized, predictions=predictions, **findings)


def _attribute(
    model: Model, unembedding: Unembedding, shares: Float[Tensor, "component d_model"], logits: Tensor, target: Answers
) -> tuple[Float[Tensor, "component+1"], float]:
    """Each share's part of the logit difference, then the bias's; and the difference itself."""
    weights = target.readout(len(logits))
    direction = unembedding.direction(weights)
    values = torch.cat([shares.to(direction) @ direction, unembedding.bias(weights)[None]]).cpu().double()
    total = float(logits.cpu().double() @ weights)
    missing = total - float(values.sum())
    if model.edits:  # those after the last block act on the logits directly
        values[-2] += missing
    elif abs(missing) > tolerance(model.precision) * max(float(logits.abs().max()), float(values.abs().sum())):
        raise InterpError(
            f"The components sum to {values.sum():.4f}, but the model's logit difference is {total:.4f}. Something "
            "outside interp changes the logits, such as a hook of your own; express it with `model.edit` instead."
        )
    return values, total


def _random_pairs(
    unembedding: Unembedding, shares: Float[Tensor, "component d_model"], random: np.random.Generator
) -> Float[Tensor, "draw component+1"]:
    """The same attribution for pairs of tokens drawn uniformly from the vocabulary."""
    tokens = unembedding.folded(random.integers(unembedding.vocab_size, size=2 * _CONTROL_DRAWS).tolist())
    read = einsum(shares.to(tokens.weight), tokens.weight, "component d_model, d_model token -> token component")
    first, second = torch.cat([read, tokens.bias[:, None]], dim=1).cpu().chunk(2)
    return first - second
