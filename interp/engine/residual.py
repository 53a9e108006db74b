"""The residual stream as a sum of what each component wrote."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine.architecture.site_names import resolve_sites
from interp.engine.capture.text import capture_at
from interp.engine.checks import relative_gap, tolerance
from interp.engine.positions import At
from interp.engine.runner import Runner
from interp.engine.runtime.activations import Activations
from interp.engine.weights.projections import upcast
from interp.engine.weights.views import Weights
from interp.errors import InterpError


@dataclass(frozen=True)
class Component:
    """A writer to the residual stream: `embed`, `pos_embed`, `head`, `attn_bias`, `mlp` or `edits`."""

    kind: str
    layer: int | None = None
    head: int | None = None

    def __str__(self) -> str:
        numbers = ".".join(str(number) for number in (self.layer, self.head) if number is not None)
        return f"{self.kind} {numbers}".strip()


@dataclass(frozen=True)
class Decomposition:
    """`vectors.sum(-2)` is `total`. With edits active, the component `edits` holds what they put in directly."""

    components: list[Component]
    vectors: Float[Tensor, "prompt *position component d_model"]
    total: Float[Tensor, "prompt *position d_model"]
    activations: Activations
    """The capture that it was made from."""


def decompose(
    model: Runner, weights: Weights, inputs: Any, site: str, at: At | None, folded: bool, also: list[str]
) -> Decomposition:
    target, *others = resolve_sites(model.architecture, site)
    if others or target.kind not in ("resid_pre", "resid_mid", "resid_post") or target.layer is None:
        raise InterpError(f"Only one residual site, such as 'resid_post.5', can be decomposed; not {site!r}.")
    attention_layers = range(target.layer + (target.kind != "resid_pre"))
    mlp_layers = range(target.layer + (target.kind == "resid_post"))
    embeddings = [kind for kind in ("embed", "pos_embed") if kind not in model.architecture.refused]
    names = [*embeddings, *(f"z.{i}" for i in attention_layers), *(f"mlp_out.{i}" for i in mlp_layers)]
    acts = capture_at(model, inputs, [*names, target, *also], at)
    assert acts.mask is not None

    total = upcast(acts[target])
    parts = {Component(kind): acts[kind] for kind in embeddings}
    for layer in attention_layers:
        attention, z = weights.attention(layer), acts[f"z.{layer}"]
        scale = attention.output_scale(z)
        if folded:
            z = z - attention.value_bias.repeat_interleave(attention.group, dim=0).to(z.device)
        heads, bias = attention.write(z), attention.output_bias(folded).expand_as(total)
        if scale is not None:
            heads, bias = heads / scale[..., None, None], bias / scale[..., None]
        parts |= {Component("head", layer, head): written for head, written in enumerate(heads.unbind(-2))}
        parts[Component("attn_bias", layer)] = bias
        if layer in mlp_layers:
            parts[Component("mlp", layer)] = acts[f"mlp_out.{layer}"]
    vectors = torch.stack([part.to(total) for part in parts.values()], dim=-2)
    vectors *= acts.mask.to(total.device)[..., None, None]
    if folded:
        vectors, total = weights.final_norm().centre(vectors), weights.final_norm().centre(total)

    if model.edits:
        vectors = torch.cat([vectors, (total - vectors.sum(-2))[..., None, :]], dim=-2)
        return Decomposition([*parts, Component("edits")], vectors, total, acts)
    gap = relative_gap(vectors.sum(-2), total, vectors.abs().amax(-2))
    if gap > tolerance(model.precision) * max(len(attention_layers), 1) ** 0.5:
        raise InterpError(
            f"The components do not add up to '{target}' (off by {gap:.1e} of its size). Something outside "
            "interp changes the stream, such as a hook of your own; express it with `model.edit` instead."
        )
    return Decomposition(list(parts), vectors, total, acts)
