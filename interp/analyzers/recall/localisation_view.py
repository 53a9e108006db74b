"""What each stratum's facts are, how many the model knows, and their localisation where that can be measured."""

from dataclasses import dataclass, field
from typing import Any

from interp.analyzers.base.result import Result
from interp.analyzers.counterfactual.pairs import Dropped
from interp.report import Block, Curve, Curves, Fold, Heatmap, Note, Table, Verdict, number, quoted, with_interval
from interp.stats import Estimate, estimate_columns


@dataclass(frozen=True)
class KnownFacts:
    """How many facts there are, and how many of them the model knows."""

    facts: int
    known: int


@dataclass(frozen=True)
class BlockEdge:
    """The effect of one block's contribution on what enters a later block."""

    sender: int
    receiver: int
    effect: Estimate


@dataclass(frozen=True, kw_only=True)
class Stratum(KnownFacts):
    """One group of facts. The fields with defaults keep them where there was too little to measure."""

    name: str
    relations: dict[str, KnownFacts]
    known_answers: dict[str, int]
    known_without_subject: int
    guessed_without_subject: int
    localisation: Estimate | None = None
    control: Estimate | None = None
    in_sample: float | None = None
    sender: int | None = None
    receiver: int | None = None
    modules: list[Estimate] | None = None
    edges: list[BlockEdge] | None = None
    used: list[int] = field(default_factory=list)
    held_out: list[int] = field(default_factory=list)
    effective_facts: float = 0
    pairs: int = 0
    caution: str | None = None


@dataclass(frozen=True)
class LocalisationFindings:
    strata: list[Stratum]
    left_out: int
    """How many facts lie outside these strata or relations."""
    dropped: list[Dropped]


class LocalisationResult(Result[LocalisationFindings]):
    """`strata[i]["localisation"]` is a `value`, `low` and `high`; or None, and then its `caution` says why.

    `used` and `held_out` are indexes into `prompts`, which holds only the facts that were used.
    """

    def records(self) -> list[dict[str, Any]]:
        counts = ("facts", "known", "known_without_subject", "guessed_without_subject", "pairs")
        return [
            {"stratum": stratum.name, "used": len(stratum.used)}
            | {key: getattr(stratum, key) for key in (*counts, "sender", "receiver", "in_sample")}
            | estimate_columns("localisation", stratum.localisation)
            | estimate_columns("control", stratum.control)
            for stratum in self.found.strata
        ]

    def findings(self) -> list[Block]:
        measured = [stratum for stratum in self.found.strata if stratum.modules]
        blocks: list[Block] = [self._counts()]
        beaten = {
            f"a random direction ({one.name})": ratio.low is not None and ratio.clears(one.control)
            for one in measured
            if (ratio := one.localisation)
        }
        verdict = (
            Verdict.over("the chosen edge", beaten) if beaten else Verdict(None, "Too few facts are known to measure.")
        )
        own = {f"the chosen edge ({one.name})": one.localisation for one in measured}
        blocks.append(
            verdict.comparing(
                "Localisation", own, {f"a random direction ({one.name})": one.control for one in measured}
            )
        )
        if measured:
            blocks += [self._ratios(measured), self._modules(measured), Fold("Edge effects", [*map(_edges, measured)])]
        if len(self.found.strata) > 1:
            blocks.append(
                Note("Strata differ in their relations and answers too, so a ranking does not isolate a cause.")
            )
        return blocks

    def _counts(self) -> Table:
        def commonest(answers: dict[str, int]) -> str:
            top = max(answers, key=answers.__getitem__, default=None)
            return "-" if top is None else f"{quoted(top)} {answers[top] / sum(answers.values()):.0%}"

        rows = [
            {
                self.settings["by"]: s.name,
                "facts": s.facts,
                "known": s.known,
                "subject-free": s.known_without_subject,
                "guessed": s.guessed_without_subject,
                "answers": len(s.known_answers),
                "commonest": commonest(s.known_answers),
                "used": len(s.used),
                "pairs": s.pairs,
            }
            for s in self.found.strata
        ]
        caption = (
            "Known: greedy decoding gives the whole answer. Subject-free: known facts whose first answer token also "
            'follows when the subject is "X". Guessed: facts that "X" gets right '
            "when only the relation's answers compete."
        )
        if self.found.left_out:
            caption += f" {self.found.left_out} other facts are outside these strata or relations."
        return Table.of(rows, "What the model knows", caption)

    def _ratios(self, strata: list[Stratum]) -> Table:
        rows = [
            {
                self.settings["by"]: s.name,
                "blocks": "-" if s.sender is None else f"{s.sender} → {s.receiver}",
                "held out": with_interval(s.localisation),
                "random direction": with_interval(s.control),
                "maximum over all": number(s.in_sample),
            }
            for s in strata
        ]
        caption = (
            "Edge effect over module effect. The blocks are chosen on half of the facts and reported on the other, "
            "with 95% intervals over facts. The maximum over all facts is the paper's measure, and is biased upward."
        )
        return Table.of(rows, "Localisation", caption)

    def _modules(self, strata: list[Stratum]) -> Curves:
        curves = [Curve.of(one.name, range(len(one.modules)), one.modules) for one in strata if one.modules]
        return Curves(curves, "block", "points", "Module effect: the clean residual after each block")


def _edges(stratum: Stratum) -> Heatmap:
    effects = {(edge.sender, edge.receiver): edge.effect.value for edge in stratum.edges or ()}
    senders, receivers = (sorted(set(side)) for side in zip(*effects, strict=True))
    grid = [[effects.get((sender, receiver)) for sender in senders] for receiver in receivers]
    return Heatmap(grid, receivers, senders, "into \\ from", f"{stratum.name}, in points")
