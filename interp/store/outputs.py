"""What a result, a page, a table or a figure must not replace."""

import os
import re
from pathlib import Path

from interp.errors import InterpError
from interp.store.artifacts import artifact_files
from interp.store.files import check_writable, is_stream, write_whole
from interp.store.manifest import is_store, is_store_file
from interp.store.results import RESULTS_FORMAT

_OURS = re.compile(rb'\s*\{\s*"format":\s*([0-9]+)\s*[,}]')
"""How every JSON file of ours begins."""
_EXPORT_DEPTH = 3


def check_output(path: str | os.PathLike[str]) -> Path:
    """Refuse a path that cannot be written, is part of an artifact or a store, or holds a newer interp's results."""
    target = check_writable(path)
    if is_stream(target):
        return target
    real = target.resolve()
    if is_store(real.parent) and is_store_file(real.name):
        raise InterpError(f"{path} is one of the store's own files. Give another name.")
    for folder in real.parents[:_EXPORT_DEPTH] if real.exists() else ():
        if real.relative_to(folder).as_posix() in artifact_files(folder):
            raise InterpError(f"{path} is part of the artifact in {folder}. Give another name.")
    if (found := saved_format(real)) is not None and found > RESULTS_FORMAT:
        raise InterpError(
            f"{path} has format {found}, from a newer interp, and would be replaced. Give another name, or delete it."
        )
    return target


def write_output(path: str | os.PathLike[str], content: str | bytes) -> Path:
    check_output(path)
    return write_whole(path, content)


def saved_format(path: Path) -> int | None:
    """The format number of a JSON file that interp wrote."""
    try:
        with path.open("rb") as file:
            return int(found[1]) if (found := _OURS.match(file.read(100))) else None
    except OSError:
        return None
