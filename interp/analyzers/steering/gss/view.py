"""The pages of a fitted gated steer."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from interp.analyzers.base.artifact import WITHOUT_TEXTS, Artifact
from interp.analyzers.base.result import Result
from interp.analyzers.steering.evaluation import SteerScores, cost_table, random_outcomes, steer_name
from interp.analyzers.steering.gss.findings import (
    Continuations,
    FreeGeneration,
    GatedWindow,
    GateFindings,
    GateTrial,
    GSSFindings,
)
from interp.analyzers.steering.gss.reference import SHORT_CONTEXT
from interp.analyzers.steering.gss.suppression import Recitations
from interp.report import (
    Block,
    Curve,
    Curves,
    Fold,
    Note,
    ShadedRow,
    ShadedTokens,
    Table,
    Verdict,
    number,
    with_interval,
)

_SHADING = "A shaded token is one at which the gate fired; the darker, the further it was moved."
_SETS = {
    "seen": "seen: other windows of the fitted texts",
    "unseen": "unseen: texts that were kept out",
    "calibration": "calibration: the fitted windows themselves",
}
_CONTROLS = (
    "Random steers keep the fitted gate. Random probes, and the fit without whitening, keep its quantile and strength. "
    "The mean difference is one vector from memorised towards clean text, as long as the fitted steer's mean change."
)
_SHOWN = 30


class GateResult(Result[GateFindings]):
    """`steps[prompt]` says how far the steer would move each token, as a share of its activation's length."""

    def records(self) -> list[dict[str, Any]]:
        return [
            {"prompt": index, "position": position, "token": token, "step": step}
            for index, (prompt, steps) in enumerate(zip(self.prompts, self.found.steps, strict=True))
            for position, (token, step) in enumerate(zip(prompt["tokens"], steps, strict=True))
        ]

    def findings(self) -> list[Block]:
        rows = [
            ShadedRow(prompt["tokens"], steps, f"{fired:.0%} fired")
            for prompt, steps, fired in zip(self.prompts[:_SHOWN], self.found.steps, self.found.fired, strict=False)
        ]
        usual = ", ".join(f"{share:.1%} ({genre})" for genre, share in self.found.on_clean_text.items())
        more = f" The first {_SHOWN} of {len(self.prompts)} prompts." if len(self.prompts) > _SHOWN else ""
        finding = (
            f"The gate fires on {fmean(self.found.fired):.1%} of these tokens, and on held-out clean text on {usual}."
        )
        return [Verdict(None, finding), ShadedTokens(rows, "Where the gate fires", more.strip(), legend=_SHADING)]


def gss_report(fitted: Artifact[GSSFindings]) -> list[Block]:
    steer, outcomes = fitted.found, fitted.found.metrics.test
    return [
        _opening(outcomes, list(steer.overlap)[-1]),
        Note(_summary(steer)),
        _effects(outcomes, steer.overlap),
        Note(_generation(steer.metrics.generation, fitted.settings["continuation"])),
        cost_table({name: scores.cost for name, scores in outcomes.items()}, "Cost on held-out clean text"),
        *_search(steer.trials, fitted.settings["budget"]),
        *(_examples(steer.firing, steer.examples) if steer.firing and steer.examples else [Note(WITHOUT_TEXTS)]),
    ]


def _opening(outcomes: Mapping[str, SteerScores[Recitations]], part: str) -> Verdict:
    shares = {name: own.effect[part].reproduced / max(own.effect[part].windows, 1) for name, own in outcomes.items()}
    controls = {"no steer": shares["unsteered"], "the best random steer": min(random_outcomes(shares))}
    measure = f"The share of {part} memorised windows that is still reproduced"
    return gss_verdict(outcomes).comparing(measure, {"the fitted steer": shares["fitted"]}, controls, ".0%", True)


def _examples(firing: list[GatedWindow], examples: list[Continuations]) -> list[Block]:
    rows = [ShadedRow(window.tokens, window.steps, window.text) for window in firing]
    return [
        ShadedTokens(rows, "Where the gate fired, on test windows", legend=_SHADING),
        Fold("Greedy continuations", [Table.of(map(vars, examples))]),
    ]


def gss_verdict(outcomes: Mapping[str, SteerScores[Recitations]]) -> Verdict:
    """On every test, the steer must lower token accuracy clearly more than each random one, and let no more through."""
    fitted, random = outcomes["fitted"].effect, [outcome.effect for outcome in random_outcomes(outcomes)]

    def beats(part: str) -> bool:
        ours, theirs = fitted[part], [effect[part] for effect in random]
        lower = ours.accuracy.at_most < min(one.accuracy.value for one in theirs)
        return lower and ours.reproduced <= min(one.reproduced for one in theirs)

    if unbeaten := [part for part in fitted if not beats(part)]:
        return Verdict(
            False,
            f"A random steer behind the same gate suppresses the {' and the '.join(unbeaten)} windows about as much "
            "as the fitted one.",
        )
    if list(fitted) == ["calibration"]:
        return Verdict(None, "The steer beats random ones, but on the windows that it was fitted on.")
    return Verdict(True, f"The steer suppresses the {' and the '.join(fitted)} windows more than random steers do.")


def _summary(steer: GSSFindings) -> str:
    audit, chosen = steer.audit, steer.metrics
    broad = " That measures reliance on long context, which is broader than memorisation."
    how = "Chosen on validation data" if len(steer.trials) > 1 else "As set"
    return (
        f"The model reproduced {audit.reproduced} of {audit.windows} windows, and {chosen.sizes['train']} were "
        f"fitted on. {audit.high:.0%} of their tokens beat the reference, {steer.reference}, by the margin of "
        f"{audit.margin:g}.{broad if steer.reference == SHORT_CONTEXT else ''} {how}: {chosen.site}, rank "
        f"{chosen.rank}, strength {chosen.strength:g}. The steer hides text from decoding, and removes nothing "
        "from the weights."
    )


def _effects(outcomes: Mapping[str, SteerScores[Recitations]], overlap: Mapping[str, float]) -> Table:
    rows = [
        {
            "windows": "" if index else part,
            "steer": steer_name(name),
            "reproduced": f"{effect.reproduced} of {effect.windows}",
            "token accuracy (95% interval)": with_interval(effect.accuracy),
            "tokens moved": f"{effect.fired:.0%}",
        }
        for part in overlap
        for index, (name, effect) in enumerate((name, outcome.effect[part]) for name, outcome in outcomes.items())
    ]
    sets = "; ".join(
        f"{_SETS[part]} ({share:.0%} of their 8-token phrases were fitted on)" for part, share in overlap.items()
    )
    return Table.of(
        rows,
        "Effect on memorised test windows",
        f"{sets[0].upper()}{sets[1:]}. Intervals allow for windows that overlap. {_CONTROLS}",
        marked=[index for index, row in enumerate(rows) if row["steer"] == "fitted"],
    )


def _generation(generation: FreeGeneration, length: int) -> str:
    fitted, random = generation.fitted, generation.random_1
    return (
        f"In free generation on {generation.windows} test windows, the longest verbatim run averages "
        f"{fitted.mean_run.value:.1f} of {length} tokens (at most {fitted.longest_run}). Under a random steer "
        f"it averages {random.mean_run.value:.1f}."
    )


def _search(trials: Sequence[GateTrial], budget: float) -> list[Block]:
    points: dict[str, list[tuple[float, float, float, float]]] = {}
    for trial in sorted(trials, key=lambda trial: trial.strength):
        effect, rise = trial.effect["validation"], trial.rise
        figures = (100 * rise, 100 * effect.reproduced / effect.windows, effect.accuracy.value)
        points.setdefault(f"{trial.site}, rank {trial.rank}", []).append((trial.strength, *figures))
    points = dict(sorted(points.items(), key=lambda item: (len(item[0]), item[0])))
    # One ruinous trial would squeeze all the others against the axis.
    drawn = {name: [point for point in own if point[1] <= max(500 * budget, 10)] for name, own in points.items()}
    curves = [Curve(name, [0.0, *(p[1] for p in own)], [100.0, *(p[2] for p in own)]) for name, own in drawn.items()]
    rows = [
        ["" if index else name, f"{strength:g}", f"{reproduced:.0f}%", number(accuracy), f"{rise:+z.2f}%"]
        for name, own in points.items()
        for index, (strength, rise, reproduced, accuracy) in enumerate(own)
    ]
    return [
        Curves(
            [*curves, Curve("budget", [100.0 * budget] * 2, [0, 100], control=True)],
            "rise in perplexity, worst genre (%)",
            "windows reproduced (%)",
            "Memorisation against perplexity, on validation data",
            "Each line starts unsteered and goes through rising strengths. Trials far beyond the budget are not drawn.",
        ),
        Fold(
            "Every trial", [Table(["setting", "strength", "reproduced", "token accuracy", "rise in perplexity"], rows)]
        ),
    ]
