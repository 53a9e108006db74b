"""Checkpoints that the user names: their file, and the table of numbers that a sweep fills in."""

import json
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from interp.engine import Fingerprint, Model
from interp.errors import InterpError
from interp.store.files import check_writable, write_whole
from interp.store.plain import json_checksum

CHECKPOINT_FORMAT = 1
_KIND = "interp checkpoint"
_SECONDS_BETWEEN_SAVES = 10.0


@dataclass(frozen=True)
class CheckpointFile:
    """A safetensors file whose metadata give its `kind`, its format and the run that it belongs to."""

    path: Path
    kind: str
    foreign: str = "not a checkpoint"
    """What a refusal calls a file of another kind."""

    def write(self, tensors: Mapping[str, Tensor], record: Mapping[str, str]) -> None:
        metadata = {"kind": self.kind, "format": str(CHECKPOINT_FORMAT), **record}
        write_whole(self.path, safetensors.torch.save({name: one.cpu() for name, one in tensors.items()}, metadata))

    def read(self, tensor: str) -> tuple[Tensor, dict[str, str]]:
        """One of its tensors, and its metadata. Any other file is refused, and left as it is."""
        try:
            with safe_open(str(self.path), "pt") as file:
                record, found = file.metadata() or {}, file.get_tensor(tensor).clone()
        except (SafetensorError, OSError):
            record = {}
        if record.get("kind") != self.kind:
            raise InterpError(
                f"{self.path} is damaged, or is {self.foreign}. It was left as it is; name another checkpoint, or "
                "delete it to start again."
            )
        if record.get("format") != str(CHECKPOINT_FORMAT):
            raise InterpError(
                f"{self.path} has checkpoint format {record.get('format')}, and this version of interp reads format "
                f"{CHECKPOINT_FORMAT}. Upgrade interp, or name another checkpoint."
            )
        return found, record

    def refusal(self, difference: str) -> InterpError:
        return InterpError(
            f"The checkpoint {self.path} belongs to another run: {difference}. It was left as it is; name another "
            "checkpoint, or delete it to start again."
        )


class Checkpoint:
    """`with Checkpoint(path, run, shape) as saved:` fill in `saved.table`, which is NaN where work remains.

    `run` describes the work, part by part; a file made for other work, or with another `model`, is refused and left
    alone. Without a path, nothing is kept.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        run: dict[str, Any],
        shape: tuple[int, ...],
        model: Model | None = None,
    ) -> None:
        self._file = None if path is None else CheckpointFile(check_writable(path), _KIND)
        self._run = {key: json_checksum(part) for key, part in run.items()}
        self._fingerprint = None if path is None or model is None else Fingerprint.of(model)
        self._saved_at = time.monotonic()
        self.table: NDArray[np.float64] = np.full(shape, np.nan)
        if self._file is not None and self._file.path.exists():
            self._resume(self._file)
        self._remaining = int(np.isnan(self.table).sum())

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        self._save()

    def tick(self) -> None:
        """Call after each piece of work; it saves every few seconds."""
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._save()

    def refusal(self, difference: str) -> InterpError:
        assert self._file is not None
        return self._file.refusal(difference)

    def _save(self) -> None:
        remaining = int(np.isnan(self.table).sum())
        if self._file is not None and remaining < self._remaining:
            model = {"fingerprint": json.dumps(self._fingerprint.to_dict())} if self._fingerprint else {}
            self._file.write({"table": torch.from_numpy(self.table)}, self._run | model)
        self._remaining, self._saved_at = remaining, time.monotonic()

    def _resume(self, file: CheckpointFile) -> None:
        table, recorded = file.read("table")
        differing = [key for key, digest in self._run.items() if recorded.get(key) != digest]
        if differing or table.shape != self.table.shape:
            raise self.refusal(f"it differs in its {' and '.join(differing) or 'size'}")
        then = Fingerprint.from_dict(json.loads(recorded["fingerprint"])) if "fingerprint" in recorded else None
        if then and self._fingerprint and (difference := then.difference(self._fingerprint)):
            raise self.refusal(f"the model or the metric has changed ({difference})")
        self.table = table.numpy()
