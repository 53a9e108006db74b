"""The folder of a fitted artifact: `artifact.json`, and the safetensors file that it names."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from interp.errors import InterpError, first_line
from interp.store.files import check_writable, write_whole

ARTIFACT_FORMAT = 1
MANIFEST = "artifact.json"
_TENSORS = re.compile(r"tensors-[0-9a-f]{12}\.safetensors")
_REQUIRED = {"analyzer": str, "settings": dict, "model": dict, "metrics": dict, "data": dict, "tensors": dict}


def is_artifact(path: str | os.PathLike[str]) -> bool:
    return (_folder(path) / MANIFEST).is_file()


def check_artifact_folder(path: str | os.PathLike[str]) -> Path:
    """Refuse, before any long work, a place that an artifact could not be saved in."""
    folder = Path(path).expanduser()
    if folder.exists() and not folder.is_dir():
        raise InterpError(f"{path} is a file, and an artifact is saved as a folder. Give another name.")
    check_writable(folder / MANIFEST)
    return folder


def write_artifact(
    path: str | os.PathLike[str], record: Mapping[str, Any], tensors: Mapping[str, Tensor], exports: Mapping[str, bytes]
) -> Path:
    """The tensors go first, under a name of their own, so until the manifest is replaced the old artifact is whole."""
    folder = check_artifact_folder(path)
    content = safetensors.torch.save({name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()})
    checksum = hashlib.sha256(content).hexdigest()
    file = folder / f"tensors-{checksum[:12]}.safetensors"
    manifest = {"format": ARTIFACT_FORMAT, **record, "tensors": {"file": file.name, "sha256": checksum}}
    manifest["exports"], earlier = sorted(exports), _exports_of(folder)
    for name in (name for name in exports if name not in earlier and (folder / name).exists()):
        raise InterpError(f"{folder / name} is not an artifact's, and would be replaced. Save in another folder.")
    text, existed = json.dumps(manifest, allow_nan=False) + "\n", file.exists()
    write_whole(file, content)
    try:
        write_whole(folder / MANIFEST, text)
    except InterpError:
        if not existed:
            file.unlink()
        raise
    _remove(folder, earlier)
    for other in folder.iterdir():
        if _TENSORS.fullmatch(other.name) and other != file:
            other.unlink()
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


def _exports_of(folder: Path) -> list[str]:
    """Those that the artifact in this folder lists, and that lie inside it."""
    try:
        listed = json.loads((folder / MANIFEST).read_bytes())["exports"]
        return [name for name in listed if folder.resolve() in (folder / name).resolve().parents]
    except (OSError, ValueError, KeyError, TypeError):
        return []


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
    return InterpError(f"The artifact in {folder} is damaged: {cause}. Restore it from a copy, or fit it again.")
