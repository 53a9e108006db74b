"""How each feature's mean activation is spread over works and performers."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.dc_sae.catalogue import Catalogue

_LISTED = 6
Means = Float[Tensor, "rendition column"]


def names_of(labels: Sequence[str | None]) -> list[str]:
    return [name for name in dict.fromkeys(labels) if name is not None]


def spread_tensors(kind: str, labels: Sequence[str | None], codes: Means) -> dict[str, Tensor]:
    """The groups in which each feature is strongest, with their shares of the sum of all groups' means; in how many
    it is active; and the share of its variance between renditions that the groups explain."""
    if not names_of(labels):
        return {}
    members = _members(labels)
    means, sizes, named = _averaging(members) @ codes, members.sum(1), members.sum(0)
    centre = sizes @ means / sizes.sum()
    between, total = sizes @ (means - centre).square(), named @ (codes - centre).square_()
    top = (means / means.sum(0).clamp(min=1e-30)).T.topk(min(_LISTED, len(means)))
    return {
        f"{kind}_shares": top.values,
        f"{kind}_numbers": top.indices.int(),
        f"{kind}_active": (means > 0).sum(0).int(),
        f"{kind}_explained": between / total.clamp(min=1e-30),
    }


def performer_offsets(catalogue: Catalogue, means: Means) -> Float[Tensor, "performer column"]:
    """Each performer's mean departure from the other renditions of the same works, over training renditions alone.
    NaN for a performer who has none."""
    training = ~torch.tensor(catalogue.held_out)
    works, performers = _members([one.work for one in catalogue.renditions]), _members(catalogue.performers)
    weights = _averaging(performers * training)
    offsets = (weights - weights @ works.T @ _averaging(works * training)) @ means
    return offsets.masked_fill(weights.sum(1, keepdim=True) == 0, torch.nan)


def _members(labels: Sequence[str | None]) -> Float[Tensor, "group rendition"]:
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(names_of(labels))}
    return (torch.arange(len(numbers))[:, None] == torch.tensor([numbers.get(label, -1) for label in labels])).float()


def _averaging(members: Tensor) -> Tensor:
    return members / members.sum(1, keepdim=True).clamp(min=1)
