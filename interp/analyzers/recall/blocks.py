"""Module and edge effects of a pretrained model's blocks, patched at the last position."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from interp.analyzers.base.resuming import resumable_loop
from interp.analyzers.counterfactual.metrics import log_probabilities
from interp.analyzers.recall.strata import Case
from interp.engine import Model, Patch, Replay, Site, Tokenized, Variant, at_once

_MOST_PAIRS = 128


@dataclass(frozen=True)
class Route:
    """Without a `receiver`, the whole clean residual after block `sender`. With one, only that block's own
    clean-minus-corrupt contribution, added to the residual that enters block `receiver`."""

    sender: int
    receiver: int | None = None
    random: bool = False
    """A control: the contribution keeps its length, and points in a random direction."""


def route_effects(
    model: Model,
    donors: Mapping[Case, Sequence[Case]],
    routes: Sequence[Route],
    seed: int,
    advance: Callable[[int], object],
) -> NDArray[np.float64]:
    """`[fact, route]`: the rise in the first answer token's probability in points, averaged over a fact's donors."""
    cases, random = list(donors), torch.Generator().manual_seed(seed)
    clean = _residuals(model, [case.prompt for case in cases])
    owners = torch.tensor([row for row, case in enumerate(cases) for _ in donors[case]])
    corrupt = model.tokenize([case.about(donor.subject) for case in cases for donor in donors[case]])
    answers = torch.tensor([case.answer[0] for case in cases])
    size = at_once(Replay.bytes_per_token(model) * max(map(len, corrupt)), _MOST_PAIRS)
    totals = torch.zeros(len(cases), len(routes), dtype=torch.float64)

    def add(pairs: Tensor) -> None:
        rows = owners[pairs]
        points = _points(model, [corrupt[pair] for pair in pairs], clean[:, rows], answers[rows], routes, random)
        totals.index_add_(0, rows, points)
        advance(len(pairs))

    batches = torch.tensor([len(prompt) for prompt in corrupt]).argsort(stable=True).split(size)
    resumable_loop(add, batches, [totals, random])
    return (totals / owners.bincount()[:, None]).numpy()


def _residuals(model: Model, prompts: list[Tokenized]) -> Float[Tensor, "layer+1 prompt d_model"]:
    """At the last position: what enters each block, then what leaves the last."""
    acts = model.capture(prompts, ["resid_pre.*", "resid_post.-1"], at=-1)
    return torch.cat([acts.stack("resid_pre"), acts.stack("resid_post")])


def _points(
    model: Model,
    prompts: list[Tokenized],
    clean: Tensor,
    answers: Tensor,
    routes: Sequence[Route],
    random: torch.Generator,
) -> Float[Tensor, "pair route"]:
    corrupt = _residuals(model, prompts)
    lengths = torch.tensor([len(prompt) for prompt in prompts])[:, None]
    last = torch.arange(int(lengths.max())) == lengths - 1

    def patch(route: Route) -> Patch:
        s = route.sender
        if route.receiver is None:
            value = clean[s + 1]
        else:
            change = (clean[s + 1] - clean[s]) - (corrupt[s + 1] - corrupt[s])
            if route.random:
                direction = torch.nn.functional.normalize(torch.randn(change.shape, generator=random), dim=-1)
                change = direction.to(change) * change.norm(dim=-1, keepdim=True)
            value = corrupt[route.receiver] + change
        return Patch(_site(route), value[:, None].expand(-1, last.shape[1], -1), last)

    replay = Replay(model, prompts, map(_site, routes))
    outputs: Iterator[Tensor] = replay.outputs([Variant(), *(Variant([patch(route)]) for route in routes)])
    logits = outputs if replay.why_plain else map(model.weights.unembedding().logits, outputs)
    unpatched, *patched = (log_probabilities(row).cpu().gather(1, answers[:, None]).double().exp() for row in logits)
    return 100 * (torch.cat(patched, dim=1) - unpatched)


def _site(route: Route) -> Site:
    return Site("resid_post", route.sender) if route.receiver is None else Site("resid_pre", route.receiver)
