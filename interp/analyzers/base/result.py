"""`Result`: an analyzer's findings as plain data, with the settings, model and prompts that gave them."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from interp.analyzers.base.display import DRAWN_SUFFIXES, Displayable, Findings
from interp.analyzers.base.registry import find_result_type, name_of
from interp.analyzers.base.settings import defaults
from interp.engine import Model, Prompt, Tokenized
from interp.errors import InterpError, MissingError, suggest, warn
from interp.report import Block, Fold, Heading, Note, Table, arranged
from interp.store import results_json, safe_csv, to_plain
from interp.store.outputs import write_output
from interp.store.plain import json_checksum
from interp.version import versions

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, repr=False)
class Result(Displayable[Findings]):
    """`result` draws itself in Jupyter; `result["circuits"]` reads a finding; `result.save("out.json")` keeps it.

    A subclass adds no fields. It names the dataclass of its findings, as in `class LensResult(Result[LensFindings])`,
    and reads them from `found`. It overrides `findings` to draw them, and `records` to tabulate them.
    """

    analyzer: str
    settings: dict[str, Any]
    model: dict[str, Any]
    prompts: list[dict[str, Any]] = field(default_factory=list)
    """Each prompt as it was given, with the `token_ids` fed and their `tokens`."""
    edits: list[dict[str, Any]] = field(default_factory=list)
    """The edits that were active."""
    cautions: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    """The findings, as they are saved."""

    @cached_property
    def found(self) -> Findings:
        """The findings as a typed record, with arrays and estimates in place of lists and dicts."""
        return self._read_findings(self.data)

    @classmethod
    def of(
        cls,
        analyzer: Any,
        model: Model,
        prompts: Sequence[Prompt] | Sequence[Tokenized],
        findings: Findings | None = None,
        /,
        *,
        cautions: Sequence[str] = (),
        **data: Any,
    ) -> Self:
        """A result with its provenance. The findings are a dataclass, or keywords; they become lists and dicts."""
        data = {**to_plain(findings or {}), **to_plain(data)}
        if taken := data.keys() & {*_provenance(), "data"}:
            raise InterpError(f"A finding cannot be called {min(taken)!r}: every result has a field of that name.")
        for caution in cautions:
            warn(caution)
        return cls(
            analyzer=name_of(analyzer),
            settings={key: to_plain(getattr(analyzer, key), brief=True) for key in defaults(analyzer)},
            model=model.describe(),
            prompts=_described(model, prompts),
            edits=to_plain(model.edits, brief=True),
            cautions=[*model.noise_cautions(prompts), *cautions],
            versions=versions(),
            data=data,
        )

    @staticmethod
    def from_dict(saved: Mapping[str, Any]) -> "Result":
        """The inverse of `to_dict`. Where the analyzer is not installed, a plain `Result` holds the data."""
        if missing := [key for key in ("analyzer", "settings", "model") if key not in saved]:
            raise InterpError(f"This is not a whole result: it has no {missing[0]!r}.")
        kind = find_result_type(saved["analyzer"]) or Result
        provenance = {key: saved[key] for key in _provenance() if key in saved}
        return kind(**provenance, data={key: value for key, value in saved.items() if key not in provenance})

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._flat())

    def to_frame(self) -> "pandas.DataFrame":
        """Its main findings as a table: a row for each patch, edge, component or prompt, as the analyzer has them."""
        import pandas

        return pandas.DataFrame(self.records())

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write JSON that `interp.open` reads back or, by the name's ending, its page, table or first figure."""
        suffix = Path(path).suffix.lower()
        if suffix in DRAWN_SUFFIXES:
            return self._save_drawing(path)
        if suffix not in ("", ".json", ".csv"):
            raise InterpError(f"A result is saved as .json, .html, .csv, .png, .pdf or .svg, not {suffix}.")
        return write_output(path, safe_csv(self.records()) if suffix == ".csv" else results_json([self._flat()]))

    def describe(self) -> dict[str, Any]:
        """What another result records when this one is among its settings."""
        digest = json_checksum([self.prompts, self.data])
        return {"analyzer": self.analyzer, "settings": self.settings, "model": self.model, "sha256": digest}

    def records(self) -> list[dict[str, Any]]:
        """The rows of `to_frame`: by default one for each prompt if every finding is such a list, or else one."""
        if self.data and all(isinstance(v, list) and len(v) == len(self.prompts) for v in self.data.values()):
            return [{"prompt": i, **{k: v[i] for k, v in self.data.items()}} for i in range(len(self.prompts))]
        return [dict(self.data)]

    def findings(self) -> list[Block]:
        """The blocks that show the data. By default, the first of its `records`."""
        records = self.records()
        columns = list(records[0]) if records else []
        rows = [[_brief(record.get(column)) for column in columns] for record in records[:30]]
        return [Table(columns, rows, caption=f"The first 30 of {len(records)} rows." if len(records) > 30 else "")]

    def view(self, paged: bool = False) -> list[Block]:
        """The findings, between a heading and the record of how they were made. A page folds their details away."""
        revision = str(self.model.get("revision") or "")[:7]
        dtype = self.model.get("dtype")
        widened = "computed in float32" if self.model.get("compute") == "float32" != dtype else None
        source = ", ".join(filter(None, [str(self.model.get("name")), revision, dtype, widened]))
        edits = "; ".join(f"{edit.get('type')} at {edit.get('site')}" for edit in self.edits)
        provenance = [
            [f"{group}.{key}", _brief(value)]
            for group in ("settings", "model", "versions")
            for key, value in getattr(self, group).items()
        ]
        blocks: list[Block] = [
            Heading(self.analyzer, source),
            *(Note(caution, caution=True) for caution in self.cautions),
            *([Note(f"With edits active: {edits}.")] if edits else []),
        ]
        record = Fold("Settings and provenance", [Table(["name", "value"], provenance)])
        return [*arranged(self.analyzer, blocks, self.findings(), paged), record]

    def tokens(self, prompt: int) -> list[str]:
        """The tokens of one of its prompts."""
        return self.prompts[prompt]["tokens"]

    def keys(self) -> list[str]:
        """What `result[...]` takes."""
        return list(self._flat())

    def __contains__(self, key: object) -> bool:
        return key in self._flat()

    def __getitem__(self, key: str) -> Any:
        if key not in (flat := self._flat()):
            raise MissingError(f"This result has no {key!r}.{suggest(str(key), flat)} It has: {', '.join(flat)}.")
        return flat[key]

    def _flat(self) -> dict[str, Any]:
        return {**{key: getattr(self, key) for key in _provenance()}, **self.data}


def _provenance() -> list[str]:
    return [entry.name for entry in fields(Result) if entry.name != "data"]


def _described(model: Model, prompts: Sequence[Any]) -> list[dict[str, Any]]:
    """Images, sounds and tensors are recorded by path, or by shape and checksum."""
    if model.modality != "text":
        given = [{key: _as_array(value) for key, value in vars(prompt).items()} for prompt in prompts]
        return [_filled(to_plain(prompt, brief=True)) for prompt in given]
    return [
        {**_filled(to_plain(one.prompt)), "token_ids": list(one.ids), "tokens": model.vocabulary.tokens(one.ids)}
        for one in (model.tokenize(list(prompts)) if prompts else [])
    ]


def _as_array(value: Any) -> Any:
    return np.array(value) if hasattr(value, "getbands") else value


def _filled(prompt: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in prompt.items() if value not in (None, {})}


def _brief(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 200 else f"{text[:199]}…"
