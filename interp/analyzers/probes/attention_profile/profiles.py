"""Attention profile vectors, after Sorokoletova et al. (arXiv 2605.12128): where decoding looks in the prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.analyzers.base.resuming import resumable_call
from interp.engine import Feed, Model, OneDNNMatmul, Tokenized
from interp.errors import InterpError
from interp.progress import progress_bar

PHASES = ("early", "middle", "late")
_WEIGHTS_AT_ONCE = 2**26
"""The prompt's own pass shows every layer's whole pattern at once, which limits the batch."""


@dataclass(frozen=True)
class _Reducer:
    """A monitor that reduces each step's attention to one number for each layer and role."""

    sites: list[str]
    shares: Float[Tensor, "prompt position role"]
    """Each role's tokens, weighted to add up to 1. The last position is zero, and stands for all others."""
    profiles: Float[Tensor, "prompt layer step role"]

    def observe(self, values: Mapping[str, Tensor], feed: Feed, token_ids: Any) -> None:
        # The first step's query is the prompt's last token. Padding is on the left, so rows are in step.
        step = int(feed.positions[0, -1] - feed.prompt_lengths[0]) + 1
        if step >= self.profiles.shape[2]:
            return
        keys = feed.key_positions
        keys = keys.masked_fill((keys < 0) | (keys >= feed.prompt_lengths[:, None]), -1)
        strongest = torch.stack([values[site][:, -1].amax(1).cpu() for site in self.sites], 1)
        self.profiles[feed.rows, :, step] = strongest.float() @ self.shares[feed.rows[:, None], keys]


def layer_profiles(
    model: Model, prompts: Sequence[Tokenized], masks: Sequence[Bool[Tensor, "token role"]], steps: int
) -> Float[Tensor, "prompt layer step role"]:
    """The strongest head's attention from each greedy step to a prompt token, averaged over a role's tokens."""
    sites = [str(site) for site in model.resolve("pattern.*")]
    profiles = torch.zeros(len(prompts), len(sites), steps, masks[0].shape[1])
    waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))

    def profiled(chunk: list[int]) -> Tensor:
        shares = torch.zeros(len(chunk), len(prompts[chunk[0]]) + 1, profiles.shape[3])
        for row, index in enumerate(chunk):
            shares[row, : len(masks[index])] = masks[index] / masks[index].sum(0).clamp(min=1)
        reducer = _Reducer(sites, shares, profiles[chunk])
        model.generate([prompts[index] for index in chunk], max_new_tokens=steps, stop_ids=[], monitor=reducer)
        return reducer.profiles

    with progress_bar(len(prompts), "attention-profile", "prompt") as bar, OneDNNMatmul():
        while waiting:
            longest = len(prompts[waiting[0]])
            count = min(max(_WEIGHTS_AT_ONCE // (len(sites) * model.n_heads * longest**2), 1), 64)
            chunk, waiting = waiting[:count], waiting[count:]
            profiles[chunk] = resumable_call(profiled, chunk)
            bar.update(len(chunk))
    return profiles


def cluster_layers(profiles: Float[Tensor, "prompt layer step role"], count: int) -> list[list[int]]:
    """Ward clusters of the layers' mean profiles, in the order of their first layers."""
    from scipy.cluster.hierarchy import cut_tree, linkage

    means = profiles.mean(0).flatten(1).double().numpy()
    if count >= len(means):
        return [[layer] for layer in range(len(means))]
    found = cut_tree(linkage(means, "ward"), count)[:, 0]
    return sorted(np.flatnonzero(found == cluster).tolist() for cluster in set(found))


def profile_vectors(
    profiles: Float[Tensor, "prompt layer step role"], clusters: Sequence[Sequence[int]]
) -> Float[Tensor, "prompt feature"]:
    """Ordered by cluster, then phase, then role. Fifty steps make phases of 17, 17 and 16."""
    if not all(clusters) or not all(0 <= layer < profiles.shape[1] for cluster in clusters for layer in cluster):
        raise InterpError(
            f"`clusters` lists layers from 0 to {profiles.shape[1] - 1}, and none is empty: not {clusters}."
        )
    phases = [phase for layers in clusters for phase in profiles[:, list(layers)].tensor_split(len(PHASES), dim=2)]
    return torch.cat([phase.mean((1, 2)) for phase in phases], 1)


def feature_names(clusters: int, roles: Sequence[str]) -> list[str]:
    return [f"cluster{cluster}.{phase}.{role}" for cluster in range(clusters) for phase in PHASES for role in roles]
