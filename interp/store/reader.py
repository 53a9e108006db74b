"""`Store`: activations on disk, read by row or as shuffled batches without being loaded."""

import operator
import os
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open
from torch import Tensor

from interp.engine import Fingerprint, Model
from interp.engine.inference.lookup import aliases_of_type
from interp.engine.sites import unalias, usual_name
from interp.errors import InterpError, MissingError, suggest
from interp.store import summary
from interp.store.index import read_columns, read_entries
from interp.store.manifest import INDEX, Manifest, read_finished, shard_name
from interp.store.outputs import write_output
from interp.store.shuffling import shuffled_batches
from interp.store.spreadsheets import safe_csv

if TYPE_CHECKING:
    import pandas

_MAPPED_SHARDS, _MAPPED_BYTES = 64, 500_000_000
"""A mapping counts in full against `ulimit -d` and strict overcommit, whether or not it is resident."""


class RowError(InterpError, IndexError):
    """A row that a store does not have."""


class Store:
    """`store[i]["resid_post.6"]` is row i's `[position, d]`, or `[d]` if the store is `pooled`.

    Shards are memory-mapped, and each is checked against its checksum when it is first read. With
    `verify=False` only their sizes are.
    """

    def __init__(self, path: str | os.PathLike[str], *, verify: bool = True) -> None:
        self.path = Path(path).expanduser().absolute()
        self.manifest = manifest = Manifest.read(self.path)
        if not manifest.files:
            done = len(read_finished(self.path).keys() - {INDEX})
            raise InterpError(
                f"The store {path} is not complete: it has {done} of its {len(manifest.shard_rows)} shards. "
                "If its capture is no longer running, run the same one again to finish it."
            )
        self.model, self.fingerprint, self.edits = manifest.model, manifest.fingerprint, manifest.edits
        self.modality, self.sites = manifest.modality, list(manifest.sites)
        self.at, self.pool = manifest.settings["at"], manifest.settings["pool"]
        self.pooled = not any(site.positions for site in manifest.sites.values())
        """Whether each row has one vector for a site, and no position axis."""
        self._thorough, self._verified = verify, set[str]()
        self._starts = [0, *accumulate(manifest.shard_rows)]
        self._mapped: dict[tuple[int, str], tuple[Tensor, list[int] | None]] = {}
        largest = max(manifest.files[shard_name(shard)].bytes for shard in range(len(manifest.shard_rows)))
        self._most_mapped = min(max(_MAPPED_BYTES // largest, 1), _MAPPED_SHARDS)
        self._ids: dict[int, list[list[int]]] = {}
        for name in manifest.files:
            self._check(name, thorough=False)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, row: int) -> Mapping[str, Tensor]:
        return _Row(self, *self._locate(row))

    def __iter__(self) -> Iterator[Mapping[str, Tensor]]:
        return map(self.__getitem__, range(len(self)))

    @cached_property
    def rows(self) -> "pandas.DataFrame":
        """The rows' own columns. A store of windows adds `_row` and `_start`: where in the data each is from."""
        windows = self.manifest.settings["too_long"] == "windows"
        return read_columns(self._file(INDEX), ["_row", "_start"] if windows else [])

    def token_ids(self, row: int) -> list[int]:
        """The ids that were fed, whichever positions were kept. Empty for a picture or a sound."""
        shard, place = self._locate(row)
        if shard not in self._ids:
            (entries,) = read_entries(self._file(INDEX), [shard])
            _keep(self._ids, shard, [entry.token_ids for entry in entries], _MAPPED_SHARDS)
        return list(self._ids[shard][place])

    def read(self, site: str) -> Tensor:
        """A whole site in memory: `[row, ...]` from a pooled store, and else every row's positions end to end."""
        name = self.site_name(site)
        return torch.cat([self._shard(shard, name)[0] for shard in range(len(self.manifest.shard_rows))])

    def token_batches(self, site: str, size: int, *, seed: int = 0, skip: int = 0, mix: int = 32) -> Iterator[Tensor]:
        """`[size, ...]` batches that hold each stored position once, in a seeded order; the last may be smaller.

        Positions are shuffled among `mix` shards at a time, drawn at random. `skip=1` leaves out each row's
        first, whose residual is far larger than the others in most language models.
        """
        name = self.site_name(site)
        for argument, value, least in (("size", size, 1), ("seed", seed, 0), ("skip", skip, 0), ("mix", mix, 1)):
            if not hasattr(value, "__index__") or value < least:
                raise InterpError(f"`{argument}` is a whole number, at least {least}, not {value!r}.")
        if skip and not self.manifest.sites[name].positions:
            raise InterpError(f"This store has one vector of {name} for each row, so there is nothing to `skip`.")
        shards = len(self.manifest.shard_rows)
        return shuffled_batches(lambda shard: self._shard(shard, name), shards, size, seed, skip, mix)

    def check(self, model: Model) -> None:
        """Refuse a model other than the one that made it."""
        if difference := Fingerprint.from_dict(self.fingerprint).difference(model):
            raise InterpError(
                f"This store was made by {self.model.get('name')}, and {model.name} is another model: "
                f"{difference.rstrip('.')}. Give that model, or none."
            )

    def verify(self) -> None:
        """Check every file against its checksum now."""
        for name in self.manifest.files:
            self._check(name, thorough=True)

    def to_csv(self, path: str | os.PathLike[str]) -> Path:
        """Write the index, without the token ids, for a spreadsheet. No cell can become a formula."""
        frame = self.rows.astype(object).where(self.rows.notna(), None)
        return write_output(path, safe_csv(frame.to_dict("records"), list(frame.columns)))

    def describe(self) -> dict[str, Any]:
        """What a result records of it."""
        manifest = self.manifest
        return {"model": self.model, "sites": self.sites, "settings": manifest.settings, "data": manifest.data}

    def site_name(self, site: str) -> str:
        """The name in `sites` of a site, which may be given by an alias or with a layer counted from the end."""
        name = str(site)
        moved = aliases_of_type(self.manifest.model.get("family")) if unalias(name) != name else {}
        usual = usual_name(name, self.manifest.layers, moved, self.manifest.sites)
        for spelling in (name, usual, name.removeprefix("module:")):
            if spelling in self.manifest.sites:
                return spelling
        raise MissingError(f"This store has no {name!r}.{suggest(name, self.sites)} It has: {', '.join(self.sites)}.")

    def __repr__(self) -> str:
        return summary.as_text(self.path, self.manifest)

    def _repr_html_(self) -> str:
        return summary.as_html(self.path, self.manifest, read_columns(self._file(INDEX), first=summary.ROWS_SHOWN))

    def __getstate__(self) -> dict[str, Any]:
        """A loader's worker processes map the shards for themselves."""
        return vars(self) | {"_mapped": {}}

    def _locate(self, row: int) -> tuple[int, int]:
        if not hasattr(row, "__index__"):
            raise InterpError(f"A store is read by row and then by site, as store[0][site], not by {row!r:.40}.")
        if not -len(self) <= (row := operator.index(row)) < len(self):
            raise RowError(f"There is no row {row}: the store has {len(self):,}.")
        shard = bisect_right(self._starts, row % len(self)) - 1
        return shard, row % len(self) - self._starts[shard]

    def _shard(self, shard: int, site: str) -> tuple[Tensor, list[int] | None]:
        """A site's mapped tensor and, if it has positions, where each row starts and the last ends."""
        if (shard, site) not in self._mapped:
            with safe_open(self._file(shard_name(shard)), "pt") as file:
                offsets = file.get_tensor(f"{site}:offsets").tolist() if self.manifest.sites[site].positions else None
                _keep(self._mapped, (shard, site), (file.get_tensor(site), offsets), self._most_mapped)
        return self._mapped[shard, site]

    def _file(self, name: str) -> Path:
        self._check(name, self._thorough and name not in self._verified)
        self._verified.add(name)
        return self.path / name

    def _check(self, name: str, thorough: bool) -> None:
        if damage := self.manifest.files[name].damage(self.path / name, thorough):
            raise InterpError(
                f"{self.path / name} {damage}. Run the capture that made this store again: it will redo only "
                "what is damaged."
            )


class _Row(Mapping[str, Tensor]):
    """Reads a site when it is asked for, as a copy."""

    def __init__(self, store: Store, shard: int, place: int) -> None:
        self._store, self._shard, self._place = store, shard, place

    def __getitem__(self, site: str) -> Tensor:
        values, offsets = self._store._shard(self._shard, self._store.site_name(site))
        return values[self._place if offsets is None else slice(*offsets[self._place : self._place + 2])].clone()

    def __iter__(self) -> Iterator[str]:
        return iter(self._store.sites)

    def __len__(self) -> int:
        return len(self._store.sites)

    def __repr__(self) -> str:
        return f"Row({', '.join(f'{site}: {list(value.shape)}' for site, value in self.items())})"


def _keep(cache: dict[Any, Any], key: Any, value: Any, most: int) -> None:
    if len(cache) >= most:
        del cache[next(iter(cache))]
    cache[key] = value
