"""A direction from replies by strength: behaviour, fluency and KL, beside random directions and prompting."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from interp.analyzers.base.artifact import WITHOUT_TEXTS
from interp.analyzers.steering.fitted import SteerFindings
from interp.errors import counted
from interp.report import Block, Curve, Curves, Fold, Note, Table, Verdict, between, number, with_interval
from interp.stats import Estimate
from interp.store import Omittable

ArmKind = Literal["unsteered", "fitted", "random", "opposite", "prompted"]


@dataclass(frozen=True)
class Arm:
    """One way of getting replies. A random direction has the `strength` of the fitted one whose KL it was given."""

    kind: ArmKind
    layer: int | None
    strength: float | None
    behaviour: Estimate | None
    perplexity: float | None
    repetition: float | None
    kl: float | None
    fluent: bool


@dataclass(frozen=True, kw_only=True)
class ReplyMetrics:
    layer: int
    strength: float
    form: str
    judged: bool
    arms: list[Arm]
    """On the test questions."""
    over_random: Estimate | None
    """The chosen steer's behaviour less the mean of the random directions', question by question."""
    over_prompting: Estimate | None
    validation: list[Arm]
    sizes: dict[str, int]
    """In groups of questions."""
    replies: list[int]
    """How many with the trait, and without, the direction is from."""

    def of(self, kind: ArmKind, strength: float | None = None) -> list[Arm]:
        return [arm for arm in self.arms if arm.kind == kind and strength in (None, arm.strength)]

    @property
    def verdict(self) -> Verdict:
        fitted, random, usual, prompted = (
            _values(self.of(*key))
            for key in (("fitted", self.strength), ("random", self.strength), ("unsteered", None), ("prompted", None))
        )
        if not (fitted and random and self.over_random):
            return Verdict(None, "The judge left out all the steered replies.")
        reason = (
            f"On held-out questions the direction takes {self.measure} from {usual[0]:.3g} to {fitted[0]:.3g}; "
            f"at the same KL, the best of {counted(len(random), 'random direction')} reaches {max(random):.3g}"
        )
        reason += f"; prompting reaches {prompted[0]:.3g}." if prompted else "."
        reason += f" Its lead over the random directions' mean is {with_interval(self.over_random, '+.3g')}."
        beats = fitted[0] > max(*random, usual[0]) and self.over_random.at_least > 0
        needs = " It would need that interval above 0, and to exceed the unsteered model and every random direction."
        return Verdict(beats, reason if beats else reason + needs)

    @property
    def measure(self) -> str:
        return "the judge's score" if self.judged else "the gain in preference"


@dataclass(frozen=True, kw_only=True)
class ReplyFindings(SteerFindings):
    metrics: ReplyMetrics
    samples: Omittable[list[dict[str, str]]] = None
    """Some test questions with their replies. Saved only with the texts."""


def reply_report(found: ReplyFindings, settings: Mapping[str, Any]) -> list[Block]:
    metrics, sizes = found.metrics, found.metrics.sizes
    prompting = "with the positive prompt" if settings["positive_prompt"] else "after three examples"
    summary = (
        f"The mean difference {'over each reply' if settings['pool'] == 'reply' else 'at the last token'}, between "
        f"{metrics.replies[0]} replies with the trait and {metrics.replies[1]} without. {sizes['validation']} other "
        f"questions chose resid_post.{metrics.layer} and strength {metrics.strength:g}."
    )
    if metrics.over_prompting:
        summary += f" Its lead over prompting is {with_interval(metrics.over_prompting, '+.3g')}."
    rows = [_row("unsteered", metrics.of("unsteered"))]
    for arm in metrics.of("fitted"):
        random = metrics.of("random", arm.strength)
        rows.append(_row(f"strength {arm.strength:g}{' (chosen)' * (arm.strength == metrics.strength)}", [arm]))
        rows.append(_row(f"{len(random)} random at that KL", random))
    rows.append(_row(f"strength {-metrics.strength:g}", metrics.of("opposite")))
    rows += [_row(f"prompted {prompting}", own) for own in [metrics.of("prompted")] if own]
    caption = (
        "Perplexity is the unsteered model's, of each row's replies, and repetition their share of repeated trigrams. "
        "KL is on the unsteered replies, in nats a token."
        if metrics.judged
        else "Preference is the log-probability of replies with the trait less that of those without, in nats a token. "
        "Perplexity and KL are on neutral text. With a `judge`, generated replies are scored instead."
    )
    tried = [_row(f"layer {arm.layer}, strength {arm.strength:g}", [arm]) for arm in metrics.validation[1:]]
    chosen = [index for index, row in enumerate(rows) if "(chosen)" in str(row[""])]
    examples = Table.of(found.samples) if found.samples else Note(WITHOUT_TEXTS)
    return [
        metrics.verdict,
        _curves(metrics),
        Table.of(rows, "On held-out questions", f"{caption} Intervals are 95%, over questions.", chosen),
        Note(summary),
        *([Fold("Examples", [examples])] if metrics.judged else []),
        Fold("Every validation trial", [Table.of([_row("unsteered", metrics.validation[:1]), *tried])]),
    ]


def _values(arms: Sequence[Arm]) -> list[float]:
    return [arm.behaviour.value for arm in arms if arm.behaviour]


def _row(name: str, arms: Sequence[Arm]) -> dict[str, str | None]:
    def mean(key: str, spec: str) -> str | None:
        own = [value for arm in arms if (value := getattr(arm, key)) is not None]
        return number(fmean(own), spec) if own else None

    values = _values(arms)
    several = f"{fmean(values):.3g} (from {between(min(values), max(values), '.3g')})" if values[1:] else None
    return {
        "": name,
        "behaviour": several or with_interval(arms[0].behaviour, ".3g"),
        "perplexity": mean("perplexity", ".3g"),
        "repetition": mean("repetition", ".0%"),
        "KL": mean("kl", ".3f"),
        "fluent": "yes" if all(arm.fluent for arm in arms) else "no" if not any(arm.fluent for arm in arms) else "some",
    }


def _curves(metrics: ReplyMetrics) -> Curves:
    own = [*metrics.of("opposite"), *metrics.of("unsteered"), *metrics.of("fitted")]
    x = [arm.strength or 0.0 for arm in own]
    random = [_values(metrics.of("random", strength) or own[1:2]) or [math.nan] for strength in x[1:]]
    curves = [
        Curve.of("fitted direction", x, [arm.behaviour for arm in own]),
        Curve("random, at equal KL", x[1:], [*map(fmean, random)], [*map(min, random)], [*map(max, random)], True),
        *(Curve("prompting", [x[0], x[-1]], [value] * 2, control=True) for value in _values(metrics.of("prompted"))),
    ]
    broken = ", ".join(f"{arm.strength:g}" for arm in own if arm.strength and not arm.fluent)
    caption = f"The fit chose strength {metrics.strength:g}." + f" The text is not fluent at {broken}." * bool(broken)
    return Curves(curves, "strength", metrics.measure.removeprefix("the "), "Behaviour by strength", caption)
