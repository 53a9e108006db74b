"""The part of a model's state that a bank of linear probes can see, and maps into it from another model's state.

The idea is Lee and Kondor's (arXiv 2605.11448). All of it is in float64.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

_VISIBLE = 1e-3


def visible_basis(bank: Float[Tensor, "probe d"]) -> Float[Tensor, "r d"]:
    """Orthonormal rows `B`; the quotient's coordinates are `B h`."""
    _, sizes, axes = torch.linalg.svd(bank, full_matrices=False)
    return axes[sizes > _VISIBLE * sizes[0]]


@dataclass(frozen=True)
class Affine:
    """The map `x @ matrix + shift`."""

    matrix: Float[Tensor, "d_in d_out"]
    shift: Float[Tensor, "d_out"]

    def __call__(self, x: Float[Tensor, "n d_in"]) -> Float[Tensor, "n d_out"]:
        return x @ self.matrix + self.shift

    def then(self, after: "Affine") -> "Affine":
        return Affine(self.matrix @ after.matrix, after(self.shift))


class Ridge:
    """Affine ridge regression from `inputs`, factorised once for any targets and penalty."""

    def __init__(self, inputs: Float[Tensor, "n d"]) -> None:
        self._mean = inputs.mean(0)
        self._left, self._sizes, self._axes = torch.linalg.svd(inputs - self._mean, full_matrices=False)

    def fit(self, targets: Float[Tensor, "n r"], penalty: float) -> Affine:
        """`penalty` is relative to the mean eigenvalue of the inputs' centred Gram matrix."""
        squares = self._sizes.square()
        shrunk = self._sizes / (squares + penalty * squares.sum() / len(self._mean))
        matrix = self._axes.T @ (shrunk[:, None] * (self._left.T @ (targets - targets.mean(0))))
        return Affine(matrix, targets.mean(0) - self._mean @ matrix)


def through(
    basis: Float[Tensor, "r d"], weight: Float[Tensor, "d"], bias: float, states: Float[Tensor, "n d"]
) -> tuple[Affine, float]:
    """A probe as a function of the quotient's coordinates, and its coverage.

    Both come from its projection onto the basis in whitened coordinates, which is the regression of its scores on
    the quotient's. For a probe inside the bank this is `(B w, b)`, with coverage 1.
    """
    scores, z = states @ weight + bias, states @ basis.T
    slope = torch.linalg.pinv(z - z.mean(0)) @ (scores - scores.mean())[:, None]
    probe = Affine(slope, scores.mean() - z.mean(0) @ slope)
    return probe, min(max(r_squared(scores, probe(z)[:, 0]), 0.0), 1.0)


def r_squared(truth: Float[Tensor, "n"], predicted: Float[Tensor, "n"]) -> float:
    return float(1 - (truth - predicted).square().sum() / (truth - truth.mean()).square().sum())
