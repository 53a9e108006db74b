"""Converts Python values to JSON's, and reads typed records back. Models and functions become descriptions."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from functools import cache, partial
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np
import torch

from interp.engine import Activations, Model

_LARGEST_LISTED, _LONGEST_LISTED = 64, 20_000
"""In entries, and in characters."""

T = TypeVar("T")
_OMITTED = "left out of the JSON when it is None"
Omittable = Annotated[T | None, _OMITTED]
"""`curve: Omittable[Curve] = None` is a field of a record whose key is saved only when it has a value."""


def to_plain(value: Any, brief: bool = False) -> Any:
    """`value` as dicts, lists, strings, finite numbers and None. `brief` is for settings: it names the
    classes of records, and reduces large tensors and long lists to a size and a checksum."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, (list, tuple, range)):
        finite = {*map(type, value)} == {float} and math.isfinite(sum(value))
        items = list(value) if finite else [to_plain(item, brief) for item in value]
        return _abridged(items) if brief else items
    if isinstance(value, (set, frozenset)):
        return to_plain(sorted(value, key=str), brief)
    if isinstance(value, (torch.dtype, torch.device)):
        return str(value).removeprefix("torch.")
    if isinstance(value, dict):
        return {str(key): to_plain(item, brief) for key, item in value.items()}
    if isinstance(value, Model):
        return value.describe()
    if isinstance(value, Activations) and brief:
        return {"sites": list(value), "at": value.at, "token_ids": value.token_ids}
    if isinstance(value, Mapping):
        return to_plain(dict(value), brief)
    if not is_dataclass(value) and (hasattr(value, "columns") or hasattr(value, "column_names")):
        return _table(value, brief)
    if (
        isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim and not brief
    ):  # millions, of a large model
        cells, known = np.full(value.shape, None), np.isfinite(value)
        cells[known] = value[known]
        return cells.tolist()
    if hasattr(value, "tolist"):
        large = brief and math.prod(getattr(value, "shape", ())) > _LARGEST_LISTED
        if large and (isinstance(value, torch.Tensor) or (numbers := np.asarray(value)).dtype.kind in "biuf"):
            return _fingerprint(value if isinstance(value, torch.Tensor) else torch.tensor(numbers))
        return to_plain(value.tolist(), brief)
    if brief and callable(getattr(value, "describe", None)):
        return to_plain(value.describe(), brief)
    if is_dataclass(value) and not isinstance(value, type):
        record = {
            name: to_plain(held, brief)
            for name, omittable in _saved_fields(type(value))
            if (held := getattr(value, name)) is not None or not omittable
        }
        return {"type": type(value).__name__, **record} if brief else record
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"<{getattr(named, '__module__', None)}.{named.__qualname__}>"


@cache
def _saved_fields(record: type) -> list[tuple[str, bool]]:
    return [(field.name, _OMITTED in get_args(field.type)) for field in fields(record)]


def from_plain(kind: type[T], value: Any) -> T:
    """The inverse of `to_plain`, led by the annotations of `kind`: dataclasses and arrays are built again.

    JSON has no NaN, so null becomes NaN where a `float` is expected. Keys without a field are passed over, and a
    missing one raises a `KeyError` unless its field has a default.
    """
    return _reader(kind)(value)  # type: ignore[arg-type]


@cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    origin, inner = get_origin(kind) or kind, get_args(kind)
    if kind is float:
        return lambda value: math.nan if value is None else value
    if origin is np.ndarray:
        return partial(np.array, dtype=get_args(inner[1])[0])
    if origin in (list, Sequence) and inner:
        item = _reader(inner[0])
        return lambda values: [item(value) for value in values]
    if origin is dict and inner:
        item = _reader(inner[1])
        return lambda values: {key: item(value) for key, value in values.items()}
    if origin in (Union, UnionType):
        return partial(_read_union, [option for option in inner if option is not NoneType])
    if is_dataclass(origin):
        return partial(_read_record, kind)
    return lambda value: value


def _read_union(options: list[Any], value: Any) -> Any:
    """Of several records, the first that finds all its keys."""
    if value is None:
        return None
    for option in options[:-1]:
        with suppress(KeyError):
            return _reader(option)(value)
    return _reader(options[-1])(value)


def _read_record(kind: Any, value: Mapping[str, Any]) -> Any:
    return kind(**{name: read(value[name]) for name, read, needed in _field_readers(kind) if needed or name in value})


@cache
def _field_readers(kind: Any) -> list[tuple[str, Callable[[Any], Any], bool]]:
    """Each field's name, its reader, and whether it has no default. `kind` may be generic, as `Scores[Effect]` is."""
    record = get_origin(kind) or kind
    bound = dict(zip(getattr(record, "__parameters__", ()), get_args(kind), strict=False))
    hints = {name: bound.get(hint, hint) for name, hint in get_type_hints(record).items()}
    return [
        (field.name, _reader(hints[field.name]), field.default is MISSING and field.default_factory is MISSING)
        for field in fields(record)
    ]


def json_checksum(value: Any) -> str:
    """The SHA-256 of a plain value, whatever the order of its keys. Saved files hold it, so it must not change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _table(table: Any, brief: bool) -> Any:
    """A DataFrame as its rows. Any other table, which may be larger than memory, by its columns."""
    if hasattr(table, "itertuples"):
        return to_plain(table.to_dict("records"), brief)
    names = getattr(table, "column_names", None)
    return {"columns": [str(name) for name in (getattr(table, "columns", ()) if names is None else names)]}


def _abridged(items: list[Any]) -> Any:
    """A corpus among the settings does not belong in every file that is made with it."""
    if len(items) <= _LARGEST_LISTED or len(text := json.dumps(items, sort_keys=True)) <= _LONGEST_LISTED:
        return items
    return {"rows": len(items), "sha256": hashlib.sha256(text.encode()).hexdigest()}


def _fingerprint(tensor: torch.Tensor) -> dict[str, Any]:
    values = tensor.detach().cpu().double()
    checksum = hashlib.sha256(values.numpy().tobytes()).hexdigest()
    return {"shape": list(values.shape), "norm": to_plain(float(values.norm())), "sha256": checksum}
