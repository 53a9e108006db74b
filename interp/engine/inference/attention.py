"""Reads an attention module's record off the data flow: its heads, projections, norms, gate and scale."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from interp.engine.architecture.architecture import configured_heads
from interp.engine.architecture.family import Family, HeadLayout
from interp.engine.inference.dataflow import (
    COLUMNS,
    KERNEL,
    MODULE,
    ROWS,
    Attention,
    ModuleCall,
    Sum,
    ancestors,
    linear_calls,
)
from interp.engine.weights.projections import is_linear
from interp.engine.weights.views import usual_scale


@dataclass(frozen=True)
class Projections:
    """For `q` and `k`: the projection's output, and what attention was given as `[batch, head, position, d_head]`."""

    projected: tuple[Tensor, Tensor]
    attended: tuple[Tensor, Tensor]


def find_attention(call: ModuleCall) -> Attention | None:
    """What this module itself computes: by a kernel, or as a product, a softmax and a product."""
    if call.attention is not None or [len(operands) for _, operands in call.steps] != [2, 1, 2]:
        return call.attention
    (scores, (query, key)), (_, (logits,)), (mixed, _) = call.steps
    return Attention(query, key.mT, (scores.operands[0], scores.operands[1], mixed.operands[1]), True, None, logits)


def read_attention(
    record: Family, call: ModuleCall, paths: dict[nn.Module, str], trunk_paths: dict[nn.Module, str], config: Any
) -> tuple[Family, Projections | None]:
    attention, linears = find_attention(call), linear_calls(call)
    assert attention is not None
    query, key = (x.reshape(ROWS, -1, *x.shape[-2:]) for x in (attention.query, attention.key))
    output = _output_projection(call, linears)
    if output is None or query.shape[2] != COLUMNS or key.shape[2] != COLUMNS or query.shape[1] % key.shape[1]:
        return record, None
    heads = HeadLayout(query.shape[1], key.shape[1], query.shape[3])
    scale, biased = _scale(attention, query, key)
    record = replace(
        record,
        attn_inline=attention.inline,
        attn_proj=paths[output.module],
        heads=None if heads == configured_heads(config) else heads,
        attn_scale=None if math.isclose(scale, usual_scale(call.module, heads), rel_tol=1e-4) else scale,
        biased_scores=biased,
    )
    own = [call for call in linears if call is not output]
    feeding = [_feeding(total, own) for total in attention.sums]
    if not all(feeding):
        return replace(record, shares_kv=bool(feeding[0]) and not feeding[1]), None
    q, k, v = (found[0] for found in feeding)
    gates = [one for one in _feeding(output.input, own) if not any(one in found for found in feeding)]
    layout = _layout(q, k, v, heads)
    if any(found[1:] or found[0].input.keys() != call.input.keys() for found in feeding) or gates[1:] or not layout:
        return record, None
    norms = [_norm_after(linear, total, call, paths) for linear, total in zip((q, k, v), attention.sums, strict=True)]
    gate = q if layout == "gated" else next(iter(gates), None)
    record = replace(
        record,
        qkv=(paths[q.module], paths[k.module], paths[v.module]),
        qkv_layout=layout,
        attn_gate=None if gate is None else paths[gate.module],
        qk_norms=(norms[0], norms[1]) if norms[0] and norms[1] else None,
        v_norm=norms[2],
    )
    assert q.tensor is not None
    assert k.tensor is not None
    return _with_rotary(record, attention.sums[0], trunk_paths), Projections((q.tensor, k.tensor), (query, key))


def _output_projection(call: ModuleCall, linears: list[ModuleCall]) -> ModuleCall | None:
    """The last linear layer, if it reads what attention gave."""
    if not linears:
        return None
    behind = ancestors(linears[-1].input, lambda value: not call.contains(value))
    attended = any(value.operation in (KERNEL, "softmax", "scaled_dot_product_attention") for value in behind)
    return linears[-1] if attended else None


def _feeding(total: Sum, linears: list[ModuleCall]) -> list[ModuleCall]:
    """The nearest of these linear layers behind a tensor."""
    behind = ancestors(total, lambda value: value.is_output_of(is_linear))
    return [call for call in linears if any(value in call.output for value in behind)]


def _layout(q: ModuleCall, k: ModuleCall, v: ModuleCall, heads: HeadLayout) -> Any:
    """A fused projection is taken as `stacked` until the numbers say otherwise."""
    queries, keys = heads.queries * heads.width, heads.keys * heads.width
    if q is k is v:
        return "stacked" if q.shape[-1] == queries + 2 * keys else None
    if len({q, k, v}) < 3 or k.shape[-1] != keys:
        return None
    return {queries: "separate", 2 * queries: "gated"}.get(q.shape[-1])


def _norm_after(linear: ModuleCall, total: Sum, call: ModuleCall, paths: dict[nn.Module, str]) -> str | None:
    behind = ancestors(total, lambda value: value.is_output_of(is_linear))
    found = (value.call for value in behind if value.operation == MODULE and value.call in call.children)
    norms = [one for one in found if one and not is_linear(one.module) and _feeding(one.input, [linear])]
    return next((paths[one.module] for one in norms if one.arguments[0][0] == one.shape), None)


def _with_rotary(record: Family, query: Sum, trunk_paths: dict[nn.Module, str]) -> Family:
    """The module behind the query whose output has no weights of the layer in it."""
    behind = ancestors(query, lambda value: value.is_output_of(lambda part: is_linear(part) or _turns(part)))
    rotary = next((value.call for value in behind if value.is_output_of(_turns)), None)
    if rotary is None or rotary.module not in trunk_paths:
        return record
    shapes = [one[0] for one in rotary.arguments[1:] if isinstance(one, tuple)]
    return replace(
        record,
        rotary=trunk_paths[rotary.module],
        rotary_style="by_layer_type" if any(isinstance(one, str) for one in rotary.arguments) else "halves",
        position_axes=shapes[0][0] if shapes and len(shapes[0]) == 3 else 0,
    )


def _turns(module: nn.Module) -> bool:
    """Whether it could give the tables of a rotation: it has frequencies, and nothing that is learned."""
    return bool(module._buffers) and not any(True for _ in module.parameters())


def _scale(attention: Attention, query: Tensor, key: Tensor) -> tuple[float, bool]:
    """The scale of the scores, by least squares where no kernel was told it, and whether they also have a bias."""
    scale = attention.scale or query.shape[-1] ** -0.5
    if attention.scores is None or not attention.scores.is_floating_point():
        return scale, False
    scores = attention.scores.detach().cpu().double()
    if attention.scale is not None:  # a mask for SDPA
        return scale, bool(((scores != 0) & (scores > -1e4)).any())
    products = query.cpu().double() @ key.cpu().double().repeat_interleave(query.shape[1] // key.shape[1], 1).mT
    seen = (scores := scores.view_as(products)) > -1e4
    scores, products = scores[seen], products[seen]
    if not products.any():
        return scale, bool(scores.any())
    fitted = float(scores @ products / products.square().sum())
    biased = bool((scores - fitted * products).norm() > 1e-4 * scores.norm())
    return scale if biased else float(f"{fitted:.7g}"), biased
