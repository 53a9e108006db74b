"""Runs several versions of a model on the same tokens, and measures each against the base."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.counterfactual.metrics import log_probabilities
from interp.engine import Model, Tokenized, at_once, slices, upcast, upload
from interp.errors import InterpError
from interp.progress import progress_bar

Version = Callable[[], AbstractContextManager[object]]
"""A block in which the model is one of its versions."""


@dataclass(frozen=True)
class Drift:
    """Sums over tokens of how a version's residual stream differs from the base's. First tokens are left out."""

    difference: Float[Tensor, "layer d_model"]
    length: Float[Tensor, "layer"]
    relative: Float[Tensor, "layer"]
    """Of each token's difference over the length of the base's residual."""

    def __add__(self, other: "Drift") -> "Drift":
        return Drift(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class VersionScores:
    """Tokens of all prompts, end to end. Each stands for the prediction of the token after it."""

    kl: Float[Tensor, "version token"]
    loss: Float[Tensor, "version token"]
    """The base comes first here. NaN at a prompt's last token."""
    top: Float[Tensor, "2 token"]
    """The likeliest token of the base, and of the first version."""
    drifts: list[Drift]


def compare(
    model: Model, base: Model, prompts: Sequence[Tokenized], versions: Sequence[Version], with_drift: int
) -> VersionScores:
    """The streams are compared for the first `with_drift` versions."""
    token_bytes = model.vocabulary.logit_bytes + 16 * model.n_layers * model.d_model
    with progress_bar(sum(map(len, prompts)) * len(versions), "diff", "token") as bar:

        def measured(pieces: list[tuple[int, slice]]) -> VersionScores:
            fed = [
                replace(prompts[row], ids=prompts[row].ids[: own.stop], spans={"read": [*range(own.start, own.stop)]})
                for row, own in pieces
            ]
            after = [token for row, own in pieces for token in [*prompts[row].ids[1:], -1][own]]
            return _measure(model, base, fed, torch.tensor(after), versions, with_drift, bar.update)

        parts = [resumable_call(measured, pieces) for pieces in _batches(prompts, at_once(token_bytes))]
    kl, loss, top = (torch.cat([getattr(part, name) for part in parts], dim=1) for name in ("kl", "loss", "top"))
    if kl.isnan().any():
        raise InterpError("The logits of one of the models are NaN.")
    return VersionScores(kl, loss, top, [sum(own[1:], own[0]) for own in zip(*(p.drifts for p in parts), strict=True)])


def _batches(prompts: Sequence[Tokenized], most: int) -> Iterator[list[tuple[int, slice]]]:
    """Prompts, or stretches of a long one, whose logits fit in memory together when padded."""
    batch: list[tuple[int, slice]] = []
    for piece in ((row, own) for row, prompt in enumerate(prompts) for own in slices(len(prompt), most)):
        if (len(batch) + 1) * max(own.stop - own.start for _, own in (*batch, piece)) > most:
            yield batch
            batch = []
        batch.append(piece)
    yield batch


def _measure(
    model: Model,
    base: Model,
    fed: list[Tokenized],
    after: Tensor,
    versions: Sequence[Version],
    with_drift: int,
    advance: Callable[[int], object],
) -> VersionScores:
    later = upload(torch.tensor([at > 0 for prompt in fed for at in prompt.spans["read"]]), model.device)
    after, sites = upload(after, model.device), [f"resid_post.{layer}" for layer in range(model.n_layers)]

    def run(which: Model, stream: bool) -> tuple[Tensor, list[Tensor]]:
        acts = which.capture(fed, ["logits", *sites * stream], at=["read"], to=model.device)
        logprobs = log_probabilities(acts["logits"][acts.mask])
        losses.append(-logprobs.gather(1, after.clamp(min=0)[:, None])[:, 0].masked_fill(after < 0, torch.nan))
        tops.extend([logprobs.argmax(1)] if len(tops) < 2 else [])
        return logprobs, [upcast(acts[site][acts.mask][later]).flatten(1) for site in sites * stream]

    losses: list[Tensor] = []
    tops: list[Tensor] = []
    kls, drifts = [], []
    with base.unedited():
        expected, states = run(base, True)
    for index, version in enumerate(versions):
        with version():
            logprobs, own = run(model, index < with_drift)
        weights = logprobs.exp()
        kls.append(logprobs.sub_(expected).mul_(weights).masked_fill_(weights == 0, 0).sum(1).clamp(min=0))
        if own:
            moved, sizes = torch.stack(own) - torch.stack(states), torch.stack(states).norm(dim=-1)
            lengths = moved.norm(dim=-1)
            drifts.append(Drift(*(one.sum(1).cpu() for one in (moved, lengths, lengths / sizes.clamp(min=1e-12)))))
        advance(len(after))
    return VersionScores(torch.stack(kls).cpu(), torch.stack(losses).cpu(), torch.stack(tops).cpu(), drifts)
