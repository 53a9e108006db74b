"""`Activations`: the tensors that a capture returns, by site."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from interp.engine.positions import At, is_single
from interp.engine.prompts.tokenization import Vocabulary
from interp.engine.sites import MAPS, PER_NEURON, Site, usual_name
from interp.errors import MissingError, suggest

_DRAWN_PROMPTS = 4


class Activations(Mapping[str, Tensor]):
    """`acts["resid_post.5"]` is `[prompt, position, ...]`, right-padded with zeros where `acts.mask` is false.

    Scores and patterns are `[prompt, head, query, key]`. A site that names a head has no head axis, and a
    single `at` leaves no position axis. A site can be looked up under any of its names.
    """

    def __init__(
        self,
        tensors: Mapping[Site, Tensor],
        names: Mapping[Site, str],
        *,
        mask: Tensor | None = None,
        at: At | None = None,
        token_ids: Sequence[list[int]] = (),
        edits: Sequence[Any] = (),
        vocabulary: Vocabulary | None = None,
        layers: int = 0,
        moved: Mapping[str, str | None] | None = None,
        seconds: Tensor | None = None,
    ) -> None:
        self._layers, self._moved = layers, moved or {}
        self._tensors, self._names, self._vocabulary = dict(tensors), dict(names), vocabulary
        self._sites = {str(site): site for site in tensors} | {name: site for site, name in names.items()}
        self.mask = mask
        """`[prompt, position]` (or `[prompt]`): which entries are real tokens. None without tokens."""
        self.at = at
        self.token_ids = list(token_ids)
        """The ids that were fed, for each prompt."""
        self.seconds = seconds
        """For audio, shaped like `mask`: the time at which each frame is centred."""
        self.edits = tuple(edits)
        """The edits that were active."""

    @property
    def tokens(self) -> list[list[str]]:
        return [self.spell(ids) for ids in self.token_ids]

    def spell(self, ids: Iterable[int]) -> list[str]:
        return [str(token) for token in ids] if self._vocabulary is None else self._vocabulary.tokens(ids)

    def stack(self, kind: str) -> Tensor:
        """`acts.stack("resid_post")`: the captured layers of one kind, in order, along a new first axis."""
        sites = [site for site in self._tensors if site.kind == kind.removesuffix(".*") and site.head is None]
        if not sites:
            raise self._missing(kind)
        return torch.stack([self._tensors[site] for site in sorted(sites, key=lambda site: site.layer or 0)])

    def __getitem__(self, name: str | Site) -> Tensor:
        name = str(name)
        usual = usual_name(name, self._layers, self._moved, self._sites)
        if site := self._sites.get(name) or self._sites.get(usual.removeprefix("module:")):
            return self._tensors[site]
        layer, _, head = usual.rpartition(".")
        if (site := self._sites.get(layer)) and _has_units(site) and head.removeprefix("-").isdecimal():
            tensor, axis = self._tensors[site], 1 if site.kind in MAPS or is_single(self.at) else 2
            if -tensor.shape[axis] <= int(head) < tensor.shape[axis]:
                return tensor.select(axis, int(head))
        raise self._missing(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names.values())

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        shapes = [f"{name}: {list(self._tensors[site].shape)}" for site, name in self._names.items()]
        return f"Activations({', '.join(_abridged(shapes))})"

    def _repr_html_(self) -> str | None:
        """In a notebook, captured attention patterns draw themselves."""
        from interp.report import AttentionPatterns, Fold, Note, html_fragment

        sites = [site for site in self._tensors if site.kind == "pattern"]
        if not sites or not self.token_ids or self.at is not None:
            return None
        drawn: list[Any] = []
        for row, tokens in enumerate(self.tokens[:_DRAWN_PROMPTS]):
            patterns: dict[str, Tensor] = {}
            for site in sites:
                own = self._tensors[site][row].detach()[..., : len(tokens), : len(tokens)]
                heads = enumerate(own) if site.head is None else [(site.head, own)]
                patterns |= {f"{site.layer}.{head}": pattern for head, pattern in heads}
            if any(pattern.shape != (len(tokens), len(tokens)) for pattern in patterns.values()):
                return None
            names = list(patterns)[: AttentionPatterns.room(len(tokens))]
            weights = torch.stack([patterns[name] for name in names]).cpu().float().numpy()
            cut = f"The first {len(names)} of {len(patterns)} heads." * (len(names) < len(patterns))
            block = AttentionPatterns(tokens, names, weights, caption=cut)
            drawn.append(Fold(f"Prompt {row}", [block]) if row else block)
        return html_fragment([Note(repr(self)), *drawn])

    def _missing(self, name: str) -> MissingError:
        hint = f" For all layers use .stack({name[:-2]!r})." if name.endswith(".*") else suggest(name, self)
        return MissingError(f"{name!r} was not captured.{hint} Captured: {', '.join(_abridged(list(self)))}.")


def _has_units(site: Site) -> bool:
    return site.has_head_axis or (site.kind in PER_NEURON and site.head is None)


def _abridged(items: list[str]) -> list[str]:
    return items if len(items) <= 6 else [*items[:5], f"and {len(items) - 5} more"]
