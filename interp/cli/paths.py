"""The files that a command reads, and the check that it writes over none of them."""

import os
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields, is_dataclass
from itertools import combinations, islice
from pathlib import Path
from typing import Any

import interp
from interp.errors import InterpError

Paths = list[tuple[str, Path]]
"""Each with the option that names it."""
_MOST_FILES = 500_000
_LOGS = (".log", ".out", ".err")


def named_paths(value: Any, words: bool = True) -> Iterator[Path]:
    """The paths inside a value. With `words`, also each string that names a file, or a function in one."""
    if isinstance(value, os.PathLike):
        yield _real(value)
    elif isinstance(value, str):
        names = (value, value.rpartition(":")[0]) if words else ()
        yield from (_real(name) for name in names if os.path.exists(os.path.expanduser(name)))
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from named_paths(item, words)
    elif is_dataclass(value) and not isinstance(value, interp.Artifact | interp.Result | type):
        yield from named_paths([getattr(value, field.name, None) for field in fields(value)], words)


def setting_paths(settings: Mapping[str, str]) -> Paths:
    """What these `--set` values name. An analyzer may have read such a file already, and not kept its name."""
    from interp.analyzers.base.settings import readings

    return [(f"--set {key}", path) for key, text in settings.items() for path in set(named_paths(readings(text)))]


def labelled(option: str, value: Any, words: bool = True) -> Paths:
    return [(option, path) for path in dict.fromkeys(named_paths(value, words))]


def check_apart(outputs: Paths, inputs: Paths) -> None:
    """Refuse outputs that would replace an input, a file in an input's folder, or each other."""
    outputs = [(option, _real(path)) for option, path in outputs]
    for (first, one), (second, other) in combinations(outputs, 2):
        if _same(one, other):
            raise InterpError(f"{first} and {second} must name different files: both would write {one}.")
        for (holder, outer), (held, inner) in (((first, one), (second, other)), ((second, other), (first, one))):
            if outer in inner.parents and not holder.startswith("--out"):
                raise InterpError(f"{holder} names a file, so {held} cannot be inside it.")
    for writer, output in outputs:
        for reader, source in inputs:
            if _same(output, source):
                raise InterpError(f"{reader} and {writer} must name different files: {output} would be replaced.")
            if source in output.parents and output.is_file() and _may_be_read(output, source, writer):
                raise InterpError(
                    f"{writer} would replace {output}, in the folder that {reader} reads. Give another name, or delete "
                    "that file."
                )


def contents(path: Path, outputs: Collection[Path]) -> Any:
    """What stands for a file or a folder in the record of a run: it differs if what would be read differs."""
    from interp.store import artifacts, is_store, manifest

    try:
        if artifacts.is_artifact(path) or is_store(path):  # its manifest has the checksums of the rest
            path = path if path.is_file() else path / (manifest.MANIFEST if is_store(path) else artifacts.MANIFEST)
        if path.is_file():
            return manifest.FileChecksum.of(path).sha256
        if not path.exists():
            return None
        if path.is_dir() and len(files := list(islice(_files_in(path), _MOST_FILES))) < _MOST_FILES:
            read = ((file, file.stat()) for file in sorted(files) if file not in outputs)
            return [[str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns] for file, status in read]
    except OSError:
        pass
    return time.time_ns()  # a pipe, say, cannot be known to be the same again


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        paths = (Path(parent, name) for name in names if not name.startswith(".") and not name.endswith(_LOGS))
        yield from filter(Path.exists, paths)


def _may_be_read(file: Path, folder: Path, writer: str) -> bool:
    """Pages and earlier results are not read from a folder, and `check_output` knows an artifact's and a store's."""
    from interp.store import is_store
    from interp.store.artifacts import is_artifact
    from interp.store.outputs import saved_format

    ours = writer.startswith("--out") or file.suffix == ".html" or saved_format(file) is not None
    return not (ours or is_store(folder) or is_artifact(folder))


def _real(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _same(one: Path, other: Path) -> bool:
    """`samefile` sees through a file system that ignores case."""
    return one == other or (os.path.exists(one) and os.path.exists(other) and one.samefile(other))
