"""Carries gradients back through a frozen pass, and writes forward, for many rows at once.

A *stage* is a state of the stream: `3 * layer` before a block, one more after its mixer, and two more after its MLP.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.engine import Biases, FrozenPass, Units, at_once, indexes_for, longest_first, pick

Stopped = Mapping[int, Units] | None
"""By layer, the units that let nothing through. None is all of them."""


def writing_stage(layer: int, kind: str = "mlp_out") -> int:
    return 3 * layer + (1 if kind == "attn_out" else 2)


def reading_stage(frozen: FrozenPass, layer: int) -> int:
    """Of a layer's MLP, or of the logits after the last."""
    return 3 * layer + (layer < len(frozen.blocks) and not frozen.blocks[layer].parallel)


@dataclass(frozen=True)
class Placed:
    """Vectors at places in the stream: what sources write, or the gradients of targets. Those of one row add up."""

    stages: Int[Tensor, "vector"]
    positions: Int[Tensor, "vector"]
    vectors: Float[Tensor, "vector d_model"]
    rows: Int[Tensor, "vector"]

    @classmethod
    def at(cls, stage: int, positions: Tensor, vectors: Tensor) -> "Placed":
        return cls(torch.full_like(positions, stage), positions, vectors, torch.arange(len(positions)))

    @classmethod
    def joined(cls, parts: Sequence["Placed"]) -> "Placed":
        """With a row for each vector."""
        stages, positions, vectors = (
            torch.cat([getattr(part, name) for part in parts]) for name in ("stages", "positions", "vectors")
        )
        return cls(stages, positions, vectors, torch.arange(len(stages)))

    def take(self, chosen: Tensor) -> "Placed":
        """With a row for each vector."""
        return Placed(
            self.stages[chosen], self.positions[chosen], pick(self.vectors, chosen), torch.arange(len(chosen))
        )

    def of_rows(self, rows: Sequence[int]) -> "Placed":
        """Numbered in that order."""
        vectors, places = (self.rows[:, None] == torch.tensor(rows)).nonzero(as_tuple=True)
        return replace(self.take(vectors), rows=places)

    def largest(self, values: Tensor) -> list[int]:
        """For each row, of its vectors' stages or positions."""
        return values.new_zeros(int(self.rows.max()) + 1).scatter_reduce(0, self.rows, values, "amax").tolist()

    @cached_property
    def by_stage(self) -> dict[int, tuple[Tensor, Tensor]]:
        """The vectors at each stage, and each one's number among those at its position."""
        found: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        counts: defaultdict[tuple[int, int], int] = defaultdict(int)
        for index, place in enumerate(zip(self.stages.tolist(), self.positions.tolist(), strict=True)):
            found[place[0]].append((index, counts[place]))
            counts[place] += 1
        return {stage: torch.tensor(own).unbind(1) for stage, own in found.items()}  # type: ignore[misc]

    def add_to(self, stream: Float[Tensor, "row position d_model"], stage: int) -> None:
        if stage in self.by_stage:
            own = self.by_stage[stage][0]
            places = indexes_for(stream, self.rows[own], self.positions[own])
            stream.index_put_(places, pick(self.vectors, own), accumulate=True)

    def dot(self, gradient: Float[Tensor, "row position d_model"], stage: int) -> tuple[Tensor, Tensor]:
        """Which vectors lie at this stage and within these positions, and their products `[row, vector]`."""
        own, slots = self.by_stage[stage]
        inside = self.positions[own] < gradient.shape[1]
        own, slots = own[inside], slots[inside]
        table = gradient.new_zeros(gradient.shape[1], int(slots.max()) + 1 if len(own) else 0, gradient.shape[2])
        places = indexes_for(table, self.positions[own], slots)
        table[places] = pick(self.vectors, own)
        return own, (table @ gradient.permute(1, 2, 0))[places].T


@dataclass(frozen=True)
class Gradients:
    """Of the first rows: those whose targets lie at or above this stage."""

    stage: int
    stream: Float[Tensor, "row position d_model"]
    units: Float[Tensor, "row position unit"] | None = None
    """At the units of the MLP that the walk has just come through."""
    heads: Float[Tensor, "row position kv_head group d_head"] | None = None
    """Likewise at the heads' mixed values."""


def walk_back(frozen: FrozenPass, targets: Placed, stopped: Stopped, biases: Biases = None) -> Iterator[Gradients]:
    """Rows come from the highest stage to the lowest. None is computed above its stage, or after the last target."""
    tops, last = targets.largest(targets.stages), int(targets.positions.max())
    stream = targets.vectors.new_zeros(len(tops), last + 1, targets.vectors.shape[1])
    live, from_mlp = stream[:0], None
    for stage in range(tops[0], -1, -1):
        (layer, phase), units, heads = divmod(stage, 3), None, None
        if len(live):  # from the stage above, through what lies between
            block = frozen.blocks[layer]
            frozen.tidy()
            if phase == 2 and block.stream_scale != 1:
                live *= block.stream_scale
            if phase == 1 and block.mlp is not None and stopped is None:
                from_mlp = block.mlp.around(live)
            elif phase == 1 and block.mlp is not None and stopped is not None:
                from_mlp, units = block.mlp.backward(live, stopped.get(layer), biases)
            if phase == 0 and block.attention is not None:
                change, heads = block.attention.backward(live, biases)
                live += change
            if from_mlp is not None and stage == reading_stage(frozen, layer):
                stream[: len(from_mlp)] += from_mlp
                from_mlp = None
        targets.add_to(stream, stage)
        live = stream[: sum(top >= stage for top in tops)]
        yield Gradients(stage, live, units, heads)


def walk_forward(
    frozen: FrozenPass, sources: Placed, stopped: Mapping[int, Units], length: int, layers: int
) -> Iterator[tuple[int, Float[Tensor, "row position kv_head d_head"]]]:
    """Each of the first `layers` that has attention, with the part of its values that comes from each row."""
    stream = sources.vectors.new_zeros(int(sources.rows.max()) + 1, length, sources.vectors.shape[1])
    for layer in range(int(sources.stages.min()) // 3, layers):
        block = frozen.blocks[layer]
        frozen.tidy()
        sources.add_to(stream, 3 * layer)
        beside = block.mlp.forward(stream, stopped.get(layer)) if block.mlp and block.parallel else None
        if block.attention is not None:
            written, values = block.attention.forward(stream)
            stream += written
            yield layer, values
        sources.add_to(stream, 3 * layer + 1)
        if block.mlp is not None and layer + 1 < layers:
            stream += block.mlp.forward(stream, stopped.get(layer)) if beside is None else beside
        sources.add_to(stream, 3 * layer + 2)
        stream *= block.stream_scale


def rows_at_once(frozen: FrozenPass, length: int, through_units: bool) -> int:
    """The frozen pass is held meanwhile, so a step takes a part of its budget."""
    units = max((block.mlp.activations.shape[1] for block in frozen.blocks if block.mlp and through_units), default=0)
    return at_once(4 * frozen.embed.element_size() * length * (7 * frozen.embed.shape[1] + 3 * units))


def edge_weights(
    frozen: FrozenPass, targets: Placed, sources: Placed, stopped: Stopped, heads: dict[int, Tensor] | None = None
) -> Float[Tensor, "target source"]:
    """What each source writes, dotted with the gradient of each row of targets where it is written.

    `heads` is filled, by layer, with each target's gradient at the mixed values of its own position.
    """
    tops, ends = targets.largest(targets.stages), targets.largest(targets.positions)
    weights = sources.vectors.new_zeros(len(tops), len(sources.rows))
    for batch in longest_first(ends, lambda end: rows_at_once(frozen, end + 1, stopped is not None)):
        batch.sort(key=lambda row: -tops[row])
        rows, positions = torch.tensor(batch), torch.tensor(ends)[batch]
        for seen in walk_back(frozen, targets.of_rows(batch), stopped):
            if seen.stage in sources.by_stage:
                own, products = sources.dot(seen.stream, seen.stage)
                weights[indexes_for(weights, rows[: len(products), None], own)] = products
            if heads is not None and seen.heads is not None:
                count = len(seen.heads)
                kept = heads.setdefault(seen.stage // 3, weights.new_zeros(len(tops), *seen.heads.shape[2:]))
                kept[indexes_for(kept, rows[:count])] = pick(seen.heads, torch.arange(count), positions[:count])
    return weights.cpu()
