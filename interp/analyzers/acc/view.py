"""A circuit in the prompt's own tokens: the explorer, its seeds, and its main firings with their causes."""

import os
from pathlib import Path
from typing import Any

from interp.analyzers.acc.circuit import SIDE_NAMES
from interp.analyzers.acc.flows import incoming
from interp.analyzers.acc.traced import Details, TracedCircuit, explorer
from interp.analyzers.base.predictions import list_predictions, name_options, show_prediction
from interp.analyzers.base.result import Result
from interp.errors import InterpError
from interp.report import Block, Fold, Note, Table, Verdict, join_tokens, number, token_at, with_interval
from interp.stats import end_of

SHOWN_PROMPTS = 24
_SEEDS, _FIRINGS, _CAUSES, _LISTED_EDGES = 8, 8, 3, 1000


class CircuitsResult(Result):
    """A result with one circuit for each prompt."""

    def circuit(self, prompt: int = 0) -> TracedCircuit:
        """`result.circuit(3)` draws itself, exports, and stands `beside` another."""
        count = len(self["circuits"])
        if not isinstance(prompt, int) or not -count <= prompt < count:
            raise InterpError(f"This result has the circuits of prompts 0 to {count - 1}, not of {prompt!r}.")
        prompt %= count
        return traced(self["circuits"][prompt], self.prompts[prompt]["tokens"], f"{prompt}: ", self._details(prompt))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Also as a picture of its circuit or as `.graphml`, if it has one circuit."""
        if Path(path).suffix.lower() not in (".svg", ".graphml", ".png", ".pdf"):
            return super().save(path)
        if (count := len(self["circuits"])) > 1:
            raise InterpError(f"This result has {count} circuits. Choose one: result.circuit(0).save({str(path)!r}).")
        return self.circuit().save(path)

    def _details(self, prompt: int) -> Details:
        return {}

    def _explorer(self) -> list[Block]:
        circuits = [self.circuit(prompt) for prompt in range(min(len(self["circuits"]), SHOWN_PROMPTS))]
        drawn = [circuit for circuit in circuits if circuit.edges]
        return [explorer(drawn)] if drawn else []


def traced(circuit: dict[str, Any], tokens: list[str], label: str, details: Details | None = None) -> TracedCircuit:
    prediction = circuit["prediction"]
    versus = circuit["seeding"] == "linear" and prediction["contrast"]
    output = name_options(prediction["answer"]) + (f" over {name_options(prediction['contrast'])}" if versus else "")
    text = join_tokens(tokens)
    title = label + (text if len(text) <= 90 else f"…{text[-89:]}")
    return TracedCircuit(circuit, tokens, title, "the direction" if circuit.get("directed") else output, details or {})


class ACCResult(CircuitsResult):
    """`circuits[prompt]` has `nodes`, `edges` and `firings`; `to_frame()` has one row for each edge."""

    def records(self) -> list[dict[str, Any]]:
        records = []
        for index, circuit in enumerate(self["circuits"]):
            for edge in circuit["edges"]:
                record = {"prompt": index, **edge}
                for end in ("upstream", "downstream"):
                    node = {} if edge[end] is None else circuit["nodes"][edge[end]]
                    record |= {f"{end}_{key}": node.get(key) for key in ("kind", "layer", "head", "dest", "src")}
                records.append(record)
        return records

    def findings(self) -> list[Block]:
        views = [_CircuitView(self.circuit(prompt)) for prompt in range(min(len(self.prompts), SHOWN_PROMPTS))]
        if len(views) == 1:
            return [*self._verdict(), *views[0].prediction(), *self._explorer(), *views[0].tables()]
        listed = list_predictions(self.prompts, [circuit["prediction"] for circuit in self["circuits"]])
        first, *others = ([*view.prediction(), *view.tables()] for view in views)
        folded = [Fold(f"Prompt {view.traced.title}", blocks) for view, blocks in zip(views[1:], others, strict=True)]
        return [*self._verdict(), listed, *self._explorer(), Note("Prompt 0:"), *first, *folded]

    def _verdict(self) -> list[Block]:
        controls = [circuit["control"] for circuit in self["circuits"] if circuit["control"]]
        won = sum(control["after"] < end_of(control["control"], "low") for control in controls)
        where = f" in {won} of {len(controls)} circuits" if len(controls) > 1 else ""
        lowers = "lowers" if won or where else "is not shown to lower"
        reason = f"Removing the signals {lowers} attention more than removing random channels does{where}."
        return [Verdict(2 * won > len(controls), reason)] if controls else []


class _CircuitView:
    def __init__(self, circuit: TracedCircuit) -> None:
        self.traced, self.circuit, self.tokens = circuit, circuit.data, circuit.tokens
        self.nodes, self.edges, self.incoming = circuit.nodes, circuit.edges, incoming(circuit.data)
        self._name = circuit.node_name

    def prediction(self) -> list[Block]:
        notes = (Note(note, caution=True) for note in self.circuit["notes"])
        return [*show_prediction(self.tokens, self.circuit["prediction"]), *notes]

    def tables(self) -> list[Block]:
        blocks: list[Block] = [self._seeds()] if self.edges else []
        if self.circuit["firings"]:
            blocks += [self._firings(), Note(self._totals()), self._all_edges()]
        return blocks

    def _seeds(self) -> Table:
        seeds = [self.edges[i] for i in self.incoming[None]]
        unit = "adds" if self.circuit.get("directed") else "logits" if self.circuit["seeding"] == "linear" else "nats"
        rows = [
            [
                self._name(seed["upstream"]),
                number(self.nodes[seed["upstream"]]["attention"]),
                number(seed["weight"], "+.2f"),
            ]
            for seed in seeds[:_SEEDS]
        ]
        if rest := seeds[_SEEDS:]:
            rows.append([f"{len(rest)} more", "", number(sum(seed["weight"] for seed in rest), "+.2f")])
        return Table(["seed", "attention", unit], rows, f"What writes {self.traced.output}")

    def _firings(self) -> Table:
        rank = {node: place for place, node in enumerate(self.traced.main_firings())}
        firings = sorted(self.circuit["firings"], key=lambda firing: rank.get(firing["node"], len(rank)))[:_FIRINGS]
        rows = []
        for firing in sorted(firings, key=lambda firing: -self.nodes[firing["node"]]["layer"]):
            node = self.nodes[firing["node"]]
            what = [
                f"head {node['layer']}.{node['head']}: {number(node['attention'])}",
                f"{token_at(self.tokens, node['dest'])}→{token_at(self.tokens, node['src'])}",
            ]
            for side, name in SIDE_NAMES.items():
                edges = [self.edges[i] for i in self.incoming[firing["node"]] if self.edges[i]["side"] == side]
                causes = [f"{number(edge['weight'])} {self._name(edge['upstream'])}" for edge in edges[:_CAUSES]]
                if len(edges) > _CAUSES:
                    causes[-1] += f" (+{len(edges) - _CAUSES})"
                outcome = firing[side]
                causes = causes or ["not resolved" if outcome["after"] is None else "only signals at rival keys"]
                rows.append(
                    [what if side == "dest" else "", name, causes, number(outcome["after"]), number(outcome["control"])]
                )
        caption = (
            "Each cause is given with the attention that its signal accounts for; (+n) counts smaller ones. "
            "Without: the attention once that side's signals are removed. Random: once as many random channels "
            "of the same components are."
        )
        title = f"Why those heads attend where they do (the main {len(firings)} of {len(self.circuit['firings'])})"
        return Table(["attends", "side", "because of", "without", "random"], rows, title, caption)

    def _totals(self) -> str:
        heads = {(node["layer"], node["head"]) for node in self.nodes if node["kind"] == "head"}
        text = f"The whole circuit has {len(self.nodes)} nodes in {len(heads)} heads, and {len(self.edges)} edges."
        if control := self.circuit["control"]:
            text += (
                f" Removing a side's signals takes attention from {number(control['attention'])} to "
                f"{number(control['after'])} on average; random channels leave {with_interval(control['control'])}."
            )
        return text

    def _all_edges(self) -> Fold:
        edges = [(index, self.edges[index]) for index in self.traced.main_edges()]
        rows = [
            [
                str(index),
                self._name(edge["upstream"]),
                self._name(edge["downstream"]),
                SIDE_NAMES[edge["side"]],
                number(edge["weight"], ".3f"),
                " ".join(map(str, edge["channels"])),
                number(edge["signal_norm"]),
            ]
            for index, edge in edges[:_LISTED_EDGES]
        ]
        count = f"All {len(edges)}" if len(rows) == len(edges) else f"The first {len(rows)} of {len(edges)}"
        return Fold(
            f"{count} edges into heads",
            [Table(["edge", "from", "to", "side", "weight", "channels", "signal norm"], rows)],
        )
