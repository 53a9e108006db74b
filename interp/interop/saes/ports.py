"""Where an SAE meets the model, and how the model's activation there becomes what the SAE was trained on.

Many SAEs were trained on a TransformerLens model whose weights had been processed. We leave the weights alone
and apply to the activation what the processing would have done to it, or refuse.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from interp.engine import Model, Norm, Site, family, upcast
from interp.engine.architecture.site_names import resolve_sites
from interp.engine.sites import MAPS, STREAM, split_alias, unalias
from interp.errors import InterpError

PROCESSING = (
    "fold_ln",
    "center_writing_weights",
    "center_unembed",
    "fold_value_biases",
    "refactor_factored_attn_matrices",
)

_PROCESSED = (
    "This SAE was trained on the model's own '{}', which TransformerLens's weight processing has changed. Use a "
    "bridge without compatibility mode."
)
_NORMALISED = re.compile(r"blocks\.([0-9]+)\.(ln1\.hook_normalized|ln2\.hook_normalized|ln2\.hook_out|mlp\.hook_in)")
_IN_A_BLOCK = re.compile(r"(?:[A-Za-z_]\w*\.)+([0-9]+)(?:\.(.+))?")


@dataclass(frozen=True)
class Port:
    """A site that an SAE reads or writes, with the conversion to the activations that it was trained on."""

    site: Site
    convert: Callable[[Tensor], Tensor] | None = None
    conversion: str | None = None
    """What `convert` does, in words."""
    writable: bool = True
    """Whether `convert` only shifts the activation, so that a change to its result is the same change to the site."""
    norm: Norm | None = None
    """The norm that `convert` applies, if it is one."""

    def read(self, value: Tensor) -> Tensor:
        """`[..., width]` in at least float32, with heads side by side."""
        value = upcast(value)
        value = value if self.convert is None else self.convert(value)
        return value.flatten(-2) if self.site.has_head_axis else value


def find_port(model: Model, name: str, head: int | None, processing: Mapping[str, Any]) -> Port:
    """The port for a TransformerLens hook name, one of our sites or a module path."""
    if match := _NORMALISED.fullmatch(name):
        return _after_norm(model, int(match[1]), match[2], bool(processing.get("fold_ln")))
    site = _one_site(model, name, head)
    flags = [flag for flag in PROCESSING if processing.get(flag)]
    if site.kind in MAPS:
        raise InterpError(f"An SAE cannot attach to '{site}', whose width changes with the prompt's length.")
    for flag in flags:
        if _cannot_reproduce(site, flag):
            raise InterpError(
                f"This SAE was trained on weights processed with {flag}, whose effect on '{site}' interp does not "
                "reproduce. Use it through SAELens's SAETransformerBridge."
            )
    if model.processed:
        _refuse_processed(model, site, flags)
    if site.kind in STREAM and "center_writing_weights" in flags and model.weights.final_norm().centres:
        return Port(site, lambda x: x - x.mean(-1, keepdim=True), "centred")
    if site.kind in ("v", "z") and "fold_value_biases" in flags:
        return _without_value_bias(model, site, "fold_ln" in flags)
    return Port(site)


def from_hf_name(model: Model, name: str) -> str:
    """For `find_port`, from an `hf_hook_name` such as `model.layers.3.self_attn.o_proj.input`. It counts blocks,
    whose own path differs between a model's text-only class and its multimodal one."""
    path, _, end = name.rpartition(".")
    path, end = (path, end) if end in ("input", "output") else (name, "output")
    inside = _IN_A_BLOCK.fullmatch(path) if model.n_layers else None
    if inside is None and end == "output":
        return f"module:{path}"
    if inside is not None:
        layer, part = model.layer(int(inside[1])), inside[2] or ""
        if known := _sites_by_module(model, layer).get((part, end)):
            return known.format(layer)
        if end == "output":
            block = model.architecture.blocks[layer]
            return f"module:{next(own for own, module in model.module.named_modules() if module is block)}.{part}"
    raise InterpError(f"The input of the module {path!r} is not a site. Name the module before it.")


def _sites_by_module(model: Model, layer: int) -> dict[tuple[str | None, str], str]:
    """The inputs and outputs of a block's parts that have names, so that processed weights are allowed for."""
    found: dict[tuple[str | None, str], str] = {("", "input"): "resid_pre.{}", ("", "output"): "resid_post.{}"}
    architecture = model.architecture
    if architecture.known_family is None:
        return found
    block = family(architecture.family.name) if architecture.bridged else architecture.layers[layer]
    found[block.attn_proj, "input"], found[block.mlp_proj, "input"] = "z.{}", "mlp_post.{}"
    if not block.attn_outputs:  # or else the site is not that module's output as it is
        found[block.attn_post_norm or block.attn_proj, "output"] = "attn_out.{}"
    if block.mlp and not block.mlp_outputs:
        found[block.mlp_post_norm or block.mlp_chain[-1], "output"] = "mlp_out.{}"
    if not block.norms_stream:
        found[block.mlp_norm, "input"], found[block.attn_norm, "input"] = "mlp_in.{}", "resid_pre.{}"
        found[next(iter(block.mlp_chain), None), "input"] = "blocks.{}.mlp.hook_in"
        if architecture.has("mlp_pre", layer) and not block.shares_norm:  # or else its own output serves
            found[block.mlp_norm, "output"] = "blocks.{}.mlp.hook_in"
    return found


def _one_site(model: Model, name: str, head: int | None) -> Site:
    record = model.architecture.known_family
    if record is not None and record.norms_stream and split_alias(name)[1].startswith("hook_"):
        name = unalias(name)  # a DC-SAE's export names an encoder's sites so
    site, *others = resolve_sites(model.architecture, name)
    if others:
        raise InterpError(f"An SAE attaches to one site, but {name!r} names {1 + len(others)}.")
    if head is None or site.head is not None:
        return site
    model.architecture.check_head(site, head)
    return Site(site.kind, site.layer, head)


def _cannot_reproduce(site: Site, flag: str) -> bool:
    changed = {
        "fold_ln": ("final_norm",),
        "center_unembed": ("logits",),
        "refactor_factored_attn_matrices": ("q", "k", "v", "rot_q", "rot_k", "z"),
    }
    return site.path is not None or site.kind in changed.get(flag, ())


def _refuse_processed(model: Model, site: Site, flags: list[str]) -> None:
    """Processing can be applied to an activation, but not taken back."""
    if site.kind in STREAM:
        lost = model.weights.final_norm().centres and "center_writing_weights" not in flags
    elif site.kind in ("v", "z"):
        lost = "fold_value_biases" not in flags
    else:
        lost = site.kind in ("final_norm", "logits", "module")
    if lost:
        raise InterpError(_PROCESSED.format(site))


def _without_value_bias(model: Model, site: Site, fold_ln: bool) -> Port:
    assert site.layer is not None
    attention = model.weights.attention(site.layer)
    if attention.norm.centres and not fold_ln:
        raise InterpError(
            f"This SAE was trained on weights processed with fold_value_biases but not fold_ln, whose effect on "
            f"'{site}' interp does not reproduce. Use it through SAELens's SAETransformerBridge."
        )
    bias = attention.value_bias.repeat_interleave(attention.group if site.kind == "z" else 1, dim=0)
    bias = bias if site.head is None else bias[site.head]
    return Port(site, lambda x: x - bias.to(x), "without the value bias")


def _after_norm(model: Model, layer: int, point: str, fold_ln: bool) -> Port:
    """Transcoders read the output of a norm, which is no site of ours but follows from the one before it."""
    weights, before_attention, block = (
        model.weights,
        point.startswith("ln1"),
        model.architecture.layers[model.layer(layer)],
    )
    if point.startswith("ln") and (block.attn_norm if before_attention else block.mlp_norm) is None:
        raise InterpError(f"This model has no norm before its sublayers, so it has no {point!r}.")
    site = _one_site(model, f"{'resid_pre' if before_attention else 'mlp_in'}.{layer}", None)
    norm = (weights.attention(layer) if before_attention else weights.mlp(layer)).norm
    if fold_ln or point.endswith("hook_normalized"):
        bare = replace(norm, gain=torch.ones_like(norm.gain), shift=torch.zeros_like(norm.shift))
        return Port(site, norm.normalise, "normalised", writable=False, norm=bare)
    if model.processed:
        raise InterpError(_PROCESSED.format(point))
    return Port(site, lambda x: norm.normalise(x) * norm.gain + norm.shift, "after the norm", writable=False, norm=norm)
