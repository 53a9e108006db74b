"""Rotary position embeddings, read from the model's own tables."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils._pytree import tree_map_only

from interp.engine.architecture.architecture import Architecture
from interp.engine.runtime.transfers import upload
from interp.engine.weights.projections import detached_float


@dataclass(frozen=True)
class Rotary:
    """The rotation at each position. Of the first r dimensions, i turns with i + r/2, or neighbours in `pairs`."""

    cos: Float[Tensor, "position r"]
    sin: Float[Tensor, "position r"]
    pairs: bool = False

    def quarter_turn(self, x: Float[Tensor, "... d_head"]) -> Float[Tensor, "... r"]:
        """What the sines multiply."""
        x = x[..., : self.cos.shape[-1]]
        if self.pairs:
            return torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
        first, second = x.chunk(2, dim=-1)
        return torch.cat([-second, first], dim=-1)

    def mix(self, x: Tensor, cos: Tensor, sin: Tensor, rest: Tensor | float = 1.0) -> Tensor:
        """Rotate by any tables, such as a weighted sum of positions; `rest` scales the other dimensions."""
        r = self.cos.shape[-1]
        turned = torch.addcmul(x[..., :r] * cos, self.quarter_turn(x), sin)
        return turned if r == x.shape[-1] else torch.cat([turned, x[..., r:] * rest], dim=-1)

    def rotate(self, x: Float[Tensor, "... d_head"], at: int | slice | Tensor = slice(None)) -> Tensor:
        """Rotate `x` as at one position, or `[..., position, d_head]` as at each."""
        return self.mix(x, self.cos[at].to(x), self.sin[at].to(x))


def position_arguments(
    architecture: Architecture, layer: int, like: Tensor, positions: Int[Tensor, "1 token"]
) -> dict[str, Any]:
    """What a layer's attention module may need to rotate tokens at these positions."""
    block, positions = architecture.layers[layer], upload(positions, like.device)
    if block.rotary is None:  # it may be given the other layers' tables, and ignore them
        block = next((other for other in architecture.layers if other.rotary), block)
    if block.rotary is None or block.rotary_style == "pairs":
        return {"position_ids": positions, "position_embeddings": None}
    kind = [architecture.config.layer_types[layer]] if block.rotary_style == "by_layer_type" else []
    module = architecture.part(block.rotary)
    by_axis = positions.expand(block.position_axes, -1, -1) if block.position_axes else positions
    tables = getattr(module, "original_component", module).forward(like, by_axis, *kind)
    return {
        "position_ids": positions,
        "position_embeddings": tree_map_only(Tensor, lambda x: x.to(like.device), tables),
    }


def read_rotary(architecture: Architecture, layer: int, length: int, like: Tensor) -> Rotary | None:
    block = architecture.layers[layer]
    if block.rotary is None:
        return None
    if block.rotary_style == "pairs":
        table = getattr(architecture.part(block.attn, layer), block.rotary)[:length].to(like)
        sin, cos = detached_float(table).repeat_interleave(2, dim=-1).chunk(2, dim=-1)
        return Rotary(cos, sin, pairs=True)
    tables = position_arguments(architecture, layer, like, torch.arange(length)[None])["position_embeddings"]

    def laid_out(table: Float[Tensor, "position r"]) -> Tensor:
        if block.rotary_style == "interleaved":
            table = table[:, ::2]
        elif block.rotary_style in ("halves", "by_layer_type"):
            table = table[:, : table.shape[1] // 2]
        return table.repeat_interleave(2, dim=-1) if block.rotates_neighbours else table.repeat(1, 2)

    tables = (tables.real, tables.imag) if block.rotary_style == "complex" else tables
    cos, sin = (laid_out(detached_float(table[0])) for table in tables)
    return Rotary(cos, sin, block.rotates_neighbours) if cos.numel() else None
