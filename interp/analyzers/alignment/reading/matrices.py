"""Features that the user has already: arrays, a dict of them, or a .npy, .npz or .safetensors file."""

import hashlib
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from interp.analyzers.alignment.reading.items import COLUMNS, Items, checked_columns
from interp.engine import upcast
from interp.errors import InterpError, first_line

SUFFIXES = (".npy", ".npz", ".safetensors")


def is_matrices(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix.lower() in SUFFIXES
    if isinstance(source, Mapping):
        return any(_is_array(value) and value.ndim == 2 for value in source.values())
    return _is_array(source)


def read_matrices(source: Any, name: str) -> tuple[dict[str, Tensor], dict[str, list[str]]]:
    """Each matrix `[item, d]` by its key, and the columns (`id`, `label`, ...) that lie beside them."""
    held = read_arrays(source)
    known = {alias: column for column, aliases in COLUMNS.items() for alias in (column, *aliases)}
    layers = {
        key: as_numbers(value, f"{key!r} of {name}")
        for key, value in held.items()
        if key.lower() not in known and _is_array(value) and value.ndim >= 2
    }
    shapes = ", ".join(f"{key} {list(np.shape(value))}" for key, value in held.items())
    if not layers or any(matrix.ndim != 2 or not matrix.numel() for matrix in layers.values()):
        raise InterpError(f"Features are matrices [item, d], one for each layer, and {name} has: {shapes or 'none'}.")
    cells = {known[key.lower()]: np.asarray(value) for key, value in held.items() if key.lower() in known}
    count = len(next(iter(layers.values())))
    if any(len(matrix) != count for matrix in layers.values()) or any(c.shape != (count,) for c in cells.values()):
        raise InterpError(f"Every matrix and column of {name} needs a row for each item, and it has: {shapes}.")
    listed = {key: (c.astype(str) if c.dtype.kind == "S" else c).tolist() for key, c in cells.items()}
    return layers, checked_columns(listed, [f"row {row} of {name}" for row in range(count)])


def items_of(matrix: Tensor, columns: dict[str, list[str]]) -> Items:
    """With no inputs to go by, copies are the rows that are equal."""
    return Items(columns, [hashlib.sha256(row.tobytes()).digest() for row in matrix.numpy()])


def read_arrays(source: Any) -> dict[str, Any]:
    if not isinstance(source, str | os.PathLike):
        return {str(key): source[key] for key in source} if isinstance(source, Mapping) else {"features": source}
    path = Path(source).expanduser()
    try:
        if path.suffix.lower() == ".safetensors":
            return dict(safetensors.torch.load(path.read_bytes()))
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return {"features": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InterpError(f"Cannot read {source}: {error.strerror or first_line(error)}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError) as error:
        if "Object arrays" in str(error):
            raise InterpError(
                f"{source} holds Python objects, which would need pickle. Save text columns with `.astype(str)`."
            ) from None
        raise InterpError(f"{source} is not a whole {path.suffix} file: is it cut short, or of another kind?") from None


def as_numbers(given: Any, name: str) -> Tensor:
    """On the CPU, in float32 or wider."""
    try:
        if not isinstance(given, Tensor):
            array = np.asarray(given)
            given = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    except (TypeError, ValueError, RuntimeError):
        raise InterpError(f"{name[:1].upper()}{name[1:]} must be an array of numbers.") from None
    if given.is_complex():
        raise InterpError(f"{name[:1].upper()}{name[1:]} must be real numbers.")
    return upcast(given.detach().cpu())


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | Tensor)
