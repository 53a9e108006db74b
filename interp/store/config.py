"""`StoreConfig`: which activations a store keeps of each row, and how they are computed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from interp.engine import Activations, At, Model, OneDNNMatmul, Tokenized, checked_at
from interp.engine.architecture.site_names import resolve_sites
from interp.engine.positions import is_single
from interp.engine.runtime.passes import plan_batches
from interp.engine.sites import MAPS, NUMBERED, UNNUMBERED, unalias
from interp.errors import InterpError
from interp.store.manifest import StoredSite

_DTYPES = ("float64", "float32", "bfloat16", "float16")
_MEDIA_AT_ONCE = 16
_WITNESS_SUMS = 16

TooLong = Literal["refuse", "truncate", "windows"]
Item = tuple[int, Any]
"""A row's number in the data, and what the model takes for it."""


@dataclass(frozen=True)
class StoreConfig:
    """Everything but the model and the data that decides a store's bytes."""

    sites: list[str]
    at: At | None
    pool: Any
    dtype: str | None
    max_tokens: int | None
    too_long: TooLong
    batch_size: int | None
    shard_tokens: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "at", checked_at(self.at))
        if self.dtype not in (None, *_DTYPES):
            raise InterpError(f"A store's dtype is one of {', '.join(_DTYPES)}, not {self.dtype!r}.")
        if self.too_long not in ("refuse", "truncate", "windows"):
            raise InterpError(f"`too_long` is 'refuse', 'truncate' or 'windows', not {self.too_long!r}.")
        for name in ("max_tokens", "batch_size", "shard_tokens"):
            value = getattr(self, name)
            if (type(value) is not int or value < 1) and (value is not None or name == "shard_tokens"):
                raise InterpError(f"`{name}` is a whole number, at least 1, not {value!r}.")

    def describe_sites(self, model: Model, item: Item) -> tuple[dict[str, StoredSite], dict[str, int]]:
        """From one row: what each site is, and the bytes that it takes."""
        ((_, acts),) = self._batches(model, [item])
        if acts.mask is None and len(self.sites) > 1 and self.pool is None and not is_single(self.at):
            self._check_no_positions(model, item)
        sites, sizes = {}, {}
        for name in self.sites:
            positions = self._has_positions(acts, name)
            exact = self._rows(acts, name)[0]
            kept = self._narrowed(exact, name, item)
            dtype = str(kept.dtype).removeprefix("torch.")
            sites[name] = StoredSite(list(kept.shape[positions:]), dtype, positions, _witness(exact))
            sizes[name] = kept.nbytes
        return sites, sizes

    def shard(
        self, model: Model, sites: Mapping[str, StoredSite], items: Sequence[Item], advance: Callable[[int], Any] | None
    ) -> dict[str, Tensor]:
        """A shard's tensors. Its batches depend on its own rows alone, so it is the same whenever it is made."""
        parts: dict[str, list[Any]] = {name: [None] * len(items) for name in sites}
        for batch, acts in self._batches(model, items):
            for name, site in sites.items():
                for index, row in zip(batch, self._rows(acts, name), strict=True):
                    if list(row.shape[site.positions :]) != site.shape:
                        raise InterpError(
                            f"'{name}' is {list(row.shape)} for {_named(items[index])}, which does not go with the "
                            f"first row's {site.shape}. Only the number of positions may differ between rows."
                        )
                    parts[name][index] = self._narrowed(row, name, items[index])
            if advance is not None:
                advance(sum(work(items[index]) for index in batch))
        tensors = {}
        for name, site in sites.items():
            rows = parts.pop(name)
            tensors[name] = torch.cat(rows) if site.positions else torch.stack(rows)
            if site.positions:
                tensors[f"{name}:offsets"] = torch.tensor([0, *accumulate(map(len, rows))])
        return tensors

    def _batches(self, model: Model, items: Sequence[Item]) -> Iterator[tuple[Sequence[int], Activations]]:
        batches: Sequence[Sequence[int]]
        if isinstance(items[0][1], Tokenized):
            unpadded = not all(edit.allows_padding for edit in model.edits)
            batches = plan_batches(list(map(work, items)), model.device, self.batch_size, not unpadded)
        else:
            size = self.batch_size or _MEDIA_AT_ONCE
            batches = [range(len(items))[start : start + size] for start in range(0, len(items), size)]
        for batch in batches:
            with OneDNNMatmul(model.device):
                inputs = [items[index][1] for index in batch]
                acts = model.capture(
                    inputs, self.sites, at=self.at, pool=self.pool, batch_size=self.batch_size, to="cpu"
                )
            yield batch, acts

    def _check_no_positions(self, model: Model, item: Item) -> None:
        """Sites that disagree on their positions have no mask, so padding could not be told from the rest."""
        for name in self.sites:
            if model.capture([item[1]], name, at=self.at).mask is not None:
                raise InterpError(
                    f"'{name}' has other positions than some of the other sites. Give each a store, or `pool` them."
                )

    def _has_positions(self, acts: Activations, name: str) -> bool:
        if self.pool is not None or is_single(self.at) or acts.mask is None:
            return False
        return acts[name].ndim > 2 and acts[name].shape[:2] == acts.mask.shape

    def _rows(self, acts: Activations, name: str) -> list[Tensor]:
        """Each row's own positions, without padding."""
        if acts.mask is None or not self._has_positions(acts, name):
            return list(acts[name])
        return [row[real] for row, real in zip(acts[name], acts.mask.cpu(), strict=True)]

    def _narrowed(self, values: Tensor, name: str, item: Item) -> Tensor:
        if not values.is_floating_point():
            return values
        kept = values if self.dtype is None else values.to(getattr(torch, self.dtype))
        if kept.numel() == 0 or all(map(torch.isfinite, kept.aminmax())):
            return kept
        if not values.isfinite().all():
            raise InterpError(
                f"The model gave NaN or infinity at '{name}' for {_named(item)}. If it runs in float16, load it in "
                "bfloat16 or float32."
            )
        raise InterpError(
            f"'{name}' reaches {float(values.abs().max()):.4g} for {_named(item)}, and {self.dtype} ends at "
            f"{torch.finfo(kept.dtype).max:.5g}. Store it as bfloat16 or float32, in a new folder."
        )


def storable_sites(model: Model, names: Any) -> list[str]:
    """The usual name of each site. A module keeps `module:` where its path alone would name another site."""
    sites = list(resolve_sites(model.architecture, names))
    for site in (site for site in sites if site.kind in MAPS):
        raise InterpError(
            f"'{site}' has a key axis that differs in length from row to row, so it cannot be stored. Store rot_q "
            "and rot_k, from which it follows, or read it with `model.capture`."
        )
    shadowed = [
        site for site in sites if site.path and unalias(site.path).partition(".")[0] in (*NUMBERED, *UNNUMBERED)
    ]
    return [f"module:{site}" if site in shadowed else str(site) for site in sites]


def work(item: Item) -> int:
    """In the units of a progress bar."""
    return len(item[1]) if isinstance(item[1], Tokenized) else 1


def _named(item: Item) -> str:
    return f"row {item[0]} of the data (counting from 0)"


def _witness(values: Tensor) -> list[float]:
    """Sums with fixed random signs. `asinh` keeps a few outliers from drowning the rest."""
    flat = values.double().asinh().flatten().numpy()
    signed = flat * (np.random.RandomState(0).randint(2, size=len(flat)) * 2 - 1)
    return [float(f"{signed[start::_WITNESS_SUMS].sum():.6g}") for start in range(_WITNESS_SUMS)]
