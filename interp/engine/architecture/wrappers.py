"""Finds the Hugging Face model inside TransformerLens, nnsight and PEFT, without importing any of them."""

from dataclasses import replace
from typing import Any

from torch import nn

from interp.engine.architecture.family import Family
from interp.errors import InterpError


def made_by(thing: Any, package: str) -> bool:
    return any(cls.__module__.partition(".")[0] == package for cls in type(thing).__mro__)


def users_module(source: Any) -> nn.Module:
    """The `nn.Module` behind what the user passed, which may be an nnsight model."""
    if made_by(source, "nnsight") and hasattr(source, "_module"):
        if source._edits:
            raise InterpError(
                "This nnsight model has edits of its own, which act only inside its traces, so interp would leave "
                "them out. Call `.clear_edits()`, and express them with `model.edit`."
            )
        if getattr(source, "dispatched", True) is False:
            source.dispatch()  # until then its weights are on the meta device
        source = source._module
    if not isinstance(source, nn.Module):
        raise InterpError(f"A model is a name, a folder or a torch.nn.Module, not a {type(source).__name__}.")
    return source


def core_of(module: nn.Module, decoder: bool = False) -> nn.Module:
    """The module that interp's own passes call. The wrapper's calls go through it too, and so meet our hooks."""
    whole: Any = unwrapped(module)
    if not is_encoder_decoder(whole):
        return whole
    return whole.get_decoder() if decoder else whole.get_encoder()


def is_encoder_decoder(module: nn.Module) -> bool:
    config = getattr(module, "config", None)
    reads_codes = getattr(getattr(config, "decoder", None), "num_codebooks", None)
    return bool(getattr(config, "is_encoder_decoder", False)) and hasattr(module, "get_encoder") and not reads_codes


def unwrapped(module: nn.Module) -> nn.Module:
    given: Any = module
    if type(module).__module__.startswith("torch._dynamo"):
        raise InterpError("Compiled code can bypass interp's hooks. Pass the model that was compiled, `._orig_mod`.")
    if made_by(module, "transformer_lens") and hasattr(type(module), "original_model"):
        return unwrapped(given.original_model)
    _refuse_adapters_outside(getattr(module, "peft_config", {}).values())
    if made_by(module, "peft") and hasattr(module, "get_base_model"):
        return unwrapped(given.get_base_model())
    return module


def _refuse_adapters_outside(configs: Any) -> None:
    """Some adapters do their work in the wrapper's `forward`, which a pass of ours would go around."""
    for config in configs:
        kind = getattr(config.peft_type, "value", config.peft_type)
        if config.is_prompt_learning or kind in ("XLORA", "POLY") or getattr(config, "alora_invocation_tokens", None):
            raise InterpError(
                f"This PEFT adapter ({kind}) acts outside the model's layers, so interp would run without it. "
                "Adapters that replace layers, such as LoRA, work."
            )


def adapters_of(layer: Any) -> list[str] | None:
    """The PEFT adapters that a layer applies on top of its own weights; None if PEFT has not wrapped it."""
    if "base_layer" not in layer._modules or not hasattr(layer, "disable_adapters"):
        return None
    return [] if layer.disable_adapters or layer.merged else list(layer.active_adapters)


def describe_adapters(module: nn.Module) -> dict[str, list[str]]:
    """For a model's record: the adapters that act on it, if it has any, even when all are off."""
    layers: list[Any] = [part for part in module.modules() if adapters_of(part) is not None]
    acting = (layer.merged_adapters or layer.active_adapters for layer in layers if not layer.disable_adapters)
    return {"adapters": sorted({name for names in acting for name in names})} if layers else {}


def is_bridged(module: nn.Module) -> bool:
    """Whether TransformerLens has rebuilt this model, putting a component of its own around each part."""
    return any(made_by(part, "transformer_lens") and hasattr(part, "hook_in") for part in module.modules())


def as_bridged(family: Family) -> Family:
    """A family record adjusted for a TransformerLens bridge, which splits fused projections."""
    if family.layers:
        return replace(family, layers=tuple(map(as_bridged, family.layers)))
    if family.qkv_layout in ("stacked", "per_head"):
        family = replace(family, qkv=("attn.q", "attn.k", "attn.v"), qkv_layout="separate", attn_proj="attn.o")
    return replace(family, mlp_pre="mlp.gate", mlp_linear="mlp.in") if family.fuses_gate else family
