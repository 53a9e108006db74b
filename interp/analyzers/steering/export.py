"""The files with which serving code steers without interp."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from interp.analyzers.steering.steer import Steer
from interp.engine import Model

EXPORT_FORMAT = 1
EXPORT_NAMES = ("export/steer.json", "export/weights.safetensors", "export/test-vectors.safetensors", "export/steer.py")
_CODE = Path(__file__).with_name("plain_torch.py")


def module_paths(model: Model, names: Sequence[str]) -> dict[str, str]:
    """For each site, under its usual name, the path of the module whose output it is."""
    return {str(site): model.module_path(site.name) for site in model.resolve(names)}


def export_files(steer: Steer, module: str, sample: Tensor, model: Mapping[str, Any]) -> dict[str, bytes]:
    """`sample` holds states `[position, d]`, from which interp's own edit makes the test vectors."""
    shared = {field.name for field in fields(Steer)}
    own = {field.name: getattr(steer, field.name) for field in fields(steer) if field.name not in shared}
    weights = {name: value.contiguous().clone() for name, value in own.items() if isinstance(value, Tensor)}
    description = {
        "format": EXPORT_FORMAT,
        "formula": steer.formula,
        "module": module,
        "model": {key: model.get(key) for key in ("name", "revision", "bos")},
        "strength": steer.strength,
        "settings": {name: value for name, value in own.items() if name not in weights},
    }
    hidden = sample[None].float()
    vectors = {"hidden": hidden, "positions": torch.arange(len(sample))[None], "expected": steer.apply(hidden).clone()}
    contents = [
        (json.dumps(description, indent=2) + "\n").encode(),
        safetensors.torch.save(weights),
        safetensors.torch.save(vectors),
        _CODE.read_bytes(),
    ]
    return dict(zip(EXPORT_NAMES, contents, strict=True))
