"""The circuits of one faithfulness run, as sets of numbered parts. Those that coincide are run once."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from interp.analyzers.edges.ablation_runs import Ablation, AblationRuns
from interp.analyzers.edges.candidates import CandidateCircuit
from interp.analyzers.edges.units import Unit, all_units
from interp.errors import InterpError

Parts = NDArray[np.int64]
"""Edges by their place in the graph, or units by theirs among all of the circuit's kinds."""


class CircuitSet:
    """The distinct circuits of one faithfulness run."""

    FULL, EMPTY = 0, 1

    def __init__(self, runs: AblationRuns, candidate: CandidateCircuit, knockout: bool) -> None:
        self._knockout = knockout
        self._runs, self._graph, self._candidate = runs, runs.graph, candidate
        self._edges = candidate.unit == "edge"
        self._units = [unit for kind in candidate.kinds for unit in all_units(runs.reader, kind)]
        self.total = len(self._graph) if self._edges else len(self._units)
        if candidate.importance is not None:
            scored, layers = ~np.isnan(candidate.importance), len({unit.layer for unit in self._units})
            shape = self._graph.exists.shape if self._edges else (layers, self.total // layers)[: scored.ndim]
            if scored.shape != shape or (self._edges and not np.array_equal(scored, self._graph.exists)):
                raise InterpError(
                    f"This result ranks the {candidate.unit}s of a model of another shape than "
                    f"{runs.model.name}: {list(scored.shape)} with {scored.sum()} scored, not {list(shape)} "
                    f"with {self.total}. A sweep must cover every layer and {candidate.unit}."
                )
        self._entries: dict[Hashable, int] = {}
        self._ablations: list[Ablation] = []
        self._kept: list[int] = []
        self._values = np.empty(0)
        for parts in (np.arange(self.total), np.arange(0)):
            self._enter(parts, [], knockout=False)

    def ranking(self, signed: bool) -> Parts:
        """Every part, the most important or the largest first. Unscored heads come last."""
        importance = self._candidate.importance
        assert importance is not None
        values = importance[self._graph.exists.numpy()] if self._edges else importance.ravel()
        return np.argsort(-values if signed else -np.abs(values), kind="stable")

    def chosen(self, size: int | None) -> Parts:
        """The candidate's members, or the first `size` of them.

        A knockout takes a ranking's most helpful parts, since with those that oppose them it would cancel out.
        """
        if self._candidate.importance is not None:
            parts = self.ranking(signed=self._knockout)
        elif self._edges:
            parts = np.flatnonzero(self._graph.mask(self._candidate.edges)[self._graph.exists])
        else:
            numbers = {unit: number for number, unit in enumerate(self._units)}
            parts = np.array([numbers[unit._replace(at=None)] for unit in self._candidate.units])
        if size is not None and size > len(parts):
            raise InterpError(f"faithfulness.size is {size}, but the result has {len(parts)} {self._candidate.unit}s.")
        return parts[:size]

    def like(self, parts: Parts, order: Parts) -> Parts:
        """As many from the start of a random order, of the same kinds in turn."""
        if len(self._candidate.kinds) < 2:
            return order[: len(parts)]
        by_kind = {kind: iter([i for i in order if self._units[i].kind == kind]) for kind in self._candidate.kinds}
        return np.array([next(by_kind[self._units[part].kind]) for part in parts])

    def names(self, parts: Parts) -> list[str]:
        if not self._edges:
            return [*map(str, self._placed(parts, self._candidate.units))]
        names = self._graph.names(self._graph.exists)
        return [names[part] for part in parts]

    def enter(self, parts: Parts) -> int:
        """The i-th unit is kept where the candidate's i-th is, so random circuits match it in positions too."""
        return self._enter(parts, self._candidate.units, self._knockout)

    def run(self, label: str) -> None:
        self._values = np.vstack(self._runs.measure(self._ablations[self.EMPTY :], label))

    def values(self, entries: Any) -> NDArray[np.float64]:
        """`[..., prompt]` for one entry or an array of them."""
        return self._values[entries]

    def kept(self, entries: Any) -> float:
        """How many parts are left once edges on no route to the logits are dropped; for several, their mean."""
        return self._kept[entries] if isinstance(entries, int) else float(np.array(self._kept)[entries].mean())

    def _enter(self, parts: Parts, placed: list[Unit], knockout: bool) -> int:
        key: Hashable
        if self._edges:
            edges = self._graph.select(torch.as_tensor(parts))
            if knockout:
                edges = self._graph.exists & ~edges
            elif self._candidate.importance is not None:
                edges = self._graph.pruned(edges)
            key, kept, ablation = edges.numpy().tobytes(), int(edges.sum()), self._runs.keeping_edges(edges)
        else:
            units = self._placed(parts, placed)
            key, kept = (knockout, frozenset(units)), self.total - len(units) if knockout else len(units)
            ablation = self._runs.keeping_units(units, inverted=knockout)
        if key not in self._entries:
            self._entries[key] = len(self._ablations)
            self._ablations.append(ablation)
            self._kept.append(kept)
        return self._entries[key]

    def _placed(self, parts: Parts, placed: list[Unit]) -> list[Unit]:
        units = [self._units[part] for part in parts.tolist()]
        return [unit._replace(at=own.at) for unit, own in zip(units, placed, strict=False)] if placed else units
