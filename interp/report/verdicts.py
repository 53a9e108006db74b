"""A report's opening sentence: the finding, its control, and whether it beat it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from rich.console import RenderableType

from interp.report.blocks import Block, literal
from interp.report.comparisons import Comparison, Score

_LEADS = {True: "Beats its control.", False: "Not shown to beat its control.", None: "Not tested against a control."}
_FIRST_SENTENCE = re.compile(r'(?:"[^"]*"|[^"])*?\.(?= [A-Z0-9`]|$)', re.DOTALL)


@dataclass(frozen=True)
class Verdict:
    """`Verdict(True, "These heads reach 0.9, and random ones 0.1.")`, anywhere among the findings, is shown first."""

    beats: bool | None
    """None where no fair test was possible."""
    reason: str
    comparison: Comparison | None = None
    main: Sequence[Block] = field(default=(), compare=False)
    """The findings that a page shows open. By default the comparison, or else the first picture."""

    template: ClassVar[str] = "verdict"

    @classmethod
    def over(cls, subject: str, beaten: Mapping[str, bool]) -> "Verdict":
        """From the name of each control, and whether the subject beats it."""
        if unbeaten := [name for name, beats in beaten.items() if not beats]:
            return cls(False, f"On these data, {subject} is not shown to beat: {'; '.join(unbeaten)}.")
        return cls(True, f"On these data, {subject} beats: {'; '.join(beaten)}.")

    def comparing(
        self,
        measure: str,
        own: Mapping[str, Score],
        controls: Mapping[str, Score],
        spec: str = ".2f",
        lower_is_better: bool = False,
    ) -> "Verdict":
        """`verdict.comparing("Held-out AUROC", {"the probe": 0.9}, {"TF-IDF": 0.7})` opens with those numbers."""
        return replace(self, comparison=Comparison.of(measure, own, controls, spec, lower_is_better))

    def showing(self, *blocks: Block) -> "Verdict":
        """With these of the findings as its main picture."""
        return replace(self, main=blocks)

    @property
    def lead(self) -> str:
        return _LEADS[self.beats]

    @property
    def finding(self) -> str:
        """One sentence."""
        if self.comparison:
            return self.comparison.sentence
        return found[0] if (found := _FIRST_SENTENCE.match(self.reason)) else self.reason

    @property
    def remark(self) -> str:
        """The rest of the reason."""
        return self.reason.removeprefix(self.finding).strip()

    @property
    def text(self) -> str:
        return f"{self.lead} {self.finding} {self.remark}".rstrip()

    @property
    def cautions(self) -> list[str]:
        """For a fit that also warns of a failure."""
        return [self.reason] if self.beats is False else []

    def terminal(self) -> RenderableType:
        text = literal(self.text, "yellow" if self.beats is False else "")
        text.stylize("bold", 0, len(self.lead))
        return text
