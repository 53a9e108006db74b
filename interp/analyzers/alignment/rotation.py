"""Orthogonal maps between whitened spaces: between two, and among many. Reflections are allowed, and nothing scales."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

_SWEEPS, _SETTLED = 30, 1e-7


def polar(matrix: Float[Tensor, "... r r"]) -> Float[Tensor, "... r r"]:
    """The nearest orthogonal matrix."""
    left, _, right = torch.linalg.svd(matrix)
    return left @ right


def procrustes(a: Float[Tensor, "... item r"], b: Float[Tensor, "... item r"]) -> Float[Tensor, "... r r"]:
    """The orthogonal R that brings `a @ R` nearest to `b`."""
    return polar(a.mT @ b)


@dataclass(frozen=True)
class JointRotation:
    """One rotation for each model into a common space."""

    rotations: Float[Tensor, "model r r"]
    """Each into the common space, whose axes run from the most shared to the most private."""
    sweeps: int


def joint_rotation(whitened: Sequence[Float[Tensor, "item r"]]) -> JointRotation:
    """Generalised Procrustes analysis: each model in turn is rotated onto the sum of the others."""
    models, (count, rank) = range(len(whitened)), whitened[0].shape
    cross = {(a, b): whitened[a].T @ whitened[b] / (count - 1) for a in models for b in models if a < b}
    cross |= {(b, a): matrix.T for (a, b), matrix in cross.items()}
    rotations = torch.eye(rank, dtype=torch.float64).repeat(len(models), 1, 1)
    sweeps, before, change = 0, 0.0, torch.inf
    while sweeps < _SWEEPS and change > _SETTLED * abs(before):
        for a in models:
            rotations[a] = polar(torch.stack([cross[a, b] @ rotations[b] for b in models if b != a]).sum(0))
        consensus = torch.stack([rotations[a].T @ matrix @ rotations[b] for (a, b), matrix in cross.items()]).mean(0)
        sweeps, change, before = sweeps + 1, abs(float(consensus.trace()) - before), float(consensus.trace())
    axes = torch.linalg.eigh(consensus).eigenvectors
    return JointRotation(rotations @ axes.flip(1), sweeps)


def rotated(x: Float[Tensor, "item d"], seed: int) -> Float[Tensor, "item d"]:
    """`x` under an orthogonal map that mixes every coordinate: random signs and a cosine transform, which needs no
    d x d matrix."""
    from scipy.fft import dct

    signs = torch.randint(2, x.shape[1:], generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return torch.from_numpy(dct((x * signs).numpy(), norm="ortho", overwrite_x=True))
