"""The folder of a fitted artifact: `artifact.json`, and the safetensors file that it names."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from interp.errors import InterpError, first_line
from interp.store.files import check_writable, write_whole
from interp.store.manifest import is_store

ARTIFACT_FORMAT = 1
MANIFEST = "artifact.json"
_TENSORS = re.compile(r"tensors-[0-9a-f]{12}\.safetensors")
_REQUIRED = {"analyzer": str, "settings": dict, "model": dict, "metrics": dict, "data": dict, "tensors": dict}


def is_artifact(path: str | os.PathLike[str]) -> bool:
    return (_folder(path) / MANIFEST).is_file()


def artifact_files(folder: Path) -> list[str]:
    """The files of the artifact in this folder, by relative path; none if there is none."""
    if not (manifest := _manifest_in(folder)):
        return []
    try:
        listed = [manifest["tensors"]["file"], *manifest.get("exports", ())]
        return [MANIFEST, *(name for name in listed if folder.resolve() in (folder / name).resolve().parents)]
    except (KeyError, TypeError, ValueError):
        return [MANIFEST]


def check_artifact_folder(path: str | os.PathLike[str], analyzer: str, exports: Iterable[str]) -> Path:
    """Refuse a folder in which this analyzer's artifact would replace anything but an earlier one of its own."""
    folder = Path(path).expanduser()
    if os.path.lexists(folder) and not folder.is_dir():
        raise InterpError(f"{path} is a file, and an artifact is saved as a folder. Give another name.")
    if is_store(folder):
        raise InterpError(f"{path} holds a store of activations. Save the artifact in a folder of its own.")
    if held := _manifest_in(folder):
        if held["format"] > ARTIFACT_FORMAT:
            raise InterpError(
                f"{path} holds an artifact of format {held['format']}, from a newer interp, which would be replaced. "
                "Save in another folder, or upgrade interp."
            )
        if held["analyzer"] != analyzer:
            raise InterpError(
                f"{path} holds an artifact of {held['analyzer']!r}, which one of {analyzer!r} would replace. Save in "
                "another folder, or delete that one first."
            )
    earlier = artifact_files(folder)
    for name in (MANIFEST, *exports):
        if name not in earlier and os.path.lexists(folder / name):
            raise InterpError(
                f"{folder / name} is not part of an artifact that interp can read, and would be replaced. Save in "
                "another folder, or move that file first."
            )
        check_writable(folder / name)
    return folder


def write_artifact(
    path: str | os.PathLike[str], record: Mapping[str, Any], tensors: Mapping[str, Tensor], exports: Mapping[str, bytes]
) -> Path:
    """The tensors go first, under a name of their own, so until the manifest is replaced the old artifact is whole."""
    folder = check_artifact_folder(path, record["analyzer"], exports)
    content = safetensors.torch.save({name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()})
    checksum = hashlib.sha256(content).hexdigest()
    file = folder / f"tensors-{checksum[:12]}.safetensors"
    manifest = {"format": ARTIFACT_FORMAT, **record, "tensors": {"file": file.name, "sha256": checksum}}
    manifest["exports"], earlier = sorted(exports), artifact_files(folder)
    text, existed = json.dumps(manifest, allow_nan=False) + "\n", file.exists()
    write_whole(file, content)
    try:
        write_whole(folder / MANIFEST, text)
    except InterpError:
        if not existed:
            file.unlink()
        raise
    _remove(folder, [name for name in earlier if name not in (MANIFEST, file.name)])
    for name, exported in exports.items():
        write_whole(folder / name, exported)
    return folder


def read_artifact(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The manifest, less its `format` and `tensors`, and the tensors."""
    folder = _folder(path)
    try:
        manifest = json.loads(_read(folder / MANIFEST))
    except (ValueError, RecursionError) as error:
        raise _damaged(folder, f"{MANIFEST} is not JSON, or is cut short ({first_line(error)})") from None
    if not isinstance(manifest, dict) or type(manifest.get("format")) is not int:
        raise _damaged(folder, f"{MANIFEST} has no 'format' number")
    if (found := manifest.pop("format")) != ARTIFACT_FORMAT:
        raise InterpError(
            f"{folder} has format {found}, and this version of interp reads format {ARTIFACT_FORMAT}. Upgrade interp."
        )
    for key, kind in _REQUIRED.items():
        if not isinstance(manifest.get(key), kind):
            raise _damaged(folder, f"{MANIFEST} lacks {key!r}")
    named = manifest.pop("tensors")
    if not _TENSORS.fullmatch(str(named.get("file"))):
        raise _damaged(folder, f"{MANIFEST} names no tensors file")
    content = _read(folder / named["file"])
    if hashlib.sha256(content).hexdigest() != named.get("sha256"):
        raise _damaged(folder, f"{named['file']} does not match its checksum")
    try:
        return manifest, safetensors.torch.load(content)
    except safetensors.SafetensorError as error:
        raise _damaged(folder, first_line(error)) from None


def _manifest_in(folder: Path) -> dict[str, Any] | None:
    """None unless interp wrote it. Of a newer format, only the number is relied on."""
    with suppress(OSError, ValueError, RecursionError, KeyError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_bytes()) if (folder / MANIFEST).is_file() else {}
        if manifest["format"] > ARTIFACT_FORMAT or all(isinstance(manifest[k], kind) for k, kind in _REQUIRED.items()):
            return manifest
    return None


def _remove(folder: Path, names: list[str]) -> None:
    for path in (folder / name for name in names):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise InterpError(f"Cannot replace {path}: {error.strerror}.") from None
        if path.parent != folder:
            with suppress(OSError):  # it holds other files
                path.parent.rmdir()


def _folder(path: str | os.PathLike[str]) -> Path:
    given = Path(path).expanduser()
    return given.parent if given.name == MANIFEST else given


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise InterpError(f"Cannot read {file}: {error.strerror}. An artifact is a whole folder.") from None


def _damaged(folder: Path, cause: str) -> InterpError:
    return InterpError(
        f"The artifact in {folder} is damaged: {cause}. Restore it from a copy, or delete it and fit again."
    )
