"""`Artifact`: fitted tensors and data that are tied to their model and saved as a folder."""

import copy
import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from interp.analyzers.base.display import DRAWN_SUFFIXES, Displayable, Findings
from interp.analyzers.base.registry import find_analyzer, name_of
from interp.analyzers.base.result import Result
from interp.analyzers.base.settings import RECORDED, configure, defaults
from interp.engine import Edit, Fingerprint, Model
from interp.errors import InterpError, MissingError, suggest, warn
from interp.report import Block, Table
from interp.store import Store, to_plain
from interp.store.artifacts import check_artifact_folder, read_artifact, write_artifact
from interp.version import versions

WITHOUT_TEXTS = "Its examples quote the data, and are saved only with --keep-texts, or keep_texts=True."


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Artifact(Displayable[Findings]):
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

    texts: ClassVar[tuple[str, ...]] = ()
    """The keys of `data` and `tensors` that hold the user's texts. It must work and draw itself without them."""
    export_names: ClassVar[tuple[str, ...] | None] = None
    """The keys of `exports`, so that `interp fit` can check its folder before the work."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if callable(edits := vars(cls).get("edits")):
            cls.edits = _recording_override(edits)  # type: ignore[attr-defined]

    @cached_property
    def found(self) -> Findings:
        """Its `data` as the typed record that the class names, with the `metrics` as a field of that name."""
        return self._read_findings({**self.data, "metrics": self.metrics})

    @classmethod
    def of(
        cls,
        analyzer: Any,
        source: "Model | Store | Artifact | None",
        findings: Findings | None = None,
        /,
        *,
        sites: Sequence[str] | str | None = None,
        metrics: Mapping[str, Any] | None = None,
        tensors: Mapping[str, Any] | None = None,
        cautions: Sequence[str] = (),
        **data: Any,
    ) -> Self:
        """An artifact fitted on a model, on a store or an artifact that holds its activations, or on neither.

        It knows the model by `sites`, by default the last residual. The `findings`, a dataclass, and any further
        keywords are kept as JSON in `data`, but for their `metrics`.
        """
        data = {"metrics": to_plain(metrics or {}), **to_plain(findings or {}), **to_plain(data)}
        for caution in cautions:
            warn(caution)
        return cls(
            analyzer=name_of(analyzer),
            settings={key: to_plain(getattr(analyzer, key), brief=True) for key in defaults(analyzer)},
            **origin_of(source, sites),
            cautions=list(cautions),
            versions=versions(),
            metrics=data.pop("metrics"),
            data=data,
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

    @classmethod
    def given(cls, value: Any, setting: str, check_model: bool = True) -> Self:
        """The value of an analyzer's `setting` that is such an artifact, or its folder."""
        found = cls.open(value) if isinstance(value, str | os.PathLike) else value
        if not isinstance(found, cls):
            raise InterpError(f"`{setting}` is a {cls.__name__} or its folder, not a {type(found).__name__}.")
        return found if check_model else found.using(check_model=False)

    def using(self, **settings: Any) -> Self:
        """`artifact.using(check_model=False)` is a copy with these settings of use. The others stay as they are."""
        return configure(self, self.name, settings)

    def save(self, path: str | os.PathLike[str], *, keep_texts: bool = False) -> Path:
        """Write a folder, whole or not at all, in place of an earlier artifact of the same analyzer.

        The examples that it shows, which quote the data, are left out unless you ask to `keep_texts`.
        As with a result, a name that ends in .html gets its page instead, and .png, .pdf or .svg its first figure.
        """
        if Path(path).suffix.lower() in DRAWN_SUFFIXES:
            return self._save_drawing(path)
        kept = self if keep_texts else self.without_texts()
        return write_artifact(path, kept.to_dict(), kept.tensors, kept.exports())

    def without_texts(self) -> Self:
        """A copy that quotes none of the data that it was fitted on: what `save` writes."""
        return replace(
            self,
            data={key: value for key, value in self.data.items() if key not in self.texts},
            tensors={key: value for key, value in self.tensors.items() if key not in self.texts},
            settings=_without_token_ids(self.settings),
            fitted_under=_without_token_ids(self.fitted_under),
        )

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

    def describe(self) -> dict[str, Any]:
        """What a result records of it, which is the same with its texts and without."""
        bare = self.without_texts()
        digest = hashlib.sha256(json.dumps(bare.data, sort_keys=True).encode())
        for name, tensor in sorted(bare.tensors.items()):
            digest.update(name.encode() + tensor.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes())
        record = {"analyzer": self.analyzer, "settings": bare.settings, "model": self.model}
        return {**record, "sha256": digest.hexdigest(), **{key: getattr(self, key) for key in defaults(self)}}

    def findings(self) -> list[Block]:
        """The blocks that show it. By default, its metrics and the shapes of its tensors."""
        metrics = Result(self.analyzer, {}, {}, data=self.metrics).findings() if self.metrics else []
        shapes = [[name, str(list(tensor.shape))] for name, tensor in self.tensors.items()]
        return [*metrics, *([Table(["tensor", "shape"], shapes)] if shapes else [])]

    def view(self, paged: bool = False) -> list[Block]:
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
        return frame.view(paged)

    @property
    def _held(self) -> dict[str, Any]:
        return {**self.metrics, **self.data, **self.tensors}

    def keys(self) -> list[str]:
        """What `artifact[...]` takes."""
        return list(self._held)

    def __contains__(self, key: object) -> bool:
        return key in self._held

    def __getitem__(self, key: str) -> Any:
        held = self._held
        if key not in held:
            raise MissingError(f"This artifact has no {key!r}.{suggest(str(key), held)} It has: {', '.join(held)}.")
        return held[key]

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        return Fingerprint.from_dict(self.fingerprint or {})


class _Frame(Result):
    """An artifact's findings are framed as a result's are."""

    def findings(self) -> list[Block]:
        return self.data["blocks"]


def check_folder(folder: str | os.PathLike[str], analyzer: str = "", kind: type[Artifact] = Artifact) -> Path:
    """Refuse, before any long work, a place that this analyzer's artifact could not be saved in."""
    if (suffix := Path(folder).suffix.lower()) in DRAWN_SUFFIXES:
        raise InterpError(f"An artifact is a folder, and cannot end in {suffix}. For its page, there is --html.")
    return check_artifact_folder(folder, analyzer, kind.export_names or ())


def _without_token_ids(record: Any) -> Any:
    """An edit made from captured activations is recorded with the ids of their prompts."""
    if isinstance(record, list):
        return list(map(_without_token_ids, record))
    if isinstance(record, dict):
        return {key: _without_token_ids(value) for key, value in record.items() if key != "token_ids"}
    return record


def _recorded() -> list[str]:
    return [entry.name for entry in fields(Artifact) if entry.metadata == RECORDED and entry.name != "tensors"]


def known_by(site: str, source: Any) -> list[str]:
    """The `sites` for an artifact that edits one: what an edit does depends on the layers above its own, too."""
    return [site, *(["resid_post.-1"] if getattr(source, "n_layers", 0) else [])]


def origin_of(source: Model | Store | Artifact | None, sites: Sequence[str] | str | None) -> dict[str, Any]:
    """What an artifact records of a model."""
    if isinstance(source, Artifact):
        return {"model": source.model, "fingerprint": source.fingerprint, "fitted_under": source.fitted_under}
    if isinstance(source, Store):
        return {"model": source.model, "fingerprint": source.fingerprint, "fitted_under": source.edits}
    if source is None:
        return {"model": {"name": "no model"}, "fingerprint": None, "fitted_under": []}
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


def _recording_override(edits: Callable[..., Any]) -> Callable[..., Any]:
    """A result sees the edits and not their artifact, so under `check_model=False` each edit says so itself."""

    @wraps(edits)
    def recording(self: Artifact, model: Model) -> Any:
        return edits(self, model) if self.check_model else _marked(list(edits(self, model)))

    return recording


def _marked(edit: Any) -> Any:
    if isinstance(edit, list | tuple):
        return list(map(_marked, edit))
    if not isinstance(edit, Edit):
        return edit
    marked = copy.copy(edit)
    object.__setattr__(marked, "describe", partial(_unchecked_record, edit))  # which `to_plain` prefers to its fields
    return marked


def _unchecked_record(edit: Edit) -> dict[str, Any]:
    return {**to_plain(edit, brief=True), "check_model": False}
