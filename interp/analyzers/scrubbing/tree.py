"""A hypothesis bound to a model: which sublayers and heads each claim means, and whether its paths exist."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from interp.analyzers.scrubbing.hypothesis import Claim
from interp.engine import Model, Site
from interp.errors import InterpError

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
