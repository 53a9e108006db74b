"""A head's OV and QK circuits on a prompt's tokens, and its composition with earlier heads (Elhage et al. 2021)."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.heads.view import Written
from interp.engine import Activations, AttentionWeights, Model, Site, pick, upcast
from interp.stats import Floats

_SOURCES, _PROMOTED = 8, 5


def written(model: Model, head: Site, acts: Activations) -> list[Written]:
    """For the tokens that the last one attends to most: what the head would add to the logits, with all of its
    attention there. `acts` are of one prompt."""
    layer, number, ids = head.layer or 0, head.head or 0, acts.token_ids[0]
    attention, unembedding = model.weights.attention(layer), model.weights.unembedding()
    pattern = acts[f"pattern.{layer}"][0, number, -1].cpu()
    sources = pattern.topk(min(_SOURCES, len(ids))).indices
    values = pick(attention.head_norm("v").apply(upcast(acts[f"v.{layer}"][0])), sources) - attention.value_bias
    writes = attention.write(values.repeat_interleave(attention.group, dim=1))[:, number]
    if (scale := attention.output_scale(acts[f"z.{layer}"][0, -1])) is not None:
        writes = writes / scale
    logits = unembedding.promoted(writes / unembedding.norm.scale(acts["resid_post.-1"][0, -1])).cpu()
    logits -= logits.mean(1, keepdim=True)
    found = []
    for source, own in zip(sources.tolist(), logits, strict=True):
        top, rank = own.topk(min(_PROMOTED, len(own))), int((own > own[ids[source]]).sum()) + 1
        tokens = model.vocabulary.tokens(top.indices.tolist(), alone=True)
        found.append(Written(source, float(pattern[source]), tokens, top.values.tolist(), rank))
    return found


def matched(attention: AttentionWeights, number: int, embeddings: Float[Tensor, "token d_model"]) -> Floats:
    """`[query token, key token]`: the scores that their embeddings alone would get, at no distance."""
    normalised = attention.norm.normalise(upcast(embeddings))
    queries, keys = (attention.head_norm(kind).apply(attention.project(kind, normalised)) for kind in "qk")
    return (attention.scale * queries[:, number] @ keys[:, number // attention.group].T).cpu().double().numpy()


def composition(model: Model, heads: Sequence[Site]) -> list[dict[str, Floats]]:
    """For each head, by `q`, `k` and `v`: `|W_OV W| / (|W_OV| |W|)` of each earlier head, as `[layer, head]`.

    `W` is this head's QK circuit, its transpose, or its OV circuit. No matrix of `d_model` by `d_model` is made.
    """
    weights, readers = model.weights, []
    for site in heads:
        attention, number = weights.attention(site.layer or 0), site.head or 0
        query, key = attention.query(number).weight, attention.key(number // attention.group).weight
        value, output = attention.value(number // attention.group).weight, attention.output().weight[number]
        readers.append([_collapsed(*factors) for factors in ((query, key), (key, query), (value, output.T))])
    layers = [layer for layer in model.layers_with("z") if not weights.why_not("q", layer)]
    found = np.full((len(heads), 3, model.n_layers, max(model.head_count(Site("z", i)) for i in layers)), np.nan)
    for layer in (layer for layer in layers if layer < max(site.layer or 0 for site in heads)):
        attention = weights.attention(layer)
        values = attention.value().weight.repeat_interleave(attention.group, dim=0)
        writers = _collapsed(attention.output().weight.mT, values).mT
        for index in (index for index, site in enumerate(heads) if layer < (site.layer or 0)):
            scores = torch.stack([torch.linalg.matrix_norm(writers @ reader) for reader in readers[index]])
            found[index, :, layer, : len(writers)] = scores.cpu().numpy()
    return [dict(zip("qkv", own, strict=True)) for own in found]


def _collapsed(near: Float[Tensor, "... d_model d_head"], far: Tensor) -> Float[Tensor, "... d_model d_head"]:
    """`near @ far.T`, of norm one, up to a rotation of its far side, which changes no norm."""
    matrix = near @ torch.linalg.qr(far, mode="r")[1].mT
    return matrix / torch.linalg.matrix_norm(matrix, keepdim=True)
