"""The steer that was scored, as an edit, and its report."""

from dataclasses import dataclass

from interp.analyzers.artifact import Artifact
from interp.engine import Add, Model
from interp.report import Block, Fold, Note, Table, number, with_interval

ARMS = {
    "unsteered": "unsteered",
    "features": "variation features",
    "random": "random features",
    "mean_difference": "mean difference",
}
_SHOWN = 12


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class VariationSteer(Artifact):
    """`with model.edit(artifact):` adds the variation features' direction at every token."""

    strength: float | None = None
    """By default the one that was scored."""

    def edits(self, model: Model) -> list[Add]:
        self.check(model)
        strength = self.settings["strength"] if self.strength is None else self.strength
        return [Add(self.data["site"], self.tensors["vector"], strength)]

    def findings(self) -> list[Block]:
        toward, samples = self.data["toward"], self.data["samples"]
        introduction = (
            f"Toward {toward} at {self.data['site']}, along the features {', '.join(map(str, self.data['features']))}, "
            f"with strength {self.settings['strength']:g}. Scored on continuations of {len(samples)} held-out passages."
        )
        arms = [
            [
                ARMS[arm],
                with_interval(own["performer"], ".3f"),
                with_interval(own["work"]),
                number(own["distinct"]["value"]),
            ]
            for arm, own in self.metrics["arms"].items()
        ]
        caption = (
            f"A judge of character n-grams gives the probability of the performer; {toward}'s own held-out passages "
            f"get {number(self.metrics['real'])}. 'Work kept' is the share of other works whose words the new text "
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
            for arm, own in self.metrics["against"].items()
        ]
        texts = [
            Table(
                ["", f"{one['work']} / {one['performer']}"],
                [[ARMS.get(k, k), one[k].split("\n")] for k in ("prompt", *ARMS)],
            )
            for one in samples[:_SHOWN]
        ]
        return [
            Note(introduction),
            Table(["", "performer", "work kept", "distinct tokens"], arms, caption=caption),
            Table(["against", "performer", "work kept", "share of prompts won"], against, "The features' lead"),
            Fold("Continuations", texts),
        ]
