"""A probe's readout, which maps each token's state, pools the tokens so far and scores them; and its trajectory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import gelu

from interp.analyzers.fitting.activations import TokenVectors
from interp.analyzers.probes.data.examples import Example
from interp.analyzers.probes.data.spans import Spans
from interp.stats import Floats

Pool = Literal["max", "mean", "last"]


@dataclass(frozen=True)
class Pooled:
    """A running pool. It is all that a live probe remembers of the tokens so far."""

    value: Float[Tensor, "batch site width"]
    """Zero in a row that has read nothing."""
    count: Int[Tensor, "batch"]


def pool_all(
    encoded: Float[Tensor, "batch token site width"], read: Bool[Tensor, "batch token"], pool: Pool
) -> Float[Tensor, "batch site width"]:
    """The pool of the tokens that are `read`, of which every row has one."""
    if pool == "last":
        return encoded[range(len(read)), read.cumsum(1).argmax(1)]
    keep = read[..., None, None]
    if pool == "max":
        return encoded.masked_fill(~keep, -torch.inf).amax(1)
    return encoded.masked_fill(~keep, 0).sum(1) / keep.sum(1)


def pool_running(
    encoded: Float[Tensor, "batch token site width"],
    read: Bool[Tensor, "batch token"],
    pool: Pool,
    before: Pooled | None = None,
) -> tuple[Float[Tensor, "batch token site width"], Int[Tensor, "batch token"]]:
    """At every token, the pool of those read up to it (going on from `before`), and how many they are."""
    if before is None:
        before = Pooled(torch.zeros_like(encoded[:, 0]), torch.zeros_like(read[:, 0], dtype=torch.long))
    counts = before.count[:, None] + read.cumsum(1)
    earlier, keep = before.value[:, None], read[..., None, None]
    if pool == "mean":
        total = earlier * before.count[:, None, None, None] + encoded.masked_fill(~keep, 0).cumsum(1)
        return total / counts.clamp(min=1)[..., None, None], counts
    if pool == "max":
        earlier = earlier.masked_fill((before.count == 0)[:, None, None, None], -torch.inf)
        values = encoded.masked_fill(~keep, -torch.inf)
        values = torch.maximum(earlier, values if values.shape[1] == 1 else values.cummax(1).values)
        return values.masked_fill((counts == 0)[..., None, None], 0), counts
    latest = (read * torch.arange(1, read.shape[1] + 1, device=read.device)).cummax(1).values
    return torch.cat([earlier, encoded], 1)[torch.arange(len(read), device=read.device)[:, None], latest], counts


@dataclass(frozen=True)
class Readout:
    """A probe as named tensors, whose first axis is the site.

    With `mlp.N.weight` and `mlp.N.bias`, each token is standardised by `mean` and `scale` and goes through them
    before pooling. The head is `weight` and `bias`, weighted by `mix` and moved by `offset`. A polynomial probe
    of degree 2 adds the products of two sets of affine forms, `left` and `right`.
    """

    tensors: Mapping[str, Tensor]
    pool: Pool

    @property
    def depth(self) -> int:
        return sum(name.startswith("mlp.") for name in self.tensors) // 2

    def encode(self, states: Float[Tensor, "*token site d"]) -> Float[Tensor, "*token site width"]:
        weights = self.tensors
        states = states.to(weights["weight"].device).to(weights["weight"].dtype)
        if "mean" not in weights:
            return states
        x = ((states - weights["mean"]) / weights["scale"]).flatten(0, -3).transpose(0, 1)
        for depth in range(self.depth):
            x = gelu(torch.baddbmm(weights[f"mlp.{depth}.bias"][:, None], x, weights[f"mlp.{depth}.weight"]))
        return x.transpose(0, 1).unflatten(0, states.shape[:-2])

    def logit(self, pooled: Float[Tensor, "*row site width"]) -> Float[Tensor, "*row"]:
        weights = self.tensors
        by_site = (pooled * weights["weight"]).sum(-1) + weights["bias"]
        if "left" in weights:
            left, right = (
                torch.einsum("...sd,sdr->...sr", pooled, weights[side]) + weights[f"{side}_bias"]
                for side in ("left", "right")
            )
            by_site = by_site + (left * right).sum(-1)
        return by_site @ weights["mix"] + weights["offset"]

    def follow(
        self,
        states: Float[Tensor, "batch token site d"],
        read: Bool[Tensor, "batch token"],
        prior: float,
        before: Pooled | None = None,
    ) -> tuple[Float[Tensor, "batch token"], Pooled]:
        """The probability at each token, which is `prior` until one is read, and the pool to go on from."""
        encoded = self.encode(states)
        values, counts = pool_running(encoded, read.to(encoded.device), self.pool, before)
        probabilities = self.logit(values).cpu().double().sigmoid().masked_fill(counts.cpu() == 0, prior)
        return probabilities, Pooled(values[:, -1], counts[:, -1])

    def logits_along(self, states: Float[Tensor, "token site d"], first: int) -> Float[Tensor, "read"]:
        """At each token of one text from the `first` that is read."""
        encoded = self.encode(states[None])
        read = torch.arange(len(states), device=encoded.device)[None] >= first
        return self.logit(pool_running(encoded, read, self.pool)[0])[0, first:].cpu().double()

    def to(self, device: torch.device) -> "Readout":
        """A polynomial probe stays on the CPU: it is cheap, and in float64, which not every device has."""
        if not self.depth:
            return self
        return Readout({name: tensor.to(device) for name, tensor in self.tensors.items()}, self.pool)


def random_network(
    mean: Float[Tensor, "site d"], scale: Float[Tensor, "site d"], widths: Sequence[int], pool: Pool, seed: int
) -> Readout:
    """An untrained pooled probe, drawn as `torch.nn.Linear` draws its weights."""
    generator, (sites, d) = torch.Generator().manual_seed(seed), mean.shape

    def drawn(fan_in: int, *shape: int) -> Tensor:
        return (2 * torch.rand(sites, *shape, generator=generator) - 1) / fan_in**0.5

    tensors = {"mean": mean, "scale": scale}
    for depth, (fan_in, width) in enumerate(pairwise([d, *widths])):
        tensors |= {f"mlp.{depth}.weight": drawn(fan_in, fan_in, width), f"mlp.{depth}.bias": drawn(fan_in, width)}
    tensors |= {"weight": drawn(widths[-1], widths[-1]), "bias": drawn(widths[-1])}
    return Readout(tensors | {"mix": torch.full((sites,), sites**-0.5), "offset": torch.zeros(())}, pool)


def untrained(readout: Readout, seed: int) -> Readout:
    """A control of the same shape: a fresh network, or the same weights shuffled among the coordinates."""
    tensors = readout.tensors
    if "mean" in tensors:
        widths = [tensors[f"mlp.{depth}.bias"].shape[1] for depth in range(readout.depth)]
        return random_network(tensors["mean"], tensors["scale"], widths, readout.pool, seed + 1)
    order = torch.randperm(tensors["weight"].shape[1], generator=torch.Generator().manual_seed(seed))
    shuffled = {name: tensor[:, order] for name, tensor in tensors.items() if name in ("weight", "left", "right")}
    return Readout({**tensors, **shuffled}, readout.pool)


@dataclass(frozen=True)
class TrajectoryScorer:
    """A fitted readout with its sites and the rule for which tokens it reads."""

    readout: Readout
    sites: Sequence[str]
    skip: int
    skip_prompt: bool
    prior: float
    """The share of positive training examples: the probability until a token has been read."""

    def first_read(self, prompt_length: int) -> int:
        return max(self.skip, prompt_length if self.skip_prompt else 0)

    def step(
        self, states: Float[Tensor, "batch token site d"], read: Bool[Tensor, "batch token"], before: Pooled | None
    ) -> tuple[Float[Tensor, "batch token"], Pooled]:
        return self.readout.follow(states, read, self.prior, before)

    def trajectory(self, example: Example, states: TokenVectors) -> Floats:
        """From the states of the example's tokens, starting with its first."""
        read = torch.arange(len(states)) >= self.first_read(len(example.spans.prompt))
        return self.step(states[None], read[None], None)[0][0].numpy()


def series(trajectory: Sequence[float] | Floats, spans: Spans, first_read: int) -> tuple[Floats, Floats]:
    """`q` and `c`: the trajectory over the prompt's tokens that were read, and over the reasoning."""
    values = np.asarray(trajectory, dtype=np.float64)
    return values[first_read : spans.prompt.stop], values[spans.reasoning.start : spans.reasoning.stop]
