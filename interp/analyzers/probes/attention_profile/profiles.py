"""Attention profile vectors, after Sorokoletova et al. (arXiv 2605.12128): where decoding looks in the prompt."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.probes.data.transcripts import spoken
from interp.engine import Feed, Model, OneDNNMatmul, Tokenized, at_once, longest_first
from interp.errors import InterpError
from interp.progress import progress_bar

PHASES = ("early", "middle", "late")
_MOST_PROMPTS = 64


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
    if len(sites) < model.n_layers:
        raise InterpError(f"An attention profile needs a pattern in every layer, and {model.name} has {len(sites)}.")
    profiles = torch.zeros(len(prompts), len(sites), steps, masks[0].shape[1])
    pattern_bytes = 8 * len(sites) * model.n_heads  # a prompt's own pass holds every layer's whole pattern
    batches = longest_first([*map(len, prompts)], lambda length: at_once(pattern_bytes * length**2, _MOST_PROMPTS))

    def profiled(chunk: list[int]) -> Tensor:
        shares = torch.zeros(len(chunk), len(prompts[chunk[0]]) + 1, profiles.shape[3])
        for row, index in enumerate(chunk):
            shares[row, : len(masks[index])] = masks[index] / masks[index].sum(0).clamp(min=1)
        reducer = _Reducer(sites, shares, profiles[chunk])
        model.generate([prompts[index] for index in chunk], max_new_tokens=steps, stop_ids=[], monitor=reducer)
        return reducer.profiles

    with progress_bar(len(prompts), "attention-profile", "prompt") as bar, OneDNNMatmul(model.device):
        for chunk in batches:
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


_FUNCTION_WORDS = """
a an the this that these those each every some any no all both either neither i me my mine we us our ours you your
yours he him his she her hers it its they them their theirs who whom whose which what of to in on at by for with
from into onto upon over under about after before between through against without within and or but nor so yet if
because as than then when while where though although unless until am is are was were be been being do does did have
has had will would shall should can could may might must not there
"""
RULES = {"punctuation": r"[^\w\s]", "function_word": rf"(?i)\b(?:{'|'.join(_FUNCTION_WORDS.split())})\b"}
"""The function words are English."""


def role_of(span: str) -> str:
    """`setup.2` is a second range of the role `setup`."""
    return span.partition(".")[0]


def compiled(rules: Mapping[str, str]) -> dict[str, re.Pattern[str]]:
    patterns = {}
    for name, rule in (RULES | dict(rules)).items():
        try:
            patterns[name] = re.compile(rule)
        except re.error as error:
            raise InterpError(f"The rule for {name!r} is not a regular expression: {error}.") from None
    return patterns


def role_masks(
    model: Model, prompt: Tokenized, roles: Sequence[str], rules: Mapping[str, str]
) -> Bool[Tensor, "token role"]:
    """A token has a rule's role if all of it but its spaces lies in matches. A chat template's tokens have none."""
    masks = torch.zeros(len(prompt), len(roles), dtype=torch.bool)
    for name, positions in prompt.spans.items():
        if role_of(name) not in roles:
            raise InterpError(
                f"The prompt {prompt} has the role {role_of(name)!r}, but the probe was fitted on "
                f"{', '.join(roles)}. Remove that span."
            )
        masks[positions, roles.index(role_of(name))] = True
    if prompt.text is None:
        return masks  # token ids have no text for a rule to read
    content: Any = prompt.prompt.text
    own = spoken(content)
    asked = [] if isinstance(content, str) else [i for i, turn in enumerate(content) if turn["role"] == "user"]
    offsets = model.vocabulary.offsets(prompt, *asked[-1:])
    for name, pattern in compiled(rules).items():
        matched = {character for found in pattern.finditer(own) for character in range(*found.span())}
        for position, (start, end) in enumerate(offsets):
            inked = {
                character for character in range(max(start, 0), min(end, len(own))) if not own[character].isspace()
            }
            masks[position, roles.index(name)] |= bool(inked) and inked <= matched
    return masks
