"""The values that replace an ablated sender's output: from the corrupt prompt, the template's mean, or zero."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.analyzers.counterfactual.means import Means
from interp.analyzers.counterfactual.templates import template
from interp.analyzers.counterfactual.units import UnitReader
from interp.engine import Feed, Model, Tokenized, pick
from interp.errors import InterpError
from interp.stats import class_codes
from interp.store.plain import json_checksum

Replacement = Literal["corrupt", "mean", "zero"]


@dataclass(frozen=True, eq=False)
class ReplacementValues:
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
    def paired(
        cls, model: Model | UnitReader, donors: Sequence[Tokenized], sites: Sequence[str]
    ) -> "ReplacementValues":
        """One donor for each prompt."""
        acts = model.capture(list(donors), sites)
        lengths = torch.tensor([len(donor) for donor in donors])
        return cls(dict(acts), lengths, torch.arange(len(donors)), replacement="corrupt", sha256=_checksum(donors))

    @classmethod
    def averaged(
        cls, model: Model | UnitReader, donors: Sequence[Tokenized], sites: Sequence[str]
    ) -> "ReplacementValues":
        """For each prompt, the mean at each position over the donors of its template."""
        means = Means.of(model, donors, sites)
        examples = list({template(donor): donor for donor in donors}.values())
        values = {site: means.laid_out(site, examples) for site in means.by_template[template(donors[0])]}
        of_prompt = torch.from_numpy(class_codes([template(donor) for donor in donors]))
        lengths = torch.tensor([len(example) for example in examples])
        return cls(values, lengths, of_prompt, replacement="mean", sha256=_checksum(donors))

    def describe(self) -> dict[str, Any]:
        return {"replacement": self.replacement, "donors_sha256": self.sha256}

    def narrow(self, rows: Sequence[int]) -> "ReplacementValues":
        """The donors of a call with only these prompts."""
        return self if self.of_prompt is None else replace(self, of_prompt=self.of_prompt[list(rows)])

    def at(self, site: str, rows: Int[Tensor, "..."], positions: Int[Tensor, "..."], like: Tensor) -> Tensor:
        """The replacements of these tokens. Padding and generated tokens get an arbitrary one."""
        if self.values is None or self.of_prompt is None:
            return torch.zeros_like(like)
        held = self.values[site]
        return pick(held, self.of_prompt[rows % len(self.of_prompt)], positions.clamp(0, held.shape[1] - 1)).to(like)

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


def _checksum(donors: Sequence[Tokenized]) -> str:
    return json_checksum([[list(donor.ids), template(donor)] for donor in donors])
