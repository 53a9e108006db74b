"""What an ablated sender says instead: its output on the corrupt prompt, its mean over a template, or zero."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.engine import Feed, Model, Tokenized, widened
from interp.errors import InterpError

Replacement = Literal["corrupt", "mean", "zero"]
SENDER_SITES = ("resid_pre.0", "z.*", "mlp_out.*")
_PROMPTS_AT_ONCE = 64


@dataclass(frozen=True, eq=False)
class Donors:
    """The senders' replacement values for the prompts of one call. With no fields set, they are zeros."""

    values: Mapping[str, Float[Tensor, "donor position ..."]] | None = None
    lengths: Int[Tensor, "donor"] | None = None
    of_prompt: Int[Tensor, "prompt"] | None = None
    unchanged: Int[Tensor, "prompt"] | None = None
    """How many tokens at the start of each prompt are known to equal their replacement."""
    replacement: Replacement = "zero"
    sha256: str | None = None
    """Of the donors' tokens and spans."""

    @classmethod
    def paired(cls, model: Model, donors: Sequence[Tokenized]) -> "Donors":
        """One donor for each prompt."""
        acts = model.capture(list(donors), SENDER_SITES)
        lengths = torch.tensor([len(donor) for donor in donors])
        return cls(dict(acts), lengths, torch.arange(len(donors)), replacement="corrupt", sha256=_digest(donors))

    @classmethod
    def averaged(cls, model: Model, donors: Sequence[Tokenized]) -> "Donors":
        """For each prompt, the mean at each position over the donors of its template."""
        keys = [template(donor) for donor in donors]
        groups = {key: index for index, key in enumerate(dict.fromkeys(keys))}
        of_prompt = torch.tensor([groups[key] for key in keys])
        lengths, sizes = torch.tensor([key[0] for key in groups]), of_prompt.bincount()
        means: dict[str, Tensor] = {}
        for rows in torch.tensor([len(donor) for donor in donors]).argsort().split(_PROMPTS_AT_ONCE):
            for site, value in model.capture([donors[row] for row in rows], SENDER_SITES).items():
                value = widened(value)
                if site not in means:
                    means[site] = value.new_zeros(len(groups), int(lengths.max()), *value.shape[2:])
                size = sizes[of_prompt[rows]].to(value).view(-1, *[1] * (value.ndim - 1))
                means[site][:, : value.shape[1]].index_add_(0, of_prompt[rows].to(value.device), value / size)
        return cls(means, lengths, of_prompt, replacement="mean", sha256=_digest(donors))

    def describe(self) -> dict[str, Any]:
        return {"replacement": self.replacement, "donors_sha256": self.sha256}

    def narrow(self, rows: Sequence[int]) -> "Donors":
        """The donors of a call with only these prompts."""
        return self if self.of_prompt is None else replace(self, of_prompt=self.of_prompt[list(rows)])

    def at(self, site: str, rows: Int[Tensor, "..."], positions: Int[Tensor, "..."], like: Tensor) -> Tensor:
        """The replacements of these tokens. Padding and generated tokens get an arbitrary one."""
        if self.values is None or self.of_prompt is None:
            return torch.zeros_like(like)
        held = self.values[site]
        return held[self.of_prompt[rows % len(self.of_prompt)], positions.clamp(0, held.shape[1] - 1)].to(like)

    def check(self, feed: Feed, tokens: str) -> None:
        """Refuse a pass whose prompts do not line up with the donors, or that ablates `tokens` beyond them."""
        if self.lengths is None or self.of_prompt is None:
            return
        ours, theirs = feed.all_lengths, self.lengths[self.of_prompt].tolist()
        if len(theirs) not in (1, len(ours)):
            raise InterpError(f"The circuit was given {len(theirs)} corrupt prompts, but this call has {len(ours)}.")
        for row, length in enumerate(ours):
            if length != theirs[row % len(theirs)]:
                raise InterpError(
                    f"Prompt {row} has {length} tokens and its corrupt prompt {theirs[row % len(theirs)]}, so their "
                    "positions do not line up. Choose words of equal length in tokens."
                )
        if tokens != "prompt" and feed.generated.any():
            raise InterpError(
                "The corrupt prompts hold no replacement for generated tokens. Give the circuit tokens='prompt' "
                "to leave those alone, or replacement='zero'."
            )


def template(prompt: Tokenized) -> tuple[int, tuple[tuple[str, tuple[int, ...]], ...]]:
    """Prompts count as one template if they are equally long and their spans lie at the same positions."""
    return len(prompt), tuple(sorted((name, tuple(span)) for name, span in prompt.spans.items()))


def template_sizes(prompts: Sequence[Tokenized]) -> list[int]:
    return sorted(Counter(map(template, prompts)).values())


def lone_prompts(prompts: Sequence[Tokenized]) -> list[int]:
    """The indexes of those whose template holds no other tokens, so that each is its own mean."""
    different = Counter(key for key, _ in {(template(prompt), tuple(prompt.ids)) for prompt in prompts})
    return [index for index, prompt in enumerate(prompts) if different[template(prompt)] == 1]


def _digest(donors: Sequence[Tokenized]) -> str:
    return hashlib.sha256(json.dumps([[list(donor.ids), template(donor)] for donor in donors]).encode()).hexdigest()
