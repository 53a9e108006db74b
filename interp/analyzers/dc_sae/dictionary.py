"""TopK branches that read one activation, and the decoder that they share.

A code has k entries a token. Neither its products nor their gradients touch the latents that are off.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag

from interp.engine import at_once, product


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


_ENCODER_START = 0.3


@dataclass(frozen=True)
class Dictionary:
    """Equal branches side by side, identity first. With one branch it is a plain TopK SAE."""

    encoder: Float[Tensor, "latent d"]
    encoder_bias: Float[Tensor, "latent"]
    decoder: Float[Tensor, "latent d"]
    bias: Float[Tensor, "d"]
    branches: int
    k: int
    """In each branch."""

    @classmethod
    def random(cls, d: int, width: int, branches: int, k: int, seed: int, device: torch.device) -> "Dictionary":
        drawn = torch.randn(width, d, generator=torch.Generator().manual_seed(seed % 2**63))
        decoder = torch.nn.functional.normalize(drawn, dim=1).to(device)
        return cls(_ENCODER_START * decoder, decoder.new_zeros(width), decoder, decoder.new_zeros(d), branches, k)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], k: int) -> "Dictionary":
        return cls(tensors["W_enc"].T, tensors["b_enc"], tensors["W_dec"], tensors["b_dec"], 2, k)

    def to_tensors(self) -> dict[str, Tensor]:
        """With SAELens's names and shapes."""
        held = {"W_enc": self.encoder.T, "b_enc": self.encoder_bias, "W_dec": self.decoder, "b_dec": self.bias}
        return {name: tensor.detach().cpu().contiguous() for name, tensor in held.items()}

    @property
    def parameters(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in ("encoder", "encoder_bias", "decoder", "bias")}

    @property
    def width(self) -> int:
        return len(self.decoder)

    def last_branch(self) -> "Dictionary":
        own = slice(self.width - self.width // self.branches, None)
        return Dictionary(self.encoder[own], self.encoder_bias[own], self.decoder[own], self.bias, 1, self.k)

    def encode(self, x: Float[Tensor, "token d"]) -> Code:
        return self.encode_with_dead(x, None)[0]

    def encode_with_dead(self, x: Float[Tensor, "token d"], dead: Int[Tensor, "dead"] | None) -> tuple[Code, Code]:
        """The code, and as many of the `dead` latents' largest pre-activations, which keep their sign."""
        centred, active = x - self.bias, self.branches * self.k
        with torch.no_grad():
            # Only the k largest of a token's dense pre-activations are kept. Choosing them takes several copies.
            parts = [self._largest(part, dead) for part in centred.split(at_once(32 * self.width))]
        chosen = Code(*map(torch.cat, zip(*parts, strict=True)))
        chosen = differentiable(chosen, centred, self.encoder, self.encoder_bias)
        values, latents = chosen.part(0, active)
        return Code(values.relu(), latents), chosen.part(active)

    def decode(self, code: Code) -> Float[Tensor, "token d"]:
        return decode(code, self.decoder) + self.bias

    def unscaled(self, mean: Tensor, scale: float) -> "Dictionary":
        """From one trained on `(x - mean) / scale`, the one that gives the same codes for `x` itself."""
        encoder, encoder_bias, decoder, bias = (tensor.detach() for tensor in self.parameters.values())
        return replace(
            self,
            encoder=encoder / scale,
            encoder_bias=encoder_bias,
            decoder=decoder * scale,
            bias=bias * scale + mean.to(bias),
        )

    def _largest(self, centred: Tensor, dead: Tensor | None) -> Code:
        pre = product(centred, self.encoder.T, self.encoder_bias)
        starts = torch.arange(0, self.width, self.width // self.branches, device=pre.device)
        latents = (pre.unflatten(1, (self.branches, -1)).topk(self.k, sorted=False).indices + starts[:, None]).flatten(
            1
        )
        if dead is not None and len(dead):
            largest = pre[:, dead].topk(min(latents.shape[1], len(dead)), sorted=False).indices
            latents = torch.cat([latents, dead[largest]], 1)
        return Code(pre.gather(1, latents), latents)
