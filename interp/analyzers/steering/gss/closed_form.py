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
    return second_moment + RIDGE * second_moment.trace() / width * torch.eye(
        width, dtype=second_moment.dtype, device=second_moment.device
    )


def probes_and_steers(signal: Square, background: Square, rank: int) -> tuple[Columns, Columns]:
    """The U and V that maximise `tr(U' M V)` subject to `U' C U = I` and `V' V = I`.

    The `signal` M is the mean of activation times gradient, and C the `background` with its ridge.
    """
    root, failed = torch.linalg.cholesky_ex(background)
    if failed or not signal.isfinite().all():
        raise InterpError(
            "The site's activations or gradients are zero or not finite. Load the model with compute='float32'."
        )
    whitened = torch.linalg.solve_triangular(root, signal, upper=False)
    # The leading singular vectors. In float64 the Gram matrix gives them as well as a full SVD, and much sooner.
    right = torch.linalg.eigh(whitened.T @ whitened).eigenvectors[:, -rank:].flip(1)
    left, triangle = torch.linalg.qr(whitened @ right)
    return torch.linalg.solve_triangular(root.T, left * torch.where(triangle.diagonal() < 0, -1, 1), upper=True), right


def unit_on(probes: Columns, background: Square) -> Columns:
    """The same directions, each with a root mean square of 1 on the background."""
    return probes / (probes * (background @ probes)).sum(0).sqrt()


def thresholds(clean: Float[Tensor, "token d"], probes: Columns, quantile: float) -> Float[Tensor, "rank"]:
    return (clean.to(probes) @ probes).abs().quantile(quantile, dim=0)
