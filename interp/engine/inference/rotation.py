"""Settles by numbers what the data flow leaves open: a fused projection's layout, the rotation, and multipliers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from interp.engine.architecture.architecture import Architecture
from interp.engine.architecture.family import Family
from interp.engine.inference.attention import Projections
from interp.engine.inference.blocks import BlockReader
from interp.engine.runtime.passes import is_device_failure
from interp.engine.weights.norms import read_head_norm
from interp.engine.weights.projections import upcast
from interp.engine.weights.rotary import read_rotary

_FITS = 1e-3


def with_rotations(architecture: Architecture, readers: Sequence[BlockReader]) -> list[Family]:
    """Each block's record. The first block of each kind stands for the others."""
    settled: dict[Family, Family] = {}
    for layer, reader in enumerate(readers):
        if reader.record not in settled and reader.projections is not None:
            settled[reader.record] = _best(architecture, layer, reader.record, reader.projections)
    return [settled.get(reader.record, reader.record) for reader in readers]


def _best(architecture: Architecture, layer: int, record: Family, seen: Projections) -> Family:
    """The first candidate that fits, or else the nearest, which the self-checks will refuse."""
    best, least = record, math.inf
    for candidate in _candidates(record):
        architecture.layers[layer] = candidate
        try:
            error, scales = _fit(architecture, layer, seen)
        except Exception as failure:  # a wrong candidate can break in any way
            if is_device_failure(failure):
                raise
            continue
        if error < least:
            best, least = _with_scales(architecture, layer, candidate, scales), error
        if error < _FITS:
            break
    return best


def _candidates(record: Family) -> Iterator[Family]:
    layouts: Any = ("stacked", "per_head") if record.qkv_layout == "stacked" else (record.qkv_layout,)
    styles: Any = (record.rotary_style,)
    if record.rotary is not None and record.rotary_style == "halves":
        styles = ("halves", "half_tables", "interleaved", "complex")
    for layout, style, neighbours in product(layouts, styles, (False, True)[: 1 + (record.rotary is not None)]):
        yield replace(record, qkv_layout=layout, rotary_style=style, rotates_neighbours=neighbours)


@torch.no_grad()
def _fit(architecture: Architecture, layer: int, seen: Projections) -> tuple[float, tuple[float, float]]:
    """The relative error of the queries and keys, after each is multiplied by its best number; and those numbers."""
    errors, scales = [], []
    for kind, projected, attended in zip("qk", seen.projected, seen.attended, strict=True):
        plain = architecture.split_heads(kind, layer, upcast(projected).view(len(attended), attended.shape[2], -1))
        ours = read_head_norm(architecture, kind, layer).apply(plain).transpose(1, 2)
        rotary = read_rotary(architecture, layer, attended.shape[2], ours)
        ours, theirs = (x.cpu().double().flatten() for x in (rotary.rotate(ours) if rotary else ours, attended))
        scales.append(float(ours @ theirs / (ours @ ours)) if ours.any() else 1.0)
        errors.append(float((scales[-1] * ours - theirs).norm() / theirs.norm().clamp_min(1e-30)))
    return max(errors), (scales[0], scales[1])


def _with_scales(architecture: Architecture, layer: int, record: Family, scales: tuple[float, float]) -> Family:
    """A multiplier that the module states is read from there, so that the record suits other sizes too."""
    q, k = (1.0 if math.isclose(scale, 1, rel_tol=_FITS) else float(f"{scale:.7g}") for scale in scales)
    stated = getattr(architecture.part(record.attn, layer), "scaling", None)
    if q != 1 and record.attn_scale == 1 and isinstance(stated, float) and math.isclose(q, stated, rel_tol=_FITS):
        return replace(record, scales_queries=True, attn_scale=None, qk_scales=(1.0, k))
    return replace(record, qk_scales=(q, k))
