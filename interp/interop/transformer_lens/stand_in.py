"""The little that an `ActivationCache` asks of its model, answered from our weight views.

A real bridge would rebuild the user's module. Writers (`W_O`, `W_out`) are the model's own, since the captured
activations are. The final norm's gain is folded into `W_U`, which TransformerLens's attribution takes for granted.
"""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from interp.engine import Model
from interp.errors import InterpError


class CacheModel:
    """The members that an `ActivationCache` needs of its model, computed from our weight views."""

    def __init__(self, model: Model) -> None:
        self.handle = model
        self.blocks = [_Block(model, layer) for layer in range(model.n_layers)]
        self.cfg = _Config(model)

    def ln_final(self, residual: Tensor) -> Tensor:
        return self.handle.weights.final_norm().normalise(residual)

    @property
    def W_U(self) -> Tensor:
        return self.handle.weights.unembedding().folded().weight

    @property
    def b_U(self) -> Tensor:
        return self.handle.weights.unembedding().folded().bias

    def to_single_token(self, text: str) -> int:
        ids = self.handle.vocabulary.encode(text)
        if len(ids) != 1:
            raise InterpError(f"{text!r} is {len(ids)} tokens, not one.")
        return ids[0]

    def tokens_to_residual_directions(self, tokens: str | int | Tensor) -> Tensor:
        ids = torch.as_tensor(self.to_single_token(tokens) if isinstance(tokens, str) else tokens).cpu()
        directions = self.handle.weights.unembedding().folded(ids.flatten()).weight.T
        return directions[0] if ids.numel() == 1 else directions.unflatten(0, ids.shape)

    def accumulated_bias(self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True) -> Tensor:
        attended = layer + (mlp_input and self.blocks[layer].mlp_input_includes_attn)
        biases = [block.attn.b_O for block in self.blocks[:attended]]
        biases += [block.mlp.b_out for block in self.blocks[: layer if include_mlp_biases else 0]]
        return sum((bias.cpu() for bias in biases), torch.zeros(self.cfg.d_model))


@dataclass(frozen=True)
class _Config:
    model: Model
    attn_only = False

    def __getattr__(self, name: str) -> Any:
        if name not in ("n_layers", "n_heads", "d_model", "d_head"):
            raise AttributeError(f"This cache came from interp, and its model's `cfg` has no {name!r}.")
        return getattr(self.model, name)

    @property
    def d_mlp(self) -> int:
        return len(_Block(self.model, 0).mlp.W_out)

    @property
    def normalization_type(self) -> str:
        return "LNPre" if self.model.weights.final_norm().centres else "RMSPre"


class _Block:
    def __init__(self, model: Model, layer: int) -> None:
        self._model, self._layer = model, layer
        self._modules = dict.fromkeys(("attn", "mlp"))

    @property
    def mlp_input_includes_attn(self) -> bool:
        return not self._model.architecture.parallel(self._layer)

    @property
    def ln2(self) -> Any:
        return self._model.weights.mlp(self._layer).norm

    @property
    def attn(self) -> Any:
        self._refuse_post_norm(self._model.architecture.layers[self._layer].attn_post_norm, "heads")
        weights = self._model.weights.attention(self._layer)
        return SimpleNamespace(
            b_O=weights.output_bias(folded=False),
            head_results_from_cache=lambda cache, layer: weights.write(cache["z", layer]),
        )

    @property
    def mlp(self) -> Any:
        self._refuse_post_norm(self._model.architecture.layers[self._layer].mlp_post_norm, "neurons")
        if reason := self._model.architecture.why_not("mlp_post", self._layer):
            raise InterpError(f"This model's MLPs cannot be split into neurons: {reason}.")
        output = self._model.weights.mlp(self._layer).raw_output
        return SimpleNamespace(W_out=output.weight, b_out=output.bias)

    def _refuse_post_norm(self, norm: str | None, parts: str) -> None:
        if norm is not None:
            raise InterpError(
                f"{self._model.name} normalises the sum of its {parts}, which this cache does not follow. "
                "`model.decompose` splits the stream by head, and `decompose_resid` by layer."
            )
