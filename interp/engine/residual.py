"""The residual stream as a sum of what each component wrote."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine.architecture.site_names import resolve_sites
from interp.engine.capture.text import capture_at
from interp.engine.checks.gaps import relative_gap, tolerance
from interp.engine.positions import At
from interp.engine.runner import Runner
from interp.engine.runtime.activations import Activations
from interp.engine.sites import BRANCHES, Site
from interp.engine.weights.projections import upcast
from interp.engine.weights.views import AttentionWeights, Weights
from interp.errors import InterpError

_WRITERS = {"attn_out": "mixer", "mlp_out": "mlp", "extra_out": "extra"}


@dataclass(frozen=True)
class Component:
    """A writer to the residual stream: `embed`, `pos_embed`, `head`, `attn_bias`, `mlp` or `edits`.

    A `mixer` is a layer's `attn_out` where that has no heads to split it by, and `extra` is its `extra_out`.
    """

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
    architecture, layers = model.architecture, weights.attention_layers()
    target, *others = resolve_sites(architecture, site)
    if others or target.kind not in ("resid_pre", "resid_mid", "resid_post") or target.layer is None:
        raise InterpError(f"Only one residual site, such as 'resid_post.5', can be decomposed; not {site!r}.")
    embeddings = {Component(kind): Site(kind) for kind in ("embed", "pos_embed") if architecture.has(kind)}
    embeddings = embeddings or {Component("embed"): Site("resid_pre", 0)}
    whole = target.layer + (target.kind == "resid_post")
    branches = [Site(kind, layer) for layer in range(whole) for kind in BRANCHES]
    branches += [Site("attn_out", target.layer)] * (target.kind == "resid_mid")
    writers = [
        Site("z", one.layer) if one.kind == "attn_out" and layers[one.layer or 0] else one
        for one in branches
        if architecture.has(one.kind, one.layer)
    ]
    acts = capture_at(model, inputs, [*embeddings.values(), *writers, target, *also], at)
    assert acts.mask is not None

    total = upcast(acts[target])
    parts = {component: acts[one] for component, one in embeddings.items()}
    for writer in writers:
        if writer.kind == "z" and (attention := layers[writer.layer or 0]):
            parts |= _heads(attention, writer, acts[writer], folded, total)
        else:
            parts[Component(_WRITERS[writer.kind], writer.layer)] = acts[writer]
    vectors = torch.stack([part.to(total) for part in parts.values()], dim=-2)
    vectors *= acts.mask.to(total.device)[..., None, None]
    scales = [weights.stream_scale(layer) for layer in range(whole)]
    if set(scales) - {1.0}:
        vectors *= vectors.new_tensor([math.prod(scales[component.layer or 0 :]) for component in parts])[:, None]
    if folded:
        vectors, total = weights.final_norm().centre(vectors), weights.final_norm().centre(total)

    if model.edits:
        vectors = torch.cat([vectors, (total - vectors.sum(-2))[..., None, :]], dim=-2)
        return Decomposition([*parts, Component("edits")], vectors, total, acts)
    gap = relative_gap(vectors.sum(-2), total, vectors.abs().amax(-2))
    if gap > tolerance(model.precision) * (target.layer + 1) ** 0.5:
        raise InterpError(
            f"The components do not add up to '{target}' (off by {gap:.1e} of its size). Something outside "
            "interp changes the stream, such as a hook of your own; express it with `model.edit` instead."
        )
    return Decomposition(list(parts), vectors, total, acts)


def _heads(attention: AttentionWeights, site: Site, z: Tensor, folded: bool, like: Tensor) -> dict[Component, Tensor]:
    scale = attention.output_scale(z)
    if folded:
        z = z - attention.value_bias.repeat_interleave(attention.group, dim=0).to(z.device)
    heads, bias = attention.write(z), attention.output_bias(folded).expand_as(like)
    if scale is not None:
        heads, bias = heads / scale[..., None, None], bias / scale[..., None]
    parts = {Component("head", site.layer, head): written for head, written in enumerate(heads.unbind(-2))}
    return parts | {Component("attn_bias", site.layer): bias}
