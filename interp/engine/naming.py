"""From what a user types to sites of one model."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import TYPE_CHECKING

from interp.engine.sites import NUMBERED, UNNUMBERED, Site, aliases, moved_aliases, split_alias, unalias
from interp.errors import InterpError, suggest

if TYPE_CHECKING:
    from interp.engine.anatomy import Anatomy

SiteNames = str | Site | Iterable[str | Site]
_RESCALES_LOGITS = re.compile(
    r"(final|output)_logit_softcapping|logits_soft_cap|logits?_scal(e|ing)|lm_head_multiplier"
)
"""Fields of a configuration by which the logits differ from the output of the head."""


def resolve(anatomy: "Anatomy", names: SiteNames) -> dict[Site, str]:
    if isinstance(names, str | Site) or not isinstance(names, Iterable):
        names = [names]
    found: dict[Site, str] = {}
    for name in names:
        if not isinstance(name, str | Site):
            raise InterpError(f"A site is a name such as 'resid_post.5', not {name!r}.")
        text = name.name if isinstance(name, Site) else str(name)
        for site in _parse(anatomy, text):
            found.setdefault(site, str(site) if "*" in text else str(name))
    if not found:
        raise InterpError("No site was named. `model.sites` lists them; 'resid_post.*' is every layer.")
    return found


def _parse(anatomy: "Anatomy", name: str) -> list[Site]:
    if name.startswith("module:"):
        return _module_sites(anatomy, name.removeprefix("module:"))
    if unalias(name) != name and split_alias(name)[1] in (moved := moved_on(anatomy)):
        return _moved_sites(anatomy, name, moved)
    kind, *numbers = unalias(name).split(".")
    if kind not in (*UNNUMBERED, *NUMBERED):
        return _module_sites(anatomy, name)
    if kind in anatomy.refused:
        if anatomy.known_family is None and _matching_paths(anatomy, name):
            return _module_sites(anatomy, name)
        raise InterpError(f"This model has no site {name!r}: {anatomy.refused[kind]}.")
    if kind in UNNUMBERED:
        if numbers:
            raise InterpError(f"{kind!r} has no layer: write {kind!r}, not {name!r}.")
        return [Site(kind)]
    if not re.fullmatch(r"(-?[0-9]+|\*)(\.([0-9]+|\*))?", ".".join(numbers)):
        raise InterpError(
            f"{name!r} is not a site. Write kind.layer or kind.layer.head, such as '{kind}.0'; "
            f"'{kind}.*' means every layer."
        )
    layers = range(len(anatomy.blocks)) if numbers[0] == "*" else [anatomy.check_layer(int(numbers[0]))]
    head = None if numbers[1:] in ([], ["*"]) else int(numbers[1])
    if head is not None:
        anatomy.check_head(Site(kind, layers[0]), head)
    return [Site(kind, layer, head) for layer in layers]


def moved_on(anatomy: "Anatomy") -> dict[str, str | None]:
    """This model's `moved_aliases`."""
    fields = getattr(getattr(anatomy.config, "text_config", anatomy.config), "__dict__", {})
    rescales = any(_RESCALES_LOGITS.fullmatch(field) and value not in (None, 1) for field, value in fields.items())
    return moved_aliases(anatomy.known_family, rescales and anatomy.unembed is not None)


def _moved_sites(anatomy: "Anatomy", name: str, moved: dict[str, str | None]) -> list[Site]:
    layer, alias = split_alias(name)
    if moved[alias] is None:
        raise InterpError(
            f"On a model that normalises after its sublayers, TransformerLens's {name!r} is not our {unalias(name)!r}, "
            "nor any other site. Write our name if you mean that, or else a module's path."
        )
    layers = [site.layer for site in _parse(anatomy, f"resid_pre.{layer}")] if layer else [None]
    modules = [anatomy.part(moved[alias], index) if layer else anatomy.unembed for index in layers]
    paths: dict[object, str] = {module: path for path, module in anatomy.given.named_modules()}
    return [Site("module", path=paths[module]) for module in modules]


def _matching_paths(anatomy: "Anatomy", pattern: str) -> list[str]:
    regex = re.compile(re.escape(pattern).replace(r"\*", r"[^.]+"))
    for paths in anatomy.paths():
        if found := [path for path in paths if regex.fullmatch(path)]:
            return found
    return [pattern] if anatomy.submodule(pattern) is not None else []


def _module_sites(anatomy: "Anatomy", pattern: str) -> list[Site]:
    if paths := _matching_paths(anatomy, pattern):
        return [Site("module", path=path) for path in paths]
    if pattern in dict(anatomy.given.named_modules()) and pattern:
        raise InterpError(f"{pattern!r} lies outside {type(anatomy.module).__name__}, the part that interp runs.")
    if anatomy.blocks and (advice := _site_advice(anatomy, pattern)):
        raise InterpError(f"{pattern!r} is neither a site nor a module of this model. {advice}")
    known = [path for paths in anatomy.paths() for path in paths]
    if anatomy.blocks:
        known += [*map(str, anatomy.all_sites()), *aliases(next(iter(re.findall(r"\d+", pattern)), "0"))]
    raise InterpError(
        f"{pattern!r} is neither a site nor a module of this model.{suggest(pattern, known)} "
        "`model.sites` lists the sites, and `model.module` shows the modules."
    )


def _site_advice(anatomy: "Anatomy", name: str) -> str | None:
    """For names whose nearest spelling is a site that means something else."""
    if head := re.fullmatch(r"(?:head )?(\d+)\.(\d+)|L(\d+)\.?H(\d+)", name, re.IGNORECASE):
        return f"That head's output is 'z.{'.'.join(filter(None, head.groups()))}'."
    kinds = [kind for kind in NUMBERED if kind not in anatomy.refused]
    close = [kind for kind in kinds if kind.startswith(f"{name}_")] or get_close_matches(name, kinds, 1, 0.8)
    if close and name.isidentifier():
        return f"Did you mean {' or '.join(map(repr, close))}? With a layer, that is '{close[-1]}.0'."
    return None
