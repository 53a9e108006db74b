"""Resolves site names, TransformerLens aliases and module patterns against one model."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from interp.engine.architecture.architecture import Architecture
from interp.engine.architecture.family import Family
from interp.engine.architecture.wrappers import is_encoder_decoder
from interp.engine.sites import NUMBERED, UNNUMBERED, Site, aliases, split_alias, unalias
from interp.errors import InterpError, suggest

SiteNames = str | Site | Iterable[str | Site]
_RESCALES_LOGITS = re.compile(
    r"(final|output)_logit_softcapping|logits_soft_cap|logits?_scal(e|ing)|lm_head_multiplier"
)
"""Fields of a configuration by which the logits differ from the output of the head."""
_DECODER = " A decoder's sites work in `model.edit` and `model.watch`, around your own call of the model."


def resolve_sites(architecture: Architecture, names: SiteNames) -> dict[Site, str]:
    """The sites that these names mean, each with the name to file it under."""
    if isinstance(names, str | Site) or not isinstance(names, Iterable):
        names = [names]
    found: dict[Site, str] = {}
    for name in names:
        if not isinstance(name, str | Site):
            raise InterpError(f"A site is a name such as 'resid_post.5', not {name!r}.")
        text = name.name if isinstance(name, Site) else str(name)
        for site in _parse(architecture, text):
            found.setdefault(site, str(site) if "*" in text else str(name))
    if not found:
        raise InterpError("No site was named. `model.sites` lists them; 'resid_post.*' is every layer.")
    return found


def output_path(architecture: Architecture, name: str) -> str:
    site, *more = resolve_sites(architecture, name)
    if more or site.layer is None or site.kind not in ("resid_post", "mlp_out"):
        raise InterpError(f"This needs one block's or one MLP's output, resid_post.N or mlp_out.N, not {name!r}.")
    wanted = architecture.blocks[site.layer]
    if site.kind == "mlp_out":
        (last, multiplier), *others = architecture.layers[site.layer].outputs("mlp_out")
        if others or multiplier != 1:
            raise InterpError(f"On this model no one module returns {name!r}. Use 'resid_post.{site.layer}'.")
        wanted = architecture.part(last, site.layer)
    return next(path for path, module in architecture.module.named_modules() if module is wanted)


def moved_aliases(family: Family | None, rescales_logits: bool) -> dict[str, str | None]:
    """The aliases (without `blocks.N.`) that TransformerLens puts elsewhere on this kind of model: at the output of
    the module with this path, below the block if it is in one; or, for None, at nothing that we name."""
    moved: dict[str, str | None] = dict.fromkeys(("hook_unembed", "unembed.hook_out") * rescales_logits, "lm_head")
    if family is None:
        return moved
    if family.layers:  # an alias that lies elsewhere in one layer than in another is refused
        by_layer = [moved_aliases(layer, rescales_logits) for layer in set(family.layers)]
        places = {alias: {own.get(alias) for own in by_layer} for one in by_layer for alias in one}
        return {alias: own.pop() if len(own) == 1 else None for alias, own in places.items()}
    if family.attn_post_norm:
        moved["attn.hook_out"] = family.attn_proj
    if family.mlp_post_norm:
        moved["mlp.hook_out"] = next(reversed(family.mlp_chain), None)
    for branch in ("attn", "mlp"):  # it reads these before a multiplier
        if [multiplier for _, multiplier in family.outputs(f"{branch}_out")] not in ([], [1.0]):
            moved |= dict.fromkeys((f"hook_{branch}_out", f"{branch}.hook_out"))
    if family.embed_scale != 1:
        moved |= dict.fromkeys(("hook_embed", "embed.hook_out"))
    if family.mlp_norm is None:
        moved["ln2.hook_in"] = None
    if family.norms_stream:
        after_a_norm = ("hook_embed", "hook_attn_out", "attn.hook_out", "hook_resid_mid", "hook_mlp_in", "ln2.hook_in")
        moved |= dict.fromkeys(after_a_norm)
    return moved


def _parse(architecture: Architecture, name: str) -> list[Site]:
    if architecture.is_decoder and name.startswith("decoder.") and name.split(".")[1] in NUMBERED:
        name = name.removeprefix("decoder.")
    if name.startswith("module:"):
        return _module_sites(architecture, name.removeprefix("module:"))
    if unalias(name) != name and split_alias(name)[1] in (moved := moved_on(architecture)):
        return _moved_sites(architecture, name, moved)
    kind, *numbers = unalias(name).split(".")
    if kind not in (*UNNUMBERED, *NUMBERED):
        return _module_sites(architecture, name)
    if architecture.known_family is None and kind in architecture.refused:
        if _matching_paths(architecture, name):
            return _module_sites(architecture, name)
        raise InterpError(f"This model has no site {name!r}: {architecture.refused[kind]}.")
    if kind in UNNUMBERED:
        if reason := architecture.why_not(kind):
            raise InterpError(f"This model has no site {name!r}: {reason}.")
        if numbers:
            raise InterpError(f"{kind!r} has no layer: write {kind!r}, not {name!r}.")
        return [Site(kind)]
    if not re.fullmatch(r"(-?[0-9]+|\*)(\.([0-9]+|\*))?", ".".join(numbers)):
        raise InterpError(
            f"{name!r} is not a site. Write kind.layer or kind.layer.head, such as '{kind}.0'; "
            f"'{kind}.*' means every layer."
        )
    layers = _layers_meant(architecture, name, kind, numbers[0])
    head = None if numbers[1:] in ([], ["*"]) else int(numbers[1])
    for layer in layers if head is not None else ():
        architecture.check_head(Site(kind, layer), head or 0)
    return [Site(kind, layer, head) for layer in layers]


def _layers_meant(architecture: Architecture, name: str, kind: str, number: str) -> list[int]:
    """`*` is every layer that has such a part. It never passes over one whose self-check has failed."""
    named = range(len(architecture.blocks)) if number == "*" else [architecture.check_layer(int(number))]
    layers = [layer for layer in named if architecture.has(kind, layer)]
    failed = (architecture.failed.get(Site(kind, layer)) for layer in named if architecture.failed)
    if reason := next(filter(None, failed), None) or (not layers and architecture.why_not(kind, named[0])):
        others = architecture.layers_with(kind)
        where = f" These layers have it: {', '.join(map(str, others))}." if others else ""
        raise InterpError(f"This model has no site {name!r}: {reason}.{where}")
    return layers


def moved_on(architecture: Architecture) -> dict[str, str | None]:
    """This model's `moved_aliases`."""
    if "moved" not in architecture.measured:
        fields = getattr(getattr(architecture.config, "text_config", architecture.config), "__dict__", {})
        rescales = any(_RESCALES_LOGITS.fullmatch(field) and value not in (None, 1) for field, value in fields.items())
        rescales = rescales and architecture.unembed is not None
        architecture.measured["moved"] = moved_aliases(architecture.known_family, rescales)
    return architecture.measured["moved"]


def _moved_sites(architecture: Architecture, name: str, moved: dict[str, str | None]) -> list[Site]:
    layer, alias = split_alias(name)
    if moved[alias] is None:
        raise InterpError(
            f"On a model that scales or normalises after its sublayers, TransformerLens's {name!r} is not our "
            f"{unalias(name)!r}, nor any other site. Write our name if you mean that, or else a module's path."
        )
    layers = [site.layer for site in _parse(architecture, f"resid_pre.{layer}")] if layer else [None]
    modules = [architecture.part(moved[alias], index) if layer else architecture.unembed for index in layers]
    paths: dict[object, str] = {module: path for path, module in architecture.given.named_modules()}
    return [Site("module", path=paths[module]) for module in modules]


def _matching_paths(architecture: Architecture, pattern: str) -> list[str]:
    regex = re.compile(re.escape(pattern).replace(r"\*", r"[^.]+"))
    for paths in architecture.paths():
        if found := [path for path in paths if regex.fullmatch(path)]:
            return found
    return [pattern] if architecture.submodule(pattern) is not None else []


def _module_sites(architecture: Architecture, pattern: str) -> list[Site]:
    if paths := _matching_paths(architecture, pattern):
        return [Site("module", path=path) for path in paths]
    in_decoder = pattern.startswith("decoder.") and is_encoder_decoder(architecture.given)
    in_decoder = in_decoder and not architecture.is_decoder
    if in_decoder or (pattern and pattern in dict(architecture.given.named_modules())):
        raise InterpError(
            f"{pattern!r} lies outside {type(architecture.module).__name__}, the part that interp runs.{_DECODER}"
        )
    if architecture.blocks and (advice := _site_advice(architecture, pattern)):
        raise InterpError(f"{pattern!r} is neither a site nor a module of this model. {advice}")
    known = [path for paths in architecture.paths() for path in paths]
    if architecture.blocks:
        known += [*map(str, architecture.all_sites()), *aliases(next(iter(re.findall(r"\d+", pattern)), "0"))]
    raise InterpError(
        f"{pattern!r} is neither a site nor a module of this model.{suggest(pattern, known)} "
        "`model.sites` lists the sites, and `model.module` shows the modules."
    )


def _site_advice(architecture: Architecture, name: str) -> str | None:
    """A hint for a mistyped name whose nearest spelling would suggest the wrong site."""
    if head := re.fullmatch(r"(?:head )?(\d+)\.(\d+)|L(\d+)\.?H(\d+)", name, re.IGNORECASE):
        return f"That head's output is 'z.{'.'.join(filter(None, head.groups()))}'."
    kinds = [kind for kind in NUMBERED if kind not in architecture.refused]
    close = [kind for kind in kinds if kind.startswith(f"{name}_")] or get_close_matches(name, kinds, 1, 0.8)
    if close and name.isidentifier():
        return f"Did you mean {' or '.join(map(repr, close))}? With a layer, that is '{close[-1]}.0'."
    return None
