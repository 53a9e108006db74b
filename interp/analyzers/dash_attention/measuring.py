"""The loss under DashAttention, and under top-k blocks that read as many chunks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.analyzers.counterfactual.metrics import log_probabilities
from interp.analyzers.dash_attention.chunks import attend_to, chunk_scores, top_k_selection
from interp.analyzers.dash_attention.edit import DashAttention, DashLayer
from interp.engine import Attend, Feed, Model, Site, Tokenized, at_once
from interp.stats import Estimate, Floats, estimate_ratio

_MAP_SIZE = 64
_RUNS = 32  # of consecutive tokens, which the bootstrap resamples


@dataclass(frozen=True, eq=False, repr=False)
class _Tally(Attend):
    """A sparse layer that counts, for each prompt in turn, the chunks it read and those it could see."""

    layer: DashLayer
    counts: list[tuple[int, int]] = field(default_factory=list)

    def count(self, selected: Bool[Tensor, "kv_head query chunk"]) -> None:
        visible = torch.arange(selected.shape[1]) // self.layer.settings["chunk_size"] + 1
        self.counts.append((int(selected.count_nonzero()), len(selected) * int(visible.sum())))


@dataclass(frozen=True, eq=False, repr=False)
class _Routed(_Tally):
    maps: list[list[list[float]]] = field(default_factory=list)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, site: Site, feed: Feed) -> Tensor:
        selected = self.layer.routing(self.layer.gamma, query.to(value), key.to(value), scale, feed).selected[0]
        self.count(selected)
        self.maps.append(routing_map(selected.cpu(), self.layer.settings["chunk_size"]))
        return self.layer.attend(query, key, value, scale, site, feed)


@dataclass(frozen=True, eq=False, repr=False)
class _TopK(_Tally):
    """Reads as many chunks of each prompt as `matched` did, chosen by the same summaries."""

    matched: Sequence[tuple[int, int]] = ()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, site: Site, feed: Feed) -> Tensor:
        size, (read, visible) = self.layer.settings["chunk_size"], self.matched[len(self.counts)]
        scores = chunk_scores(query[0].float(), key[0].float(), self.layer.summary_query.to(key.device), scale, size)
        selected = top_k_selection(scores, size, 1 - read / visible)
        self.count(selected)
        return attend_to(query[0], key[0], value[0], selected, scale, size).transpose(0, 1)[None].contiguous()


def routing_map(selected: Bool[Tensor, "kv_head query chunk"], chunk_size: int) -> list[list[float]]:
    """The lower triangle `[query's bin][key's bin]`: the share of the visible chunks there that were selected."""
    own, chunks = torch.arange(selected.shape[1]) // chunk_size, torch.arange(selected.shape[2])
    width = -(-len(chunks) // _MAP_SIZE)
    bins = -(-len(chunks) // width)

    def binned(table: Tensor) -> Tensor:
        rows = torch.zeros(bins, len(chunks)).index_add_(0, own // width, table.float())
        return torch.zeros(bins, bins).index_add_(1, chunks // width, rows)

    shares = binned(selected.float().mean(0)) / binned(chunks <= own[:, None])
    return [[round(share, 3) for share in row[: index + 1]] for index, row in enumerate(shares.tolist())]


@dataclass(frozen=True)
class SparseLoss:
    """The loss under one kind of sparse attention, at the sparsity that it had."""

    sparsity: float
    sparsity_by_layer: Floats
    loss: float
    over_dense: Estimate


@dataclass(frozen=True)
class SparsityPoint:
    """DashAttention and top-k blocks at one target sparsity. `gammas` and `maps` are by sparse layer."""

    target: float
    gammas: list[float]
    dash: SparseLoss
    top_k: SparseLoss
    dash_over_top_k: Estimate
    maps: list[list[list[float]]]


def measure(
    model: Model,
    prompts: Sequence[Tokenized],
    target: float,
    dash: DashAttention,
    dense: Tensor,
    seed: int,
    done: Callable[[], object],
) -> SparsityPoint:
    routed = [_Routed(layer.site, layer) for layer in dash.edits(model)]
    with model.edit(routed):
        losses = token_losses(model, prompts, done)
    top_k = [_TopK(tally.site, tally.layer, matched=tally.counts) for tally in routed]
    with model.edit(top_k):
        top_k_losses = token_losses(model, prompts, done)

    def scored(tallies: Sequence[_Tally], own: Tensor) -> SparseLoss:
        counts = np.array([tally.counts for tally in tallies]).sum(1)
        sparsity, by_layer = 1 - counts[:, 0].sum() / counts[:, 1].sum(), 1 - counts[:, 0] / counts[:, 1]
        return SparseLoss(sparsity, by_layer, float(own.mean()), _difference(own - dense, seed))

    longest = max(range(len(prompts)), key=lambda index: len(prompts[index]))
    return SparsityPoint(
        target=target,
        gammas=[tally.layer.gamma for tally in routed],
        dash=scored(routed, losses),
        top_k=scored(top_k, top_k_losses),
        dash_over_top_k=_difference(losses - top_k_losses, seed),
        maps=[tally.maps[longest] for tally in routed],
    )


def token_losses(model: Model, prompts: Sequence[Tokenized], done: Callable[[], object]) -> Float[Tensor, "token"]:
    """Of every token but each prompt's first. A long prompt's logits take gigabytes, so they are made in pieces."""
    edited_late = any(site.layer is None for edit in model.edits for site in model.resolve(edit.site))
    site = "logits" if edited_late else "resid_post.-1"
    read = (lambda logits: logits) if edited_late else model.weights.unembedding().logits
    losses, size = [], at_once(model.vocabulary.logit_bytes)
    for prompt in prompts:
        rows, following = model.capture(prompt, site)[site][0, :-1], torch.tensor(prompt.ids[1:], dtype=torch.long)
        for part, ids in zip(rows.split(size), following.split(size), strict=True):
            logprobs = log_probabilities(read(part))
            losses.append(-logprobs.gather(1, ids.to(logprobs.device)[:, None])[:, 0].cpu())
        done()
    return torch.cat(losses).double()


def _difference(differences: Float[Tensor, "token"], seed: int) -> Estimate:
    """The mean, with a 95% interval from resampling runs of tokens, since neighbours are not independent."""
    runs = differences.tensor_split(min(_RUNS, len(differences)))
    return estimate_ratio([[float(run.sum()) for run in runs]], [[len(run) for run in runs]], seed)
