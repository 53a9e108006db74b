"""A circuit in the prompt's own tokens: the explorer, its seeds, and its main firings with their causes."""

import os
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from interp.analyzers.acc.circuit import SIDE_NAMES, PromptCircuit
from interp.analyzers.acc.traced import Details, TracedCircuit, explorer
from interp.analyzers.base.predictions import list_predictions, name_options, prompt_folds, show_prediction
from interp.analyzers.base.result import Result
from interp.errors import InterpError, counted
from interp.report import Block, Fold, Note, Table, Verdict, join_tokens, number, token_at, with_interval
from interp.store import to_plain

SHOWN_PROMPTS = 24
_SEEDS, _FIRINGS, _CAUSES, _LISTED_EDGES = 8, 8, 3, 1000


@dataclass(frozen=True)
class CircuitsFindings:
    circuits: list[PromptCircuit]


WithCircuits = TypeVar("WithCircuits", bound=CircuitsFindings)


class CircuitsResult(Result[WithCircuits]):
    """A result with one circuit for each prompt."""

    def circuit(self, prompt: int = 0) -> TracedCircuit:
        """`result.circuit(3)` draws itself, exports, and stands `beside` another."""
        count = len(self.found.circuits)
        if not isinstance(prompt, int) or not -count <= prompt < count:
            raise InterpError(f"This result has the circuits of prompts 0 to {count - 1}, not of {prompt!r}.")
        prompt %= count
        return traced(self.found.circuits[prompt], self.tokens(prompt), f"{prompt}: ", self._details(prompt))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Also as a picture of its circuit or as `.graphml`, if it has one circuit."""
        if Path(path).suffix.lower() not in (".svg", ".graphml", ".png", ".pdf"):
            return super().save(path)
        if (count := len(self.found.circuits)) > 1:
            raise InterpError(f"This result has {count} circuits. Choose one: result.circuit(0).save({str(path)!r}).")
        return self.circuit().save(path)

    def _details(self, prompt: int) -> Details:
        return {}

    def _explorer(self) -> list[Block]:
        circuits = [self.circuit(prompt) for prompt in range(min(len(self.found.circuits), SHOWN_PROMPTS))]
        drawn = {prompt: circuit for prompt, circuit in enumerate(circuits) if circuit.graph.edges}
        return [explorer(list(drawn.values()), prompts=list(drawn))] if drawn else []

    def _no_signal(self, verb: str) -> list[Block]:
        notes = dict.fromkeys(note for circuit in self.found.circuits for note in circuit.notes)
        return [Verdict(None, " ".join([f"No edge leads into a head, so there is no signal to {verb}.", *notes]))]


def traced(circuit: PromptCircuit, tokens: list[str], label: str, details: Details | None = None) -> TracedCircuit:
    prediction = circuit.prediction
    versus = circuit.seeding == "linear" and prediction.contrast
    output = name_options(prediction.answer) + (f" over {name_options(prediction.contrast)}" if versus else "")
    text = join_tokens(tokens)
    title = label + (text if len(text) <= 90 else f"…{text[-89:]}")
    output = "the direction" if circuit.directed else "the named heads" if circuit.seeding == "head" else output
    return TracedCircuit(circuit, tokens, title, output, details or {})


class ACCResult(CircuitsResult[CircuitsFindings]):
    """`circuits[prompt]` has `nodes`, `edges` and `firings`; `to_frame()` has one row for each edge."""

    def records(self) -> list[dict[str, Any]]:
        records = []
        for index, circuit in enumerate(self.found.circuits):
            for edge in circuit.edges:
                record = {"prompt": index, **to_plain(edge)}
                for end, place in (("upstream", edge.upstream), ("downstream", edge.downstream)):
                    node = {} if place is None else vars(circuit.nodes[place])
                    record |= {f"{end}_{key}": node.get(key) for key in ("kind", "layer", "head", "dest", "src")}
                records.append(record)
        return records

    def findings(self) -> list[Block]:
        views = [_CircuitView(self.circuit(i), one) for i, one in enumerate(self.found.circuits[:SHOWN_PROMPTS])]
        if len(views) == 1:
            prediction, drawn, tables = views[0].prediction(), self._explorer(), views[0].tables()
            return [self._verdict().showing(prediction[1], *(drawn or tables[:1])), *prediction, *drawn, *tables]
        listed = list_predictions(self.prompts, [circuit.prediction for circuit in self.found.circuits])
        folds = prompt_folds(self.prompts[: len(views)], lambda i: [*views[i].prediction(), *views[i].tables()])
        return [self._verdict(), listed, *self._explorer(), *folds]

    def _verdict(self) -> Verdict:
        if not (controls := [circuit.control for circuit in self.found.circuits if circuit.control]):
            return Verdict(None, "No head's attention is explained, so there is no signal to remove.")
        won = sum(control.after < control.control.at_least for control in controls)
        before, after, random = (
            number(fmean(own)) for own in zip(*((c.attention, c.after, c.control.value) for c in controls), strict=True)
        )
        reason = (
            f"Removing the circuit's signals takes its heads' attention from {before} to {after} on average, against "
            f"{random} for as many random channels."
        )
        return Verdict(
            2 * won > len(controls),
            reason + f" It is clearly lower in {won} of {len(controls)} circuits." * (len(controls) > 1),
        )


class _CircuitView:
    def __init__(self, traced: TracedCircuit, circuit: PromptCircuit) -> None:
        self.traced, self.circuit, self.tokens = traced, circuit, traced.tokens
        self.nodes, self.edges, self.incoming = circuit.nodes, circuit.edges, circuit.incoming
        self._name = traced.node_name

    def prediction(self) -> list[Block]:
        notes = (Note(note, caution=True) for note in self.circuit.notes)
        return [*show_prediction(self.tokens, self.circuit.prediction), *notes]

    def tables(self) -> list[Block]:
        blocks: list[Block] = [self._seeds()] if self.edges and self.circuit.seeding != "head" else []
        if self.circuit.firings:
            blocks += [self._firings(), Note(self._totals()), self._all_edges()]
        return blocks

    def _seeds(self) -> Table:
        seeds = [self.edges[i] for i in self.incoming[None]]
        unit = "adds" if self.circuit.directed else "logits" if self.circuit.seeding == "linear" else "nats"
        rows = [
            [self._name(seed.upstream), number(self.nodes[seed.upstream].attention), number(seed.weight, "+.2f")]
            for seed in seeds[:_SEEDS]
        ]
        if rest := seeds[_SEEDS:]:
            rows.append([f"{len(rest)} more", "", number(sum(seed.weight for seed in rest), "+.2f")])
        caption = "What each adds directly, and for a head through that one source token. Positive helps the answer."
        return Table(["component", "attention", unit], rows, f"What writes {self.traced.output}", caption)

    def _firings(self) -> Table:
        rank = {node: place for place, node in enumerate(self.traced.main_firings())}
        firings = sorted(self.circuit.firings, key=lambda firing: rank.get(firing.node, len(rank)))[:_FIRINGS]
        rows = []
        for firing in sorted(firings, key=lambda firing: -self.nodes[firing.node].layer):
            node = self.nodes[firing.node]
            what = [
                f"head {node.layer}.{node.head}: {number(node.attention)}",
                f"{token_at(self.tokens, node.dest)}→{token_at(self.tokens, node.src)}",
            ]
            for side, name in SIDE_NAMES.items():
                edges = [self.edges[i] for i in self.incoming[firing.node] if self.edges[i].side == side]
                causes = [f"{number(edge.weight)} {self._name(edge.upstream)}" for edge in edges[:_CAUSES]]
                if len(edges) > _CAUSES:
                    causes[-1] += f" (+{len(edges) - _CAUSES})"
                outcome = firing.removal(side)
                causes = causes or ["not resolved" if outcome.after is None else "only signals at rival keys"]
                rows.append(
                    [what if side == "dest" else "", name, causes, number(outcome.after), number(outcome.control)]
                )
        caption = (
            "Each cause is given with the attention that its signal accounts for; (+n) counts smaller ones. "
            "Without: the attention after removing those signals. Control: the attention after removing as many "
            "random channels."
        )
        title = f"Why those heads attend where they do (the main {len(firings)} of {len(self.circuit.firings)})"
        return Table(["attends", "into its", "because of", "without", "control"], rows, title, caption)

    def _totals(self) -> str:
        heads = {(node.layer, node.head) for node in self.nodes if node.kind == "head"}
        text = f"The whole circuit has {counted(len(self.nodes), 'node')} in {counted(len(heads), 'head')}"
        text += f", and {counted(len(self.edges), 'edge')}."
        if control := self.circuit.control:
            text += f" Mean attention: {number(control.attention)}; without its signals {number(control.after)}; "
            text += f"control {with_interval(control.control)}."
        return text

    def _all_edges(self) -> Fold:
        edges = [(index, self.edges[index]) for index in self.traced.main_edges()]
        rows = [
            {
                "edge": index,
                "from": self._name(edge.upstream),
                "to": self._name(edge.downstream),
                "into its": SIDE_NAMES[edge.side],
                "weight": number(edge.weight, ".3f"),
                "channels": " ".join(map(str, edge.channels)),
                "signal norm": number(edge.signal_norm),
            }
            for index, edge in edges[:_LISTED_EDGES]
        ]
        count = f"All {len(edges)}" if len(rows) == len(edges) else f"The first {len(rows)} of {len(edges)}"
        return Fold(f"{count} edges into heads", [Table.of(rows)])
