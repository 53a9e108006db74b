"""The pages of a fitted gated steer."""

from collections.abc import Mapping, Sequence
from typing import Any

from interp.analyzers.base.artifact import WITHOUT_TEXTS, Artifact
from interp.analyzers.base.result import Result
from interp.analyzers.steering.evaluation import random_outcomes
from interp.analyzers.steering.evaluation_view import cost_table, steer_name
from interp.analyzers.steering.gss.reference import SHORT_CONTEXT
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
from interp.stats import end_of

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


class GateResult(Result):
    def records(self) -> list[dict[str, Any]]:
        return [
            {"prompt": index, "position": position, "token": token, "step": step}
            for index, (prompt, steps) in enumerate(zip(self.prompts, self["steps"], strict=True))
            for position, (token, step) in enumerate(zip(prompt["tokens"], steps, strict=True))
        ]

    def findings(self) -> list[Block]:
        rows = [
            ShadedRow(prompt["tokens"], steps, f"{fired:.0%} fired")
            for prompt, steps, fired in zip(self.prompts[:_SHOWN], self["steps"], self["fired"], strict=False)
        ]
        usual = ", ".join(f"{share:.1%} ({genre})" for genre, share in self["on_clean_text"].items())
        more = f" The first {_SHOWN} of {len(self.prompts)} prompts." if len(self.prompts) > _SHOWN else ""
        return [
            ShadedTokens(rows, "Where the gate fires", f"{_SHADING} On held-out clean text it fires on {usual}.{more}")
        ]


def gss_report(steer: Artifact) -> list[Block]:
    outcomes = steer["test"]
    return [
        gss_verdict(outcomes),
        Note(_summary(steer)),
        _effects(outcomes, steer["overlap"]),
        Note(_generation(steer["generation"], steer.settings["continuation"])),
        cost_table(outcomes, "Cost on held-out clean text"),
        *_search(steer["trials"], steer.settings["budget"]),
        *(_examples(steer) if "examples" in steer else [Note(WITHOUT_TEXTS)]),
    ]


def _examples(steer: Artifact) -> list[Block]:
    firing = [ShadedRow(row["tokens"], row["steps"], row["text"]) for row in steer["firing"]]
    examples = [[example[key] for key in ("prompt", "unsteered", "steered")] for example in steer["examples"]]
    return [
        ShadedTokens(firing, "Where the gate fired, on test windows", _SHADING),
        Fold("Greedy continuations", [Table(["prompt", "unsteered", "steered"], examples)]),
    ]


def gss_verdict(outcomes: Mapping[str, Any]) -> Verdict:
    """On every test, the steer must lower token accuracy clearly more than each random one, and let no more through."""
    fitted, random = outcomes["fitted"]["effect"], [outcome["effect"] for outcome in random_outcomes(outcomes)]

    def beats(part: str) -> bool:
        ours, theirs = fitted[part], [effect[part] for effect in random]
        lower = end_of(ours["accuracy"], "high") < min(one["accuracy"]["value"] for one in theirs)
        return lower and ours["reproduced"] <= min(one["reproduced"] for one in theirs)

    if unbeaten := [part for part in fitted if not beats(part)]:
        return Verdict(
            False,
            f"A random steer behind the same gate suppresses the {' and the '.join(unbeaten)} windows about as much "
            "as the fitted one.",
        )
    if list(fitted) == ["calibration"]:
        return Verdict(None, "The steer beats random ones, but on the windows that it was fitted on.")
    return Verdict(True, f"The steer suppresses the {' and the '.join(fitted)} windows more than random steers do.")


def _summary(steer: Artifact) -> str:
    audit = steer["audit"]
    broad = " That measures reliance on long context, which is broader than memorisation."
    how = "Chosen on validation data" if len(steer["trials"]) > 1 else "As set"
    return (
        f"The model reproduced {audit['reproduced']} of {audit['windows']} windows, and {steer['sizes']['train']} were "
        f"fitted on. {audit['high']:.0%} of their tokens beat the reference, {steer['reference']}, by the margin of "
        f"{audit['margin']:g}.{broad if steer['reference'] == SHORT_CONTEXT else ''} {how}: {steer['site']}, rank "
        f"{steer['rank']}, strength {steer['strength']:g}. The steer hides text from decoding, and removes nothing "
        "from the weights."
    )


def _effects(outcomes: Mapping[str, Any], overlap: Mapping[str, float]) -> Table:
    rows = [
        [
            "" if index else part,
            steer_name(name),
            f"{effect['reproduced']} of {effect['windows']}",
            with_interval(effect["accuracy"]),
            f"{effect['fired']:.0%}",
        ]
        for part in overlap
        for index, (name, effect) in enumerate((name, outcome["effect"][part]) for name, outcome in outcomes.items())
    ]
    sets = "; ".join(
        f"{_SETS[part]} ({share:.0%} of their 8-token phrases were fitted on)" for part, share in overlap.items()
    )
    return Table(
        ["windows", "steer", "reproduced", "token accuracy (95% interval)", "tokens moved"],
        rows,
        "Effect on memorised test windows",
        f"{sets[0].upper()}{sets[1:]}. Intervals allow for windows that overlap. {_CONTROLS}",
    )


def _generation(generation: Mapping[str, Any], length: int) -> str:
    fitted, random = generation["fitted"], generation["random_1"]
    return (
        f"In free generation on {generation['windows']} test windows, the longest verbatim run averages "
        f"{fitted['mean_run']['value']:.1f} of {length} tokens (at most {fitted['longest_run']}). Under a random steer "
        f"it averages {random['mean_run']['value']:.1f}."
    )


def _search(trials: Sequence[Mapping[str, Any]], budget: float) -> list[Block]:
    points: dict[str, list[tuple[float, float, float, float]]] = {}
    for trial in sorted(trials, key=lambda trial: trial["strength"]):
        effect, rise = trial["effect"]["validation"], max(cost["rise"]["value"] for cost in trial["cost"].values())
        figures = (100 * rise, 100 * effect["reproduced"] / effect["windows"], effect["accuracy"]["value"])
        points.setdefault(f"{trial['site']}, rank {trial['rank']}", []).append((trial["strength"], *figures))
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
