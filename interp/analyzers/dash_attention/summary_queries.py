"""Fitted summary queries, the model that they belong to, and their folder on disk."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors
import safetensors.torch
import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine import Model
from interp.errors import InterpError, first_line
from interp.store import to_plain, write_whole

FORMAT = 1
_KIND = "dash-attention summary queries"
_MANIFEST = "summary_queries.json"
_TENSORS = "summary_queries-{}.safetensors"
_FIXED_INPUT = [11, 29, 5, 47, 17, 2, 61, 37]
_SAME_MODEL = {True: 2e-3, False: 0.1}
"""The relative gap in keys that is allowed, by whether both models ran in at least float32."""


@dataclass(frozen=True, eq=False)
class SummaryQueries:
    """`fit_summary_queries` returns one. `queries.save("queries/")` keeps it, and `SummaryQueries.open` reads it."""

    vectors: dict[int, Float[Tensor, "kv_head d_head"]]
    """By layer."""
    chunk_size: int
    metrics: dict[str, Any]
    settings: dict[str, Any]
    model: dict[str, Any]
    fingerprint: Float[Tensor, "layer kv_head d_head"]
    """The model's keys for a fixed input, in the order of `vectors`."""

    def check(self, model: Model) -> None:
        """Refuse a model whose keys are not those that the vectors were fitted to."""
        fits = max(self.vectors) < model.n_layers and self.fingerprint.shape[1:] == (model.n_kv_heads, model.d_head)
        exact = {self.model.get("dtype"), model.describe()["dtype"]} <= {"float32", "float64"}
        if fits:
            gap = (fingerprint(model, list(self.vectors)) - self.fingerprint).norm() / self.fingerprint.norm()
            if gap <= _SAME_MODEL[exact]:
                return
        raise InterpError(
            f"These summary queries were fitted on {self.model.get('name')}, and {model.name} has other weights. "
            "Fit them again, or pass check_model=False."
        )

    def describe(self) -> dict[str, Any]:
        """What a result records of them."""
        vectors = to_plain(torch.stack(list(self.vectors.values())), brief=True)
        return {"vectors": vectors, "layers": list(self.vectors), "chunk_size": self.chunk_size, "model": self.model}

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """The tensors go first, under a name of their own, so an interrupted save leaves the old set whole."""
        folder = Path(folder).expanduser()
        data = safetensors.torch.save(
            {"vectors": torch.stack(list(self.vectors.values())), "fingerprint": self.fingerprint}
        )
        checksum = hashlib.sha256(data).hexdigest()
        written = write_whole(folder / _TENSORS.format(checksum[:12]), data)
        record = {name: getattr(self, name) for name in ("chunk_size", "metrics", "settings", "model")}
        manifest = {"format": FORMAT, "kind": _KIND, "sha256": checksum, "layers": list(self.vectors), **record}
        write_whole(folder / _MANIFEST, json.dumps(to_plain(manifest), indent=1) + "\n")
        for outdated in set(folder.glob(_TENSORS.format("[0-9a-f]" * 12))) - {written}:
            outdated.unlink()
        return folder

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Self:
        path = Path(folder).expanduser()
        try:
            manifest = json.loads((path / _MANIFEST).read_bytes())
            if manifest["format"] != FORMAT:
                raise InterpError(
                    f"{folder} has format {manifest['format']!r}, and this version of interp reads format {FORMAT}. "
                    "Upgrade interp."
                )
            data = (path / _TENSORS.format(manifest["sha256"][:12])).read_bytes()
            if hashlib.sha256(data).hexdigest() != manifest["sha256"]:
                raise ValueError("the tensors do not match their checksum")
            tensors = safetensors.torch.load(data)
            vectors = dict(zip(map(int, manifest["layers"]), tensors["vectors"], strict=True))
            metrics, settings, model = (dict(manifest[name]) for name in ("metrics", "settings", "model"))
            return cls(vectors, int(manifest["chunk_size"]), metrics, settings, model, tensors["fingerprint"])
        except OSError as error:
            raise InterpError(
                f"Cannot read {error.filename}: {error.strerror}. Give the folder that `SummaryQueries.save` wrote."
            ) from None
        except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            cause = f"{_MANIFEST} lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise InterpError(f"The summary queries in {folder} are damaged: {cause}.") from None

    def __repr__(self) -> str:
        return f"SummaryQueries({self.model.get('name')!r}, {len(self.vectors)} layers, chunk_size={self.chunk_size})"


def fingerprint(model: Model, layers: list[int]) -> Float[Tensor, "layer kv_head d_head"]:
    sites, ids = [f"k.{layer}" for layer in layers], [token % (model.vocabulary.size or 64) for token in _FIXED_INPUT]
    with model.wiring.suspended():
        keys = model.capture(ids, sites, at=-1)
    return torch.stack([keys[site][0].float().cpu() for site in sites])
