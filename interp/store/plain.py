"""Python values as JSON's: numbers stay numbers, and models and functions become descriptions."""

import hashlib
import math
import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch

from interp.engine import Activations, Model

_LARGEST_LISTED = 64


def to_plain(value: Any, brief: bool = False) -> Any:
    """`value` as dicts, lists, strings, finite numbers and None. `brief` is for settings: it names the
    classes of records, and reduces large tensors to a shape and a checksum."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, (list, tuple, range)):
        return [to_plain(item, brief) for item in value]
    if isinstance(value, dict):
        return {str(key): to_plain(item, brief) for key, item in value.items()}
    if isinstance(value, Model):
        return value.describe()
    if isinstance(value, Activations) and brief:
        return {"sites": list(value), "at": value.at, "token_ids": value.token_ids}
    if isinstance(value, Mapping):
        return to_plain(dict(value), brief)
    if hasattr(value, "tolist"):
        large = brief and math.prod(getattr(value, "shape", ())) > _LARGEST_LISTED
        return _fingerprint(torch.as_tensor(value)) if large else to_plain(value.tolist(), brief)
    if brief and callable(getattr(value, "describe", None)):
        return to_plain(value.describe(), brief)
    if is_dataclass(value) and not isinstance(value, type):
        record = {field.name: to_plain(getattr(value, field.name), brief) for field in fields(value)}
        return {"type": type(value).__name__, **record} if brief else record
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"<{getattr(named, '__module__', None)}.{named.__qualname__}>"


def _fingerprint(tensor: torch.Tensor) -> dict[str, Any]:
    values = tensor.detach().cpu().double()
    checksum = hashlib.sha256(values.numpy().tobytes()).hexdigest()
    return {"shape": list(values.shape), "norm": to_plain(float(values.norm())), "sha256": checksum}
