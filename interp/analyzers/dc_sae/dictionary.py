"""TopK branches that read one activation, and the decoder that they share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.analyzers.dc_sae.sparse import Code, decode, differentiable
from interp.engine import product

_ENTRIES_AT_ONCE = 2**24
"""Of dense pre-activations: 64 MiB. Only the k largest of each token are kept."""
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
            parts = [self._largest(part, dead) for part in centred.split(max(_ENTRIES_AT_ONCE // self.width, 1))]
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
