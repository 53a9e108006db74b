"""A table's cell that names a picture or a sound, or holds one, as the Hub's Parquet files do."""

import io
import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from interp.engine import Audio
from interp.errors import InterpError
from interp.inputs.folders import SUFFIXES
from interp.inputs.rows import Row


def with_media(row: Row, table: Path | None) -> Row:
    """With each picture or sound as a model takes it. Paths in a `table` on disk start at its folder."""
    for kind in SUFFIXES.keys() & row.values.keys():
        row.values[kind] = _read_cell(kind, row.values[kind], table, row.where)
    rate = row.others.get("sampling_rate", row.others.get("sample_rate"))
    if rate is not None and (isinstance(samples := row.values.get("audio"), list) or hasattr(samples, "ndim")):
        row.values["audio"] = Audio(samples, rate)
    return row


def _read_cell(kind: str, cell: Any, table: Path | None, where: str) -> Any:
    if isinstance(cell, Mapping) and "bytes" in cell:
        cell = cell["bytes"] or cell.get("path")
    if isinstance(cell, bytes):
        return _decoded(kind, cell, where)
    return _beside(table, cell, where) if table is not None and isinstance(cell, str) else cell


def _decoded(kind: str, content: bytes, where: str) -> Any:
    import soundfile
    from PIL import Image, ImageOps

    try:
        if kind == "audio":
            return Audio(*soundfile.read(io.BytesIO(content), dtype="float32"))
        return ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    except (OSError, ValueError, RuntimeError, Image.DecompressionBombError):
        raise InterpError(f"{where}: the {kind} in this row is damaged, or of a format that is not read.") from None


def _beside(table: Path, name: str, where: str) -> str:
    """The table may have been written on Windows or macOS."""
    tidy = os.path.expanduser(name.strip().replace("\\", "/"))
    for spelling in (name, tidy, unicodedata.normalize("NFC", tidy), unicodedata.normalize("NFD", tidy)):
        if os.path.isfile(table.parent / spelling):
            return str(table.parent / spelling)
    raise InterpError(
        f"{where}: there is no file {str(table.parent / name)!r:.200}. Paths start at the table's folder."
    )
