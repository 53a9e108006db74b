"""A store's manifest: how its activations were made, and which of its files are finished."""

import hashlib
import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from interp.errors import InterpError
from interp.store.files import write_whole

STORE_FORMAT = 1
MANIFEST, INDEX, JOURNAL = "manifest.json", "index.parquet", "finished.jsonl"
_KIND = "interp activations"


@dataclass(frozen=True)
class FileChecksum:
    """The size and checksum of a finished file."""

    bytes: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "FileChecksum":
        with path.open("rb") as file:
            return cls(os.fstat(file.fileno()).st_size, hashlib.file_digest(file, "sha256").hexdigest())

    def damage(self, path: Path, thorough: bool = True) -> str | None:
        """What has happened to the file since, if anything."""
        try:
            if (size := path.stat().st_size) != self.bytes:
                return f"{'is cut short' if size < self.bytes else 'has grown'} ({size:,} bytes, not {self.bytes:,})"
            return "has been altered (its checksum differs)" if thorough and FileChecksum.of(path) != self else None
        except FileNotFoundError:
            return "is missing"
        except OSError as error:
            raise InterpError(f"Cannot read {path}: {error.strerror}.") from error


@dataclass(frozen=True)
class StoredSite:
    """The shape and dtype of one site in a store."""

    shape: list[int]
    """Of one position."""
    dtype: str
    positions: bool
    """Whether a row has a position axis."""
    witness: list[float]
    """A few sums of the first row's activations, by which a resumed run knows that it computes the same."""


@dataclass(frozen=True)
class Manifest:
    """The contents of `manifest.json`."""

    model: dict[str, Any]
    fingerprint: dict[str, Any]
    modality: str
    layers: int
    edits: list[dict[str, Any]]
    settings: dict[str, Any]
    sites: dict[str, StoredSite]
    data: dict[str, Any]
    """The numbers of `rows`, `tokens` and rows `cut`, and a `sha256` of all their ids and columns."""
    shard_rows: list[int]
    versions: dict[str, str]
    files: dict[str, FileChecksum] = field(default_factory=dict)
    """Empty until the store is complete; until then the journal has them."""

    @property
    def file_names(self) -> list[str]:
        return [INDEX, *map(shard_name, range(len(self.shard_rows)))]

    def write(self, folder: Path) -> None:
        document = {"format": STORE_FORMAT, "kind": _KIND, **asdict(self)}
        write_whole(folder / MANIFEST, json.dumps(document, allow_nan=False) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        if not is_store(folder):
            cause = f"it has no {MANIFEST} of interp's" if folder.is_dir() else "there is no such folder"
            raise InterpError(f"{folder} is not a store of activations: {cause}.")
        try:
            document = json.loads((folder / MANIFEST).read_bytes())
            if document.get("format") != STORE_FORMAT:
                raise InterpError(
                    f"{folder} has store format {document.get('format')}, and this version of interp reads format "
                    f"{STORE_FORMAT}. Upgrade interp."
                )
            manifest = TypeAdapter(cls).validate_python(document)
        except (ValueError, RecursionError) as error:
            cause = f"{error.errors()[0]['loc']} is wrong" if isinstance(error, ValidationError) else "it is not JSON"
            raise InterpError(f"{folder / MANIFEST} is damaged or cut short: {cause}.") from None
        if sum(manifest.shard_rows) != manifest.data.get("rows") or (
            manifest.files and list(manifest.files) != manifest.file_names
        ):
            raise InterpError(f"{folder / MANIFEST} is damaged: its counts of rows and files do not agree.")
        return manifest


def shard_name(number: int) -> str:
    return f"shard-{number:05}.safetensors"


def is_store_file(name: str) -> bool:
    return name in (MANIFEST, INDEX, JOURNAL) or bool(re.fullmatch(r"shard-[0-9]+\.safetensors", name))


def is_store(path: Any) -> bool:
    """Whether this is the folder of a store of activations, complete or not."""
    try:
        with (Path(path).expanduser() / MANIFEST).open("rb") as file:
            return _KIND.encode() in file.read(200)
    except (OSError, TypeError, ValueError):
        return False


def record_finished(folder: Path, name: str) -> FileChecksum:
    receipt = FileChecksum.of(folder / name)
    with (folder / JOURNAL).open("a") as journal:
        journal.write("\n" + json.dumps({"name": name, **asdict(receipt)}))  # after a line that may be torn
        journal.flush()
        os.fsync(journal.fileno())
    return receipt


def read_finished(folder: Path) -> dict[str, FileChecksum]:
    finished = {}
    for line in (folder / JOURNAL).read_bytes().splitlines() if (folder / JOURNAL).exists() else ():
        try:
            entry = json.loads(line)
            finished[entry["name"]] = FileChecksum(entry["bytes"], entry["sha256"])
        except (ValueError, KeyError, TypeError):  # that file is made again
            continue
    return finished
