"""`Architecture`: a family record bound to one module."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from interp.engine.architecture.family import Family, HeadLayout
from interp.engine.architecture.offered_sites import HAS_HEADS, absent_in_block, absent_outside_blocks
from interp.engine.architecture.wrappers import as_bridged, core_of, is_bridged
from interp.engine.sites import NUMBERED, OUTPUT, PER_HEAD, PER_KV_HEAD, PER_NEURON, UNNUMBERED, Site
from interp.errors import InterpError

_MODALITIES = {"input_ids": "text", "pixel_values": "image", "input_features": "audio", "input_values": "audio"}


class Architecture:
    """A module's sizes, submodules and available sites. Without a known family it still has module paths."""

    def __init__(
        self, given: nn.Module, family: Family | None = None, decoder: bool = False, why_unknown: str = ""
    ) -> None:
        self.inferred, self._why_unknown = False, why_unknown
        self.given, self.is_decoder = given, decoder
        """Whether this is the decoder of an encoder-decoder, which runs only in the user's own calls."""
        module = self.module = core_of(given, decoder)
        """What our own passes call: `given` without its wrappers, or the encoder of an encoder-decoder."""
        self.bridged = is_bridged(module)
        self.modality = _MODALITIES.get(getattr(module, "main_input_name", ""), "tensor")
        config = getattr(module, "config", None) if self.modality != "tensor" else None
        self.model_type: str | None = getattr(config, "model_type", None)
        found = self.known_family = as_bridged(family) if family is not None and self.bridged else family
        self.reads_codes = found is not None and found.modality == "codes"
        if self.reads_codes:  # only the whole model has a codec to hear with
            self.modality = "audio" if hasattr(module, "audio_encoder") else "tensor"
        self.reads_tokens = self.modality == "text"
        self.config: Any = attrgetter(found.config)(config) if found and found.config else config
        self.trunk: nn.Module = module if config is None else getattr(module, "base_model", module)
        if found is not None:
            self.trunk = self.part(found.trunk)
        unembed = getattr(module, "get_output_embeddings", lambda: None)() if self.reads_tokens else None
        self.unembed: nn.Module | None = unembed
        self.blocks = self._find_blocks()
        self.layers = self._records()
        """Each block's record."""
        self._absent = self._absent_sites()
        self.failed: dict[Site, str] = {}
        """The sites that rest on a self-check that failed, each with that check."""
        self.measured: dict[Any, Any] = {}
        """Facts that were found out by running the module, and hold as long as its structure does."""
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
    def dtype(self) -> torch.dtype:
        weights = self.module.parameters()
        return next((w.dtype for w in weights if w.is_floating_point() and w.element_size() > 1), torch.float32)

    @property
    def follows_calls(self) -> bool:
        """Whether the user's own calls have masks and caches, from which positions are read."""
        return self.reads_tokens or self.reads_codes

    @cached_property
    def causal(self) -> bool:
        if self.known_family is not None:
            attention = self.find(self.layers[0].attn, 0)
            says_so = getattr(getattr(attention, "original_component", attention), "is_causal", True)
            return self.known_family.causal and bool(says_so)
        if self.measured.get("causal") is False:
            return False
        flags = [part.is_causal for part in self.module.modules() if hasattr(part, "is_causal")]
        return self.reads_tokens and (any(flags) if flags else getattr(self.module, "can_generate", bool)())

    @cached_property
    def convolves(self) -> bool:
        """Whether the model has 2D convolutions, whose outputs `[item, channel, height, width]` have no positions."""
        return not self.reads_tokens and any(isinstance(part, nn.Conv2d) for part in self.module.modules())

    @cached_property
    def n_heads(self) -> int:
        return self.heads(self._first_attention).queries

    @cached_property
    def n_kv_heads(self) -> int:
        return self.heads(self._first_attention).keys

    @cached_property
    def d_model(self) -> int:
        return self._size("hidden_size")

    @cached_property
    def d_head(self) -> int:
        return self.heads(self._first_attention).width

    def heads(self, layer: int | None) -> HeadLayout:
        """The sizes of a layer's attention."""
        return (self.layers[layer].heads if layer is not None and self.layers else None) or self._configured_heads

    def parallel(self, layer: int) -> bool:
        flag = self.layers[layer].parallel
        return bool(getattr(self.config, flag)) if isinstance(flag, str) else flag

    def why_not(self, kind: str, layer: int | None = None) -> str | None:
        """The reason that this model lacks a site; None if it has it."""
        reason = self._absent[layer].get(kind) or self.failed.get(Site(kind, layer))
        if reason is None and kind == "attn_in" and layer is not None and self.reads_by_head(layer):
            return HAS_HEADS
        return reason

    def has(self, kind: str, layer: int | None = None) -> bool:
        return self.why_not(kind, layer) is None

    def offers(self, kind: str, layer: int | None = None) -> bool:
        """Whether the record has this site, whatever the self-checks have said of it."""
        return self.has(kind, layer) or Site(kind, layer) in self.failed

    def layers_with(self, kind: str) -> list[int]:
        return [layer for layer in range(len(self.blocks)) if self.has(kind, layer)]

    def reads_by_head(self, layer: int) -> bool:
        """Whether `q`, `k`, `v` and any gate are all that the layer's mixer reads."""
        return self.has("q", layer) and len(self.layers[layer].outputs("attn_out")) == 1

    def refuse(self, kinds: Iterable[str], layer: int | None, reason: str) -> None:
        """Takes away those of these sites that the record offers."""
        for kind in kinds:
            if kind not in self._absent[layer]:
                self.failed.setdefault(Site(kind, layer), reason)

    @property
    def refused(self) -> dict[str, str]:
        """For each kind of site that no layer has, the reason."""
        reasons = {kind: [self.why_not(kind)] for kind in UNNUMBERED}
        reasons |= {kind: [self.why_not(kind, layer) for layer in range(len(self.blocks) or 1)] for kind in NUMBERED}
        return {kind: str(own[-1]) for kind, own in reasons.items() if all(own)}

    @property
    def attends_plainly(self) -> bool:
        """Whether every mixer is attention through a kernel, and positions are known to come from their ids."""
        learned = self.has("pos_embed") and not self.family.positions_from_mask
        placed = learned or any(block.rotary for block in self.layers)
        return placed and all(self.reads_by_head(i) and not block.attn_inline for i, block in enumerate(self.layers))

    def distinct_layers(self) -> list[int]:
        """The first block of each kind."""
        return sorted({record: layer for layer, record in reversed(list(enumerate(self.layers)))}.values())

    def rescales_positions(self, length: int) -> bool:
        """Whether a pass of this length rotates all its tokens differently from a short one (dynamic RoPE)."""
        rope = setting(self.config, "rope_parameters") or {}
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

    def split_heads(self, kind: str, layer: int, projected: Tensor) -> Tensor:
        """A view `[..., head, d_head]` of q, k, v or the gate within its projection's output (or weight, or bias)."""
        layout, (queries, keys, width) = self.layers[layer].qkv_layout, self.heads(layer)
        if layout == "gated" and kind in ("q", "attn_gate"):
            return projected.unflatten(-1, (queries, 2, width))[..., int(kind != "q"), :]
        if layout in ("separate", "gated") or kind == "attn_gate":
            return projected.unflatten(-1, (keys if kind in PER_KV_HEAD else queries, -1))
        index = "qkv".index(kind)
        if layout == "per_head":
            return projected.unflatten(-1, (queries, 3, width))[..., index, :]
        start = (0, queries, queries + keys)[index]
        return projected.unflatten(-1, (-1, width)).narrow(-2, start, keys if index else queries)

    def all_sites(self) -> list[Site]:
        """Every named site, in the order of the forward pass."""
        per_block = [Site(kind, layer) for layer in range(len(self.blocks)) for kind in NUMBERED]
        sites = [*map(Site, UNNUMBERED[:2]), *per_block, *map(Site, UNNUMBERED[2:])]
        return [site for site in sites if self.has(site.kind, site.layer)]

    def head_count(self, site: Site) -> int:
        """The length of a site's axis of heads, experts or neurons."""
        if site.kind in PER_NEURON:
            projection: Any = self.part(self.layers[site.layer or 0].mlp_proj, site.layer)
            projection = getattr(projection, "original_component", projection)
            return getattr(projection, "in_features", None) or len(projection.weight)  # GPT-2's is [in, out]
        if site.kind == "expert_out":
            experts = self.part(self.layers[site.layer or 0].experts, site.layer)
            return len(next(weight for weight in experts.parameters() if weight.ndim > 2))
        if site.kind not in PER_HEAD:
            raise InterpError(
                f"{site.kind!r} has no heads. These do: {', '.join(PER_HEAD)}. Neurons are in 'mlp_post'."
            )
        heads = self.heads(site.layer)
        return heads.keys if site.kind in PER_KV_HEAD else heads.queries

    def check_head(self, site: Site, head: int) -> None:
        if 0 <= head < (count := self.head_count(site)):
            return
        message = f"'{site.kind}.{site.layer}' has {site.unit}s 0 to {count - 1}, not {head}."
        if site.kind in PER_KV_HEAD and count <= head < (queries := self.heads(site.layer).queries):
            group = queries // count
            message += (
                f" This model groups its queries: {queries} query heads share {count} key/value heads, "
                f"{group} to each, so query head {head} reads '{site.kind}.{site.layer}.{head // group}'."
            )
        raise InterpError(message)

    def window(self, layer: int) -> int | None:
        """The sliding window of a layer's attention, if it has one."""
        attention = self.part(self.layers[layer].attn, layer)
        attention = getattr(attention, "original_component", attention)
        if getattr(attention, "attention_type", None) == "local":  # GPT-Neo
            return setting(self.config, "window_size")
        slides = "sliding" in self._layer_type(layer, "sliding")
        return getattr(attention, "sliding_window", setting(self.config, "sliding_window")) if slides else None

    def chunk(self, layer: int) -> int | None:
        """The length of the chunks within which a layer attends, if it has them."""
        return setting(self.config, "attention_chunk_size") if "chunked" in self._layer_type(layer, "") else None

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

    def _layer_type(self, layer: int, otherwise: str) -> str:
        types = setting(self.config, "layer_types") or ()
        return str(types[layer]) if layer < len(types) else otherwise

    @cached_property
    def _first_attention(self) -> int | None:
        return next((layer for layer, record in enumerate(self.layers) if record.attn_proj), None)

    @cached_property
    def _configured_heads(self) -> HeadLayout:
        return configured_heads(self.config) or HeadLayout(*[self._size("num_attention_heads")] * 3)

    def _records(self) -> list[Family]:
        family = self.known_family
        if family is not None and family.layers and len(family.layers) != len(self.blocks):
            raise InterpError(
                f"The family {family.name!r} describes {len(family.layers)} layers, and this model has "
                f"{len(self.blocks)}. Leave `family` out, to have it inferred."
            )
        return [] if family is None else list(family.layers or [family] * len(self.blocks))

    def _find_blocks(self) -> list[nn.Module]:
        if self.known_family is not None:
            return list(self.part(self.known_family.blocks).children())
        depth = getattr(self.config, "num_hidden_layers", None)
        stacks = [m for m in self.trunk.modules() if isinstance(m, nn.ModuleList) and len(m) == depth]
        stacks = [m for m in stacks if not any(m in set(outer.modules()) for outer in stacks if outer is not m)]
        return list(stacks[0]) if len(stacks) == 1 else []

    def _absent_sites(self) -> dict[int | None, dict[str, str]]:
        """By layer, the kinds of site that the record does not offer, with reasons. None is outside the blocks."""
        absent: dict[int | None, dict[str, str]]
        if self.known_family is None:
            kept = ("logits", "resid_pre", "resid_post") if self.blocks else ("logits",)
            lacking = {kind: self._unknown() for kind in (*UNNUMBERED, *NUMBERED) if kind not in kept}
            absent = dict.fromkeys([None, *range(len(self.blocks) or 1)], lacking)
        else:
            absent = {layer: self._absent_in(layer, record) for layer, record in enumerate(self.layers)}
            absent[None] = absent_outside_blocks(self.known_family)
            for kind in UNNUMBERED[:3]:
                if self.find(getattr(self.known_family, kind)) is None:
                    absent[None].setdefault(kind, "it has no such part")
        if self.unembed is None:
            absent[None]["logits"] = (
                f"{type(self.module).__name__} has no language-model head; {OUTPUT!r} is its output"
            )
        return absent

    def _absent_in(self, layer: int, record: Family) -> dict[str, str]:
        paths = {"mlp_pre": record.mlp_pre, "mlp_post": record.mlp_proj}
        unfound = {kind: "its MLP is of another kind" for kind, path in paths.items() if self.find(path, layer) is None}
        return unfound | absent_in_block(record, self.parallel(layer))

    def _unknown(self) -> str:
        return (
            f"{self.model_type or type(self.module).__name__!r} is not a family that interp can take apart"
            f"{f' ({self._why_unknown})' if self._why_unknown else ''}. "
            "Module paths work on any model, and `interp.register_family` adds a family"
        )

    def _size(self, field: str) -> int:
        if (size := setting(self.config, field)) is None:
            raise InterpError(f"{type(self.module).__name__} has no configuration that gives its {field}.")
        return size


def setting(config: Any, name: str) -> Any:
    """None if the configuration lacks it, or has another for each layer, which transformers refuses to give."""
    try:
        return getattr(config, name, None)
    except (RuntimeError, NotImplementedError):
        return None


def configured_heads(config: Any) -> HeadLayout | None:
    if not isinstance(queries := setting(config, "num_attention_heads"), int) or not queries:
        return None
    width = setting(config, "head_dim") or (setting(config, "hidden_size") or 0) // queries
    return HeadLayout(queries, setting(config, "num_key_value_heads") or queries, width)


def _descend(parent: nn.Module, path: str) -> nn.Module | None:
    try:
        return parent.get_submodule(path)
    except AttributeError:
        return None
