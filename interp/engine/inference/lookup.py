"""Finds the family record of a module or of a name: one that was given, one that is written, or an inferred one."""

from functools import cache

from torch import nn

from interp.engine.architecture.architecture import Architecture
from interp.engine.architecture.families import written_family, written_names
from interp.engine.architecture.family import Family
from interp.engine.architecture.site_names import moved_aliases
from interp.engine.architecture.tiny_models import TINY_TYPES, tiny_module
from interp.engine.hooks.hook_set import HookSet
from interp.engine.inference.proposal import infer_family
from interp.engine.runtime.passes import is_device_failure
from interp.errors import InterpError, first_line, suggest


def family_names() -> list[str]:
    return list(dict.fromkeys([*TINY_TYPES, *written_names()]))


def family(name: str) -> Family:
    """`interp.family("llama")` is the record of that name, to read or to derive another from.

    Unless one is written, it is inferred from a tiny model of that type.
    """
    if (found := written_family(name) or (_of_tiny_model(name) if name in TINY_TYPES else None)) is None:
        names = family_names()
        raise InterpError(f"There is no family {name!r}.{suggest(str(name), names)} Families: {', '.join(names)}.")
    return found


def aliases_of_type(name: str | None) -> dict[str, str | None]:
    """The `moved_aliases` of a model that is known only by its family's name, as a store's is."""
    if name not in family_names():
        return moved_aliases(None, True) | dict.fromkeys(("attn.hook_out", "mlp.hook_out"))
    found = family(str(name))
    # The name does not say whether the logits were capped, as Gemma 2's are.
    return moved_aliases(found, found.mlp_post_norm is not None or found.logit_scale != 1)


def find_architecture(module: nn.Module, given: str | Family | None) -> Architecture:
    bare = Architecture(module)
    if given is not None:
        found: Family | None = given if isinstance(given, Family) else family(given)
    elif (found := written_family(bare.model_type or "")) is None and bare.reads_tokens:
        return _inferred(bare)
    if found is not None and {"codes": "text"}.get(found.modality, found.modality) != bare.modality:
        if given is None:  # such as Whisper's decoder on its own
            return _inferred(bare) if bare.reads_tokens else bare
        raise InterpError(
            f"The family {found.name!r} is for Hugging Face {found.modality} models, and "
            f"{type(bare.module).__name__} is not one. Module paths work without a family."
        )
    return bare if found is None else Architecture(module, found)


def _inferred(bare: Architecture) -> Architecture:
    try:
        if bare.bridged:  # the bridge has taken the model's own modules out of the pass
            found = _of_tiny_model(bare.model_type) if bare.model_type in TINY_TYPES else None
        else:
            with HookSet.of(bare).suspended():
                found = infer_family(bare)
        architecture = bare if found is None else Architecture(bare.given, found)
    except Exception as error:  # the model must still load, with its module paths
        if is_device_failure(error):
            raise
        return Architecture(bare.given, why_unknown=f"a trial pass failed: {first_line(error)}")
    architecture.inferred = found is not None
    return architecture


@cache
def _of_tiny_model(name: str) -> Family | None:
    return infer_family(Architecture(tiny_module(name)))
