"""One pass over the data before any is captured: every row checked, the shards laid out, and their size known."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from itertools import accumulate, islice
from pathlib import Path
from typing import IO, Any

import torch

from interp.engine import Fingerprint, Model
from interp.errors import InterpError, located
from interp.inputs import USUAL_NAMES, Row, read_records
from interp.progress import progress_bar
from interp.store.config import Item, StoreConfig
from interp.store.index import Entry, IndexDraft, read_entries
from interp.store.manifest import Manifest, StoredSite
from interp.store.media import MEDIA_TOKENS, checksum, extent, medium
from interp.store.plain import to_plain
from interp.store.texts import TextEntries, text_item
from interp.version import versions

_SHARD_BYTES = 64_000_000


class ShardPlan:
    """The rows of each shard, and the size of the whole store."""

    def __init__(
        self, model: Model, data: Any, rename: Mapping[str, str] | None, store_config: StoreConfig, scratch: IO[bytes]
    ) -> None:
        self._model, self._store_config, self._rename = model, store_config, rename
        self._is_text = model.modality == "text"
        if model.modality not in USUAL_NAMES:
            raise InterpError(
                f"{model.name} takes tensors, not text, images or audio, so no file can be read for it. "
                "Use `model.capture`."
            )
        if not self._is_text and (store_config.max_tokens is not None or store_config.too_long != "refuse"):
            raise InterpError(f"`max_tokens` and `too_long` are for text, and this model reads {model.modality}.")
        # Pictures and sounds are not kept in the index, so their source is read again.
        self._data = list(data) if isinstance(data, Iterator) and not self._is_text else data
        self.index = IndexDraft(scratch)
        self.sites: dict[str, StoredSite] = {}
        self.shard_rows: list[int] = []
        self.shard_bytes: list[int] = []
        self.shard_work: list[int] = []
        self._shard_digests: dict[int, Any] = defaultdict(hashlib.sha256)
        self._filled = self._cut = 0
        with progress_bar(None, "reading", " rows") as bar:
            (self._read_text if self._is_text else self._read_media)(bar)

    def manifest(self) -> Manifest:

        model = self._model
        return Manifest(
            model=model.describe(),
            fingerprint=Fingerprint.of(model, self._store_config.sites).to_dict(),
            modality=model.modality,
            layers=model.n_layers,
            edits=to_plain(model.edits, brief=True),
            settings=asdict(self._store_config),
            sites=self.sites,
            data={
                "rows": sum(self.shard_rows),
                "tokens": sum(self.shard_work) if self._is_text else 0,
                "cut": self._cut,
                "sha256": self.index.digest.hexdigest(),
            },
            shard_rows=self.shard_rows,
            versions=versions(),
        )

    def items(self, index: Path, shards: list[int]) -> Iterator[list[Item]]:
        """What the model is given for each of these shards, which are in order."""
        if self._is_text:
            yield from (list(map(text_item, entries)) for entries in read_entries(index, shards))
            return
        rows, read, starts = enumerate(self._rows()), 0, [0, *accumulate(self.shard_rows)]
        for shard in shards:
            items, digest = [], hashlib.sha256()
            for number, row in islice(rows, starts[shard] - read, starts[shard + 1] - read):
                items.append((number, given := medium(self._model, row)))
                digest.update(checksum(given, row.where).encode())
            if digest.digest() != self._shard_digests[shard].digest():
                raise InterpError(
                    f"The data have changed during the capture, between rows {starts[shard]:,} and "
                    f"{starts[shard + 1]:,}. Put them back as they were and run it again, or start a new store."
                )
            read = starts[shard + 1]
            yield items

    def _rows(self) -> Iterator[Row]:
        modality = self._model.modality
        renamed = dict.fromkeys(self._rename, ()) if isinstance(self._rename, Mapping) else {}
        columns = {modality: USUAL_NAMES[modality], "label": (), "group": ()} | ({"spans": ()} if self._is_text else {})
        return read_records(self._data, columns | renamed | columns, columns=self._rename, typos=False)

    def _read_text(self, bar: Any) -> None:
        texts = TextEntries(self._model, self._store_config)
        for number, row in enumerate(self._rows()):
            for entry, kept in texts.entries(number, row):
                if not self.sites:
                    self.sites, _ = self._store_config.describe_sites(self._model, text_item(entry))
                size = sum(_bytes(site) * kept + 8 if site.positions else _bytes(site) for site in self.sites.values())
                self.index.add(entry, row.where)
                self._place(size, len(entry.token_ids), len(entry.token_ids))
            bar.update()
        self._cut = texts.cut

    def _read_media(self, bar: Any) -> None:
        """The size is the first row's, scaled by a sound's duration where every frame is kept."""
        model, fixed, growing = self._model, 0, 0.0
        for number, row in enumerate(self._rows()):
            given = medium(model, row)
            content = checksum(given, row.where)
            with located(row.where):
                if not self.sites:
                    self.sites, sizes = self._store_config.describe_sites(model, (number, given))
                    whole = [
                        name for name, site in self.sites.items() if site.positions and self._store_config.at is None
                    ]
                    fixed = sum(size for name, size in sizes.items() if name not in whole)
                    growing = sum(sizes[name] for name in whole) / extent(model, given)
                size = fixed + math.ceil(growing * extent(model, given))
            shown = {model.modality: str(given) if isinstance(given, Path) else f"sha256:{content}"}
            self.index.add(Entry(number, row.values | row.others | shown), row.where, (model.modality, content))
            self._place(size, MEDIA_TOKENS, 1)
            self._shard_digests[len(self.shard_rows) - 1].update(content.encode())
            bar.update()

    def _place(self, size: int, tokens: int, work: int) -> None:
        """Put the next row in the last shard or a new one."""
        full = self._filled + tokens > self._store_config.shard_tokens
        if not self.shard_rows or full or self.shard_bytes[-1] + size > _SHARD_BYTES:
            self._filled = 0
            for counts in (self.shard_rows, self.shard_bytes, self.shard_work):
                counts.append(0)
        self._filled += tokens
        self.shard_rows[-1] += 1
        self.shard_bytes[-1] += size
        self.shard_work[-1] += work


def _bytes(site: StoredSite) -> int:
    return math.prod(site.shape) * getattr(torch, site.dtype).itemsize
