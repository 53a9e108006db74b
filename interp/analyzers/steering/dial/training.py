"""Multi-c training of an adapter, with the base model frozen. The objective is our design."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.base.resuming import resumable_loop
from interp.analyzers.fitting.steer import Steer
from interp.analyzers.fitting.training import GradientDescent
from interp.analyzers.steering.dial.pairs import PreferencePair
from interp.analyzers.steering.passages import Passage
from interp.engine import Model, OneDNNMatmul, upcast, upload
from interp.progress import progress_bar

CONTROLS = (0.5, 1.0, 2.0)
"""In units of the temperature. Each is used with both signs."""
Adapter = TypeVar("Adapter", bound=Steer)


@dataclass(frozen=True)
class TrainingBatch:
    """One step's data. DIAL and FiLM are given the same ones."""

    control: float
    pairs: list[PreferencePair]
    neutral: Passage


def draw_batches(
    pairs: Sequence[PreferencePair], neutral: Sequence[Passage], steps: int, batch_size: int, seed: int
) -> list[TrainingBatch]:
    random = torch.Generator().manual_seed(seed)
    epochs = math.ceil(steps * batch_size / len(pairs))
    order = torch.cat([torch.randperm(len(pairs), generator=random) for _ in range(epochs)]).split(batch_size)
    controls = torch.randint(len(CONTROLS), (steps,), generator=random).tolist()
    return [
        TrainingBatch(CONTROLS[control], [pairs[index] for index in order[step].tolist()], neutral[step % len(neutral)])
        for step, control in enumerate(controls)
    ]


def train(
    model: Model,
    start: Adapter,
    batches: Sequence[TrainingBatch],
    temperature: float,
    rate: float,
    kl_weight: float,
) -> Adapter:
    """Adam on the adapter's tensors, at a rate that is constant for half the steps and then falls to 0."""
    held = {field.name: getattr(start, field.name) for field in fields(start)}
    weights = {
        name: one.to(model.device, copy=True).requires_grad_() for name, one in held.items() if isinstance(one, Tensor)
    }
    adapter = replace(start, **weights)  # type: ignore[arg-type]
    descent = GradientDescent(
        torch.optim.Adam(weights.values(), rate),
        schedule=lambda step: min(1, 2 - 2 * step / len(batches)),
        remedy="Lower the rate, or load the model with compute='float32'.",
    )

    def learn(step: int) -> None:
        descent.step(objective(model, adapter, batches[step], temperature, kl_weight))
        bar.update(step + 1 - bar.n)

    with (
        progress_bar(len(batches), f"train {start.formula}", "step") as bar,
        torch.enable_grad(),
        OneDNNMatmul(model.device),
    ):
        resumable_loop(learn, range(len(batches)), descent.state)
    return replace(start, **{name: weight.detach().cpu() for name, weight in weights.items()})  # type: ignore[arg-type]


def objective(model: Model, adapter: Steer, batch: TrainingBatch, temperature: float, kl_weight: float) -> Tensor:
    """The mean over c and -c of `w NLL(positive) + (1 - w) NLL(negative) + kl_weight KL`, `w = (1 + tanh(c/T)) / 2`.

    The change is odd in c, so what the two continuations share cancels to first order.
    """
    passages = [
        *(side for pair in batch.pairs for side in (pair.positive, pair.negative)),
        batch.neutral,
    ]
    prompts = [passage.fed() for passage in passages]
    controls = tuple(sign * batch.control * temperature for sign in (1, -1) for _ in passages)
    with model.edit(adapter.at_strength(controls)):
        logits = model.capture(2 * prompts, "logits", at=["predicting"], grad=True)["logits"]
    unsteered = upcast(model.capture(prompts[-1], "logits", at=["predicting"])["logits"][0]).log_softmax(-1)

    terms = []
    for sign, rows in zip((1, -1), logits.unflatten(0, (2, -1)), strict=True):
        *sides, neutral = (upcast(row[: len(one.targets)]) for row, one in zip(rows, passages, strict=True))
        losses = torch.stack([_loss(side, one) for side, one in zip(sides, passages, strict=False)]).view(-1, 2).mean(0)
        weight = (1 + math.tanh(sign * batch.control)) / 2
        kl = (unsteered.exp() * (unsteered - neutral.log_softmax(-1))).sum(-1).mean()
        terms.append(weight * losses[0] + (1 - weight) * losses[1] + kl_weight * kl)
    return torch.stack(terms).mean()


def _loss(logits: Float[Tensor, "token vocab"], passage: Passage) -> Tensor:
    return torch.nn.functional.cross_entropy(logits, upload(torch.tensor(passage.targets), logits.device))
