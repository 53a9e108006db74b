"""A report's first line: whether the finding beat its control."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from rich.console import RenderableType

from interp.report.blocks import Block, Note, literal

_LEADS = {True: "Beats its control.", False: "No better than its control.", None: "Not tested against a control."}


@dataclass(frozen=True)
class Verdict:
    """`Verdict(True, "Random heads reach 0.1, and these 0.9.")`, anywhere among the findings, is shown first."""

    beats: bool | None
    """None where no fair test was possible."""
    reason: str

    template: ClassVar[str] = "note"

    @classmethod
    def over(cls, subject: str, beaten: Mapping[str, bool]) -> "Verdict":
        """From the name of each control, and whether the subject beats it."""
        if unbeaten := [name for name, beats in beaten.items() if not beats]:
            return cls(False, f"On these data, {subject} is not shown to beat: {'; '.join(unbeaten)}.")
        return cls(True, f"On these data, {subject} beats: {'; '.join(beaten)}.")

    @property
    def text(self) -> str:
        return f"{_LEADS[self.beats]} {self.reason}"

    @property
    def caution(self) -> bool:
        return not self.beats

    @property
    def cautions(self) -> list[str]:
        """For a fit that also warns of a failure."""
        return [self.reason] if self.beats is False else []

    def terminal(self) -> RenderableType:
        return literal(self.text, "yellow" if self.caution else "")


def verdict_first(blocks: Sequence[Block]) -> list[Block]:
    """The heading, then any verdicts, then the rest without the cautions that repeat them."""
    heading, *rest = blocks
    verdicts = [block for block in rest if isinstance(block, Verdict)]
    repeats = [Note(verdict.reason, caution=True) for verdict in verdicts]
    others = (block for block in rest if not isinstance(block, Verdict))
    return [heading, *verdicts, *(block for block in others if not (isinstance(block, Note) and block in repeats))]
