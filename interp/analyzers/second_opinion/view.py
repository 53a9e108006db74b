"""The heads that each method names, where they differ, and what those heads can do alone."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from interp.analyzers.base.result import Result
from interp.analyzers.counterfactual.pairs import Dropped, show_dropped
from interp.analyzers.second_opinion.opinions import HeadOverlap
from interp.errors import InterpError, counted
from interp.report import Block, Heatmap, Note, Table, Verdict, number, with_interval
from interp.stats import Controlled

POOLED = "pooled"
_LABELS = {"acc": "ACC++", "attribution": "attribution", "path-patching": "path patching", "eap": "EAP-IG"}
_LETTERS = dict(zip(_LABELS, "CAPE", strict=True))
_SIGNED = ("attribution", "path-patching", "eap")
_MEASURES = (
    "ACC++: the share of circuits that hold the head. Attribution: the logit difference that it writes. Path patching: "
    "what is lost along paths through no other head when it gets its corrupt output. EAP-IG: an estimate of that loss "
    "along all paths. A rank in brackets marks a head that the method names. Each names as many, however small their "
    "scores."
)


@dataclass(frozen=True, kw_only=True)
class SecondOpinionFindings:
    """The dicts are by method. `heads` and `faithfulness` also have the `pooled` heads."""

    ranked_on: list[int]
    tested_on: list[int]
    dropped: list[Dropped]
    size: int
    scores: dict[str, list[list[float]]]
    ranks: dict[str, list[list[float | None]]]
    heads: dict[str, list[str]]
    agreement: list[HeadOverlap]
    faithfulness: dict[str, Controlled]
    results: dict[str, dict[str, Any]]


class SecondOpinionResult(Result[SecondOpinionFindings]):
    """`heads[method]` are those that it names, from its `scores[method][layer][head]`."""

    def result(self, method: str) -> Result:
        """The whole result of `acc`, `attribution`, `path-patching` or `eap`."""
        if method not in self.found.results:
            raise InterpError(f"There is no result of {method!r} here. Methods: {', '.join(self.found.results)}.")
        return Result.from_dict(self.found.results[method])

    def records(self) -> list[dict[str, Any]]:
        """One row for each head, those that more methods name first."""
        rows = []
        for layer, row in enumerate(self.found.scores["acc"]):
            for head in range(len(row)):
                record: dict[str, Any] = {"layer": layer, "head": head, "named_by": len(self._naming(layer, head))}
                for method in _LABELS:
                    record |= {method: self.found.scores[method][layer][head]}
                    record |= {f"{method}_rank": self.found.ranks[method][layer][head]}
                rows.append(record)
        return sorted(rows, key=lambda row: (-row["named_by"], -abs(row["eap"])))

    def findings(self) -> list[Block]:
        named = [row for row in self.records() if row["named_by"]]
        where = "the same" if self.found.ranked_on == self.found.tested_on else f"{len(self.found.tested_on)} others"
        summary = (
            f"Each method named up to {self.found.size} heads from {counted(len(self.found.ranked_on), 'prompt')}, "
            f"and they were tested on {where}. Of the {len(named)} heads that any names, "
            f"{sum(row['named_by'] == len(_LABELS) for row in named)} are named by all four, and "
            f"{sum(row['named_by'] == 1 for row in named)} by one alone."
        )
        return [
            self._verdict().comparing(
                "Faithfulness",
                {_label(method): found for method, found in self.found.faithfulness.items()},
                {
                    "random heads": max(
                        (one.control for one in self.found.faithfulness.values() if one.control),
                        key=lambda one: one.value,
                        default=None,
                    )
                },
            ),
            Note(summary),
            self._faithfulness(),
            self._map(),
            self._differences(named),
            self._heads(named),
            self._agreement(),
            *show_dropped(self.found.dropped),
        ]

    def _verdict(self) -> Verdict:
        tests = {_label(method): found for method, found in self.found.faithfulness.items() if found.control}
        if not tests:
            return Verdict(None, "The whole model scores nearly the same as with no head.")
        better = [name for name, found in tests.items() if found.clears(found.control)]
        if worse := [name for name in tests if name not in better]:
            rest = f" These do beat them: {'; '.join(better)}." if better else ""
            return Verdict(False, f"These methods' heads are not shown to beat random sets: {'; '.join(worse)}.{rest}")
        if len(self.found.tested_on) > 1 and any(found.low is None for found in tests.values()):
            return Verdict(None, "The whole model is not shown to score differently from one with no head.")
        if self.found.ranked_on == self.found.tested_on:
            return Verdict(None, "The heads beat random sets, but on the prompts that they were found on.")
        return Verdict(True, "On held-out prompts, every method's heads keep more of the behaviour than random sets.")

    def _naming(self, layer: int, head: int) -> tuple[str, ...]:
        return tuple(method for method in _LABELS if f"{layer}.{head}" in self.found.heads[method])

    def _faithfulness(self) -> Table:
        rows = []
        for method, heads in self.found.heads.items():
            found = self.found.faithfulness.get(method)
            control = found.control if found else None
            rows.append([_label(method), str(len(heads)), with_interval(found), with_interval(control)])
        caption = (
            "Every other head gets its corrupt output, and MLPs are left alone: 1 is the whole model's logit "
            "difference, and 0 that with no head. Intervals are 95%, over prompts, and over the draws for random "
            "sets. A set that leaves out heads which oppose the answer can exceed 1."
        )
        columns = ["heads of", "heads", "faithfulness", f"{self.settings['controls']} random sets"]
        return Table(columns, rows, "What each method's heads do alone", caption)

    def _map(self) -> Heatmap:
        layers, heads = range(len(self.found.scores["acc"])), range(len(self.found.scores["acc"][0]))
        naming = [[self._naming(layer, head) for head in heads] for layer in layers]
        return Heatmap(
            [[len(methods) for methods in row] for row in naming],
            layers,
            heads,
            "layer \\ head",
            "Who names which head",
            "C: the ACC++ circuits. A: attribution. P: path patching. E: EAP-IG.",
            labels=[["".join(map(_LETTERS.__getitem__, methods)) for methods in row] for row in naming],
            limit=len(_LABELS),
        )

    def _differences(self, named: list[dict[str, Any]]) -> Table:
        groups: dict[tuple[str, ...], list[str]] = {}
        for row in named:
            groups.setdefault(self._naming(row["layer"], row["head"]), []).append(_name(row))
        rows = [
            [", ".join(map(_LABELS.__getitem__, methods)), ", ".join(heads), _reason(methods)]
            for methods, heads in groups.items()
        ]
        caption = "The reasons follow from what each method can see. None has been tested on these heads."
        return Table(["named by", "heads", "a possible reason"], rows, "Where they agree and differ", caption)

    def _heads(self, named: list[dict[str, Any]]) -> Table:
        def cell(row: dict[str, Any], method: str) -> str:
            score, rank = number(row[method], "+.2f" if method in _SIGNED else ".0%"), row[f"{method}_rank"]
            return f"{score} ({rank:.0f})" if _name(row) in self.found.heads[method] else score

        def signs(row: dict[str, Any]) -> str:
            found = {row[method] > 0 for method in _SIGNED if _name(row) in self.found.heads[method]}
            return "signs differ" if len(found) > 1 else "opposes the answer" if found == {False} else ""

        rows = [[_name(row), *(cell(row, method) for method in _LABELS), signs(row)] for row in named]
        return Table(["head", *_LABELS.values(), ""], rows, "Each head", _MEASURES)

    def _agreement(self) -> Table:
        rows = [
            {
                "methods": " and ".join(_LABELS[method] for method in pair.methods),
                "heads shared": pair.shared,
                "by chance": number(pair.chance, ".1f"),
                "p": number(pair.p, ".1g"),
            }
            for pair in self.found.agreement
        ]
        caption = "Chance is for sets drawn at random from all heads; p is their chance of sharing as many."
        return Table.of(rows, "Agreement", caption)


def _label(method: str) -> str:
    return _LABELS.get(method, "all four, pooled")


def _name(row: dict[str, Any]) -> str:
    return f"{row['layer']}.{row['head']}"


def _reason(methods: Collection[str]) -> str:
    if len(methods) == len(_LABELS):
        return ""
    direct, patched = {"attribution", "path-patching"} & {*methods}, {"path-patching", "eap"} & {*methods}
    if not patched:
        what = "Writes the answer" if direct else "Directs other heads' attention"
        return f"{what} much as on the corrupt prompt, which patching cannot see; or matters little."
    if not direct:
        return "Acts through other heads, which the two direct methods cannot see."
    if "eap" not in methods:
        return "Its direct effect is small beside other heads' total effects, or later heads undo it."
    if "acc" not in methods:
        return "ACC++ starts only from the largest parts that favour the answer."
    if "attribution" not in methods:
        return "Acts through later MLPs, or writes against the answer on the corrupt prompt."
    return "Writes the answer much as on the corrupt prompt, but tells other heads what differs."
