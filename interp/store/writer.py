"""Making a store, or finishing one. A file counts only once it is whole on disk and its checksum is in the journal."""

import errno
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
import torch

from interp.engine import HALF, Edit, Fingerprint, Model, tolerance
from interp.errors import InterpError, counted, first_line, warn
from interp.progress import progress_bar
from interp.store.config import StoreConfig
from interp.store.files import check_writable, replace_file
from interp.store.manifest import (
    INDEX,
    JOURNAL,
    MANIFEST,
    FileChecksum,
    Manifest,
    is_store,
    read_finished,
    record_finished,
    shard_name,
)
from interp.store.plain import to_plain
from interp.store.shard_plan import ShardPlan
from interp.store.summary import size_text

_LOCK = ".lock"
_SHARD_OVERHEAD, _SITE_OVERHEAD = 2560, 4096
"""About the bytes that a shard adds in headers and records, and a site in the manifest."""
_SAME_ACTIVATIONS = 1e-3


def check_store_folder(path: str | os.PathLike[str]) -> Path:
    """Refuse, before any long work, a place that holds something other than a store."""
    folder = Path(path).expanduser()
    if os.path.lexists(folder) and not folder.is_dir():
        raise InterpError(f"{path} is a file. A store is a folder; name one that is new or empty.")
    check_writable(folder / MANIFEST)
    held = [name for name in os.listdir(folder) if not name.startswith(".")] if folder.exists() else []
    if held and not is_store(folder):
        raise InterpError(
            f"{path} holds other files, such as {min(held)}, and no store's {MANIFEST}. Name a new or empty folder."
        )
    return folder


def write_store(
    folder: Path,
    model: Model,
    data: Any,
    rename: Mapping[str, str] | None,
    store_config: StoreConfig,
    spread: Callable[..., Any],
    announce: Callable[[str], Any],
) -> None:
    with _explained(folder), _locked(folder), tempfile.TemporaryFile(dir=folder, prefix=".") as scratch:
        old = Manifest.read(folder) if is_store(check_store_folder(folder)) else None
        if old is not None and (difference := _other_making(old, model, store_config)):
            raise _refusal(folder, difference)
        shard_plan = ShardPlan(model, data, rename, store_config, scratch)
        if old is not None and (difference := _other_contents(old, shard_plan, model)):
            raise _refusal(folder, difference)
        manifest = shard_plan.manifest() if old is None else old
        for draft in folder.glob(".*.part"):  # of a writer that was killed
            draft.unlink()
        files = {} if old is None else _intact(folder, old)
        shards = [shard for shard in range(len(shard_plan.shard_rows)) if shard_name(shard) not in files]
        if any(map(_has_function, model.edits)) and (
            difference := _other_values(folder, model, store_config, shard_plan, files)
        ):
            raise _refusal(folder, difference)
        announce(_check_room(folder, shard_plan, shards, INDEX in files))

        if old is None:
            manifest.write(folder)
        if INDEX not in files:
            replace_file(folder / INDEX, lambda draft: shard_plan.index.write(draft, shard_plan.shard_rows))
            files[INDEX] = record_finished(folder, INDEX)
        scratch.truncate(0)
        files |= _write_shards(folder, model, store_config, shard_plan, shards, spread) if shards else {}
        if files != manifest.files:
            replace(manifest, files={name: files[name] for name in manifest.file_names}).write(folder)
        (folder / JOURNAL).unlink(missing_ok=True)


def _write_shards(
    folder: Path,
    model: Model,
    store_config: StoreConfig,
    shard_plan: ShardPlan,
    shards: list[int],
    spread: Callable[..., Any],
) -> dict[str, FileChecksum]:
    """Workers only compute. All is written here, so they need not see the folder."""
    files, unit = {}, " tokens" if model.modality == "text" else " rows"
    with progress_bar(sum(shard_plan.shard_work[shard] for shard in shards), "capture", unit) as bar:
        compute = partial(store_config.shard, model, shard_plan.sites, advance=bar.update if spread is map else None)
        computed = iter(spread(compute, shard_plan.items(folder / INDEX, shards)))
        for shard in shards:
            replace_file(folder / shard_name(shard), partial(_save, next(computed)))
            files[shard_name(shard)] = record_finished(folder, shard_name(shard))
            bar.update(0 if spread is map else shard_plan.shard_work[shard])
    return files


def _save(tensors: dict[str, Any], path: Path) -> None:
    path.write_bytes(safetensors.torch.save(tensors))


def _intact(folder: Path, manifest: Manifest) -> dict[str, FileChecksum]:
    recorded, files = manifest.files | read_finished(folder), {}
    names = [name for name in manifest.file_names if name in recorded]
    with progress_bar(len(names), "checking", " files") as bar:
        for name in names:
            if damage := recorded[name].damage(folder / name):
                warn(f"{folder / name} {damage}, and is made again.")
            else:
                files[name] = recorded[name]
            bar.update()
    return files


def _check_room(folder: Path, shard_plan: ShardPlan, shards: list[int], has_index: bool) -> str:
    """A sentence on what is about to be written."""
    needed = sum(shard_plan.shard_bytes[shard] + _SHARD_OVERHEAD for shard in shards)
    needed += 0 if has_index else shard_plan.index.bytes + _SITE_OVERHEAD * len(shard_plan.sites)
    if needed > (free := shutil.disk_usage(folder).free):
        raise InterpError(
            f"{folder} needs about {size_text(needed)} more, but its disk has {size_text(free)} free. Make room, or "
            "keep less: fewer sites, chosen positions or a pooled vector, or the dtype bfloat16."
        )
    total = len(shard_plan.shard_rows)
    done = f" ({total - len(shards):,} finished already)" if len(shards) < total else ""
    rows, resuming = sum(shard_plan.shard_rows), "Resuming: " if done and shards else ""
    return (
        f"{resuming}{rows:,} rows in {counted(total, 'shard')}{done}: {size_text(needed)} to write, {size_text(free)} "
        "free."
    )


def _other_making(old: Manifest, model: Model, store_config: StoreConfig) -> str | None:
    if difference := Fingerprint.from_dict(old.fingerprint).difference(model):
        return f"another model, {old.model.get('name')}, or other weights ({difference.rstrip('.')})"
    for key in ("dtype", "bos", *["compute"] * (model.dtype in HALF)):
        if (then := {"compute": "native", **old.model}.get(key)) != (now := model.describe()[key]):
            return f"the model's {key} set to {then}, not {now}"
    for key, now in asdict(store_config).items():
        # Batches change only the rounding, and smaller ones are the remedy when memory runs out midway.
        if (then := old.settings.get(key)) != now and key != "batch_size":
            return f"other settings: {key}={then!r:.200}, not {now!r:.200}"
    if old.edits != to_plain(model.edits, brief=True):
        return "other edits active: " + (", ".join(f"{e.get('type')} at {e.get('site')}" for e in old.edits) or "none")
    return None


def _other_contents(old: Manifest, shard_plan: ShardPlan, model: Model) -> str | None:
    if (rows := sum(shard_plan.shard_rows)) != old.data["rows"]:
        return f"other data: {old.data['rows']:,} rows, not {rows:,}"
    if shard_plan.index.digest.hexdigest() != old.data["sha256"]:
        return "other data: as many rows, but not with the same contents in the same order"
    if shard_plan.shard_rows != old.shard_rows:
        return f"interp {old.versions.get('interp')}, which divides the rows into other shards"
    allowed = max(_SAME_ACTIVATIONS, tolerance(model.precision))
    for name, site in shard_plan.sites.items():
        then = old.sites[name].witness
        if math.dist(site.witness, then) > allowed * math.hypot(*then):
            return f"other weights, hooks or editing functions: the first row's '{name}' is not what it was"
    return None


def _has_function(edit: Edit) -> bool:
    return any(map(callable, vars(edit).values()))


def _other_values(
    folder: Path, model: Model, store_config: StoreConfig, shard_plan: ShardPlan, files: Mapping[str, Any]
) -> str | None:
    """A function cannot be recorded, so only computing the finished shards again shows that it is the same one."""
    shards = [shard for shard in range(len(shard_plan.shard_rows)) if shard_name(shard) in files and INDEX in files]
    allowed = max(_SAME_ACTIVATIONS, tolerance(model.precision))
    with progress_bar(len(shards), "comparing", " shards") as bar:
        for shard, items in zip(shards, shard_plan.items(folder / INDEX, shards) if shards else (), strict=True):
            stored = safetensors.torch.load_file(folder / shard_name(shard))
            for name, now in store_config.shard(model, shard_plan.sites, items, None).items():
                then, now = (one.reshape(len(one), -1).double() for one in (stored[name], now.cpu()))
                rounding = torch.finfo(stored[name].dtype).eps if stored[name].is_floating_point() else 0
                if ((now - then).norm(dim=1) > max(allowed, rounding) * then.norm(dim=1)).any():
                    return f"other editing functions: '{name}' in {shard_name(shard)} is not what it was"
            bar.update()
    return None


def _refusal(folder: Path, difference: str) -> InterpError:
    return InterpError(
        f"The store {folder} was made with {difference}. It was left as it is; name another folder, or delete it "
        "to start again."
    )


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system releases the lock when its holder ends, however it ends."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / _LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InterpError(
            f"Another capture is writing to {folder}, and was not disturbed. Wait for it, or name another folder. "
            "To use more processes, give one capture several workers."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            if is_new and os.listdir(folder) == [_LOCK]:  # refused before anything was written
                (folder / _LOCK).unlink()
                folder.rmdir()
        lock.release()


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO):
            raise
        raise InterpError(
            f"Cannot write to {folder}: {error.strerror or first_line(error)}. Every finished shard is kept; once "
            "that is put right, the same capture goes on from there."
        ) from error
