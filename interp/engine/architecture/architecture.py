"""`Architecture`: a family record bound to one module."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from interp.engine.architecture.families import find_family
from interp.engine.architecture.family import Family
from interp.engine.architecture.wrappers import as_bridged, core_of, is_bridged
from interp.engine.sites import NUMBERED, OUTPUT, PER_HEAD, PER_KV_HEAD, UNNUMBERED, Site
from interp.errors import InterpError

_MODALITIES = {"input_ids": "text", "pixel_values": "image", "input_features": "audio", "input_values": "audio"}


class Architecture:
    """A module's sizes, submodules and available sites. Without a known family it still has module paths."""

    def __init__(self, given: nn.Module, family: str | Family | None = None) -> None:
        self.given = given
        module = self.module = core_of(given)
        """What our own passes call: `given` without its wrappers, or the encoder of an encoder-decoder."""
        self.bridged = is_bridged(module)
        self.modality = _MODALITIES.get(getattr(module, "main_input_name", ""), "tensor")
        config = getattr(module, "config", None) if self.modality != "tensor" else None
        self.model_type: str | None = getattr(config, "model_type", None)
        found = self.known_family = self._find_family(family)
        self.reads_codes = found is not None and found.modality == "codes"
        if self.reads_codes:  # only the whole model has a codec to hear with
            self.modality = "audio" if hasattr(module, "audio_encoder") else "tensor"
        self.reads_tokens = self.modality == "text"
        self.config: Any = getattr(config, found.config) if found and found.config else config
        self.trunk: nn.Module = module if config is None else getattr(module, "base_model", module)
        if found is not None:
            self.trunk = self.part(found.trunk)
        unembed = getattr(module, "get_output_embeddings", lambda: None)() if self.reads_tokens else None
        self.unembed: nn.Module | None = unembed
        self.blocks = self._find_blocks()
        self.refused = self._missing_kinds()
        """For each kind of site that this model lacks, the reason. A failed self-check adds to it."""
        self.outputs: Any = None
        """The `ModuleOutputs` that have been measured."""
        self._parents = [part._modules for part in given.modules() if part._modules]
        self._structure = self._read_structure()

    @property
    def outdated(self) -> bool:
        """Whether a submodule has been replaced, added or removed since, or a size has changed. It is cheap."""
        return self._read_structure() != self._structure

    @property
    def family(self) -> Family:
        if self.known_family is None:
            raise InterpError(f"This needs the model's inner structure, but {self._unknown()}.")
        return self.known_family

    @property
    def device(self) -> torch.device:
        tensors = chain(self.module.parameters(), self.module.buffers())
        return next((tensor.device for tensor in tensors if not tensor.is_meta), torch.device("cpu"))

    @property
    def follows_calls(self) -> bool:
        """Whether the user's own calls have masks and caches, from which positions are read."""
        return self.reads_tokens or self.reads_codes

    @cached_property
    def causal(self) -> bool:
        if self.known_family is not None:
            attention = self.find(self.known_family.attn, 0)
            return bool(getattr(getattr(attention, "original_component", attention), "is_causal", True))
        flags = [part.is_causal for part in self.module.modules() if hasattr(part, "is_causal")]
        return self.reads_tokens and (any(flags) if flags else getattr(self.module, "can_generate", bool)())

    @cached_property
    def convolves(self) -> bool:
        """Whether the model has 2D convolutions, whose outputs `[item, channel, height, width]` have no positions."""
        return not self.reads_tokens and any(isinstance(part, nn.Conv2d) for part in self.module.modules())

    @cached_property
    def n_heads(self) -> int:
        return self._size("num_attention_heads")

    @cached_property
    def n_kv_heads(self) -> int:
        return getattr(self.config, "num_key_value_heads", None) or self.n_heads

    @cached_property
    def d_model(self) -> int:
        return self._size("hidden_size")

    @cached_property
    def d_head(self) -> int:
        return getattr(self.config, "head_dim", None) or self.d_model // self.n_heads

    @property
    def parallel(self) -> bool:
        flag = self.family.parallel
        return bool(getattr(self.config, flag)) if isinstance(flag, str) else flag

    def rescales_positions(self, length: int) -> bool:
        """Whether a pass of this length rotates all its tokens differently from a short one (dynamic RoPE)."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return length > rope["original_max_position_embeddings"]
        return rope.get("rope_type") == "dynamic" and length > self.config.max_position_embeddings

    def find(self, path: str | None, layer: int | None = None) -> nn.Module | None:
        """The submodule at one of the family's paths, below a block or else below the trunk."""
        return None if path is None else _descend(self.trunk if layer is None else self.blocks[layer], path)

    def part(self, path: str | None, layer: int | None = None) -> nn.Module:
        if (found := self.find(path, layer)) is None:
            parent = self.trunk if layer is None else self.blocks[layer]
            raise InterpError(
                f"The family {self.family.name!r} expects a submodule {path!r} in {type(parent).__name__}, "
                "which has none. Module paths work whatever the family."
            )
        return found

    def paths(self) -> Iterator[list[str]]:
        """Every module's path from the user's own module, then from the part of it that we run."""
        inside = set(self.module.modules())
        for root in dict.fromkeys((self.given, self.module)):
            yield [path for path, part in root.named_modules(remove_duplicate=False) if path and part in inside]

    def submodule(self, path: str) -> nn.Module | None:
        for root in dict.fromkeys((self.given, self.module)) if path else ():
            found = _descend(root, path)
            if found is not None and (root is self.module or found in set(self.module.modules())):
                return found
        return self.module if path == OUTPUT else None

    def split_heads(self, kind: str, projected: Tensor) -> Tensor:
        """A view `[..., head, d_head]` of q, k or v within its projection's output (or weight, or bias)."""
        index = "qkv".index(kind)
        if self.family.qkv_layout == "per_head":
            return projected.unflatten(-1, (self.n_heads, 3, self.d_head))[..., index, :]
        heads = projected.unflatten(-1, (-1, self.d_head))
        if self.family.qkv_layout == "separate":
            return heads
        start = (0, self.n_heads, self.n_heads + self.n_kv_heads)[index]
        return heads.narrow(-2, start, self.n_kv_heads if index else self.n_heads)

    def all_sites(self) -> list[Site]:
        """Every named site, in the order of the forward pass."""
        per_block = [Site(kind, layer) for layer in range(len(self.blocks)) for kind in NUMBERED]
        sites = [*map(Site, UNNUMBERED[:2]), *per_block, *map(Site, UNNUMBERED[2:])]
        return [site for site in sites if site.kind not in self.refused]

    def check_head(self, site: Site, head: int) -> None:
        if site.kind not in PER_HEAD:
            raise InterpError(f"{site.kind!r} has no heads. These do: {', '.join(PER_HEAD)}.")
        count = self.n_kv_heads if site.kind in PER_KV_HEAD else self.n_heads
        if 0 <= head < count:
            return
        message = f"'{site.kind}.{site.layer}' has heads 0 to {count - 1}, not {head}."
        if count <= head < self.n_heads:
            group = self.n_heads // count
            message += (
                f" This model groups its queries: {self.n_heads} query heads share {count} key/value heads, "
                f"{group} to each, so query head {head} reads '{site.kind}.{site.layer}.{head // group}'."
            )
        raise InterpError(message)

    def window(self, layer: int | None) -> int | None:
        """The sliding window of a layer's attention, if it has one."""
        attention = self.part(self.family.attn, layer)
        attention = getattr(attention, "original_component", attention)
        return getattr(attention, "sliding_window", getattr(self.config, "sliding_window", None))

    def check_layer(self, layer: int) -> int:
        """The layer counted from the front; negative numbers count from the back."""
        count = len(self.blocks)
        if not -count <= layer < count:
            raise InterpError(f"This model has layers 0 to {count - 1}, not {layer}.")
        return layer % count

    def _read_structure(self) -> list[Any]:
        sizes = getattr(self.config, "__dict__", {})
        weight = None if self.unembed is None else self.unembed._parameters.get("weight")
        return [
            *map(tuple, map(dict.values, self._parents)),
            [sizes.get(name) for name in ("vocab_size", "max_position_embeddings", "n_positions")],
            None if weight is None else (weight.shape, weight.dtype),
        ]

    def _find_family(self, given: str | Family | None) -> Family | None:
        found = find_family(given, self.model_type)
        if found is not None and {"codes": "text"}.get(found.modality, found.modality) != self.modality:
            if given is None:  # such as Whisper's decoder on its own
                return None
            raise InterpError(
                f"The family {found.name!r} is for Hugging Face {found.modality} models, and "
                f"{type(self.module).__name__} is not one. Module paths work without a family."
            )
        return as_bridged(found) if found is not None and self.bridged else found

    def _find_blocks(self) -> list[nn.Module]:
        if self.known_family is not None:
            return list(self.part(self.known_family.blocks).children())
        depth = getattr(self.config, "num_hidden_layers", None)
        stacks = [m for m in self.trunk.modules() if isinstance(m, nn.ModuleList) and len(m) == depth]
        stacks = [m for m in stacks if not any(m in set(outer.modules()) for outer in stacks if outer is not m)]
        return list(stacks[0]) if len(stacks) == 1 else []

    def _missing_kinds(self) -> dict[str, str]:
        if self.known_family is None:
            kept = ("logits", "resid_pre", "resid_post") if self.blocks else ("logits",)
            missing = {kind: self._unknown() for kind in (*UNNUMBERED, *NUMBERED) if kind not in kept}
        else:
            missing = self._missing_in_family(self.known_family)
        if self.unembed is None:
            missing["logits"] = f"{type(self.module).__name__} has no language-model head; {OUTPUT!r} is its output"
        return missing

    def _missing_in_family(self, family: Family) -> dict[str, str]:
        missing = {kind: "it has no such part" for kind in UNNUMBERED[:3] if self.find(getattr(family, kind)) is None}
        if family.embed is None:
            missing |= dict.fromkeys(UNNUMBERED[:2], "all its embeddings together are 'resid_pre.0'")
        elif family.rotary is not None and family.pos_embed is None:
            missing["pos_embed"] = "it rotates queries and keys instead (see 'rot_q' and 'rot_k')"
        if self.parallel:
            missing["resid_mid"] = "its attention and MLP run in parallel, and both read 'resid_pre'"
        if family.mlp_norm is not None and family.mlp_norm == family.attn_norm:
            missing["mlp_in"] = "its attention and MLP share one norm, so the MLP has no input of its own"
        if any(self.find(path, 0) is None for path in (family.mlp_pre, family.mlp_proj)):
            why = (
                "it has several experts in place of one MLP" if family.mlp_pre is None else "its MLP is of another kind"
            )
            missing |= dict.fromkeys(("mlp_pre", "mlp_post"), why)
        return missing

    def _unknown(self) -> str:
        return (
            f"{self.model_type or type(self.module).__name__!r} is not a family that interp can take apart. "
            "Module paths work on any model, and `interp.register_family` adds a family"
        )

    def _size(self, field: str) -> int:
        if (size := getattr(self.config, field, None)) is None:
            raise InterpError(f"{type(self.module).__name__} has no configuration that gives its {field}.")
        return size


def _descend(parent: nn.Module, path: str) -> nn.Module | None:
    try:
        return parent.get_submodule(path)
    except AttributeError:
        return None
