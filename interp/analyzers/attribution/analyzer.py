"""Splits the final logit difference among the components that wrote to the last position."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from pydantic import NonNegativeInt
from torch import Tensor

from interp.analyzers.attribution.view import AttributionFindings, AttributionResult
from interp.analyzers.base.parallel import ParallelMap
from interp.analyzers.base.predictions import record_prediction
from interp.analyzers.base.settings import checked
from interp.engine import (
    Answers,
    Component,
    Model,
    Projection,
    Prompt,
    Site,
    Tokenized,
    Unembedding,
    at_once,
    capped,
    slices,
    tolerance,
)
from interp.errors import InterpError
from interp.progress import progress_bar
from interp.stats import mean_interval, p_of_largest, percentile_interval

_MOST_PROMPTS = 64
_CONTROL_DRAWS = 200


@checked
@dataclass(frozen=True, kw_only=True)
class Attribution:
    """Direct logit attribution: what each head and MLP adds to the answer's logit, relative to the contrast."""

    fold_value_biases: bool = True
    """Count the constant part of each head's output with `attn_bias`, as ACC++ and TransformerLens do."""
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "attribution"
    result_type: ClassVar[type] = AttributionResult

    def run(self, model: Model, prompts: Sequence[Prompt], spread: ParallelMap = map) -> AttributionResult:
        tokenized = model.tokenize(prompts)
        answers = [model.answers(prompt, sequences=True) for prompt in tokenized]
        if 0 < len(bare := [index for index, one in enumerate(answers) if not one.contrast]) < len(answers):
            raise InterpError(
                f"{len(bare)} of {len(answers)} prompts have no contrast, the first being prompt {bare[0]}, "
                f"{tokenized[bare[0]]}. Their logits could not be averaged with the others' logit differences. Fill "
                "the contrasts in, or trace those prompts apart."
            )
        unembedding, cases = model.weights.unembedding(), list(zip(tokenized, answers, strict=True))
        heads = sum(model.head_count(Site("z", layer)) for layer in model.layers_with("z"))
        parts = 3 * 4 * (heads + 2 * model.n_layers) * model.d_model  # three copies of each, in float32
        chunks = [
            cases[rows] for rows in slices(len(cases), at_once(parts + model.vocabulary.logit_bytes, _MOST_PROMPTS))
        ]
        found, sequences = [], any(one.are_sequences for one in answers)
        attributed = self._sequences if sequences else self._chunk
        with progress_bar(len(tokenized), "attribution", "prompt") as bar:
            for chunk in spread(lambda chunk: attributed(model, unembedding, chunk), chunks):
                found += chunk
                bar.update(len(chunk))
        components, predictions, values, totals, controls = map(list, zip(*found, strict=True))

        by_prompt = torch.stack(values).numpy()
        control = torch.stack(controls).mean(0).numpy()
        findings = AttributionFindings(
            predictions=predictions,
            components=[
                *components[0],
                *[Component("soft_cap")] * (unembedding.cap is not None),
                Component("unembed_bias"),
                *[Component("entropy")] * sequences,
            ],
            values=by_prompt,
            totals=totals,
            mean=by_prompt.mean(0),
            mean_interval=mean_interval(by_prompt, self.seed),
            control=percentile_interval(control),
            p=p_of_largest(by_prompt.mean(0)[written := slice(-1 if sequences else None)], control[:, written]),
        )
        return AttributionResult.of(self, model, tokenized, findings)

    def _chunk(
        self, model: Model, unembedding: Unembedding, cases: list[tuple[Tokenized, Answers]]
    ) -> list[tuple[Any, ...]]:
        """For each prompt: the components, its prediction, their values, the total, and the control."""
        parts = model.decompose([case[0] for case in cases], folded=self.fold_value_biases, capture=["logits"])
        shares = parts.vectors / unembedding.norm.scale(parts.total)[:, None, None]
        found = []
        for (prompt, given), share, logits in zip(cases, shares, parts.activations["logits"], strict=True):
            target, prediction = record_prediction(model, prompt, given, logits)
            value, total = _attribute(model, unembedding, share, logits, weights := target.readout(len(logits)))
            control = _control(unembedding, share, target, weights, self.seed)
            found.append((parts.components, prediction, value, total, control))
        return found

    def _sequences(
        self, model: Model, unembedding: Unembedding, cases: list[tuple[Tokenized, Answers]]
    ) -> list[tuple[Any, ...]]:
        """The same for log-probabilities. A token's is its logit, less the expected logit and the entropy, so with the
        probabilities held fixed it is linear too. At the first token, an answer and its contrast share those two."""
        found = []
        for prompt, given in cases:
            logits = model.capture(prompt, "logits", at=-1)["logits"][0]
            target, prediction = record_prediction(model, prompt, given, logits)
            sides = ((target.answer, 1), (target.contrast, -1))
            values, controls, total = [], [], 0.0
            for option, weight in ((option, sign / len(side)) for side, sign in sides for option in side):
                row, folded = prompt.continued(option[:-1]), self.fold_value_biases
                parts = model.decompose([row], at=["predicting"], folded=folded, capture=["logits"])
                shares = parts.vectors[0] / unembedding.norm.scale(parts.total[0])[:, None, None]
                for step, (token, logits) in enumerate(zip(option, parts.activations["logits"][0], strict=True)):
                    log_probs, shared = logits.cpu().double().log_softmax(-1), bool(target.contrast) and not step
                    weights = -log_probs.exp()
                    weights[token] += 1
                    value, linear = _attribute(model, unembedding, shares[step], logits, weights)
                    values.append(weight * torch.cat([value, log_probs[[token]] - linear]))
                    total += weight * float(log_probs[token])
                    if not shared:
                        own = _control(unembedding, shares[step], Answers([[token]], []), weights, self.seed)
                        controls.append(weight * own)
            if target.contrast:
                controls.append(_control(unembedding, shares[0], target, target.readout(len(logits)), self.seed))
            control = torch.nn.functional.pad(torch.stack(controls).sum(0), (0, 1))
            found.append((parts.components, prediction, torch.stack(values).sum(0), total, control))
        return found


def _attribute(
    model: Model, unembedding: Unembedding, shares: Float[Tensor, "component d_model"], logits: Tensor, weights: Tensor
) -> tuple[Float[Tensor, "component+1"], float]:
    """Each share's part of the logit difference, then the bias's; and the difference itself."""
    values = _parts(unembedding, shares, weights)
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


def _parts(
    unembedding: Unembedding, shares: Float[Tensor, "component d_model"], weights: Float[Tensor, "vocab"]
) -> Float[Tensor, "component+1"]:
    direction = unembedding.direction(weights)
    values = torch.cat([shares.to(direction) @ direction, unembedding.bias(weights)[None]]).cpu().double()
    if unembedding.cap is not None:  # the cap is no sum, so what it takes away is shown by itself
        uncapped = unembedding.read(shares.sum(0)).cpu().double()
        values = torch.cat([values[:-1], ((capped(uncapped, unembedding.cap) - uncapped) @ weights)[None], values[-1:]])
    return values


def _control(
    unembedding: Unembedding, shares: Float[Tensor, "component d_model"], target: Answers, weights: Tensor, seed: int
) -> Float[Tensor, "draw component+1"]:
    """The same attribution with random tokens in place of the answer and the contrast.

    Related tokens, such as two weekdays, lie much closer together than random ones, so each draw's direction is
    scaled to the length of the real one. An answer has the same stand-ins in every prompt.
    Drawn afresh, they would average away where it does not.
    """
    size = unembedding.vocab_size

    def of_stand_ins(ids: list[int]) -> tuple[Tensor, Tensor]:
        drawn = np.random.default_rng([seed, *sorted(ids)]).integers(size, size=_CONTROL_DRAWS)
        tokens = unembedding.folded(drawn.tolist())
        return _token_parts(unembedding, shares, tokens), tokens.weight.T

    ours, directions = of_stand_ins(target.answer_ids)
    if target.contrast_ids:
        theirs, against = of_stand_ins(target.contrast_ids)
    else:
        evenly = torch.full((size,), 1 / size, dtype=torch.float64)
        theirs, against = _parts(unembedding, shares, evenly), unembedding.direction(evenly)
    lengths, real = (directions - against).norm(dim=1), unembedding.direction(weights).norm()
    return (ours - theirs) * torch.where(lengths > 0, real / lengths, 0).cpu()[:, None]


def _token_parts(
    unembedding: Unembedding, shares: Float[Tensor, "component d_model"], tokens: Projection
) -> Float[Tensor, "token component+1"]:
    read = einsum(shares.to(tokens.weight), tokens.weight, "component d_model, d_model token -> token component")
    uncapped = read.sum(1) + tokens.bias
    cap = [] if unembedding.cap is None else [(capped(uncapped, unembedding.cap) - uncapped)[:, None]]
    return torch.cat([read, *cap, tokens.bias[:, None]], dim=1).cpu().double()
