"""What fitting returns: tensors and plain data that know their model, draw themselves, and are saved as a folder."""

import copy
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from interp.analyzers.registry import find_analyzer, name_of
from interp.analyzers.result import Result
from interp.analyzers.settings import RECORDED, defaults
from interp.engine import Fingerprint, Model
from interp.errors import InterpError, MissingError, suggest, warn
from interp.report import Block, Table, html_fragment, html_page, plain_text
from interp.store import Store, is_store, to_plain
from interp.store.artifacts import check_artifact_folder, read_artifact, write_artifact
from interp.version import versions


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Artifact:
    """`artifact.metrics` says how well it did; `artifact.save("probe/")` keeps it, and `interp.open` reads it back.

    A subclass overrides `findings` to draw itself. With `run(model, prompts)` it is an analyzer, and with
    `edits(model)` an edit; both begin with `self.check(model)`. Fields that a subclass adds, with defaults, are
    settings of its use, as `check_model` is: `interp.trace` sets and records them, and they are not saved.
    """

    analyzer: str = field(metadata=RECORDED)
    settings: dict[str, Any] = field(metadata=RECORDED)
    """Those that it was fitted with."""
    model: dict[str, Any] = field(metadata=RECORDED)
    fingerprint: dict[str, Any] | None = field(default=None, metadata=RECORDED)
    fitted_under: list[dict[str, Any]] = field(default_factory=list, metadata=RECORDED)
    """The edits that were active."""
    cautions: list[str] = field(default_factory=list, metadata=RECORDED)
    versions: dict[str, str] = field(default_factory=dict, metadata=RECORDED)
    metrics: dict[str, Any] = field(default_factory=dict, metadata=RECORDED)
    data: dict[str, Any] = field(default_factory=dict, metadata=RECORDED)
    tensors: dict[str, Tensor] = field(default_factory=dict, metadata=RECORDED)
    check_model: bool = True
    """Whether to refuse a model other than the one that it was fitted on."""

    @classmethod
    def of(
        cls,
        analyzer: Any,
        source: Model | Store | None,
        /,
        *,
        sites: Sequence[str] | str | None = None,
        metrics: Mapping[str, Any] | None = None,
        tensors: Mapping[str, Any] | None = None,
        cautions: Sequence[str] = (),
        **data: Any,
    ) -> Self:
        """An artifact fitted on a model, on a store of its activations, or on neither.

        It knows the model by `sites`, by default the last residual. Further keywords are kept as JSON, in `data`.
        """
        for caution in cautions:
            warn(caution)
        return cls(
            analyzer=name_of(analyzer),
            settings={key: to_plain(getattr(analyzer, key), brief=True) for key in defaults(analyzer)},
            **_origin(source, sites),
            cautions=list(cautions),
            versions=versions(),
            metrics=to_plain(metrics or {}),
            data=to_plain(data),
            tensors={name: _as_tensor(name, value) for name, value in (tensors or {}).items()},
        )

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Like `interp.open`, but refuses an artifact of another class. Where the analyzer is not installed, a plain
        `Artifact` holds the data."""
        record, tensors = read_artifact(path)
        kind: Any
        try:
            kind = getattr(find_analyzer(record["analyzer"]), "artifact_type", Artifact)
        except InterpError:
            kind = Artifact
        if not issubclass(kind, cls):
            if kind is not Artifact or getattr(cls, "__module__", "").startswith("interp."):
                raise InterpError(f"{path} was fitted by {record['analyzer']!r}, and is not a {cls.__name__}.")
            kind = cls  # the user's own class, whose analyzer has no registered name
        return kind(**{key: record[key] for key in _recorded() if key in record}, tensors=tensors)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a folder, whole or not at all. An artifact that is there already is replaced."""
        return write_artifact(check_folder(folder), self.to_dict(), self.tensors, self.exports())

    def exports(self) -> dict[str, bytes]:
        """More files for its folder, by relative path, for programs other than interp. They are never read back."""
        return {}

    def check(self, source: Model | Store) -> None:
        """Refuse a model, or a store of activations, other than that which it was fitted on."""
        if not self.check_model or self.fingerprint is None:
            return
        stored = isinstance(source, Store)
        other = Fingerprint.from_dict(source.fingerprint) if isinstance(source, Store) else source
        theirs = source.model if isinstance(source, Store) else source.describe()
        name = f"{theirs.get('name')}{', which made this store,' if stored else ''}"
        if difference := self._fingerprint.difference(other):
            raise InterpError(
                f"This {self.analyzer} artifact was fitted on {self.model.get('name')}, and {name} is another model: "
                f"{difference.rstrip('.')}. Fit it again, or set check_model=False."
            )
        if {self.model.get("adds_bos"), theirs.get("adds_bos")} == {True, False}:
            fitted, given = ("with", "none") if self.model["adds_bos"] else ("without", "one")
            raise InterpError(
                f"This {self.analyzer} artifact was fitted {fitted} a BOS before each text, and {name} adds {given}. "
                f"Load it with bos={self.model['adds_bos']} ({'--bos' if self.model['adds_bos'] else '--no-bos'}), "
                "or set check_model=False."
            )

    @property
    def name(self) -> str:
        return self.analyzer

    def to_dict(self) -> dict[str, Any]:
        """All but the tensors."""
        return copy.deepcopy({key: getattr(self, key) for key in _recorded()})

    def to_html(self) -> str:
        """One self-contained page."""
        return html_page(f"{self.analyzer} on {self.model.get('name')}", self.view())

    def describe(self) -> dict[str, Any]:
        """What a result records of it."""
        digest = hashlib.sha256(json.dumps(self.data, sort_keys=True).encode())
        for name, tensor in sorted(self.tensors.items()):
            digest.update(name.encode() + tensor.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes())
        record = {"analyzer": self.analyzer, "settings": self.settings, "model": self.model}
        return {**record, "sha256": digest.hexdigest(), **{key: getattr(self, key) for key in defaults(self)}}

    def findings(self) -> list[Block]:
        """The blocks that show it. By default, its metrics and the shapes of its tensors."""
        metrics = Result(self.analyzer, {}, {}, data=self.metrics).findings() if self.metrics else []
        shapes = [[name, str(list(tensor.shape))] for name, tensor in self.tensors.items()]
        return [*metrics, *([Table(["tensor", "shape"], shapes)] if shapes else [])]

    def view(self) -> list[Block]:
        """The findings, between a heading and the record of how it was made."""
        frame = _Frame(
            self.analyzer,
            self.settings,
            self.model,
            edits=self.fitted_under,
            cautions=self.cautions,
            versions=self.versions,
            data={"blocks": self.findings()},
        )
        return frame.view()

    def __getitem__(self, key: str) -> Any:
        held = {**self.metrics, **self.data, **self.tensors}
        if key not in held:
            raise MissingError(f"This artifact has no {key!r}.{suggest(str(key), held)} It has: {', '.join(held)}.")
        return held[key]

    def __repr__(self) -> str:
        return plain_text(self.view())

    def _repr_html_(self) -> str:
        return html_fragment(self.view())

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return Fingerprint.from_dict(self.fingerprint or {})


class _Frame(Result):
    """An artifact's findings are framed as a result's are."""

    def findings(self) -> list[Block]:
        return self.data["blocks"]


def check_folder(folder: str | os.PathLike[str]) -> Path:
    """Refuse, before any long work, a place that an artifact could not be saved in."""
    if is_store(folder):
        raise InterpError(f"{folder} holds a store of activations. Save the artifact in a folder of its own.")
    return check_artifact_folder(folder)


def _recorded() -> list[str]:
    return [entry.name for entry in fields(Artifact) if entry.metadata == RECORDED and entry.name != "tensors"]


def _origin(source: Model | Store | None, sites: Sequence[str] | str | None) -> dict[str, Any]:
    if isinstance(source, Store):
        return {"model": source.model, "fingerprint": source.fingerprint, "fitted_under": source.edits}
    if source is None:
        return {"model": {"name": "no model"}}
    return {
        "model": source.describe(),
        "fingerprint": Fingerprint.of(source, [sites] if isinstance(sites, str) else list(sites or ())).to_dict(),
        "fitted_under": to_plain(source.edits, brief=True),
    }


def _as_tensor(name: str, value: Any) -> Tensor:
    try:
        return torch.as_tensor(value).detach().cpu().clone()
    except (TypeError, ValueError, RuntimeError):
        raise InterpError(f"The artifact's tensor {name!r} is a {type(value).__name__}, not numbers.") from None
