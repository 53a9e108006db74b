"""Clean text, cut into windows and divided so that no two uses share one."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from interp.analyzers.base.data import Data
from interp.analyzers.steering.passages import Passage, text_ids, windows
from interp.engine import Model
from interp.errors import InterpError
from interp.inputs import USUAL_NAMES, Part, Row, read_name, read_splits
from interp.store.plain import json_checksum

_BUILT_IN = Path(__file__).with_name("neutral.txt")
_COLUMNS = {"text": USUAL_NAMES["text"], "genre": (), "split": ()}
_MOST_GENRES = 8
Genres = dict[str, list[Passage]]


@dataclass(frozen=True)
class BackgroundUse:
    """One use of the background, counted in windows."""

    split: Part
    wanted: int
    """From each genre."""
    least: int
    """From all of them together."""


def read_background(model: Model, source: Any, length: int, needs: Mapping[str, BackgroundUse]) -> dict[str, Genres]:
    """For each need, its windows by genre. A genre's rows are joined, and read only as far as they are needed."""
    lead, parts = model.vocabulary.lead, {name: Genres() for name in needs}
    validates = any(need.split == "validation" for need in needs.values())
    streams = _streams(model, source, length * sum(need.wanted for need in needs.values()), validates)
    for (genre, split), ids in streams.items():
        served = {name: need.wanted for name, need in needs.items() if split in (None, need.split)}
        # A window's first token has nothing before it to be predicted from.
        cut = [window for _, window in windows(ids, 1, length - 1, length, lead)]
        share = min(len(cut) / max(sum(served.values()), 1), 1)
        for name, wanted in served.items():
            if count := int(wanted * share):
                parts[name][genre], cut = cut[:count], cut[count:]
    for name, need in needs.items():
        if (found := len(joined(parts[name]))) < need.least:
            raise _too_little(streams, length, needs, name, found)
    return parts


def joined(genres: Genres) -> list[Passage]:
    return [window for own in genres.values() for window in own]


def described(source: Any, parts: Mapping[str, Genres]) -> Any:
    """What an artifact records of its background: a path, or else a checksum of the windows that were used."""
    if source is None or isinstance(source, str | os.PathLike):
        return source
    ids = [window.ids for genres in parts.values() for window in joined(genres)]
    return {"windows": len(ids), "sha256": json_checksum(ids)}


def _streams(model: Model, source: Any, enough: int, validates: bool) -> dict[tuple[str, str | None], list[int]]:
    streams: dict[tuple[str, str | None], list[int]] = {}
    first: Row | None = None
    for row in Data.of(_BUILT_IN if source is None else source).rows(_COLUMNS):
        first = first or row
        split = both[1] if (both := read_splits([first, row])) else None
        split = "train" if split == "validation" and not validates else split
        ids = streams.setdefault((read_name(row.values.get("genre")) or "neutral", split), [])
        if len({genre for genre, _ in streams}) > _MOST_GENRES:
            raise InterpError(
                f"{row.where}: the background has more than {_MOST_GENRES} genres, each of which would be scored on "
                "its own. Merge them, or rename the column 'genre'."
            )
        if len(ids) < enough:
            text = row.values["text"]
            ids += text_ids(model, f"\n{text}" if ids and isinstance(text, str) else text, row.where)
    return streams


def _too_little(
    streams: Mapping[tuple[str, str | None], list[int]],
    length: int,
    needs: Mapping[str, BackgroundUse],
    name: str,
    found: int,
) -> InterpError:
    split = needs[name].split if any(split for _, split in streams) else None
    sharing = [need for need in needs.values() if split in (None, need.split)]
    tokens = sum(len(ids) for (_, own), ids in streams.items() if own == split)
    needed = math.ceil(max(need.least / need.wanted for need in sharing) * sum(need.wanted for need in sharing))
    marked = f" whose split is {split!r}" if split else ""
    return InterpError(
        f"There is too little background: {tokens:,} tokens{marked} give {found} windows of {length} tokens for the "
        f"{name}, which needs {needs[name].least}. Give `background` at least {needed * length:,} tokens of clean "
        f"text{marked}."
    )
