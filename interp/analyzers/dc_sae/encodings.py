"""Encodes each rendition with a dictionary, in one pass over their windows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.dc_sae.catalogue import Rendition
from interp.analyzers.dc_sae.dictionary import Code, Dictionary
from interp.analyzers.dc_sae.sampling import Read
from interp.progress import progress_bar

_SUMMED_TOKENS = 1024
"""It is fixed, so that sums round alike on every machine."""
Visit = Callable[[int, int, Code], None]
"""Is shown each window's rendition, row and code."""


@dataclass(frozen=True)
class RenditionCodes:
    """Each rendition's mean code, with the reconstruction errors."""

    codes: Float[Tensor, "rendition latent"]
    """The mean over the rendition's positions."""
    activations: Float[Tensor, "rendition d"]
    tokens: Float[Tensor, "rendition"]
    errors: Float[Tensor, "rendition"]
    """The sum of squares that the reconstruction leaves."""
    squares: Float[Tensor, "rendition"]
    """The sum of squares about the rendition's own mean."""
    density: Float[Tensor, "latent"]
    """The share of all positions at which it is active."""

    def variance(self, among: Tensor) -> Tensor:
        """Each rendition's sum of squares about the mean of those `among` them."""
        mean = (self.tokens[among] / self.tokens[among].sum()) @ self.activations[among].double()
        return self.squares + self.tokens * (self.activations - mean).square().sum(1)


@torch.no_grad()
def read_renditions(
    dictionary: Dictionary, renditions: Sequence[Rendition], read: Read, visit: Visit | None
) -> RenditionCodes:
    count, width, origin = len(renditions), dictionary.width, dictionary.bias.cpu()
    codes, sums = torch.zeros(count, width), torch.zeros(count, len(origin), dtype=torch.float64)
    totals, active = torch.zeros(count, 3, dtype=torch.float64), torch.zeros(width, dtype=torch.long)
    with progress_bar(sum(len(one.windows) for one in renditions), "evaluate", "window") as bar:
        for batch in _batches(renditions, read):
            owners, rows, windows = zip(*batch, strict=True)
            x, lengths = torch.cat(windows), list(map(len, windows))
            code = dictionary.encode(placed := x.to(dictionary.bias.device))
            errors = (placed - dictionary.decode(code)).square().sum(1).cpu()
            values, latents = (part.cpu() for part in code)
            owner, offsets = torch.tensor(owners).repeat_interleave(torch.tensor(lengths)), (x - origin).double()
            codes.view(-1).index_add_(0, (owner[:, None] * width + latents).flatten(), values.flatten())
            sums.index_add_(0, owner, offsets)
            totals.index_add_(0, owner, torch.stack([torch.ones_like(errors), errors, offsets.square().sum(1)], 1))
            active += latents[values > 0].bincount(minlength=width)
            if visit is not None:
                for index, row, *own in zip(owners, rows, values.split(lengths), latents.split(lengths), strict=True):
                    visit(index, row, Code(*own))
            bar.update(len(batch))
    tokens, errors, squares = totals.T
    means = sums / tokens[:, None]
    squares = squares - tokens * means.square().sum(1)
    return RenditionCodes(
        codes.div_(tokens[:, None]), (means + origin).float(), tokens, errors, squares, active / tokens.sum()
    )


def _batches(renditions: Sequence[Rendition], read: Read) -> Iterator[list[tuple[int, int, Tensor]]]:
    batch, tokens = [], 0
    for index, rendition in enumerate(renditions):
        for window in rendition.windows:
            batch.append((index, window.row, x := read(window.row)))
            if (tokens := tokens + len(x)) >= _SUMMED_TOKENS:
                yield batch
                batch, tokens = [], 0
    if batch:
        yield batch
