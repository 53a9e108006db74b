"""What makes a node readable: the tokens that it promotes, and its top examples in a corpus."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.fitting.gallery import Gallery
from interp.analyzers.fitting.windows import Corpus, Window
from interp.analyzers.graph.findings import UNITS, GraphPart, NodeGroup, PromptGraph
from interp.analyzers.graph.nodes import NodeSet
from interp.analyzers.graph.propagation import Placed
from interp.analyzers.graph.transcoders import Transcoders
from interp.engine import FrozenPass, Model, Prompt, Site, Unembedding, at_once, pick, slices
from interp.errors import InterpError
from interp.progress import progress_bar

_PROMOTED, _EXAMPLES = 5, 3
_Unit = tuple[int, int, bool]
"""A layer, an index, and whether the activation is positive."""


def with_promoted(
    model: Model, frozen: FrozenPass, nodes: NodeSet, groups: list[NodeGroup], logit: Placed
) -> tuple[NodeSet, list[NodeGroup]]:
    """Gives each unit, and each group of units, the tokens that it promotes."""
    writes, count = nodes.writes.vectors, len(nodes.units)
    inner = [index for index, group in enumerate(groups) if group.kind in UNITS]
    sums = (pick(writes, torch.tensor(groups[index].nodes)).sum(0, keepdim=True) for index in inner)
    writes = torch.cat([writes[:count], *sums])
    tokens, direct = _promoted(model, frozen.unembedding, writes), (writes[count:] @ logit.vectors[0]).tolist()
    parts = [replace(part, promotes=tokens[i]) if i < count else part for i, part in enumerate(nodes.parts)]
    groups = groups.copy()
    for index, own, share in zip(inner, tokens[count:], direct, strict=True):
        at_the_end = groups[index].position == len(frozen.embed) - 1
        groups[index] = replace(groups[index], promotes=own, direct=share * at_the_end)
    return replace(nodes, parts=parts), groups


def _promoted(model: Model, unembedding: Unembedding, writes: Float[Tensor, "node d_model"]) -> list[list[str]]:
    """The tokens whose logits each vector raises most, directly."""
    tops = [torch.zeros(0, min(_PROMOTED, unembedding.vocab_size), dtype=torch.long)]
    for some in slices(len(writes), at_once(model.vocabulary.logit_bytes)):
        tops.append(unembedding.promoted(unembedding.norm.normalise(writes[some])).topk(tops[0].shape[1]).indices.cpu())
    ids = torch.cat(tops)
    texts = dict(zip(known := ids.unique().tolist(), model.vocabulary.tokens(known, alone=True), strict=True))
    return [[texts[token] for token in row] for row in ids.tolist()]


def with_examples(
    model: Model, graphs: list[PromptGraph], corpus: Corpus, transcoders: Transcoders, seed: int
) -> list[PromptGraph]:
    """Gives the grouped units, or all if there is no group, their largest activations of the same sign."""
    shown = ([g.nodes[i] for group in g.groups for i in group.nodes] or g.nodes for g in graphs)
    units = sorted({_unit(node) for nodes in shown for node in nodes if node.kind in UNITS})
    if not units:
        return graphs
    gallery, signs = Gallery(range(len(units)), _EXAMPLES, seed), torch.tensor([2 * one[2] - 1 for one in units])
    with progress_bar(None, "examples", "token") as bar:
        for windows in corpus.batches():
            values = _activations(model, windows, units, transcoders)
            values[:, 0] = 0  # the attention sink's would be every unit's largest
            gallery.add(windows, values * (values * signs > 0))
            bar.update(corpus.tokens - bar.n)
    if not corpus.tokens:
        raise InterpError("The corpus has no text.")
    top = {
        unit: one.top for unit, one in zip(units, gallery.summary(corpus.tokens, model.vocabulary.tokens), strict=True)
    }
    return [
        replace(graph, nodes=[replace(n, examples=top.get(_unit(n))) if n.kind in UNITS else n for n in graph.nodes])
        for graph in graphs
    ]


def _unit(node: GraphPart) -> _Unit:
    return node.layer or 0, node.index or 0, (node.activation or 0) > 0


def _activations(
    model: Model, windows: Sequence[Window], units: list[_Unit], transcoders: Transcoders
) -> Float[Tensor, "window position unit"]:
    indexes = {layer: torch.tensor([one[1] for one in units if one[0] == layer]) for layer, _, _ in units}
    sites = {layer: transcoders[layer].input.site if transcoders else Site("mlp_post", layer) for layer in indexes}
    width = max(len(window.ids) for window in windows)
    each = sum(model.footprint.site(site, 0) for site in sites.values())
    each += 16 * max((one.d_sae for one in transcoders.values()), default=0)
    values = torch.zeros(len(windows), width, len(units))
    for some in slices(len(windows), at_once(width * each)):
        acts, parts = model.capture([Prompt(window.ids) for window in windows[some]], list(sites.values())), []
        assert acts.mask is not None
        for layer, site in sites.items():
            own = (
                transcoders[layer].sae_runner.run(transcoders[layer].input.read(acts[site]))[0]
                if transcoders
                else acts[site]
            )
            parts.append(pick(own, ..., indexes[layer]))
        values[some, : acts.mask.shape[1]] = (torch.cat(parts, dim=-1) * acts.mask[..., None]).cpu()
    return values
