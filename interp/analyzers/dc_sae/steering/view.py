"""The findings of a steer along variation features, and their report."""

from dataclasses import dataclass
from typing import Any

from interp.analyzers.base.artifact import WITHOUT_TEXTS, Artifact
from interp.report import Block, Fold, Note, Table, Verdict, number, with_interval
from interp.stats import Estimate
from interp.store import Omittable

ARMS = {
    "unsteered": "unsteered",
    "features": "variation features",
    "random": "random features",
    "mean_difference": "mean difference",
}
_SHOWN = 12


@dataclass(frozen=True)
class ArmScores:
    """The judge's scores of the texts under one steer, and their share of distinct tokens."""

    performer: Estimate
    work: Estimate
    distinct: Estimate


@dataclass(frozen=True)
class ArmLead:
    """How far the variation features lead another steer, and on what share of the prompts."""

    performer: Estimate
    work: Estimate
    wins: Estimate


@dataclass(frozen=True)
class PerformerMetrics:
    arms: dict[str, ArmScores]
    against: dict[str, ArmLead]
    real: float | None
    """The judge's score of the performer's own held-out passages."""

    @property
    def verdict(self) -> Verdict:
        beats = self.against["random"].performer.at_least > 0
        moves = "move" if beats else "do not move"
        verdict = Verdict(beats, f"The variation features {moves} the text clearly further than random features do.")
        controls = {"random features": self.arms["random"].performer, "no steering": self.arms["unsteered"].performer}
        own = {"the variation features": self.arms["features"].performer}
        return verdict.comparing("The judge's score for the performer", own, controls)


@dataclass(frozen=True, kw_only=True)
class PerformerFindings:
    metrics: PerformerMetrics
    site: str
    toward: str
    features: list[int]
    samples: Omittable[list[dict[str, Any]]] = None
    """Each passage's `work`, `performer` and `prompt`, and its text under each arm. Saved only with the texts."""
    module: Omittable[str] = None
    """Whose output the site is."""


def steering_report(fitted: Artifact[PerformerFindings]) -> list[Block]:
    found, toward, samples = fitted.found, fitted.found.toward, fitted.found.samples or []
    count = f"{len(samples)} " if samples else ""
    introduction = (
        f"Toward {toward} at {found.site}, along the features {', '.join(map(str, found.features))}, "
        f"with strength {fitted.settings['strength']:g}. Scored on continuations of {count}held-out passages."
    )
    arms = [
        {
            "": ARMS[arm],
            "performer": with_interval(own.performer, ".3f"),
            "work kept": with_interval(own.work),
            "distinct tokens": number(own.distinct.value),
        }
        for arm, own in found.metrics.arms.items()
    ]
    caption = (
        f"A judge of character n-grams gives the probability of the performer; {toward}'s own held-out passages "
        f"get {number(found.metrics.real)}. 'Work kept' is the share of other works whose words the new text "
        "resembles less than its own: 0.5 is chance. All steers have one length, and each prompt has its own "
        "random features, of matched density. Intervals are 95%, over works."
    )
    against = [
        {
            "against": ARMS[arm],
            "performer": with_interval(own.performer, "+.3f"),
            "work kept": with_interval(own.work, "+.2f"),
            "share of prompts won": with_interval(own.wins),
        }
        for arm, own in found.metrics.against.items()
    ]
    texts = [
        Table(
            ["", f"{one['work']} / {one['performer']}"],
            [[ARMS.get(k, k), one[k].split("\n")] for k in ("prompt", *ARMS)],
        )
        for one in samples[:_SHOWN]
    ]
    return [
        found.metrics.verdict,
        Note(introduction),
        Table.of(arms, caption=caption),
        Table.of(against, "The features' lead"),
        Fold("Continuations", texts) if samples else Note(WITHOUT_TEXTS),
    ]
