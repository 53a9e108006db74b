"""The report of a steer along variation features."""

from collections.abc import Mapping
from typing import Any

from interp.analyzers.base.artifact import WITHOUT_TEXTS, Artifact
from interp.report import Block, Fold, Note, Table, Verdict, number, with_interval
from interp.stats import end_of

ARMS = {
    "unsteered": "unsteered",
    "features": "variation features",
    "random": "random features",
    "mean_difference": "mean difference",
}
_SHOWN = 12


def steering_verdict(metrics: Mapping[str, Any]) -> Verdict:
    beats = end_of(metrics["against"]["random"]["performer"], "low") > 0
    moves = "move" if beats else "do not move"
    return Verdict(beats, f"The variation features {moves} the text clearly further than random features do.")


def steering_report(fitted: Artifact) -> list[Block]:
    toward, samples = fitted.data["toward"], fitted.data.get("samples", [])
    count = f"{len(samples)} " if samples else ""
    introduction = (
        f"Toward {toward} at {fitted.data['site']}, along the features {', '.join(map(str, fitted.data['features']))}, "
        f"with strength {fitted.settings['strength']:g}. Scored on continuations of {count}held-out passages."
    )
    arms = [
        [
            ARMS[arm],
            with_interval(own["performer"], ".3f"),
            with_interval(own["work"]),
            number(own["distinct"]["value"]),
        ]
        for arm, own in fitted.metrics["arms"].items()
    ]
    caption = (
        f"A judge of character n-grams gives the probability of the performer; {toward}'s own held-out passages "
        f"get {number(fitted.metrics['real'])}. 'Work kept' is the share of other works whose words the new text "
        "resembles less than its own: 0.5 is chance. All steers have one length, and each prompt has its own "
        "random features, of matched density. Intervals are 95%, over works."
    )
    against = [
        [
            ARMS[arm],
            with_interval(own["performer"], "+.3f"),
            with_interval(own["work"], "+.2f"),
            with_interval(own["wins"]),
        ]
        for arm, own in fitted.metrics["against"].items()
    ]
    texts = [
        Table(
            ["", f"{one['work']} / {one['performer']}"],
            [[ARMS.get(k, k), one[k].split("\n")] for k in ("prompt", *ARMS)],
        )
        for one in samples[:_SHOWN]
    ]
    return [
        steering_verdict(fitted.metrics),
        Note(introduction),
        Table(["", "performer", "work kept", "distinct tokens"], arms, caption=caption),
        Table(["against", "performer", "work kept", "share of prompts won"], against, "The features' lead"),
        Fold("Continuations", texts) if samples else Note(WITHOUT_TEXTS),
    ]
