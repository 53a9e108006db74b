"""A family's record bound to one module: its sizes, its submodules and the sites that it has."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from interp.engine.families import FAMILIES, Family, find_family
from interp.engine.sites import NUMBERED, PER_HEAD, PER_KV_HEAD, UNNUMBERED, Site, aliases, unalias
from interp.errors import InterpError, suggest

SiteNames = str | Site | Iterable[str | Site]


class Anatomy:
    """What is where in `module`. A model of no known family still has module paths, and often blocks."""

    def __init__(self, module: nn.Module, family: str | Family | None = None) -> None:
        self.module = module
        self.reads_tokens = getattr(module, "main_input_name", None) == "input_ids"
        self.config: Any = getattr(module, "config", None) if self.reads_tokens else None
        self.trunk: nn.Module = getattr(module, "base_model", module) if self.reads_tokens else module
        self.model_type: str | None = getattr(self.config, "model_type", None)
        self.known_family = find_family(family, self.model_type)
        self.unembed: nn.Module | None = getattr(module, "get_output_embeddings", lambda: None)()
        self.causal = self.unembed is not None
        self.blocks = self._find_blocks()
        self.refused = self._missing_kinds()
        """For each kind of site that this model lacks, the reason. A failed self-check adds to it."""

    @property
    def family(self) -> Family:
        if self.known_family is None:
            raise InterpError(f"This needs the model's inner structure, but {self._unknown()}.")
        return self.known_family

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
        flag = self.family.parallel_flag
        return flag is not None and bool(getattr(self.config, flag))

    def part(self, path: str, layer: int | None = None) -> nn.Module:
        """The submodule at one of the family's paths, below a block or else below the base model."""
        parent = self.trunk if layer is None else self.blocks[layer]
        try:
            return parent.get_submodule(path)
        except AttributeError:
            raise InterpError(
                f"The family {self.family.name!r} expects a submodule {path!r} in {type(parent).__name__}, "
                "which has none. Load the model without `family=` to use module paths."
            ) from None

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

    def resolve(self, names: SiteNames) -> dict[Site, str]:
        """The sites that these names mean, each with the name to file it under."""
        if isinstance(names, str | Site) or not isinstance(names, Iterable):
            names = [names]
        found: dict[Site, str] = {}
        for name in names:
            if not isinstance(name, str | Site):
                raise InterpError(f"A site is a name such as 'resid_post.5', not {name!r}.")
            text = f"module:{name}" if isinstance(name, Site) and name.path is not None else str(name)
            for site in self._parse(text):
                found.setdefault(site, str(site) if "*" in text else str(name))
        if not found:
            raise InterpError("No site was named. `model.sites` lists them; 'resid_post.*' is every layer.")
        return found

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

    def _parse(self, name: str) -> list[Site]:
        if name.startswith("module:"):
            return self._module_sites(name.removeprefix("module:"))
        kind, *numbers = unalias(name).split(".")
        if kind not in (*UNNUMBERED, *NUMBERED):
            return self._module_sites(name)
        if kind in self.refused:
            if self.known_family is None and self._matching_paths(name):
                return self._module_sites(name)
            raise InterpError(f"This model has no site {name!r}: {self.refused[kind]}.")
        if kind in UNNUMBERED:
            if numbers:
                raise InterpError(f"{kind!r} has no layer: write {kind!r}, not {name!r}.")
            return [Site(kind)]
        if not re.fullmatch(r"(-?[0-9]+|\*)(\.([0-9]+|\*))?", ".".join(numbers)):
            raise InterpError(
                f"{name!r} is not a site. Write kind.layer or kind.layer.head, such as '{kind}.0'; "
                f"'{kind}.*' means every layer."
            )
        layers = range(len(self.blocks)) if numbers[0] == "*" else [self.check_layer(int(numbers[0]))]
        head = None if numbers[1:] in ([], ["*"]) else int(numbers[1])
        if head is not None:
            self.check_head(Site(kind, layers[0]), head)
        return [Site(kind, layer, head) for layer in layers]

    def check_layer(self, layer: int) -> int:
        """The layer counted from the front; negative numbers count from the back."""
        count = len(self.blocks)
        if not -count <= layer < count:
            raise InterpError(f"This model has layers 0 to {count - 1}, not {layer}.")
        return layer % count

    def _matching_paths(self, pattern: str) -> list[str]:
        regex = re.compile(re.escape(pattern).replace(r"\*", r"[^.]+"))
        paths = (path for path, _ in self.module.named_modules(remove_duplicate=False))
        return [path for path in paths if path and regex.fullmatch(path)]

    def _module_sites(self, pattern: str) -> list[Site]:
        if paths := self._matching_paths(pattern):
            return [Site("module", path=path) for path in paths]
        known = [path for path, _ in self.module.named_modules() if path]
        if self.blocks:
            known += [*map(str, self.all_sites()), *aliases(next(iter(re.findall(r"\d+", pattern)), "0"))]
        raise InterpError(
            f"{pattern!r} is neither a site nor a module of this model.{suggest(pattern, known)} "
            "`model.sites` lists the sites, and `model.module` shows the modules."
        )

    def _find_blocks(self) -> list[nn.Module]:
        if self.known_family is not None:
            return list(self.part(self.known_family.blocks).children())
        depth = getattr(self.config, "num_hidden_layers", None)
        stacks = [m for m in self.trunk.modules() if isinstance(m, nn.ModuleList) and len(m) == depth]
        return list(stacks[0]) if len(stacks) == 1 else []

    def _missing_kinds(self) -> dict[str, str]:
        missing = {}
        if self.known_family is None:
            kept = ("logits", "resid_pre", "resid_post") if self.blocks else ("logits",)
            missing = {kind: self._unknown() for kind in (*UNNUMBERED, *NUMBERED) if kind not in kept}
        else:
            if self.family.pos_embed is None:
                missing["pos_embed"] = "it rotates queries and keys instead (see 'rot_q' and 'rot_k')"
            if self.parallel:
                missing["resid_mid"] = "its attention and MLP run in parallel, and both read 'resid_pre'"
        if self.unembed is None:
            missing["logits"] = f"{type(self.module).__name__} has no language-model head"
        return missing

    def _unknown(self) -> str:
        return (
            f"{self.model_type or type(self.module).__name__!r} is not a family that interp can take apart "
            f"({', '.join(FAMILIES)}). Module paths work on any model, and `family=` can be given to `load`"
        )

    def _size(self, field: str) -> int:
        if (size := getattr(self.config, field, None)) is None:
            raise InterpError(f"{type(self.module).__name__} has no configuration that gives its {field}.")
        return size
