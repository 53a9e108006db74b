"""What each stratum's facts are, how many the model knows, and their localisation where that can be measured."""

from typing import Any

from interp.analyzers.base.result import Result
from interp.report import Block, Curve, Curves, Fold, Heatmap, Note, Table, Verdict, number, quoted, with_interval
from interp.stats import clears

_COUNTS = (
    "facts",
    "known",
    "known_without_subject",
    "guessed_without_subject",
    "pairs",
    "sender",
    "receiver",
    "in_sample",
)


class LocalisationResult(Result):
    """`strata[i]["localisation"]` is a `value`, `low` and `high`; or None, and then its `caution` says why.

    `used` and `held_out` are indexes into `prompts`, which holds only the facts that were used.
    """

    def records(self) -> list[dict[str, Any]]:
        return [
            {"stratum": stratum["name"], "used": len(stratum["used"])}
            | {key: stratum[key] for key in _COUNTS}
            | {
                f"{figure}{suffix}": (stratum[figure] or {}).get(key)
                for figure in ("localisation", "control")
                for key, suffix in (("value", ""), ("low", "_low"), ("high", "_high"))
            }
            for stratum in self["strata"]
        ]

    def findings(self) -> list[Block]:
        measured = [stratum for stratum in self["strata"] if stratum["modules"]]
        blocks: list[Block] = [self._counts()]
        if ratios := [stratum for stratum in measured if stratum["localisation"]]:
            beaten = {
                f"a random direction ({s['name']})": s["localisation"]["low"] is not None
                and clears(s["localisation"], s["control"])
                for s in ratios
            }
            blocks.append(Verdict.over("the chosen edge", beaten))
        if measured:
            blocks += [self._ratios(measured), self._modules(measured), Fold("Edge effects", [*map(_edges, measured)])]
        if len(self["strata"]) > 1:
            blocks.append(
                Note("Strata differ in their relations and answers too, so a ranking does not isolate a cause.")
            )
        return blocks

    def _counts(self) -> Table:
        def commonest(answers: dict[str, int]) -> str:
            top = max(answers, key=answers.__getitem__, default=None)
            return "-" if top is None else f"{quoted(top)} {answers[top] / sum(answers.values()):.0%}"

        rows = [
            [
                s["name"],
                *map(str, (s["facts"], s["known"], s["known_without_subject"], s["guessed_without_subject"])),
                str(len(s["known_answers"])),
                commonest(s["known_answers"]),
                *map(str, (len(s["used"]), s["pairs"])),
            ]
            for s in self["strata"]
        ]
        caption = (
            "Known: greedy decoding gives the whole answer. Subject-free: known facts whose first answer token also "
            'follows when the subject is "X". Guessed: facts that "X" gets right '
            "when only the relation's answers compete."
        )
        if self["left_out"]:
            caption += f" {self['left_out']} other facts are outside these strata or relations."
        columns = [
            self.settings["by"],
            "facts",
            "known",
            "subject-free",
            "guessed",
            "answers",
            "commonest",
            "used",
            "pairs",
        ]
        return Table(columns, rows, "What the model knows", caption)

    def _ratios(self, strata: list[dict[str, Any]]) -> Table:
        rows = [
            [
                s["name"],
                "-" if s["sender"] is None else f"{s['sender']} → {s['receiver']}",
                with_interval(s["localisation"]),
                with_interval(s["control"]),
                number(s["in_sample"]),
            ]
            for s in strata
        ]
        caption = (
            "Edge effect over module effect. The blocks are chosen on half of the facts and reported on the other, "
            "with 95% intervals over facts. The maximum over all facts is the paper's measure, and is biased upward."
        )
        columns = [self.settings["by"], "blocks", "held out", "random direction", "maximum over all"]
        return Table(columns, rows, "Localisation", caption)

    def _modules(self, strata: list[dict[str, Any]]) -> Curves:
        curves = []
        for stratum in strata:
            value, low, high = ([effect[key] for effect in stratum["modules"]] for key in ("value", "low", "high"))
            curves.append(Curve(stratum["name"], range(len(value)), value, low, high))
        return Curves(curves, "block", "points", "Module effect: the clean residual after each block")


def _edges(stratum: dict[str, Any]) -> Heatmap:
    effects = {(edge["sender"], edge["receiver"]): edge["effect"]["value"] for edge in stratum["edges"]}
    senders, receivers = (sorted(set(side)) for side in zip(*effects, strict=True))
    grid = [[effects.get((sender, receiver)) for sender in senders] for receiver in receivers]
    return Heatmap(grid, [*map(str, receivers)], [*map(str, senders)], "into \\ from", f"{stratum['name']}, in points")
