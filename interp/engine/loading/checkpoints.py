"""Loads a checkpoint, or a PEFT adapter on its base, as the class that it was saved from."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from interp.engine.runtime.passes import find_device
from interp.errors import InterpError

HUB_ARGUMENTS = ("token", "cache_dir", "local_files_only")
_WITHOUT_OWN_HEAD = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION")
"""The PEFT tasks whose adapters go on the base model's own class."""

Home = tuple[str, dict[str, Any]]
"""A name or folder that may hold a model's tokenizer, and the arguments that find it there."""


def from_pretrained(
    name: str, dtype: str | torch.dtype | None, device: Any, revision: Any, trust: bool, arguments: dict[str, Any]
) -> tuple[nn.Module, list[Home]]:
    """The module, and the places to look for its tokenizer, nearest first."""
    import transformers

    if device is not None and "device_map" in arguments:
        raise InterpError("Give either `device` or `device_map`, not both.")
    target = find_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    on_cpu = target.type == "cpu" or arguments.get("device_map") == "cpu"
    hub = {key: arguments[key] for key in HUB_ARGUMENTS if key in arguments}
    root = {"revision": revision or "main"}
    within = root | {key: arguments[key] for key in ("subfolder", "gguf_file") if key in arguments}
    homes = [(name, within)] if within == root else [(name, within), (name, root)]
    if base := _adapters_base(name, hub | within):
        homes.append((base, {}))
        name, arguments = base, {key: value for key, value in arguments.items() if key != "subfolder"}
    located = {} if base else within
    config = arguments.get("config")
    if config is None or isinstance(config, str):
        config = transformers.AutoConfig.from_pretrained(config or name, trust_remote_code=trust, **hub, **located)

    loader, is_own_class = _loader(config, trust)
    trusting = {} if issubclass(loader, nn.Module) else {"trust_remote_code": trust}
    placement = {} if target.type == "cpu" else {"device_map": target}
    module, report = loader.from_pretrained(
        name,
        dtype=dtype or (torch.float32 if on_cpu else "auto"),
        output_loading_info=True,
        **{**located, **trusting, **placement, **arguments},
    )
    if not is_own_class and (unused := sorted(report["unexpected_keys"])):
        raise InterpError(
            f"The checkpoint {name} was saved from {config.architectures[0]}, which transformers does not have. As a "
            f"{type(module).__name__} it would lose {len(unused)} of its weights, such as {unused[0]}. If its code is "
            "in the checkpoint and you trust it, give trust_remote_code=True; or load it yourself and pass the module."
        )
    _refuse_missing(name, module, report["missing_keys"])
    if base:
        adapter = homes[0][0]
        _refuse_missing(adapter, module, module.load_adapter(adapter, adapter_kwargs=hub | within).missing_keys)
    return module, homes


def _adapters_base(name: str, located: dict[str, Any]) -> str | None:
    """The model that `name` adapts, if it holds a PEFT adapter and no model of its own."""
    from transformers.utils import find_adapter_config_file, is_peft_available

    found = find_adapter_config_file(name, **{key: value for key, value in located.items() if key != "gguf_file"})
    if found is None:
        return None
    if not is_peft_available():
        raise InterpError(f"{name} holds a PEFT adapter, which would be left out. Run `pip install peft`.")
    settings = json.loads(Path(found).read_bytes())
    if settings.get("task_type") not in _WITHOUT_OWN_HEAD:
        raise InterpError(
            f"The adapter {name} has a head of its own ({settings['task_type']}). Load it with PEFT's class for that "
            "task, and pass the module."
        )
    has_own_model = Path(name).is_dir() and Path(found).with_name("config.json").exists()
    return None if has_own_model else settings["base_model_name_or_path"]


def _loader(config: Any, trust: bool) -> tuple[Any, bool]:
    """The class whose `from_pretrained` to call, and whether that gives the class which the checkpoint names."""
    import transformers

    saved_as = (config.architectures or [None])[0]
    remote = getattr(config, "auto_map", {}) if trust else {}
    for auto_class, reference in remote.items():
        if str(reference).rpartition(".")[2] == saved_as and hasattr(transformers, auto_class):
            return getattr(transformers, auto_class), True
    replaced = "AutoModelForCausalLM" in remote and str(saved_as).endswith(("ForCausalLM", "LMHeadModel"))
    if saved_as is not None and hasattr(transformers, saved_as) and not replaced:
        return getattr(transformers, saved_as), True
    causal = "AutoModelForCausalLM" in remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if causal else transformers.AutoModel, saved_as is None


def _refuse_missing(name: str, module: nn.Module, missing: set[str]) -> None:
    if missing:
        raise InterpError(
            f"The checkpoint {name} lacks {len(missing)} of {type(module).__name__}'s weights, such as "
            f"{min(missing)}, which would be random. If that is meant, load it yourself and pass the module."
        )
