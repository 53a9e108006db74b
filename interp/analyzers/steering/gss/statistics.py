"""The sums that the closed form needs, streamed in float64: one pass for all sites, and no activation kept."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.base.resuming import resumable_call, resumable_loop
from interp.analyzers.counterfactual.metrics import log_probabilities
from interp.analyzers.steering.gss.closed_form import Square
from interp.analyzers.steering.gss.reference import Reference
from interp.analyzers.steering.passages import Passage, as_fed
from interp.engine import Model, at_once, pick, token_budget, upload, widest
from interp.errors import InterpError
from interp.progress import progress_bar

_GRADIENT_COST = 8
"""How many times more memory a token takes when the graph of its pass is kept."""


@dataclass(frozen=True)
class Moments:
    """Means over some tokens, at one site."""

    first: Float[Tensor, "d"]
    second: Square
    """Of `h g'` on memorised text, and of `h h'` on the background."""


def memorised_moments(
    model: Model, passages: Sequence[Passage], sites: Sequence[str], reference: Reference, margin: float
) -> tuple[dict[str, Moments], float]:
    """Over the *high* positions, whose next token is likelier than the reference has it by `margin` nats.

    `g` is the gradient of the loss summed over them. The second value is their share of all positions.
    """
    # Position 0 has outlier activations, so the first token that counts is the one that position 1 predicts.
    whole = [Passage(passage.ids, 2) for passage in passages]
    expected = reference.logprobs(whole)
    sums = _Sums(sites)

    def add(first: int, batch: Sequence[Passage]) -> None:
        acts = model.capture([as_fed(passage.ids[:-1]) for passage in batch], [*sites, "logits"], grad=True)
        with torch.enable_grad():
            targets = upload(torch.tensor([passage.targets for passage in batch]), acts["logits"].device)
            logprobs = log_probabilities(acts["logits"][:, 1:]).gather(2, targets[..., None])[..., 0].cpu()
            high = logprobs.detach() - expected[first : first + len(batch)] > margin
            gradients = torch.autograd.grad(-logprobs[high].sum(), [acts[site] for site in sites])
        for site, gradient in zip(sites, gradients, strict=True):
            sums.add(site, pick(acts[site].detach()[:, 1:], high), pick(gradient[:, 1:], high))

    graph = model.n_layers * model.footprint.layer(1) + 2 * model.vocabulary.logit_bytes
    _accumulate(add, whole, at_once(graph, token_budget(model.device) // _GRADIENT_COST), "gradients", sums)
    if not sums.counts[sites[0]]:
        raise InterpError(
            f"No token of the memorised windows is more likely than under the reference ({reference.name}) by "
            f"more than {margin:g} nats, so there is nothing to fit. Give a reference that has not seen the texts, "
            "or lower `margin`."
        )
    return sums.means(), sums.counts[sites[0]] / expected.numel()


def background_moments(model: Model, passages: Sequence[Passage], sites: Sequence[str]) -> dict[str, Moments]:
    sums = _Sums(sites)

    def add(_: int, batch: Sequence[Passage]) -> None:
        for site, hidden in _hidden(model, sites, batch, model.device).items():
            sums.add(site, hidden, hidden)

    _accumulate(add, passages, token_budget(model.device), "background", sums)
    return sums.means()


def activations(
    model: Model, passages: Sequence[Passage], sites: Sequence[str]
) -> Iterator[dict[str, Float[Tensor, "token d"]]]:
    """Batch by batch."""
    with progress_bar(len(passages), "background", "window") as bar:
        for _, batch in _batches(passages, token_budget(model.device)):
            yield resumable_call(_hidden, model, sites, batch, "cpu")
            bar.update(len(batch))


def _hidden(
    model: Model, sites: Sequence[str], batch: Sequence[Passage], to: str | torch.device
) -> dict[str, Float[Tensor, "token d"]]:
    """Without position 0."""
    acts = model.capture([as_fed(passage.ids) for passage in batch], sites, to=to)
    return {site: acts[site][:, 1:].flatten(0, 1) for site in sites}


class _Sums:
    def __init__(self, sites: Sequence[str]) -> None:
        self.counts = dict.fromkeys(sites, 0)
        self.first, self.second = ({site: torch.zeros((), dtype=torch.float64) for site in sites} for _ in range(2))

    def add(self, site: str, hidden: Float[Tensor, "token d"], other: Float[Tensor, "token d"]) -> None:
        self.counts[site] += len(hidden)
        hidden, other = widest(hidden), widest(other)
        self.first[site] = hidden.sum(0).add_(self.first[site].to(hidden))  # a resumed sum starts on the host
        self.second[site] = (hidden.T @ other).add_(self.second[site].to(hidden))

    def means(self) -> dict[str, Moments]:
        return {site: Moments(self.first[site] / n, self.second.pop(site) / n) for site, n in self.counts.items()}


def _batches(passages: Sequence[Passage], tokens: int) -> list[tuple[int, Sequence[Passage]]]:
    size = max(tokens // len(passages[0].ids), 1)
    return [(first, passages[first : first + size]) for first in range(0, len(passages), size)]


def _accumulate(
    add: Callable[[int, Sequence[Passage]], None], passages: Sequence[Passage], tokens: int, label: str, sums: _Sums
) -> None:
    def step(numbered: tuple[int, Sequence[Passage]]) -> None:
        add(*numbered)
        bar.update(numbered[0] + len(numbered[1]) - bar.n)

    with progress_bar(len(passages), label, "window") as bar:
        resumable_loop(step, _batches(passages, tokens), [sums.counts, sums.first, sums.second])
