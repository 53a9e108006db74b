"""A hypothesis: a tree of claims as people write it, in Python or JSON, and the same tree bound to a model."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import Any, Literal

from interp.engine import At, Model, Prompt, Site, checked_at
from interp.errors import InterpError, suggest
from interp.inputs.text_files import read_text

Feature = str | int | Callable[[Prompt], Hashable]
"""`"answer"`, `"contrast"`, the tokens of a span or at a position, or any function of a prompt."""


@dataclass(frozen=True)
class Claim:
    """`Claim("z.9.9", agree="IO", at=-1)`: all that matters in this head's output is the name at the span IO.

    A claim is about one path, from `site` to the claim that lists it among its `parents`, or to the output.
    """

    site: str | Sequence[str]
    """`embed`, a head, `attn_out.L`, `mlp_out.L`, or `resid_post.L` for all up to there. Several share a donor."""
    agree: Feature | Sequence[Feature]
    """What a donor must have in common with the input that it stands in for."""
    parents: Sequence["Claim"] = ()
    """What matters among the inputs of `site`. With none, it runs on its donor as that is."""
    _: KW_ONLY
    at: At | None = None
    """The positions at which the output matters; by default all."""
    into: Literal["q", "k", "v"] | None = None
    """Under a claim about heads, the one input of theirs that this feeds; by default all three."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "site", _listed(self.site))
        object.__setattr__(self, "agree", _listed(self.agree))
        object.__setattr__(self, "parents", [_claim(parent) for parent in _listed(self.parents)])
        object.__setattr__(self, "at", checked_at(self.at))
        if not self.site or not all(isinstance(name, str) for name in self.site):
            raise InterpError(f"A claim's `site` is a name such as 'z.9.9', or several, not {self.site!r:.80}.")
        for feature in self.features:
            if isinstance(feature, bool) or not (isinstance(feature, str | int) or callable(feature)):
                raise InterpError(
                    f"`agree` takes 'answer', 'contrast', spans, positions and functions of a prompt, not {feature!r}. "
                    "An empty list lets any prompt donate."
                )
        if self.into not in (None, "q", "k", "v"):
            raise InterpError(f"`into` is 'q', 'k' or 'v', not {self.into!r}.")

    @property
    def features(self) -> list[Feature]:
        return _listed(self.agree)

    def __str__(self) -> str:
        return " + ".join(self.site)


def read_hypothesis(given: Any) -> list[Claim]:
    """The output's claimed parents, from claims, dicts with their fields, or the path of a JSON file of those."""
    if isinstance(given, str | os.PathLike):
        inline = isinstance(given, str) and given.lstrip()[:1] in ("[", "{")
        try:
            given = json.loads(str(given) if inline else read_text(Path(given).expanduser()))
        except (ValueError, RecursionError) as error:
            raise InterpError(f"The hypothesis{'' if inline else f' in {given}'} is not valid JSON: {error}.") from None
    if not (claims := [_claim(claim) for claim in _listed(given)]):
        raise InterpError("The hypothesis is empty. It needs a claim, such as {'site': 'z.9.9', 'agree': 'answer'}.")
    return claims


def _claim(given: Any) -> Claim:
    if isinstance(given, Claim):
        return given
    if not isinstance(given, Mapping):
        raise InterpError(f"A claim is a `Claim`, or an object with a 'site' and an 'agree', not {given!r:.80}.")
    names = [field.name for field in fields(Claim)]
    written = {key: value for key, value in given.items() if (key, value) != ("type", "Claim")}  # as results record it
    for key in written:
        if key not in names:
            raise InterpError(f"A claim has no field {key!r}.{suggest(str(key), names)} It has: {', '.join(names)}.")
    if missing := [name for name in ("site", "agree") if name not in written]:
        raise InterpError(f"The claim {dict(given)!r:.80} needs the field {missing[0]!r}.")
    return Claim(**written)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


EMBED = Site("embed")
_KINDS = ("embed", "z", "attn_out", "mlp_out", "resid_pre", "resid_mid", "resid_post")


@dataclass(frozen=True, eq=False)
class BoundClaim:
    """A claim with the sublayers and heads that it names in one model."""

    claim: Claim
    parts: dict[Site, list[int]]
    """`embed`, `z.L` with its claimed heads, and `mlp_out.L`. The first and last count as one head, 0."""
    parents: list["BoundClaim"]
    depth: int

    def walk(self) -> Iterator["BoundClaim"]:
        yield self
        for parent in self.parents:
            yield from parent.walk()


def bind(model: Model, claims: Sequence[Claim], depth: int = 0) -> list[BoundClaim]:
    nodes = [BoundClaim(claim, _parts(model, claim), bind(model, claim.parents, depth + 1), depth) for claim in claims]
    for node in nodes:
        if depth == 0 and node.claim.into is not None:
            raise InterpError(f"The claim about {node.claim} feeds the output, which has no input {node.claim.into!r}.")
        if node.parents and EMBED in node.parts:
            raise InterpError(f"{node.claim} holds the embedding, which has no parents.")
        for parent in node.parents:
            _check_paths(model, parent, node)
    return nodes


def feeds(model: Model, writer: Site, reader: Site) -> bool:
    """Whether one part's output is in the residual that another reads."""
    if writer.layer is None or reader.layer is None:
        return writer == EMBED != reader
    in_series = writer.kind == "z" and reader.kind == "mlp_out" and "resid_mid.0" in model.sites
    return writer.layer < reader.layer or (writer.layer == reader.layer and in_series)


def _check_paths(model: Model, parent: BoundClaim, child: BoundClaim) -> None:
    if parent.claim.into is not None and any(part.kind != "z" for part in child.parts):
        raise InterpError(
            f"{parent.claim} is claimed to feed {parent.claim.into!r}, but {child.claim} is not all heads."
        )
    for writer in parent.parts:
        if not any(feeds(model, writer, reader) for reader in child.parts):
            raise InterpError(f"{parent.claim} cannot be a parent of {child.claim}, which never reads '{writer}'.")


def _parts(model: Model, claim: Claim) -> dict[Site, list[int]]:
    heads: dict[Site, set[int]] = defaultdict(set)
    for site in model.resolve(claim.site):
        if site.kind not in _KINDS:
            raise InterpError(f"A claim is about what writes to the residual ({', '.join(_KINDS)}), not '{site}'.")
        for part in _writers(site):
            every = range(model.n_heads if part.kind == "z" else 1)
            heads[part].update(every if site.head is None else [site.head])
    return {part: sorted(claimed) for part, claimed in heads.items()}


def _writers(site: Site) -> list[Site]:
    if site.layer is None:
        return [EMBED]
    if not site.kind.startswith("resid"):
        return [Site("mlp_out" if site.kind == "mlp_out" else "z", site.layer)]
    attentions, mlps = site.layer + (site.kind != "resid_pre"), site.layer + (site.kind == "resid_post")
    return [EMBED, *(Site("z", i) for i in range(attentions)), *(Site("mlp_out", i) for i in range(mlps))]
