"""One feature: its spread, its strongest examples, and a random few."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from interp.analyzers.base.artifact import WITHOUT_TEXTS
from interp.analyzers.dc_sae.findings import (
    BranchGallery,
    FeatureSpread,
    PlayableExample,
    RenditionExample,
    TextExample,
)
from interp.report import Block, Heading, Note, ShadedRow, ShadedTokens, Sound, Sounds, Table, number, percent


def gallery_blocks(gallery: BranchGallery) -> list[Block]:
    title = f"Feature {gallery.feature}"
    if not gallery.top:
        return [Heading(title, gallery.branch), Note("It is never active in the evaluated renditions.")]
    detail = f"{gallery.branch}, active at {percent(gallery.density)} of positions"
    if not gallery.has_excerpts:
        strongest = "; ".join(map(_label, gallery.top))
        return [Heading(title, detail), _spread(gallery.spread), Note(f"Strongest in: {strongest}. {WITHOUT_TEXTS}")]
    limit = gallery.top[0].peak
    control = "Control: random windows where it is active"
    examples = [_examples(gallery.top, "Strongest", limit), _examples(gallery.random, control, limit)]
    return [Heading(title, detail), _spread(gallery.spread), *examples]


def _spread(spreads: Mapping[str, FeatureSpread | None]) -> Table:
    return Table.of(
        {
            "": f"{kind}s",
            "active in": f"{spread.active} of {spread.groups}",
            "variance explained (chance)": f"{number(spread.explained)} ({number(spread.chance)})",
            "strongest in (share)": ", ".join(f"{name} ({share:.0%})" for name, share in spread.strongest),
        }
        for kind, spread in spreads.items()
        if spread
    )


def _examples(examples: Sequence[RenditionExample], title: str, limit: float) -> Block:
    if texts := [one for one in examples if isinstance(one, TextExample)]:
        rows = [ShadedRow(one.tokens, one.values, _label(one), one.values.index(one.peak)) for one in texts]
        return ShadedTokens(rows, title, limit=limit)
    return Sounds([_sound(one) for one in examples if isinstance(one, PlayableExample)], title, limit=limit)


def _sound(example: PlayableExample) -> Sound:
    name = PurePath(example.clip).name if example.clip else ""
    if example.mp3 is None or example.seconds is None:
        return Sound(_label(example), example.values, None, f"{name} No playback: {example.why}.".strip())
    first, last = example.seconds
    where = f"{name} {first:.2f} to {last:.2f} s".strip()
    return Sound(_label(example), example.values, base64.b64decode(example.mp3), where)


def _label(example: RenditionExample) -> str:
    by = "" if example.performer in (None, example.rendition) else f" by {example.performer}"
    return f"{example.peak:.3f}  {example.work} / {example.rendition}{by}"
