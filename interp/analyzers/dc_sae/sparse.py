"""Products with a code of k entries a token. Neither they nor their gradients touch the latents that are off."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag


class Code(NamedTuple):
    """A sparse code: each token's active latents and their values."""

    values: Float[Tensor, "token k"]
    latents: Int[Tensor, "token k"]

    def part(self, start: int, stop: int | None = None) -> "Code":
        return Code(self.values[:, start:stop], self.latents[:, start:stop])

    def dense(self, width: int) -> Float[Tensor, "token latent"]:
        return self.values.new_zeros(len(self.values), width).scatter_(1, self.latents, self.values)

    def pooled(self, windows: int, width: int) -> Float[Tensor, "window latent"]:
        """The mean over each window, whose tokens are consecutive and equal in number."""
        values, latents = (part.reshape(windows, -1) for part in self)
        return values.new_zeros(windows, width).scatter_add(1, latents, values) * (windows / len(self.values))


def decode(code: Code, rows: Float[Tensor, "latent d"]) -> Float[Tensor, "token d"]:
    """`code.dense() @ rows`."""
    return embedding_bag(code.latents, rows, per_sample_weights=code.values, mode="sum")


def differentiable(code: Code, x: Float[Tensor, "token d"], rows: Float[Tensor, "latent d"], bias: Tensor) -> Code:
    """Gives entries of `x @ rows.T + bias`, which were chosen without gradients, their gradients."""
    return Code(_Entries.apply(code.values, code.latents, x, rows, bias), code.latents)


class _Entries(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, latents: Tensor, x: Tensor, rows: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(latents, x, rows)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor, Tensor, Tensor]:
        latents, x, rows = (tensor.detach() for tensor in ctx.saved_tensors)
        flat, weights = latents.flatten(), grad.flatten()
        # Sorted by latent, the entries are the transposed code, with one bag of tokens for each latent.
        order, counts = flat.argsort(stable=True), flat.bincount(minlength=len(rows))
        tokens, starts = order // latents.shape[1], counts.cumsum(0) - counts
        of_rows = embedding_bag(tokens, x, starts, per_sample_weights=weights[order], mode="sum")
        of_bias = weights.new_zeros(len(rows)).index_add_(0, flat, weights)
        return None, None, decode(Code(grad.contiguous(), latents), rows), of_rows, of_bias
