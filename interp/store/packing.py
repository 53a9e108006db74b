"""A Python value as safetensors bytes and back, exactly, and without pickle."""

import json
import math
import sys
from dataclasses import fields, is_dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

_SCALARS = frozenset({type(None), bool, int, float, str})


class PackingError(Exception):
    """The value could not come back exactly as it is, or is too large."""


def pack(value: Any, most_bytes: float = math.inf) -> bytes:
    """For numbers, text, paths, ranges, tensors and arrays, and for lists, tuples, dicts and dataclasses of them."""
    tensors: list[Tensor] = []
    try:
        outline = json.dumps(_outline(value, tensors)).encode()
        if sum(tensor.nbytes for tensor in tensors) > most_bytes:
            raise PackingError("too large")
        copies = {
            str(index): tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for index, tensor in enumerate(tensors)
        }
        return safetensors.torch.save(copies | {"outline": as_tensor(outline)})
    except (TypeError, ValueError, KeyError, RuntimeError) as error:  # such as an array of objects, or a cycle
        raise PackingError(str(error)) from error


def unpack(packed: bytes) -> Any:
    """No code is imported or run: a dataclass must be of a module that is loaded already, and only gets its fields."""
    tensors = safetensors.torch.load(packed)
    return _filled(json.loads(tensors["outline"].numpy().tobytes()), tensors)


def as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _outline(value: Any, tensors: list[Tensor]) -> Any:
    """JSON in which an object names a type. Tensors are left in `tensors`."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is list:
        return value if _SCALARS.issuperset(map(type, value)) else [_outline(item, tensors) for item in value]
    if kind is tuple:
        return {"tuple": _outline(list(value), tensors)}
    if kind is dict:
        return {"dict": _outline([list(value), list(value.values())], tensors)}
    if kind in (range, slice):
        return {kind.__name__: _outline([value.start, value.stop, value.step], tensors)}
    if isinstance(value, Path):
        return {"path": str(value)}
    if kind is np.ndarray or isinstance(value, np.generic):
        array = torch.from_numpy(np.array(value))
        return {"array" if kind is np.ndarray else "number": [_outline(array, tensors)]}
    if kind is Tensor and not value.requires_grad:
        tensors.append(value)
        # The order in memory decides the order of a later sum, and so its rounding.
        return {"tensor": [len(tensors) - 1, torch.empty_like(value, device="meta").stride(), str(value.device)]}
    if is_dataclass(kind) and _find_class(kind.__module__, kind.__qualname__) is kind:
        held = {field.name: getattr(value, field.name) for field in fields(kind)}
        others = getattr(value, "__dict__", {}).keys() - held.keys()
        if all(isinstance(getattr(kind, name, None), cached_property) for name in others):
            return {"dataclass": [kind.__module__, kind.__qualname__, _outline(held, tensors)]}
    raise PackingError(f"a {kind.__name__} cannot be packed")


def _filled(outline: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(outline, list):
        return [item if type(item) in _SCALARS else _filled(item, tensors) for item in outline]
    if not isinstance(outline, dict):
        return outline
    ((tag, inner),) = outline.items()
    match tag, _filled(inner, tensors):
        case "tuple", items:
            return tuple(items)
        case "dict", [keys, values]:
            return dict(zip(keys, values, strict=True))
        case "range", ends:
            return range(*ends)
        case "slice", ends:
            return slice(*ends)
        case "path", name:
            return Path(name)
        case "array", [tensor]:
            return tensor.numpy()
        case "number", [tensor]:
            return tensor.numpy()[()]
        case "tensor", [index, stride, device]:
            saved = tensors[str(index)]
            return torch.empty_strided(saved.shape, stride, dtype=saved.dtype, device=device).copy_(saved)
        case "dataclass", [module, name, held] if is_dataclass(kind := _find_class(module, name)):
            value = object.__new__(kind)  # type: ignore[arg-type]
            for field in fields(kind):
                object.__setattr__(value, field.name, held[field.name])
            return value
    raise PackingError(f"this {tag} cannot be unpacked")


def _find_class(module: str, name: str) -> Any:
    return reduce(
        lambda owner, part: getattr(owner, "__dict__", {}).get(part), name.split("."), sys.modules.get(module)
    )
