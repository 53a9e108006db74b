"""Trains an adapter and its head on cached features. Neither model is run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from jaxtyping import Int
from torch import Tensor

from interp.analyzers.alignment.casting.adapter import Adapter, relational_loss
from interp.analyzers.alignment.reading.features import Matrix
from interp.analyzers.alignment.whitening import Whitening
from interp.analyzers.base.resuming import resumable_loop
from interp.analyzers.fitting.training import GradientDescent, warm_cosine
from interp.engine import pick
from interp.errors import InterpError
from interp.progress import progress_bar

Task = Callable[[Matrix, Int[Tensor, "item"]], Tensor]
"""A loss, from a batch's output features and its rows. Both are on the CPU, as labels are."""
_WARM_UP, _DECAY, _CLIP = 0.2, 0.05, 1.0
"""The paper's."""


@dataclass(frozen=True)
class CastTraining:
    """The settings for training a cast's adapter and head."""

    fusion: bool
    hidden: int
    steps: int
    batch_size: int
    learning_rate: float
    task: Task | None
    seed: int
    device: torch.device

    def __call__(self, h: Matrix, u: Matrix, own: Whitening, theirs: Whitening) -> tuple[Adapter, list[float]]:
        """The adapter for the target's `h` from the source's `u`, and the relational loss at each step.

        Features are trained on in units of their own size, so that one learning rate suits every model. The sizes
        are then folded into the weights.
        """
        spread, source_size = float(h.var(0).mean().sqrt()), float(u.square().mean().sqrt())
        size, generator = float(h.square().mean().sqrt()), torch.Generator().manual_seed(self.seed)
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
            weights = self._initial(h.shape[1], u.shape[1], own, spread, generator)
            # The gate is left out of the decay, as gains usually are, and so is the head, which starts as a whitening.
            groups = [
                [w for name, w in weights.items() if (name in ("gate", "head", "mixing")) == kept]
                for kept in (False, True)
            ]
            optimiser = torch.optim.AdamW(
                [{"params": own, "weight_decay": decay} for own, decay in zip(groups, (_DECAY, 0.0), strict=True)],
                self.learning_rate,
                fused=True,
            )
            remedy = "Lower `learning_rate`, or check the `task`."
            descent = GradientDescent(optimiser, schedule=self._rate, clip=_CLIP, remedy=remedy)
            unit = Adapter.stored(weights | {"mean": own.mean.float().to(self.device)})
            h, u, teacher = (features.to(self.device) for features in (h, u, theirs(u).float()))
            losses: list[float] = []

            def learn(step: int) -> None:
                rows = torch.randperm(len(h), generator=generator)[: self.batch_size]
                batch, source, taught = (pick(features, rows) for features in (h, u, teacher))
                change = unit.change(batch / size, source / source_size)
                output = ((batch - unit.mean) / spread + change) @ (weights["mixing"] @ unit.head).T
                relational = relational_loss(output, taught)
                descent.step(self._total(relational, output, rows))
                losses.append(float(relational.detach()))
                bar.update(step + 1 - bar.n)

            with progress_bar(self.steps, "casting", "step") as bar:
                resumable_loop(learn, range(self.steps), [*descent.state, generator, losses])
        done = Adapter.stored({name: tensor.detach().cpu() for name, tensor in unit.tensors().items()})
        value = None if done.value is None else done.value / source_size
        return replace(
            done,
            up=done.up / size,
            down=done.down * spread,
            head=weights["mixing"].detach().cpu() @ done.head / spread,
            value=value,
        ), losses

    def _initial(
        self, width: int, source_width: int, own: Whitening, spread: float, generator: torch.Generator
    ) -> dict[str, Tensor]:
        """The gate is shut, so the adapter starts as the target itself."""
        shapes = {"up": (self.hidden, width), "down": (width, self.hidden)}
        shapes |= {"value": (self.hidden, source_width)} if self.fusion else {}
        weights = {
            name: torch.randn(shape, generator=generator) / math.sqrt(shape[1]) for name, shape in shapes.items()
        }
        weights |= {"gate": torch.zeros(width), "head": (own.basis * (spread / own.scale)).T.float().contiguous()}
        # The head is trained as `mixing @ head`. Steps in `head` alone hardly reach directions of small variance.
        weights["mixing"] = torch.eye(own.rank)
        return {name: weight.to(self.device).requires_grad_() for name, weight in weights.items()}

    def _rate(self, step: int) -> float:
        return warm_cosine(step, max(round(_WARM_UP * self.steps), 1), self.steps)

    def _total(self, relational: Tensor, output: Tensor, rows: Tensor) -> Tensor:
        loss = relational
        if self.task is not None:
            own = self.task(output.cpu(), rows)
            if not isinstance(own, Tensor) or own.ndim or not own.requires_grad:
                raise InterpError(
                    "`task(features, rows)` must return one number, as a tensor computed from `features`."
                )
            loss = loss + own.to(loss.device)
        return loss
