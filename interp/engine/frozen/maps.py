"""The affine maps that a frozen pass is made of.

`forward` is a map's linear part, and `backward` its transpose. Given a list, `backward` also appends what the map's
bias adds to the quantity whose gradient it carries.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.engine.runtime.matmul import product
from interp.engine.runtime.transfers import indexes_for, pick
from interp.engine.weights.norms import Norm
from interp.engine.weights.projections import Projection

Positions = slice | Tensor
"""Of a tensor's vectors: a slice for `[row, position, width]`, or one for each of `[vector, width]`."""
Biases = list[Tensor] | None


class FrozenMap(Protocol):
    """An affine map at each position."""

    def forward(self, x: Tensor, at: Positions) -> Tensor: ...

    def backward(self, gradient: Tensor, at: Positions, biases: Biases = None) -> Tensor: ...


@dataclass(frozen=True)
class FrozenNorm:
    """A norm that divides by the scale of the traced pass."""

    norm: Norm
    scale: Float[Tensor, "position 1"]

    @classmethod
    def of(cls, norm: Norm, x: Float[Tensor, "position d_model"]) -> "FrozenNorm":
        return cls(norm, norm.scale(x)[:, None])

    def forward(self, x: Tensor, at: Positions) -> Tensor:
        return self.norm.centre(x) * (self.norm.gain / pick(self.scale, at))

    def backward(self, gradient: Tensor, at: Positions, biases: Biases = None) -> Tensor:
        _note(biases, gradient, self.norm.shift)
        return self.norm.centre(gradient * (self.norm.gain / pick(self.scale, at)))


@dataclass(frozen=True)
class Linear:
    """A linear layer. Its weights are read at each use, so that no copy of them is held."""

    read: Callable[[], Projection]

    def forward(self, x: Tensor, at: Positions) -> Tensor:
        return product(x, self.read().weight)

    def backward(self, gradient: Tensor, at: Positions, biases: Biases = None) -> Tensor:
        layer = self.read()
        _note(biases, gradient, layer.bias)
        return product(gradient, layer.weight.T)


@dataclass(frozen=True)
class Scaling:
    """A multiplier: one number, or one for each position and dimension."""

    factor: float | Float[Tensor, "position width"]

    def forward(self, x: Tensor, at: Positions) -> Tensor:
        return x * (pick(self.factor, at) if isinstance(self.factor, Tensor) else self.factor)

    def backward(self, gradient: Tensor, at: Positions, biases: Biases = None) -> Tensor:
        return self.forward(gradient, at)


@dataclass(frozen=True)
class Chain:
    """Maps, one after another."""

    maps: Sequence[FrozenMap]

    def forward(self, x: Tensor, at: Positions) -> Tensor:
        for step in self.maps:
            x = step.forward(x, at)
        return x

    def backward(self, gradient: Tensor, at: Positions, biases: Biases = None) -> Tensor:
        for step in reversed(self.maps):
            gradient = step.backward(gradient, at, biases)
        return gradient


@dataclass(frozen=True)
class FrozenAttention:
    """One layer's attention under fixed patterns. Its tensors hold the first so many positions."""

    reading: Chain
    """From the stream to the values."""
    pattern: Float[Tensor, "kv_head group query key"]
    writing: Chain
    """From the mixed values to the stream."""

    def forward(self, x: Tensor) -> tuple[Tensor, Float[Tensor, "row position kv_head d_head"]]:
        """What it writes, and the values."""
        at = slice(x.shape[1])
        values = self.reading.forward(x, at).unflatten(-1, (len(self.pattern), -1))
        mixed = torch.einsum("kgts,rskd->rtkgd", self.pattern[..., at, at], values)
        return self.writing.forward(mixed.flatten(2), at), values

    def backward(
        self, gradient: Tensor, biases: Biases = None
    ) -> tuple[Tensor, Float[Tensor, "row position kv_head group d_head"]]:
        """The gradient at its input, and at each head's mixed values."""
        at = slice(gradient.shape[1])
        mixed = self.writing.backward(gradient, at, biases).unflatten(-1, (*self.pattern.shape[:2], -1))
        values = torch.einsum("kgts,rtkgd->rskd", self.pattern[..., at, at], mixed)
        return self.reading.backward(values.flatten(2), at, biases), mixed


Units = tuple[Int[Tensor, "chosen"], Int[Tensor, "chosen"]]
"""Positions, and the unit at each."""


@dataclass(frozen=True)
class FrozenMLP:
    """A layer of units, neurons or features, each a fixed multiple of what its input weights read."""

    before: Chain
    inputs: Sequence[tuple[Linear, Float[Tensor, "position unit"]]]
    """Each projection into the units, with the units' slopes. A gated MLP has two."""
    activations: Float[Tensor, "position unit"]
    output: Linear
    after: Chain
    skip: Linear | None = None
    """A transcoder's linear path around its units."""
    numbers: Sequence[int] | None = None
    """Each unit's own index, where only some are held."""

    def forward(self, x: Tensor, stopped: Units | None) -> Tensor:
        """What it writes, with nothing passing through the `stopped` units."""
        at = slice(x.shape[1])
        x = self.before.forward(x, at)
        first, *others = (linear.forward(x, at).mul_(slopes[at]) for linear, slopes in self.inputs)
        written = self.output.forward(_without(sum(others, first), stopped), at)
        return self.after.forward(written if self.skip is None else written + self.skip.forward(x, at), at)

    def backward(
        self, gradient: Tensor, stopped: Units | None, biases: Biases = None
    ) -> tuple[Tensor, Float[Tensor, "row position unit"]]:
        """The gradient at its input, and at its units."""
        at = slice(gradient.shape[1])
        gradient = self.after.backward(gradient, at, biases)
        units = _without(self.output.backward(gradient, at, biases), stopped)
        first, *others = (linear.backward(units * slopes[at], at, biases) for linear, slopes in self.inputs)
        others += [] if self.skip is None else [self.skip.backward(gradient, at, biases)]
        return self.before.backward(sum(others, first), at, biases), units

    def around(self, gradient: Tensor) -> Tensor | None:
        """`backward` with every unit stopped; None if no path is left."""
        if self.skip is None:
            return None
        return Chain([self.before, self.skip, self.after]).backward(gradient, slice(gradient.shape[1]))

    def reads(self, positions: Tensor, units: Tensor) -> Float[Tensor, "chosen d_model"]:
        """The gradient of each unit's activation at the stream."""
        first, *others = (
            pick(linear.read().weight.T, units) * pick(slopes, positions, units)[:, None]
            for linear, slopes in self.inputs
        )
        return self.before.backward(sum(others, first), positions)

    def writes(self, positions: Tensor, units: Tensor) -> Float[Tensor, "chosen d_model"]:
        """What each unit adds to the stream."""
        rows = pick(self.output.read().weight, units) * pick(self.activations, positions, units)[:, None]
        return self.after.forward(rows, positions)


def _without(units: Float[Tensor, "row position unit"], stopped: Units | None) -> Tensor:
    if stopped is not None:
        inside = stopped[0] < units.shape[1]
        units[indexes_for(units, slice(None), stopped[0][inside], stopped[1][inside])] = 0
    return units


def _note(biases: Biases, gradient: Tensor, bias: Tensor) -> None:
    if biases is not None:
        biases.append((gradient @ bias.to(gradient)).sum())
