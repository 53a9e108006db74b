"""A table of numbers that is filled in over a long run, and picked up again after an interruption."""

import hashlib
import json
import os
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from interp.engine import Fingerprint, Model
from interp.errors import InterpError
from interp.store.files import check_writable, write_whole

CHECKPOINT_FORMAT = 1
_KIND = "interp checkpoint"
_SECONDS_BETWEEN_SAVES = 10.0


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
        self._path = None if path is None else check_writable(path)
        self._run = {
            key: hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest() for key, part in run.items()
        }
        self._fingerprint = None if path is None or model is None else Fingerprint.of(model)
        self._saved_at = time.monotonic()
        self.table: NDArray[np.float64] = np.full(shape, np.nan)
        if self._path is not None and self._path.exists():
            self._resume()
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
        return InterpError(
            f"The checkpoint {self._path} belongs to another run: {difference}. It was left as it is; "
            "name another file, or delete it to start again."
        )

    def _save(self) -> None:
        remaining = int(np.isnan(self.table).sum())
        if self._path is not None and remaining < self._remaining:
            metadata = {"kind": _KIND, "format": str(CHECKPOINT_FORMAT), **self._run}
            metadata |= {"fingerprint": json.dumps(self._fingerprint.to_dict())} if self._fingerprint else {}
            write_whole(self._path, save({"table": self.table}, metadata))
        self._remaining, self._saved_at = remaining, time.monotonic()

    def _resume(self) -> None:
        try:
            with safe_open(str(self._path), "np") as file:
                recorded, table = file.metadata() or {}, file.get_tensor("table")
        except (SafetensorError, OSError):
            recorded = {}
        if recorded.get("kind") != _KIND:
            raise InterpError(f"{self._path} exists and is not a checkpoint; name another file.")
        if recorded.get("format") != str(CHECKPOINT_FORMAT):
            raise InterpError(f"{self._path} has checkpoint format {recorded.get('format')}, not {CHECKPOINT_FORMAT}.")
        differing = [key for key, digest in self._run.items() if recorded.get(key) != digest]
        if differing or table.shape != self.table.shape:
            raise self.refusal(f"it differs in its {' and '.join(differing) or 'size'}")
        then = Fingerprint.from_dict(json.loads(recorded["fingerprint"])) if "fingerprint" in recorded else None
        if then and self._fingerprint and (difference := then.difference(self._fingerprint)):
            raise self.refusal(f"the model or the metric has changed ({difference})")
        self.table = table.copy()
