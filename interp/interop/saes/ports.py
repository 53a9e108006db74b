"""Where an SAE meets the model, and how the model's activation there becomes what the SAE was trained on.

Many SAEs were trained on a TransformerLens model whose weights had been processed. We leave the weights alone
and apply to the activation what the processing would have done to it, or refuse.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from interp.engine import Model, Site, widened
from interp.engine.sites import MAPS
from interp.errors import InterpError

PROCESSING = (
    "fold_ln",
    "center_writing_weights",
    "center_unembed",
    "fold_value_biases",
    "refactor_factored_attn_matrices",
)
STREAM = ("embed", "pos_embed", "resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_in", "mlp_out")
"""The residual stream and what is written to it."""

_PROCESSED = (
    "This SAE was trained on the model's own '{}', which TransformerLens's weight processing has changed. Use a "
    "bridge without compatibility mode."
)
_NORMALISED = re.compile(r"blocks\.([0-9]+)\.(ln1\.hook_normalized|ln2\.hook_normalized|ln2\.hook_out|mlp\.hook_in)")


@dataclass(frozen=True)
class Port:
    site: Site
    convert: Callable[[Tensor], Tensor] | None = None
    conversion: str | None = None
    """What `convert` does, in words."""
    writable: bool = True
    """Whether `convert` only shifts the activation, so that a change to its result is the same change to the site."""

    def read(self, value: Tensor) -> Tensor:
        """`[..., width]` in at least float32, with heads side by side."""
        value = widened(value)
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


def _one_site(model: Model, name: str, head: int | None) -> Site:
    site, *others = model.anatomy.resolve(name)
    if others:
        raise InterpError(f"An SAE attaches to one site, but {name!r} names {1 + len(others)}.")
    if head is None or site.head is not None:
        return site
    model.anatomy.check_head(site, head)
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
    before_attention = point.startswith("ln1")
    site = _one_site(model, f"{'resid_pre' if before_attention else 'mlp_in'}.{layer}", None)
    norm = (model.weights.attention(layer) if before_attention else model.weights.mlp(layer)).norm
    if fold_ln or point.endswith("hook_normalized"):
        return Port(site, norm.normalise, "normalised", writable=False)
    if model.processed:
        raise InterpError(_PROCESSED.format(point))
    return Port(site, lambda x: norm.normalise(x) * norm.gain + norm.shift, "after the norm", writable=False)
