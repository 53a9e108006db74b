"""One walk back from the logit: what each token, unit and unexplained output adds to it."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.analyzers.graph.propagation import Placed, reading_stage, walk_back, writing_stage
from interp.engine import FrozenPass, Units, pick, tolerance
from interp.errors import InterpError

_SINK_LENGTH = 4
"""A sink's residual is some ten times as long as others' in most layers. No other token's is twice as long."""


@dataclass(frozen=True)
class UnitTable:
    """Some of a pass's units, in order of layer."""

    places: Int[Tensor, "unit 3"]
    """The layer, the position, and the unit's place among its layer's."""
    activations: Float[Tensor, "unit"]
    gradients: Float[Tensor, "unit"]
    """Of the logit."""

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, chosen: Tensor) -> "UnitTable":
        return UnitTable(self.places[chosen], self.activations[chosen], self.gradients[chosen])

    @property
    def attributions(self) -> Tensor:
        return self.activations * self.gradients

    def by_layer(self) -> dict[int, Units]:
        layers = self.places[:, 0]
        return {layer: tuple(self.places[layers == layer, 1:].unbind(1)) for layer in layers.unique().tolist()}  # type: ignore[misc]

    def placed(self, frozen: FrozenPass, reading: bool) -> Placed:
        """What each writes, or the gradient of its activation."""
        parts = [Placed.at(0, self.places[:0, 0], frozen.embed[:0])]
        for layer, (positions, units) in self.by_layer().items():
            mlp, stage = frozen.blocks[layer].mlp, reading_stage(frozen, layer) if reading else writing_stage(layer)
            assert mlp is not None
            parts.append(Placed.at(stage, positions, (mlp.reads if reading else mlp.writes)(positions, units)))
        return Placed.joined(parts)


@dataclass(frozen=True)
class Attributions:
    """`tokens` and `rest` add up to the logit."""

    tokens: Float[Tensor, "position"]
    units: UnitTable
    unexplained: dict[tuple[int, str], Float[Tensor, "position"]]
    """By layer and kind of site."""
    rest: dict[str, float]


def find_sinks(frozen: FrozenPass) -> list[int]:
    """The first position, and any other whose residual is as long as a sink's. The last is never one."""
    lengths = frozen.lengths.cpu()
    ratios = (lengths / lengths.median(1, keepdim=True).values).median(0).values
    return [position for position, ratio in enumerate(ratios[:-1].tolist()) if not position or ratio > _SINK_LENGTH]


def logit_target(frozen: FrozenPass, directions: Float[Tensor, "logit d_model"]) -> Placed:
    """From directions of the folded unembedding."""
    positions = torch.full([len(directions)], len(frozen.embed) - 1)
    vectors = directions.to(frozen.last) / frozen.unembedding.norm.scale(frozen.last)
    return Placed.at(reading_stage(frozen, len(frozen.blocks)), positions, vectors)


def attribute(frozen: FrozenPass, target: Placed, eligible: Bool[Tensor, "position"], most: int | None) -> Attributions:
    """Keeps the `most` units with the largest attributions, of either sign, at the `eligible` positions."""
    biases, unexplained, found = list[Tensor](), {}, []
    positions = eligible.nonzero()[:, 0]
    for seen in walk_back(frozen, target, {}, biases):
        layer, gradient = seen.stage // 3, seen.stream[0]
        if layer == len(frozen.blocks):
            continue
        block = frozen.blocks[layer]
        for kind, written in block.unexplained.items():
            if writing_stage(layer, kind) == seen.stage:
                unexplained[layer, kind] = (gradient * written).sum(1)
        if seen.units is not None and block.mlp is not None:
            activations, gradients = (pick(one, positions).flatten() for one in (block.mlp.activations, seen.units[0]))
            count = min(most or len(gradients), len(gradients))
            top = (activations * gradients).abs().topk(count, sorted=False).indices.sort().values
            found.append((layer, seen.units.shape[2], top, activations[top], gradients[top]))
    rest = {"biases": float(torch.stack(biases).sum()) if biases else 0.0}
    if frozen.pos_embed is not None:
        rest["positions"] = float((gradient * frozen.pos_embed).sum())
    unexplained = _on_host(dict(sorted(unexplained.items())))
    if unexplained:
        rest["errors"] = sum(float(one.sum()) for one in unexplained.values())
    return Attributions((gradient * frozen.embed).sum(1).cpu(), _table(found[::-1], positions, most), unexplained, rest)


def require_sum(found: Attributions, total: float, precision: torch.dtype) -> None:
    """`total` is the target's value in the model's own pass."""
    parts = [*found.tokens.tolist(), *found.rest.values()]
    if not abs(math.fsum(parts) - total) <= 5 * tolerance(precision) * max(math.fsum(map(abs, parts)), 1):
        raise InterpError(
            f"The attributions add up to {math.fsum(parts):.4g}, and the logit is {total:.4g}, so this model does "
            "something that a graph leaves out. Remove any hooks of your own. `attribution` may still work."
        )


def _on_host(rows: dict[tuple[int, str], Tensor]) -> dict[tuple[int, str], Tensor]:
    return dict(zip(rows, torch.stack(list(rows.values())).cpu(), strict=True)) if rows else {}


def _table(found: list[tuple[int, int, Tensor, Tensor, Tensor]], positions: Tensor, most: int | None) -> UnitTable:
    if not found:
        return UnitTable(torch.zeros(0, 3, dtype=torch.long), torch.zeros(0), torch.zeros(0))
    flat, activations, gradients = (torch.cat([one[part] for one in found]).cpu() for part in (2, 3, 4))  # type: ignore[misc]
    counts = torch.tensor([len(one[2]) for one in found])
    layers, widths = torch.tensor([one[:2] for one in found]).repeat_interleave(counts, dim=0).unbind(1)
    table = UnitTable(torch.stack([layers, positions[flat // widths], flat % widths], dim=1), activations, gradients)
    table = table[activations != 0]
    return table[table.attributions.abs().topk(min(most or len(table), len(table))).indices.sort().values]
