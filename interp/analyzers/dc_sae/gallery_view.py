"""One feature: its spread, its strongest examples, and a random few."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from interp.analyzers.base.artifact import WITHOUT_TEXTS
from interp.analyzers.dc_sae.gallery import has_excerpts
from interp.report import Block, Heading, Note, ShadedRow, ShadedTokens, Sound, Sounds, Table, number, percent

_TITLES = {"top": "Strongest", "random": "Control: random windows where it is active"}


def gallery_blocks(gallery: Mapping[str, Any]) -> list[Block]:
    title = f"Feature {gallery['feature']}"
    if not gallery["top"]:
        return [Heading(title, gallery["branch"]), Note("It is never active in the evaluated renditions.")]
    detail = f"{gallery['branch']}, active at {percent(gallery['density'])} of positions"
    if not has_excerpts(gallery):
        strongest = "; ".join(map(_label, gallery["top"]))
        return [Heading(title, detail), _spread(gallery["spread"]), Note(f"Strongest in: {strongest}. {WITHOUT_TEXTS}")]
    limit = gallery["top"][0]["peak"]
    examples = [_examples(gallery[kind], name, limit) for kind, name in _TITLES.items()]
    return [Heading(title, detail), _spread(gallery["spread"]), *examples]


def _spread(spreads: Mapping[str, Any]) -> Table:
    rows = [
        [
            f"{kind}s",
            f"{spread['active']} of {spread['groups']}",
            f"{number(spread['explained'])} ({number(spread['chance'])})",
            ", ".join(f"{name} ({share:.0%})" for name, share in spread["strongest"]),
        ]
        for kind, spread in spreads.items()
        if spread
    ]
    return Table(["", "active in", "variance explained (chance)", "strongest in (share)"], rows)


def _examples(examples: Sequence[Mapping[str, Any]], title: str, limit: float) -> Block:
    if "tokens" in examples[0]:
        rows = [
            ShadedRow(one["tokens"], one["values"], _label(one), one["values"].index(one["peak"])) for one in examples
        ]
        return ShadedTokens(rows, title, limit=limit)
    return Sounds([_sound(one) for one in examples], title, limit=limit)


def _sound(example: Mapping[str, Any]) -> Sound:
    name = PurePath(example["clip"]).name if example["clip"] else ""
    if example["mp3"] is None:
        return Sound(_label(example), example["values"], None, f"{name} No playback: {example['why']}.".strip())
    first, last = example["seconds"]
    where = f"{name} {first:.2f} to {last:.2f} s".strip()
    return Sound(_label(example), example["values"], base64.b64decode(example["mp3"]), where)


def _label(example: Mapping[str, Any]) -> str:
    by = "" if example["performer"] in (None, example["rendition"]) else f" by {example['performer']}"
    return f"{example['peak']:.3f}  {example['work']} / {example['rendition']}{by}"
