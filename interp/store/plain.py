"""Python values as JSON's: numbers stay numbers, and models and functions become descriptions."""

import hashlib
import json
import math
import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

from interp.engine import Activations, Model

_LARGEST_LISTED, _LONGEST_LISTED = 64, 20_000
"""In entries, and in characters."""


def to_plain(value: Any, brief: bool = False) -> Any:
    """`value` as dicts, lists, strings, finite numbers and None. `brief` is for settings: it names the
    classes of records, and reduces large tensors and long lists to a size and a checksum."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, (list, tuple, range)):
        items = [to_plain(item, brief) for item in value]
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
    if hasattr(value, "columns") or hasattr(value, "column_names"):
        return _table(value, brief)
    if hasattr(value, "tolist"):
        large = brief and math.prod(getattr(value, "shape", ())) > _LARGEST_LISTED
        if large and (isinstance(value, torch.Tensor) or (numbers := np.asarray(value)).dtype.kind in "biuf"):
            return _fingerprint(value if isinstance(value, torch.Tensor) else torch.tensor(numbers))
        return to_plain(value.tolist(), brief)
    if brief and callable(getattr(value, "describe", None)):
        return to_plain(value.describe(), brief)
    if is_dataclass(value) and not isinstance(value, type):
        record = {field.name: to_plain(getattr(value, field.name), brief) for field in fields(value)}
        return {"type": type(value).__name__, **record} if brief else record
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"<{getattr(named, '__module__', None)}.{named.__qualname__}>"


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
