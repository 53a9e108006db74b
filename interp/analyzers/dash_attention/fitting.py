"""Fitting summary queries so that routing finds the chunks that the dense model attends to.

The authors learn them by training the whole model further. This objective, which leaves the model alone, is ours.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_map_only

from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.dash_attention.chunks import chunk_mass, chunk_scores
from interp.analyzers.dash_attention.edit import DashAttention, layer_numbers
from interp.analyzers.dash_attention.summary_queries import (
    LayerLosses,
    RoutingLosses,
    SummaryQueries,
    SummaryQueryFindings,
)
from interp.engine import Attend, Feed, Model, OneDNNMatmul, Site, upload
from interp.errors import InterpError
from interp.progress import progress_bar

_QUERIES = 256  # sampled from each prompt
_DECAY = 1e-4  # on the summary query's squared norm, which is otherwise unbounded once pooling is a hard maximum


class AttentionSample(NamedTuple):
    """One layer's queries, keys and dense attention for one prompt."""

    query: Float[Tensor, "head query d"]
    positions: Int[Tensor, "query"]
    key: Float[Tensor, "kv_head key d"]
    mass: Float[Tensor, "kv_head group query chunk"]
    scale: float


@dataclass(frozen=True)
class _Settings:
    layers: Sequence[int] | int | None
    chunk_size: int
    steps: int
    seed: int

    name: ClassVar[str] = "dash-attention"


def fit_summary_queries(
    model: Model,
    prompts: Any,
    *,
    layers: Sequence[int] | int | None = None,
    chunk_size: int = 64,
    steps: int = 40,
    seed: int = 0,
) -> SummaryQueries:
    """Learns how each layer should pool a chunk's keys for routing.

    It minimises the cross-entropy from the dense model's attention on earlier chunks to a softmax of the
    routing scores. The last quarter of the prompts, and at least one, is held out: `metrics` has the loss there
    beside that of mean keys. A few long prompts are enough, and all their keys are held in memory.
    """
    DashAttention(chunk_size=chunk_size)  # checks it
    chosen = sorted(layer_numbers(model, layers))
    distinct = {tuple(prompt.ids): prompt for prompt in model.tokenize(prompts)}  # a copy could land in both parts
    usable = [prompt for prompt in distinct.values() if len(prompt) > 2 * chunk_size]
    if len(usable) < 2:
        raise InterpError(
            f"Fitting needs two prompts of more than {2 * chunk_size} tokens, one of them to hold out, and has "
            f"{len(usable)} different ones: in a shorter one no token has a choice of chunks. Give longer ones or "
            "lower chunk_size."
        )
    generator = torch.Generator().manual_seed(seed)
    collectors = [_SampleCollector(f"z.{layer}", chunk_size, generator) for layer in chosen]
    with model.edit(collectors), OneDNNMatmul(model.device):
        model.capture(usable, collectors[-1].site, at=-1, batch_size=1)

    training = len(usable) - max(len(usable) // 4, 1)
    order = sorted(range(len(usable)), key=collectors[0].rows.__getitem__)  # captures take the longest first
    vectors, losses = {}, []
    with progress_bar(len(chosen), "fit", "layer") as bar:
        for layer, collector in zip(chosen, collectors, strict=True):
            examples = [collector.examples[index] for index in order]
            vectors[layer], *pair = resumable_call(
                fit_layer, examples[:training], examples[training:], chunk_size, steps, model.device
            )
            losses.append(pair)
            bar.update()
    fitted, mean_keys = torch.tensor(losses).T
    by_layer = LayerLosses(chosen, fitted.tolist(), mean_keys.tolist())
    findings = SummaryQueryFindings(
        metrics=RoutingLosses(float(fitted.mean()), float(mean_keys.mean()), by_layer),
        layers=chosen,
        chunk_size=chunk_size,
        prompts=len(usable),
        held_out=len(usable) - training,
        tokens=sum(map(len, usable)),
    )
    sites, tensors = [f"k.{layer}" for layer in chosen], {"vectors": torch.stack(list(vectors.values()))}
    return SummaryQueries.of(_Settings(layers, chunk_size, steps, seed), model, findings, sites=sites, tensors=tensors)


def routing_loss(
    examples: Sequence[AttentionSample], summary_query: Tensor, log_gamma: Tensor, chunk_size: int
) -> Tensor:
    """Nats per unit of attention on earlier chunks, so a head that reads only its own chunk counts for little."""
    total = summary_query.new_zeros(())
    for query, positions, key, mass, scale in examples:
        scores = log_gamma.exp() * chunk_scores(query, key, summary_query, scale, chunk_size)
        later = torch.arange(scores.shape[-1], device=scores.device) >= positions[:, None] // chunk_size
        total = total - (mass * scores.masked_fill(later, -1e9).log_softmax(-1)).sum()
    return total / torch.stack([example.mass.sum() for example in examples]).sum().clamp(min=1e-20)


def fit_layer(
    training: Sequence[AttentionSample],
    held_out: Sequence[AttentionSample],
    chunk_size: int,
    steps: int,
    device: torch.device,
) -> tuple[Float[Tensor, "kv_head d"], float, float]:
    """The summary query, its held-out loss, and that of mean keys. Each has its own best sharpness."""
    training, held_out = (
        [tree_map_only(Tensor, lambda x: x.to(device), one) for one in part] for part in (training, held_out)
    )
    summary_query = torch.zeros(len(training[0].key), training[0].key.shape[2], device=device, requires_grad=True)
    log_gamma = torch.zeros((), device=device, requires_grad=True)

    def minimise(parameters: list[Tensor], iterations: int) -> float:
        def objective() -> Tensor:
            summary_query.grad = log_gamma.grad = None
            loss = (
                routing_loss(training, summary_query, log_gamma, chunk_size)
                + _DECAY * summary_query.square().sum(1).mean()
            )
            loss.backward(inputs=parameters)
            return loss.detach()

        torch.optim.LBFGS(parameters, max_iter=iterations, tolerance_change=1e-5, line_search_fn="strong_wolfe").step(
            objective
        )
        return float(routing_loss(held_out, summary_query.detach(), log_gamma.detach(), chunk_size))

    mean_keys = minimise([log_gamma], 10)
    fitted = minimise([summary_query, log_gamma], steps)
    return summary_query.detach().cpu(), fitted, mean_keys


@dataclass(frozen=True, eq=False, repr=False)
class _SampleCollector(Attend):
    """Dense attention that keeps an `AttentionSample` of each prompt."""

    chunk_size: int
    generator: torch.Generator
    examples: list[AttentionSample] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, site: Site, feed: Feed) -> Tensor:
        first = 2 * self.chunk_size  # the first token with a choice
        positions = first + torch.randperm(key.shape[2] - first, generator=self.generator)[:_QUERIES]
        there = upload(positions, query.device)
        asking, keys = query[0, :, there].float(), key[0].float().contiguous()
        mass = chunk_mass(asking, there, keys, scale, self.chunk_size)
        self.examples.append(AttentionSample(asking.cpu(), positions, keys.cpu(), mass.cpu(), scale))
        self.rows.append(int(feed.rows))
        out = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
        return out.transpose(1, 2).contiguous()
