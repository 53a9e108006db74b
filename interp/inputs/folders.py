"""A folder of images or sounds: a row for each file, with its subfolder as the label, or as a metadata file says."""

import os
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from interp.errors import InterpError, counted, warn
from interp.inputs.rows import ColumnMatcher, Row

SUFFIXES = {
    "image": (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif"),
    "audio": (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".au"),
}
_UNREAD = {
    "image": (".heic", ".heif", ".jxl", ".jp2", ".svg", ".psd", ".dcm", ".dng", ".cr2", ".nef", ".arw", ".exr", ".tga"),
    "audio": (".m4a", ".aac", ".wma", ".amr", ".webm", ".mp4", ".caf", ".sph", ".3gp", ".oga"),
}
_METADATA = tuple(f"metadata.{suffix}" for suffix in ("csv", "tsv", "jsonl", "json", "parquet", "xlsx"))
_NO_MEDIA = ("", ".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".xml", ".db", ".ini")


def folder_rows(folder: Path, matcher: ColumnMatcher, read_table: Callable[[Path], Iterator[Row]]) -> Iterator[Row]:
    """In the order of the files' names, or of the metadata's rows."""
    kind = matcher.required
    if kind not in SUFFIXES:
        raise InterpError(
            f"{folder} is a folder, and a folder is read as images or audio, but the column {kind!r} is needed here. "
            "Give a file."
        )
    everything = sorted(_files(folder), key=lambda name: unicodedata.normalize("NFC", name).split("/"))
    files = [name for name in everything if name.lower().endswith(SUFFIXES[kind])]
    tables = [name for name in everything if name.rpartition("/")[2].lower() in _METADATA]
    if not tables and (unread := [name for name in everything if name.lower().endswith(_UNREAD[kind])]):
        raise InterpError(
            f"{folder}: {counted(len(unread), 'file', 'is/are')} in a format that is not read, such as {unread[0]}. "
            f"Convert them to {SUFFIXES[kind][0]}, move them away, or list the files that you want in a metadata.csv."
        )
    if not files:
        raise InterpError(f"{folder} holds no {kind} files ({', '.join(SUFFIXES[kind])}).")
    if odd := [name for name in everything if Path(name).suffix.lower() not in (*SUFFIXES[kind], *_NO_MEDIA)]:
        warn(f"{folder}: left out {counted(len(odd), 'file')} of no {kind} format that is read, such as {odd[0]}.")
    if tables:
        yield from _listed_rows(folder, files, tables, matcher, read_table)
        return
    for name in files:
        record = {kind: str(folder / name), "label": Path(name).parent.name}
        yield matcher.from_record(record, str(folder / name))


def folder_kind(folder: Path) -> str:
    """Whichever of images and audio it has more of."""
    names = [name.lower() for name in _files(folder)]
    return max(SUFFIXES, key=lambda kind: sum(name.endswith(SUFFIXES[kind]) for name in names))


def _listed_rows(
    folder: Path,
    files: list[str],
    tables: list[str],
    matcher: ColumnMatcher,
    read_table: Callable[[Path], Iterator[Row]],
) -> Iterator[Row]:
    parents = [Path(table).parent for table in tables]
    for parent in (parent for parent in parents if parents.count(parent) > 1):
        raise InterpError(f"{folder / parent} holds several metadata files. Keep one.")
    unlisted = {os.path.normpath(folder / name) for name in files}
    for table in tables:
        for row in read_table(folder / table):
            path = Path(str(row.values[matcher.required]))
            unlisted.discard(os.path.normpath(path))
            unlabelled = not matcher.names_column("label") and path.parent != (folder / table).parent
            if unlabelled:
                (row.values if "label" in matcher.columns else row.others)["label"] = path.parent.name
            yield row
    if unlisted:
        warn(f"Left out: {counted(len(unlisted), 'file')} that {tables[0]} does not list, such as {min(unlisted)}.")


def _files(folder: Path) -> Iterator[str]:
    """Without what file managers and notebooks leave behind. Linked folders are followed, but not in a circle."""

    def refuse(error: OSError) -> None:
        raise InterpError(f"Cannot read {error.filename}: {error.strerror}.")

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        inside = Path(parent).relative_to(folder)
        above = {(folder / part).resolve() for part in (inside, *inside.parents)}
        folders[:] = [n for n in folders if not n.startswith((".", "__")) and Path(parent, n).resolve() not in above]
        yield from ((inside / name).as_posix() for name in names if not name.startswith((".", "~$")))
