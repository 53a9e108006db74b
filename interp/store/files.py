"""Writing a file so that a crash or a full disk leaves the old one in place."""

import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

from interp.errors import InterpError


def check_writable(path: str | os.PathLike[str]) -> Path:
    """Refuse, before any long work, a path that the result could not be written to."""
    target = Path(path).expanduser()
    try:
        if target.is_dir():
            raise InterpError(f"{path} is a folder; give a file name.")
        if target.exists() and not os.access(target, os.W_OK):  # renaming would replace it all the same
            raise InterpError(f"Cannot write {path}: it is read-only.")
        if not is_stream(target):
            folder = next(parent for parent in target.resolve().parents if parent.exists())
            if not folder.is_dir() or not os.access(folder, os.W_OK):
                raise InterpError(f"Cannot write {path}: {folder} is not a folder that you can write to.")
    except (OSError, RuntimeError) as error:  # a name that is too long, or a loop of links
        raise InterpError(f"Cannot write {path}: {getattr(error, 'strerror', error)}.") from None
    return target


def write_whole(path: str | os.PathLike[str], content: str | bytes) -> Path:
    target = check_writable(path)
    data = content.encode() if isinstance(content, str) else content
    try:
        if is_stream(target):
            target.write_bytes(data)
        else:
            replace_file(target.resolve(), lambda draft: draft.write_bytes(data))
    except OSError as error:
        raise InterpError(f"Cannot write {path}: {error.strerror}. What was there is unchanged.") from error
    return target


def is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, must be written to rather than replaced."""
    return path.exists() and not path.is_file()


def replace_file(target: Path, write: Callable[[Path], object], private: bool = False) -> None:
    """Have `write` fill a draft, which takes the target's name only once it is on disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        draft.touch(0o600 if private else 0o666)
        write(draft)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
