"""The order of a report: its verdict, its cautions and its one main picture, before the details."""

from collections.abc import Sequence

from interp.report.blocks import Block, Fold, Note
from interp.report.terms import with_definitions
from interp.report.verdicts import Verdict

_PICTURES = ("heatmap", "curves", "explorer", "graph", "attention", "dendrogram")
_STAND_INS = ("shaded", "sounds", "table")


def arranged(analyzer: str, top: Sequence[Block], findings: Sequence[Block], paged: bool) -> list[Block]:
    """`top` is the heading, then the notes that must be seen. A page folds away all findings but the main ones."""
    heading, *notes = top
    verdicts = [block for block in findings if isinstance(block, Verdict)]
    repeats = [Note(verdict.reason, caution=True) for verdict in verdicts]
    notes = [note for note in notes if note not in repeats]
    rest = [block for block in findings if not isinstance(block, Verdict)]
    opening = [heading, *(verdicts or [Verdict(None, f"{analyzer} gives no verdict.")]), *notes]
    if not (paged and verdicts):
        return with_definitions([*opening, *rest], analyzer, len(opening))
    main = main_blocks(verdicts[0], rest)
    cautions = [block for block in rest if isinstance(block, Note) and block.caution and not _among(block, main)]
    details = [block for block in rest if not _among(block, [*main, *cautions])]
    shown = [*opening, *cautions, *main]
    folded = [Fold("Details", details, in_terminal=True)] if details and main else details
    return with_definitions([*shown, *folded], analyzer, len(shown))


def main_blocks(verdict: Verdict, findings: Sequence[Block]) -> list[Block]:
    if verdict.main or verdict.comparison:
        return list(verdict.main) or [verdict.comparison]  # type: ignore[list-item]
    return [block for kinds in (_PICTURES, _STAND_INS) for block in findings if block.template in kinds][:1]


def _among(block: Block, blocks: Sequence[Block]) -> bool:
    return any(block is one for one in blocks)
