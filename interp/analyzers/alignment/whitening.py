"""Centring and whitening to the leading principal components, in float64 and in time linear in the items."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.errors import InterpError, counted

_SUMMED_ROWS = 4096
"""Rows are widened to float64 so many at a time. It is fixed, so that sums round alike on every machine."""
_NOISE = (4 * torch.finfo(torch.float32).eps) ** 2
"""A variance below this share of a vector's squared length is float32 rounding, as along a LayerNorm's null axis."""


@dataclass(frozen=True)
class Whitening:
    """`Whitening.of(x, 128)(x)` has zero mean and unit covariance."""

    mean: Float[Tensor, "d"]
    basis: Float[Tensor, "d rank"]
    scale: Float[Tensor, "rank"]
    """The standard deviation along each column of `basis`, largest first."""

    @classmethod
    def of(cls, x: Float[Tensor, "item d"], rank: int) -> "Whitening":
        """It has fewer components than `rank` if the features do."""
        count, width = x.shape
        chunks = x.split(_SUMMED_ROWS)
        mean = torch.stack([chunk.sum(0, dtype=torch.float64) for chunk in chunks]).sum(0) / count
        if count < width:  # the smaller Gram matrix has the same spectrum
            centred = x.double() - mean
            squares, vectors = torch.linalg.eigh(centred @ centred.T)
            vectors = torch.nn.functional.normalize(centred.T @ vectors[:, -rank:], dim=0, eps=1e-300)
        else:
            scatter = mean.new_zeros(width, width)
            for chunk in chunks:
                centred = chunk.double() - mean
                scatter.addmm_(centred.T, centred)
            squares, vectors = torch.linalg.eigh(scatter)
        variances = squares.flip(0) / max(count - 1, 1)
        kept = min(rank, int((variances > _NOISE * (variances.sum() + mean.square().sum())).sum()))
        return cls(mean, vectors.flip(1)[:, :kept].contiguous(), variances[:kept].sqrt())

    @classmethod
    def identity(cls, width: int) -> "Whitening":
        eye = torch.eye(width, dtype=torch.float64)
        return cls(eye.new_zeros(width), eye, eye.new_ones(width))

    @classmethod
    def stored(cls, tensors: Mapping[str, Tensor], prefix: str) -> "Whitening":
        return cls(*(tensors[f"{prefix}.{key}"] for key in ("mean", "basis", "scale")))

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        return {f"{prefix}.{key}": value for key, value in vars(self).items()}

    @property
    def rank(self) -> int:
        return len(self.scale)

    def leading(self, rank: int) -> "Whitening":
        return Whitening(self.mean, self.basis[:, :rank], self.scale[:rank])

    def __call__(self, x: Float[Tensor, "item d"]) -> Float[Tensor, "item rank"]:
        return torch.cat([self.into(chunk, point=True) for chunk in x.split(_SUMMED_ROWS)])

    def into(self, x: Float[Tensor, "... d"], point: bool) -> Float[Tensor, "... rank"]:
        """A direction is a difference of points, in which the mean cancels."""
        return (x.double() - self.mean if point else x.double()) @ self.basis / self.scale

    def out_of(self, a: Float[Tensor, "... rank"], point: bool) -> Float[Tensor, "... d"]:
        x = (a * self.scale) @ self.basis.T
        return x + self.mean if point else x


def checked_rank(asked: int | None, count: int, usual: int, unit: str = "items") -> int:
    """The rank to fit on `count` items: the one asked for, or else the `usual` one, and at least 2."""
    rank = max(usual, 2) if asked is None else asked
    if count < 2 * rank:
        lower = f", or set `rank` to at most {count // 2}" if count >= 4 else ""
        raise InterpError(
            f"Too few {unit} for rank {rank}: {count:,} are left to fit on, and it takes at least twice the rank "
            f"(ten times is better). Add {unit}{lower}."
        )
    return rank


def at_one_rank(whitenings: Sequence[Whitening], names: Sequence[str], asked: int | None) -> list[Whitening]:
    """Cut to the rank that all have. One that was asked for is refused rather than lowered."""
    least = min(range(len(whitenings)), key=lambda index: whitenings[index].rank)
    rank = whitenings[least].rank
    if rank == 0:
        raise InterpError(f"The features of {names[least]} are constant over the items that are fitted on.")
    if asked is not None and rank < asked:
        raise InterpError(
            f"The features of {names[least]} vary along only {counted(rank, 'direction')}, so they have no rank "
            f"{asked}. Lower `rank`, or leave it out."
        )
    return [whitening.leading(rank) for whitening in whitenings]
