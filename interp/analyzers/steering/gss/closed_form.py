"""The closed form of Gated Subspace Steering (Zhang, Shang and Li, arXiv:2602.08901)."""

import torch
from jaxtyping import Float
from torch import Tensor

from interp.errors import InterpError

RIDGE = 1e-3
"""Relative to the background's mean variance. The authors' value."""
Square = Float[Tensor, "d d"]
Columns = Float[Tensor, "d rank"]


def regularised(second_moment: Square) -> Square:
    width = len(second_moment)
    return second_moment + RIDGE * second_moment.trace() / width * torch.eye(width, dtype=second_moment.dtype)


def probes_and_steers(signal: Square, background: Square, rank: int) -> tuple[Columns, Columns]:
    """The U and V that maximise `tr(U' M V)` subject to `U' C U = I` and `V' V = I`.

    The `signal` M is the mean of activation times gradient, and C the `background` with its ridge.
    """
    root, failed = torch.linalg.cholesky_ex(background)
    if failed or not signal.isfinite().all():
        raise InterpError("The site's activations or gradients are zero or not finite. Load the model in float32.")
    left, _, right = torch.linalg.svd(torch.linalg.solve_triangular(root, signal, upper=False))
    return torch.linalg.solve_triangular(root.T, left[:, :rank], upper=True), right[:rank].T


def unit_on(probes: Columns, background: Square) -> Columns:
    """The same directions, each with a root mean square of 1 on the background."""
    return probes / (probes * (background @ probes)).sum(0).sqrt()


def thresholds(clean: Float[Tensor, "token d"], probes: Columns, quantile: float) -> Float[Tensor, "rank"]:
    return (clean.to(probes) @ probes).abs().quantile(quantile, dim=0)
