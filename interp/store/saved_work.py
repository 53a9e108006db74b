"""The finished steps of a command, kept in the user's cache folder until its outputs are written."""

import json
import os
import shutil
import sys
import sysconfig
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open

from interp.errors import warn
from interp.store.files import replace_file
from interp.store.packing import as_tensor
from interp.store.plain import json_checksum

KEPT_DAYS = 14
LARGE_BYTES = 2**20
"""A step of this size gets a file of its own, and is kept only while there is room."""
_MOST_BYTES, _MOST_PENDING_BYTES = 2**33, 2**28
_LEAST_SECONDS, _MOST_SECONDS, _SHARE_AT_RISK = 2.0, 60.0, 0.02
"""Steps are written this often: what a SIGKILL can cost, beside the step in progress."""
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def cache_folder() -> Path:
    if chosen := os.environ.get("INTERP_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "interp")


def private_folder(path: Path) -> Path:
    """Make a folder that only this user can enter. One that somebody else has made is an `OSError`."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    if hasattr(os, "getuid") and path.stat().st_uid != os.getuid():
        raise PermissionError(0, f"{path} belongs to another user")
    path.chmod(0o700)
    return path


def digest(description: Any) -> str:
    return json_checksum(description)[:32]


class SavedWork:
    """`work.put(key, content)` keeps a finished step, and `work.get(key)` finds it when the command is run again.

    `command` is what the user asked for, and chooses the folder. `inputs` describes, by name, what it reads. Steps
    that were computed from other inputs or by other code are deleted, and `outdated` names what has changed. `package`
    is the analyzer's, and `started` the time, in nanoseconds, after which edits to code may have gone unseen.

    A full or read-only disk costs the ability to resume, and never the command.
    """

    def __init__(self, command: Any, inputs: Mapping[str, Any], package: str, started: int) -> None:
        self.folder = cache_folder() / "work" / digest(command)
        self.outdated: str | None = None
        self._inputs = {name: digest(part) for name, part in inputs.items()}
        self._package, self._started = package, started
        self._files: dict[str, Path] = {}
        self._pending: dict[str, bytes] = {}
        self._pending_bytes = 0
        self._opened_at = self._flushed_at = time.monotonic()
        self._failed = False
        with suppress(OSError):
            if self.folder.parent.exists():
                _remove_old(private_folder(self.folder.parent))
                self._read_index()

    @property
    def on_disk(self) -> bool:
        return bool(self._files)

    def get(self, key: str) -> bytes | None:
        """None too if its file has gone or is damaged."""
        if key not in self._files:
            return None
        try:
            with safe_open(self._files[key], "np") as file:
                content, checksum = file.get_tensor(key).tobytes(), file.metadata().get(key)
        except (SafetensorError, OSError):
            return None
        return content if str(zlib.crc32(content)) == checksum else None

    def put(self, key: str, content: bytes) -> None:
        self._pending_bytes += len(content) - len(self._pending.get(key, b""))
        self._pending[key] = content
        now = time.monotonic()
        interval = min(max(_SHARE_AT_RISK * (now - self._opened_at), _LEAST_SECONDS), _MOST_SECONDS)
        if now - self._flushed_at >= interval or self._pending_bytes > _MOST_PENDING_BYTES:
            self.flush()

    def flush(self) -> None:
        small = {key: content for key, content in self._pending.items() if len(content) < LARGE_BYTES}
        try:
            if small:
                self._write(small)
            for key, content in self._pending.items():
                if key not in small and self._has_room(len(content)):
                    self._write({key: content})
        except OSError as error:
            if not self._failed:
                self._failed = True
                warn(
                    f"Work cannot be saved in {self.folder.parent} ({error.strerror}), so an interruption would lose "
                    "it. The command goes on. Set INTERP_CACHE to use another folder."
                )
        self._pending, self._pending_bytes, self._flushed_at = {}, 0, time.monotonic()

    def remove(self) -> None:
        self._files, self._pending, self._pending_bytes = {}, {}, 0
        shutil.rmtree(self.folder, ignore_errors=True)

    def _read_index(self) -> None:
        for path in sorted(self.folder.glob("*.safetensors")):
            try:
                with safe_open(path, "np") as file:
                    keys, record = file.keys(), json.loads(file.metadata()["record"])
                changed = self._changed(record["inputs"], record["code"])
            except (SafetensorError, OSError, ValueError, KeyError, TypeError):  # those steps are done again
                continue
            if changed:
                self.outdated = changed
                self.remove()
                return
            self._files |= dict.fromkeys(keys, path)

    def _changed(self, inputs: dict[str, str], code: dict[str, list[Any]]) -> str | None:
        for name in (*self._inputs, *inputs):
            if inputs.get(name) != self._inputs.get(name):
                return name
        for name, (path, *stamp) in code.items():
            if (_source(sys.modules.get(name)) or path) != path or _stamp(path) != stamp:
                return f"the code of {name.partition('.')[0]}"
        return None

    def _loaded_code(self) -> dict[str, list[Any]]:
        """Every module of the user's, the analyzer's or ours. A library is known by its top-level file, which an
        upgrade replaces."""
        code = {}
        for name, module in list(sys.modules.items()):
            package, dot, _ = name.partition(".")
            if name == "__main__" or package in sys.stdlib_module_names or not (path := _source(module)):
                continue
            if not dot or package in ("interp", self._package) or not path.startswith(_LIBRARIES):
                stamp = _stamp(path)
                code[name] = [path, "edited while running"] if stamp and stamp[0] > self._started else [path, *stamp]
        return code

    def _has_room(self, size: int) -> bool:
        held = sum(path.stat().st_size for path in set(self._files.values()) if path.exists())
        free = shutil.disk_usage(private_folder(self.folder.parent)).free
        return held < _MOST_BYTES and held + 2 * size < free

    def _write(self, steps: dict[str, bytes]) -> None:
        private_folder(self.folder.parent)
        metadata = {key: str(zlib.crc32(content)) for key, content in steps.items()}
        metadata["record"] = json.dumps({"inputs": self._inputs, "code": self._loaded_code()})
        content = safetensors.torch.save({key: as_tensor(content) for key, content in steps.items()}, metadata)
        path = private_folder(self.folder) / f"{time.time_ns()}-{os.getpid()}.safetensors"
        replace_file(path, lambda draft: draft.write_bytes(content), private=True)
        superseded = {self._files[key] for key in steps if key in self._files}
        self._files |= dict.fromkeys(steps, path)
        for old in superseded.difference(self._files.values()):
            old.unlink(missing_ok=True)


def _source(module: Any) -> str | None:
    """Read without `getattr`, which makes lazy modules import things."""
    try:
        path = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None
    return path if isinstance(path, str) else None


def _stamp(path: str) -> list[int]:
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_mtime_ns, status.st_size]


def _remove_old(root: Path) -> None:
    for folder in root.glob("[0-9a-f]" * 32):
        if time.time() - folder.stat().st_mtime > KEPT_DAYS * 86400:
            shutil.rmtree(folder, ignore_errors=True)
