"""Measures what a model loses to DashAttention, beside what it loses to top-k blocks at the same sparsity."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.analyzers.dash_attention.calibration import calibrate_nearest, check_sparsity
from interp.analyzers.dash_attention.chunks import attend_to, chunk_scores, top_k_selection
from interp.analyzers.dash_attention.edit import DashAttention, DashLayer
from interp.analyzers.dash_attention.fitting import fit_summary_queries
from interp.analyzers.dash_attention.summary_queries import SummaryQueries
from interp.analyzers.dash_attention.view import DashRoutingResult
from interp.analyzers.data import Data, needed
from interp.analyzers.settings import checked
from interp.engine import Attend, FastProducts, Feed, Model, Prompt, Site, Tokenized
from interp.errors import InterpError
from interp.progress import progress_bar
from interp.stats import percentile_interval, resampled_means

_MAP_SIZE = 64
_RUNS = 32  # of consecutive tokens, which the bootstrap resamples
_UNEMBEDDED_TOGETHER = 512


@checked
@dataclass(frozen=True, kw_only=True)
class DashRouting:
    """DashAttention: the chunks each layer routes to, and loss against sparsity beside top-k blocks."""

    sparsities: tuple[float, ...] | float = (0.5, 0.75)
    """The shares of visible chunks to skip. Each layer's gamma is calibrated to each, on the prompts."""
    layers: tuple[int, ...] | None = None
    """Those to make sparse; by default all."""
    chunk_size: int | None = None
    """By default that of the summary queries, or 64, halved until the longest prompt has 32 chunks."""
    summary_queries: SummaryQueries | Path | None = None
    """Fitted ones, or their folder. Without them a summary is a mean key."""
    alpha: float = 1.5
    prior: Literal["centered", "raw"] = "centered"
    sigma: float = 1e6
    check_model: bool = True
    steps: int = 40
    """Of L-BFGS, in fitting summary queries. Fitting also reads `layers`, `chunk_size` and `seed`."""
    seed: int = 0

    name: ClassVar[str] = "dash-attention"
    result_type: ClassVar[type] = DashRoutingResult
    artifact_type: ClassVar[type] = SummaryQueries

    def __post_init__(self) -> None:
        if not self._targets():
            raise InterpError("dash-attention.sparsities needs at least one number, such as 0.75.")
        for target in self._targets():
            check_sparsity(target)
        DashAttention(chunk_size=64 if self.chunk_size is None else self.chunk_size, **self._router())

    def fit(self, model: Model | None, data: Any) -> SummaryQueries:
        options: dict[str, Any] = {"layers": self.layers, "steps": self.steps, "seed": self.seed}
        handle = needed(model, "to fit summary queries, which learn from its attention")
        return fit_summary_queries(handle, Data.of(data).inputs(), chunk_size=self.chunk_size or 64, **options)

    def run(self, model: Model, prompts: Sequence[Prompt]) -> DashRoutingResult:
        tokenized = model.tokenize(prompts)
        dash, targets = self._dash(tokenized), sorted(self._targets())
        layers = [model.anatomy.resolve(layer.site).popitem()[0].layer for layer in dash.edits(model)]
        points, cautions = [], []
        with progress_bar(len(tokenized) * (1 + 2 * len(targets)), "dash-attention", "pass") as bar, FastProducts():
            dense = _losses(model, tokenized, bar.update)
            for target in targets:
                calibrated, reached = calibrate_nearest(model, tokenized, target, dash)
                point = _measure(model, tokenized, calibrated, dense, bar.update)
                points.append({"target": target, "gammas": calibrated.gamma, **point})
                if (least := min(reached.values())) < target - 0.01:
                    cautions.append(
                        f"The prompts are too short for every layer to skip {target:.0%} of its chunks; one "
                        f"reaches only {least:.0%}. The sparsities shown are the measured ones."
                    )
        findings = {"chunk_size": dash.chunk_size, "layers": layers, "tokens": len(dense), "dense_loss": dense.mean()}
        return DashRoutingResult.of(self, model, tokenized, cautions=cautions, **findings, points=points)

    def _targets(self) -> Sequence[float]:
        return self.sparsities if isinstance(self.sparsities, Sequence) else [self.sparsities]

    def _router(self) -> dict[str, Any]:
        return {"alpha": self.alpha, "prior": self.prior, "sigma": self.sigma, "check_model": self.check_model}

    def _dash(self, prompts: Sequence[Tokenized]) -> DashAttention:
        queries, longest = self.summary_queries, max(map(len, prompts))
        if queries is not None and not isinstance(queries, SummaryQueries):
            queries = SummaryQueries.open(queries)
        fitting = min(2 ** max((longest // 32).bit_length() - 1, 0), 64)
        size = self.chunk_size or (fitting if queries is None else queries.chunk_size)
        if longest <= 2 * size:
            raise InterpError(
                f"The longest prompt has {longest} tokens, so with chunk_size={size} no token has a chunk to skip. "
                f"Give a prompt of more than {2 * size} tokens; the method is meant for thousands."
            )
        return DashAttention(layers=self.layers, summary_queries=queries, chunk_size=size, **self._router())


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


def _measure(
    model: Model, prompts: Sequence[Tokenized], dash: DashAttention, dense: Tensor, done: Callable[[], object]
) -> dict[str, Any]:
    routed = [_Routed(layer.site, layer) for layer in dash.edits(model)]
    with model.edit(routed):
        losses = _losses(model, prompts, done)
    top_k = [_TopK(tally.site, tally.layer, matched=tally.counts) for tally in routed]
    with model.edit(top_k):
        top_k_losses = _losses(model, prompts, done)

    def scored(tallies: Sequence[_Tally], token_losses: Tensor) -> dict[str, Any]:
        counts = np.array([tally.counts for tally in tallies]).sum(1)
        return {
            "sparsity": 1 - counts[:, 0].sum() / counts[:, 1].sum(),
            "sparsity_by_layer": 1 - counts[:, 0] / counts[:, 1],
            "loss": token_losses.mean(),
            "over_dense": _difference(token_losses - dense),
        }

    longest = max(range(len(prompts)), key=lambda index: len(prompts[index]))
    return {
        "dash": scored(routed, losses),
        "top_k": scored(top_k, top_k_losses),
        "dash_over_top_k": _difference(losses - top_k_losses),
        "maps": [tally.maps[longest] for tally in routed],
    }


def _losses(model: Model, prompts: Sequence[Tokenized], done: Callable[[], object]) -> Float[Tensor, "token"]:
    """Of every token but each prompt's first. A long prompt's logits take gigabytes, so they are made in pieces."""
    edited_late = any(site.layer is None for edit in model.edits for site in model.anatomy.resolve(edit.site))
    site = "logits" if edited_late else "resid_post.-1"
    read = (lambda logits: logits) if edited_late else model.weights.unembedding().logits
    losses = []
    for prompt in prompts:
        rows, following = model.capture(prompt, site)[site][0, :-1], torch.tensor(prompt.ids[1:], dtype=torch.long)
        for part, ids in zip(rows.split(_UNEMBEDDED_TOGETHER), following.split(_UNEMBEDDED_TOGETHER), strict=True):
            logits = read(part).float()
            losses.append(torch.nn.functional.cross_entropy(logits, ids.to(logits.device), reduction="none").cpu())
        done()
    return torch.cat(losses).double()


def _difference(differences: Float[Tensor, "token"]) -> dict[str, float]:
    """The mean, with a 95% interval from resampling runs of tokens, since neighbours are not independent."""
    runs = differences.tensor_split(min(_RUNS, len(differences)))
    sums, counts = resampled_means([[float(run.sum()), len(run)] for run in runs]).T
    interval = percentile_interval(sums / counts)
    return {"mean": float(differences.mean()), "low": float(interval.low), "high": float(interval.high)}
