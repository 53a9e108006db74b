"""Ranks candidates by integrated gradients, and removes them until an attention weight falls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.engine import Softmax, at_once, slices, upload

_FIRST_SHARE, _FIRST_MESSAGES, _FIRST_REMOVALS = 128, 192, 24
"""Most sides are settled among one message in so many, or else so many messages, and within so many removals."""
_GROWTH = 6
_ROUNDING = 1.001
"""A bound is trusted only so far."""
_WORKING_SHARE = 16
"""The stream holds most of the budget, so the solver's temporary tensors get one part in this many."""


@dataclass(frozen=True)
class Quadrature:
    """The trapezoid rule on [0, 1]."""

    points: Float[Tensor, "point 1"]
    weights: Float[Tensor, "point"]

    @classmethod
    def trapezoid(cls, steps: int, device: torch.device) -> "Quadrature":
        weights = torch.full((steps + 1,), 1 / steps, dtype=torch.float64, device=device)
        weights[[0, -1]] /= 2
        return cls(torch.linspace(0, 1, steps + 1, dtype=torch.float64, device=device)[:, None], weights)


class Firings:
    """Some firings of one head, as many for each prompt, with their rows of scores."""

    def __init__(
        self,
        dests: Int[Tensor, "prompt n"],
        sources: Int[Tensor, "prompt n"],
        scores: Float[Tensor, "prompt n key"],
        softmax: Softmax,
        rule: Quadrature,
    ) -> None:
        self.dests, self.sources, self.scores, self._softmax = (
            dests.flatten(),
            sources.flatten(),
            scores.flatten(0, 1),
            softmax,
        )
        self.owners = torch.arange(len(self.dests), device=dests.device) // dests.shape[1]
        """Each firing's prompt."""
        self.later: Bool[Tensor, "firing key"] = (
            torch.arange(scores.shape[2], device=dests.device) > self.dests[:, None]
        )
        self._mask = softmax.mask(self.dests[:, None], scores.shape[2]).to(scores)
        path = rule.points * self.scores[:, None]
        patterns, at = softmax(path, self._mask), self.sources[:, None, None].expand(-1, len(rule.points), 1)
        own = patterns.gather(2, at)
        self.attention: Float[Tensor, "firing"] = own[:, -1, 0]
        self.pattern: Float[Tensor, "firing key"] = patterns[:, -1].clone()
        slopes = patterns.neg_().scatter_(2, at, 1 - own).mul_(softmax.slope(path))
        self.gradients: Float[Tensor, "firing key"] = ((rule.weights * own.mT) @ slopes)[:, 0]
        """Of each weight, averaged along the line from zero to its scores. A candidate that adds `m` to the scores
        has the integrated gradient `m @ gradients`."""

    def weights(self, removed: Float[Tensor, "f n key"], firings: Tensor | slice = slice(None)) -> Float[Tensor, "f n"]:
        """Each firing's attention weight, with each of these amounts taken from its scores."""
        patterns = self._softmax(self.scores[firings, None] - removed, self._mask[firings])
        return patterns.gather(2, self.sources[firings, None, None].expand(-1, removed.shape[1], 1))[..., 0]


class RemovalEffects(NamedTuple):
    """Of some candidates."""

    on_scores: Float[Tensor, "n key"]
    coordinates: Float[Tensor, "n"]
    """Along each candidate's singular vector: the length of its part of the signal."""


class Candidates(Protocol):
    """One side of some firings."""

    bounds: Float[Tensor, "firing message"]
    """No channel of a message ranks higher."""
    other_ranking: Float[Tensor, "firing other channel"]

    def ranking(self, firings: Int[Tensor, "f"], messages: Int[Tensor, "f m"]) -> Float[Tensor, "f m channel"]: ...

    def effects(
        self, firings: Int[Tensor, "n"], components: Int[Tensor, "n"], channels: Int[Tensor, "n"]
    ) -> RemovalEffects: ...


@dataclass(frozen=True)
class Removal:
    """The candidates that were removed from one firing, in order."""

    components: list[int]
    channels: list[int]
    weights: list[float]
    """The attention weight after each removal."""
    coordinates: list[float]


def remove_until_below(
    firings: Firings, side: Candidates, goals: Mapping[int, tuple[float, int]]
) -> dict[int, Removal]:
    """Removes the highest-ranked candidates. `goals` gives, by firing, the threshold and the most removals allowed.
    A firing for which those are not enough is left out.

    Only the messages with the highest bounds are ranked. If one of the others might have come before the last
    removal, the firing is tried again with more, so the result is that of ranking them all.
    """
    found, total, limit = {}, side.bounds.shape[1], max(most for _, most in goals.values())
    waiting = {(max(total // _FIRST_SHARE, _FIRST_MESSAGES), min(_FIRST_REMOVALS, limit)): list(goals)}
    while waiting:
        (messages, count), members = waiting.popitem()
        needed = 16 * min(messages, total) * side.other_ranking.shape[2] + 64 * count * firings.scores.shape[1]
        for some in slices(len(members), working_set(needed, len(members))):
            for index, tried in zip(members[some], _try(firings, side, members[some], messages, count), strict=True):
                threshold, most = goals[index]
                weights = tried[0][: min(int(sum(tried[-1])), most)]
                if end := next((step for step, weight in enumerate(weights, 1) if weight < threshold), 0):
                    components, channels = ([int(one) for one in row[:end]] for row in tried[1:3])
                    found[index] = Removal(components, channels, weights[:end], tried[3][:end])
                elif len(weights) == count < most:
                    waiting.setdefault((messages, min(count * _GROWTH, limit)), []).append(index)
                elif len(weights) < most and messages < total:
                    waiting.setdefault((messages * _GROWTH, count), []).append(index)
    return found


def random_removals(
    firings: Firings, side: Candidates, removals: Mapping[int, Removal], shuffles: Int[Tensor, "channel draw"]
) -> Float[Tensor, "firing draw key"]:
    """The control: the effect on the scores of as many other channels of the same components."""
    taken = [
        (index, *pair) for index, one in removals.items() for pair in zip(one.components, one.channels, strict=True)
    ]
    removed = firings.scores.new_zeros(len(firings.scores), shuffles.shape[1], firings.scores.shape[1])
    for some in slices(len(taken), working_set(64 * removed[0].numel(), len(taken))):
        table = upload(torch.tensor(taken[some]), removed.device)
        owners, components, _ = table.repeat_interleave(shuffles.shape[1], dim=0).T
        effects = side.effects(owners, components, shuffles[table[:, 2]].flatten()).on_scores
        removed.index_put_((table[:, 0],), effects.unflatten(0, (len(table), -1)), accumulate=True)
    return removed


def working_set(bytes_each: float, most: int) -> int:
    """How many items the solver takes at once."""
    return at_once(_WORKING_SHARE * bytes_each, max(most, 1))


def _try(firings: Firings, side: Candidates, members: list[int], messages: int, count: int) -> list[list[list[float]]]:
    """Up to `count` removals from each of these firings, as rows: the weight after each, its component, its channel,
    its coordinate, and whether it is certain to outrank the messages that were passed over."""
    own, total, keys = (
        upload(torch.tensor(members), firings.dests.device),
        side.bounds.shape[1],
        firings.scores.shape[1],
    )
    bounds = (
        side.bounds[own].unflatten(1, (-1, keys)).masked_fill_(firings.later[own, None], -torch.inf)
    )  # no components
    bounds, chosen = bounds.flatten(1).topk(min(messages + 1, total))
    unranked = _ROUNDING * bounds[:, messages:] if messages < total else -torch.inf
    bounds, chosen = bounds[:, :messages], chosen[:, :messages]
    parts = chosen.split(working_set(12 * len(members) * keys, chosen.shape[1]), dim=1)
    ranking = torch.cat([*(side.ranking(own, part) for part in parts), side.other_ranking[own]], dim=1)
    ranking[:, : bounds.shape[1]].masked_fill_(bounds[..., None] < 0, -torch.inf)
    others = torch.arange(total, total + side.other_ranking.shape[1], device=own.device).expand(len(members), -1)
    values, rows, channels = _highest(ranking, min(count, ranking[0].numel()))
    components = torch.cat([chosen, others], dim=1).gather(1, rows)
    effects = side.effects(own[:, None].expand_as(rows).flatten(), components.flatten(), channels.flatten())
    weights = firings.weights(effects.on_scores.unflatten(0, rows.shape).cumsum(1), own)
    return torch.stack(
        [weights, components, channels, effects.coordinates.view_as(weights), values > unranked], dim=1
    ).tolist()


def _highest(ranking: Float[Tensor, "f row channel"], count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The values, rows and channels of `ranking.flatten(1).topk(count)`. They lie in the rows with the best maxima."""
    width = ranking.shape[2]
    rows = ranking.amax(2).topk(min(count, ranking.shape[1])).indices
    values, best = ranking.gather(1, rows[..., None].expand(-1, -1, width)).flatten(1).topk(count)
    return values, rows.gather(1, best // width), best % width
