"""The gated modules of Shadow Casting, the output head, and the losses that train them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import gelu, linear, normalize, silu

TEMPERATURE = 0.1


@dataclass(frozen=True)
class Adapter:
    """Guidance is `h + tanh(gate) * down(gelu(up(h)))`, and fusion `h + tanh(gate) * down(silu(up(h)) * value(u))`."""

    gate: Float[Tensor, "d"]
    up: Float[Tensor, "hidden d"]
    down: Float[Tensor, "d hidden"]
    mean: Float[Tensor, "d"]
    head: Float[Tensor, "rank d"]
    """With `mean`, the target's whitening as training left it."""
    value: Float[Tensor, "hidden d_source"] | None = None
    """Only in fusion."""

    @classmethod
    def stored(cls, tensors: Mapping[str, Tensor]) -> "Adapter":
        return cls(**{field.name: tensors[field.name] for field in fields(cls) if field.name in tensors})

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def to(self, device: torch.device) -> "Adapter":
        return Adapter.stored({name: tensor.to(device) for name, tensor in self.tensors().items()})

    def change(self, h: Float[Tensor, "... d"], u: Float[Tensor, "... d_source"] | None) -> Float[Tensor, "... d"]:
        opened = linear(h, self.up)
        hidden = gelu(opened) if self.value is None or u is None else silu(opened) * linear(u, self.value)
        return self.gate.tanh() * linear(hidden, self.down)

    def __call__(self, h: Float[Tensor, "... d"], u: Tensor | None = None, head: bool = True) -> Tensor:
        adapted = h + self.change(h, u)
        return linear(adapted - self.mean, self.head) if head else adapted


def neighbourhoods(x: Float[Tensor, "batch d"]) -> Float[Tensor, "batch other"]:
    """For each row, the log-softmax of its cosines with the other rows."""
    unit = normalize(x, dim=1)
    return (_others(unit @ unit.T) / TEMPERATURE).log_softmax(1)


def relational_loss(student: Float[Tensor, "batch d"], teacher: Float[Tensor, "batch d_source"]) -> Tensor:
    """The mean KL(teacher || student) between neighbourhoods."""
    theirs = neighbourhoods(teacher)
    return (theirs.exp() * (theirs - neighbourhoods(student))).sum(1).mean()


def label_loss(student: Float[Tensor, "batch d"], classes: Int[Tensor, "batch"]) -> Tensor:
    """Supervised contrastive: the log-probability that a row's neighbour has its label, where one does."""
    alike = _others(classes[:, None] == classes).to(student.dtype)
    return -(neighbourhoods(student) * alike / alike.sum(1, keepdim=True).clamp_min(1)).sum(1).mean()


def _others(square: Tensor) -> Tensor:
    """Without the diagonal."""
    count = len(square)
    return square.flatten()[1:].view(count - 1, count + 1)[:, :-1].reshape(count, count - 1)
