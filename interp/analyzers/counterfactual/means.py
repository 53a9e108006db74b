"""What `replacement="mean"` puts in, everywhere: at each position, the mean over the prompts of the same template."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from interp.analyzers.counterfactual.pairs import Dropped, Pair, Pairs
from interp.analyzers.counterfactual.templates import Template, lone_prompts, template
from interp.analyzers.counterfactual.units import UnitReader
from interp.engine import Model, Site, Tokenized, upcast, upload, widest
from interp.errors import InterpError, counted

_ALONE = (
    "no other prompt has its length and span positions, so it is its own mean and nothing would be ablated. Give "
    "several of each template, or corrupt prompts."
)


@dataclass(frozen=True)
class Means:
    """`Means.of(model, donors, sites).laid_out("z.9", prompts)` holds each prompt's template's mean."""

    by_template: dict[Template, dict[str, Float[Tensor, "position ..."]]]

    @classmethod
    def of(
        cls,
        model: Model | UnitReader,
        donors: Sequence[Tokenized],
        sites: Sequence[str | Site],
        weights: Sequence[float] | None = None,
        at_once: int = 64,
    ) -> "Means":
        """`weights` let a prompt that is fed once for each of its answers count once."""
        members: defaultdict[Template, list[tuple[Tokenized, float]]] = defaultdict(list)
        for donor, weight in zip(donors, weights or [1.0] * len(donors), strict=True):
            members[template(donor)].append((donor, weight))
        return cls({key: _mean(model, own, sites, at_once) for key, own in members.items()})

    def laid_out(self, site: str, prompts: Sequence[Tokenized]) -> Float[Tensor, "prompt position ..."]:
        means = [self.by_template[template(prompt)][site][: len(prompt)] for prompt in prompts]
        return pad_sequence(means, batch_first=True)


def _mean(
    model: Model | UnitReader, members: Sequence[tuple[Tokenized, float]], sites: Sequence[str | Site], at_once: int
) -> dict[str, Tensor]:
    lengths = torch.tensor([len(donor) for donor, _ in members])
    weights = torch.tensor([weight for _, weight in members], dtype=torch.float64)
    shares = weights[:, None] * (torch.arange(int(lengths.max())) < lengths[:, None])
    shares /= shares.sum(0)
    sums: dict[str, Tensor] = {}
    for rows in torch.arange(len(members)).split(at_once):
        acts = model.capture([members[row][0] for row in rows], list(sites))
        for site, value in acts.items():
            wide, width = widest(value), value.shape[1]
            total = sums.setdefault(site, wide.new_zeros(shares.shape[1], *value.shape[2:]))
            total[:width] += torch.einsum("rp,rp...->p...", upload(shares[rows, :width], wide.device), wide)
    return {site: total.to(upcast(acts[site][:1])) for site, total in sums.items()}


def donor_of(pair: Pair, side: str) -> Tokenized:
    """Its `clean` or its `corrupt` prompt, with the clean one's spans, and so in its template."""
    return replace(getattr(pair, side), spans=pair.clean.spans)


def without_lone(pairs: Pairs, drop_bad: bool) -> Pairs:
    """For a mean over the clean prompts: refuses, or leaves out, those that would be their own."""
    lone = {pairs.kept[row].index for row in lone_prompts([pair.clean for pair in pairs.kept])}
    kept = [pair for pair in pairs.kept if pair.index not in lone]
    if lone and not (drop_bad and kept):
        others = f"\nThat goes for {counted(len(lone), 'prompt')}; set drop_bad=True to leave them out." if kept else ""
        raise InterpError(f"Prompt {min(lone)}: {_ALONE}{others}")
    dropped = [*pairs.dropped, *(Dropped(index, _ALONE) for index in lone)]
    return replace(pairs, kept=kept, dropped=sorted(dropped))


def mean_label(sides: Sequence[str], sizes: Sequence[int] | None) -> str:
    """From a result's `mean_over` and `templates`."""
    label = f"its mean over the {' and '.join(sides)} prompts"
    if not sizes:
        return label
    each = str(sizes[0]) if sizes[0] == sizes[-1] else f"{sizes[0]} to {sizes[-1]}"
    return f"{label} of the same template ({counted(len(sizes), 'template')}, of {each} prompt{'s' * (max(sizes) > 1)})"
