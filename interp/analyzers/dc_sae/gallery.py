"""What an artifact keeps for its galleries, and one feature's gallery as plain data."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from interp.analyzers.dc_sae.clips import excerpt
from interp.analyzers.dc_sae.corpus import StoredWindows
from interp.analyzers.dc_sae.examples import CONTEXT, PLACE, RANDOM
from interp.analyzers.dc_sae.findings import (
    BranchGallery,
    ExampleSources,
    FeatureSpread,
    PlayableExample,
    RenditionExample,
    TextExample,
)
from interp.analyzers.dc_sae.settings import BRANCHES
from interp.analyzers.dc_sae.spread import names_of
from interp.engine import Audio, Vocabulary
from interp.errors import InterpError

_COMMON = (0.01, 0.25)
"""The paper's galleries are of features that are active on these shares of the data."""
_SHOWN = 4
_EXCERPTS = {"tokens", "token_ids", "mp3"}


@dataclass(frozen=True)
class Galleries:
    """Builds a feature's gallery from what the artifact saved."""

    tensors: Mapping[str, Tensor]
    sources: ExampleSources
    sounds: Mapping[int, Audio] | None = None
    """Windows that are in no file, by row."""

    def showcase(self) -> list[int]:
        """Of each branch, the common features that follow the work, or the performer, most closely."""
        density, by_work = self.tensors["density"], self.tensors["work_explained"]
        common = (density >= _COMMON[0]) & (density <= _COMMON[1])
        chosen = []
        for side, score in enumerate([by_work, self.tensors.get("performer_explained", 1 - by_work)]):
            own = torch.arange(len(density)).chunk(2)[side]
            ranked = own[(score + 2 * common)[own].argsort(descending=True, stable=True)]
            chosen += ranked[density[ranked] > 0][:_SHOWN].tolist()
        return chosen

    def rows(self, features: list[int]) -> set[int]:
        return set(self.tensors["example_places"][features, :, PLACE.index("row")].flatten().tolist()) - {-1}

    def of(self, feature: int, spell: Callable[[list[int]], list[str]] | None = None) -> BranchGallery:
        slots = range(self.tensors["example_places"].shape[1])
        top, drawn = (
            sorted(filter(None, (self._example(feature, slot, spell) for slot in part)), key=lambda one: -one.peak)
            for part in (slots[:-RANDOM], slots[-RANDOM:])
        )
        return BranchGallery(
            feature=feature,
            branch=BRANCHES[2 * feature // len(self.tensors["density"])],
            density=float(self.tensors["density"][feature]),
            spread={kind: self._spread(feature, kind) for kind in ("work", "performer")},
            top=top,
            random=drawn,
        )

    def _spread(self, feature: int, kind: str) -> FeatureSpread | None:
        labels = [getattr(one, kind) for one in self.sources.renditions]
        if not (names := names_of(labels)):
            return None
        numbers, shares = (self.tensors[f"{kind}_{part}"][feature].tolist() for part in ("numbers", "shares"))
        return FeatureSpread(
            groups=len(names),
            active=int(self.tensors[f"{kind}_active"][feature]),
            explained=float(self.tensors[f"{kind}_explained"][feature]),
            chance=(len(names) - 1) / max(len(labels) - labels.count(None) - 1, 1),
            strongest=[(names[number], share) for number, share in zip(numbers, shares, strict=True) if share],
        )

    def _example(
        self, feature: int, slot: int, spell: Callable[[list[int]], list[str]] | None
    ) -> RenditionExample | None:
        rendition, row, start, stride, length = self.tensors["example_places"][feature, slot].tolist()
        if row < 0:
            return None
        stop = min(start + CONTEXT * stride, length)
        values = self.tensors["example_values"][feature, slot, : -((start - stop) // stride)].tolist()
        example = RenditionExample(**vars(self.sources.renditions[rendition]), values=values, peak=max(values))
        if self.sources.clips is not None:
            return self._sound(example, row, self.sources.clips[str(row)], (start / length, stop / length))
        if self.sources.tokens is None:  # it was saved without its texts
            return example
        ids = self.tensors["example_tokens"][feature, slot, : len(values)].tolist()
        tokens = spell(ids) if spell else [self.sources.tokens.get(str(one), f"<{one}>") for one in ids]
        return TextExample(**vars(example), token_ids=ids, tokens=tokens)

    def _sound(
        self, example: RenditionExample, row: int, clip: list[Any], shares: tuple[float, float]
    ) -> PlayableExample:
        path, start, end = clip
        playable = partial(PlayableExample, **vars(example), clip=path)
        try:
            if self.sounds and row in self.sounds:
                mp3, first, last = excerpt(self.sounds[row], 0.0, None, shares)
                first, last = first + start, last + start
            elif path is None:
                return playable(mp3=None, why="its sound was not given as a file")
            else:
                mp3, first, last = excerpt(path, start, end, shares)
        except InterpError:
            return playable(mp3=None, why="its file cannot be read")
        return playable(mp3=base64.b64encode(mp3).decode(), seconds=[first, last])


def without_excerpts(gallery: Mapping[str, Any]) -> dict[str, Any]:
    """A saved gallery that says where the feature is active, but not what is said there."""
    return dict(gallery) | {
        kind: [{key: value for key, value in one.items() if key not in _EXCERPTS} for one in gallery[kind]]
        for kind in ("top", "random")
    }


def example_tokens(corpus: StoredWindows, places: Tensor) -> Tensor:
    """`[feature, slot, step]`: the ids under each example's values."""
    rows, starts = (places[..., PLACE.index(name)].flatten().long() for name in ("row", "start"))
    tokens = torch.zeros(len(rows), CONTEXT, dtype=torch.int32)
    distinct, counts = rows.unique(return_counts=True)
    for row, own in zip(distinct.tolist(), rows.argsort().split(counts.tolist()), strict=True):
        if row >= 0:
            ids = torch.tensor(corpus.store.token_ids(row)[corpus.skip :], dtype=torch.int32)
            tokens[own] = ids[(starts[own, None] + torch.arange(CONTEXT)).clamp(max=len(ids) - 1)]
    return tokens.view(*places.shape[:2], CONTEXT)


def example_clips(corpus: StoredWindows, places: Tensor) -> dict[str, list[Any]]:
    """For each row that is an example: its file, if it has one, and the window's start and end in seconds."""
    rows = [row for row in places[..., PLACE.index("row")].unique().tolist() if row >= 0]
    frame = corpus.store.rows.iloc[rows]
    clips = {}
    for row, cells in zip(rows, frame.astype(object).where(frame.notna(), None).to_dict("records"), strict=True):
        path = cells.get("clip") if "clip_end" in cells else cells["audio"]
        path = None if path is None or path.startswith("sha256:") else path
        clips[str(row)] = [path, cells.get("clip_start") or 0.0, cells.get("clip_end")]
    return clips


def stored_vocabulary(corpus: StoredWindows) -> Vocabulary | None:
    """The tokenizer of the model that a store names, if it is on this machine and gives the store's ids."""
    from transformers import AutoTokenizer

    model, text = corpus.store.model, corpus.store.rows["text"][0]
    try:
        tokenizer = AutoTokenizer.from_pretrained(model["name"], revision=model["revision"], local_files_only=True)
        vocabulary = Vocabulary(tokenizer, model["bos"], None, None)
        ids, stored = vocabulary.tokenize([text])[0].ids, corpus.store.token_ids(0)
    except (OSError, ValueError, InterpError):
        return None
    shared = min(len(ids), len(stored)) - 1  # a window may end inside a word
    return vocabulary if ids and ids[:shared] == stored[:shared] and max(stored) < len(tokenizer) else None
