"""Reads the setting `circuit`: a list of heads or edges, or the result of another analyzer."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from interp.analyzers.acc import CircuitGraph, CircuitsResult, TracedCircuit, head_counts
from interp.analyzers.base.result import Result
from interp.analyzers.counterfactual.metrics import gap_is_negligible
from interp.analyzers.counterfactual.units import UnitReader
from interp.analyzers.edges.eap_view import EAPResult
from interp.analyzers.edges.graph import ARROW
from interp.analyzers.edges.units import KINDS, Unit, checked_units, parse_units
from interp.analyzers.patching import AttributionPatchingResult, PatchingResult
from interp.errors import InterpError
from interp.store import from_plain, read_results

_FORMS = (
    "Give heads (9.9,9.6,10.0), MLPs (mlp_out.0), neurons (mlp_post.9.100), features (feature.123) or edges "
    "(z.9.9->logits); or a result of eap, acc or patching over such units, or the path of one."
)
_RANKED = (("mlp_out", "layer"), ("mlp_post", "layer", "neuron"), ("feature", "site", "feature"))
"""Beside heads: the kinds and axes of the sweeps that rank units."""


@dataclass(frozen=True, eq=False)
class CandidateCircuit:
    """A fixed set of `units` or of `edges`, or a ranking by `importance`."""

    kinds: list[str]
    """The kinds of site of its units. Empty if it is of edges."""
    units: list[Unit] = field(default_factory=list)
    edges: list[str] = field(default_factory=list)
    importance: NDArray[np.float64] | None = None
    """`[layer, unit]` or `[sender, receiver]`, positive where ablation harms the behaviour, NaN where unscored."""
    source: Result[Any] | None = None
    """The result that it was read from."""
    oriented: bool = True
    """False where nothing says which way the metric is better, and `importance` takes higher to be."""

    @classmethod
    def of(cls, units: list[Unit]) -> "CandidateCircuit":
        return cls([kind for kind in KINDS if any(unit.kind == kind for unit in units)], units)

    @property
    def unit(self) -> str:
        """What one of its parts is called."""
        return "edge" if not self.kinds else "unit" if self.kinds[1:] else KINDS[self.kinds[0]]

    @property
    def places(self) -> list[int | str]:
        """The positions and spans that its units name."""
        return list(dict.fromkeys(place for unit in self.units for place in unit.at or ()))

    def on(self, reader: UnitReader) -> "CandidateCircuit":
        """Checked against a model."""
        if reader.sae is not None and "feature" not in self.kinds:
            raise InterpError("An `sae` was given, but the circuit has no feature, such as 'feature.123'.")
        return replace(self.of(checked_units(reader, self.units)), source=self.source) if self.units else self


def read_candidate(circuit: Any) -> CandidateCircuit:
    if isinstance(circuit, Mapping) and "analyzer" in circuit:
        circuit = Result.from_dict(circuit)
    if isinstance(circuit, Result):
        return _from_result(circuit)
    if isinstance(circuit, TracedCircuit) or (isinstance(circuit, Mapping) and "nodes" in circuit):
        saved = circuit.data if isinstance(circuit, TracedCircuit) else dict(circuit)
        source: Result[Any] = Result("acc", {}, {}, prompts=[saved] if "token_ids" in saved else [])
        return replace(_from_graphs([from_plain(CircuitGraph, saved)], "acc"), source=source)
    if isinstance(circuit, os.PathLike) or (isinstance(circuit, str) and _is_path(circuit)):
        return _from_file(circuit)
    if isinstance(circuit, str):
        circuit = [item.strip("'\"") for item in re.split(r"\s*,\s*", _unbracketed(circuit.strip())) if item]
    if not isinstance(circuit, Collection) or hasattr(circuit, "shape"):
        raise InterpError(f"A {type(circuit).__name__} is not a circuit. {_FORMS}")
    if not circuit:
        raise InterpError(f"The circuit is empty. {_FORMS}")
    return (
        CandidateCircuit([], edges=list(circuit)) if _are_edges(circuit) else CandidateCircuit.of(parse_units(circuit))
    )


def refuse_numbers(circuit: Any) -> Any:
    """For the settings' check: command-line text that JSON would read as numbers is then kept as text."""
    if any(isinstance(item, int | float) for item in (circuit if isinstance(circuit, list | tuple) else [circuit])):
        raise ValueError("write each head as '9.6' or (9, 6): a number cannot tell 10.1 from 10.10")
    return circuit


def _are_edges(items: Collection[Any]) -> bool:
    """Whether a circuit's items name edges rather than heads."""
    arrows = {isinstance(item, str) and ARROW in item for item in items}
    if len(arrows) > 1:
        raise InterpError("A circuit is made of heads ('9.9') or of edges ('z.9.9->logits'), not of both.")
    return False not in arrows


def _is_path(text: str) -> bool:
    return text.lower().endswith(".json") or "/" in text or os.sep in text or os.path.isfile(text)


def _unbracketed(text: str) -> str:
    return text[1:-1].strip() if text.startswith("[") and text.endswith("]") else text


def _from_file(path: str | os.PathLike[str]) -> CandidateCircuit:
    results = [Result.from_dict(saved) for saved in read_results(path)]
    usable = [result for result in results if _holds_circuit(result)] or results[:1]
    if len(usable) > 1:
        raise InterpError(
            f"{Path(path)} holds several circuits ({', '.join(result.analyzer for result in usable)}). "
            "Save one alone, or pass one of `interp.open(path)`."
        )
    return _from_result(usable[0])


def _holds_circuit(result: Result[Any]) -> bool:
    if isinstance(result, PatchingResult | AttributionPatchingResult):
        return (result.found.kind, *result.found.axes) in _RANKED or result.found.axes == ["layer", "head"]
    return isinstance(result, EAPResult | CircuitsResult)


def _from_result(result: Result[Any]) -> CandidateCircuit:
    if not _holds_circuit(result):
        over = f" over {', '.join(result['axes'])}" if "axes" in result else ""
        raise InterpError(f"This result of {result.analyzer}{over} holds no circuit. {_FORMS}")
    if isinstance(result, EAPResult):
        sign, oriented = _better(result, result.found.full, result.found.empty)
        return CandidateCircuit([], importance=-sign * result.found.scores, source=result, oriented=oriented)
    if isinstance(result, AttributionPatchingResult):
        _, oriented = _better(result, result.found.clean, result.found.corrupt)
        return CandidateCircuit([_kind(result)], importance=result.importance, source=result, oriented=oriented)
    if isinstance(result, PatchingResult):
        # A head matters if patching it moves the metric away from the run that is patched, towards the other.
        found, denoising = result.found, result.settings["direction"] == "denoising"
        moved = found.values - (found.corrupt or 0.0) if denoising else found.clean - found.values
        sign, oriented = _better(result, found.clean, found.corrupt)
        return CandidateCircuit([_kind(result)], importance=sign * moved, source=result, oriented=oriented)
    return replace(_from_graphs(result.found.circuits, result.analyzer), source=result)


def _kind(result: PatchingResult | AttributionPatchingResult) -> str:
    """A sweep over the heads' queries, say, ranks the heads too."""
    return "z" if "head" in result.found.axes else result.found.kind


def _from_graphs(graphs: Sequence[CircuitGraph], analyzer: str) -> CandidateCircuit:
    """The heads of ACC++ circuits, those found for the most prompts first. Positions are each prompt's own."""
    if not (counts := head_counts(graphs)):
        raise InterpError(f"This result of {analyzer} has no head in any circuit.")
    return CandidateCircuit.of([Unit(*head) for head, _ in counts.most_common()])


def _better(result: Result[Any], intact: float, broken: float | None) -> tuple[int, bool]:
    """1 if the behaviour raises the metric and -1 if it lowers it, by the result's own gap; and if that is known."""
    metric = result.settings["metric"]
    if broken is not None and not gap_is_negligible(intact, broken, metric):
        return (1 if intact > broken else -1), True
    return (-1 if metric == "kl" else 1), metric in ("logit_diff", "prob", "kl")
