"""The files with which serving code steers without interp: plain torch, and a control vector for llama.cpp."""

import json
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from interp.analyzers.fitting.steer import Offset, Steer
from interp.engine import Model
from interp.errors import InterpError

EXPORT_FORMAT = 1
EXPORT_NAMES = ("export/steer.json", "export/weights.safetensors", "export/test-vectors.safetensors", "export/steer.py")
GGUF_NAME = "export/control-vector.gguf"
_CODE = Path(__file__).with_name("plain_torch.py")
_TEST_POSITIONS = 16


def export_files(steer: Steer, module: str, sample: Tensor | None, model: Mapping[str, Any]) -> dict[str, bytes]:
    """`sample` holds states `[position, d]`, from which interp's own edit makes the test vectors. By default they
    are random, so that the export holds nothing of the user's texts. Of a sweep, the first strength is exported."""
    steer = steer.at_strength(strength := steer.strength[0] if isinstance(steer.strength, tuple) else steer.strength)
    sample = random_states(steer) if sample is None else sample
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
    files = dict(zip(EXPORT_NAMES, contents, strict=True))
    kind, _, layer = str(steer.site).partition(".")
    if steer.formula in ("add", "shift") and kind == "resid_post" and layer.isdecimal() and int(layer) > 0:
        files[GGUF_NAME] = _control_vector(int(layer), strength * weights["vector"], model)
    return files


def random_states(steer: Steer) -> Tensor:
    return torch.randn(_TEST_POSITIONS, steer.width, generator=torch.Generator().manual_seed(0))


def export_offset(steer: Offset, module: str | None, model: Mapping[str, Any]) -> dict[str, bytes]:
    """Nothing where the site is no module's output, or has heads."""
    return export_files(steer, module, None, model) if module and steer.vector.ndim == 1 else {}


def module_of(model: Model, site: str) -> str | None:
    """The path of the module whose output a site is, if there is one."""
    try:
        return model.module_path(site)
    except InterpError:
        return None


def _control_vector(layer: int, vector: Tensor, model: Mapping[str, Any]) -> bytes:
    """llama.cpp adds `direction.N` to the output of block N, counted from 0, and has none for block 0."""
    import gguf

    with TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "vector.gguf"), "controlvector")
        writer.add_string("controlvector.model_hint", str(model.get("family") or "unknown"))
        writer.add_uint32("controlvector.layer_count", 1)
        writer.add_tensor(f"direction.{layer}", vector.float().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()
