"""Checks that the sites of each head are what their names say."""

import torch
from einops import einsum

from interp.engine.capture.fixed_input import capture_sample
from interp.engine.checks.gaps import LENGTH, Gaps, device_gap
from interp.engine.checks.stream import checked_layers, offered
from interp.engine.runner import Runner
from interp.engine.runtime.activations import Activations
from interp.engine.runtime.passes import is_device_failure
from interp.engine.runtime.transfers import widest
from interp.engine.sites import PER_HEAD, VALUES, Site
from interp.engine.weights.norms import read_head_norm
from interp.engine.weights.rotary import read_rotary


def attention_gaps(model: Runner) -> Gaps:
    architecture = model.architecture
    if not (layers := [layer for layer in checked_layers(model) if architecture.offers("z", layer)]):
        return
    attended = [] if architecture.bridged else [Site(VALUES, layer) for layer in layers]
    acts = capture_sample(model, [*offered(model, PER_HEAD, layers), *attended], LENGTH)
    for layer in layers:
        pattern, scores = acts[f"pattern.{layer}"], acts[f"scores.{layer}"]
        values = acts[Site("v" if architecture.bridged else VALUES, layer)].to(pattern)
        values = values.repeat_interleave(pattern.shape[1] // values.shape[2], dim=2)
        pattern = pattern.tril() if architecture.causal else pattern
        mixed = einsum(pattern, values, "b head query key, b key head d -> b query head d")
        if (gate := acts.get(f"attn_gate.{layer}")) is not None:
            mixed = mixed * gate.to(mixed).sigmoid()
        # Pythia's scores reach 1e5, where float32 rounding alone moves the pattern by a percent.
        noise = 4 * torch.finfo(scores.dtype).eps * widest(scores.masked_fill(pattern == 0, 0).abs().max())
        largest = widest(values).abs().cummax(1).values
        largest = largest if architecture.causal else largest[:, -1:].expand_as(largest)
        yield Site("z", layer), (device_gap(mixed, acts[f"z.{layer}"], largest) - noise).clamp(min=0)
        try:
            yield from _projections(model, acts, layer) if architecture.offers("q", layer) else ()
        except Exception as error:  # a rotation that cannot be read leaves the patterns sound
            if is_device_failure(error):
                raise
            yield Site("rot_q", layer), torch.full_like(noise, torch.inf)


def _projections(model: Runner, acts: Activations, layer: int) -> Gaps:
    architecture, queries = model.architecture, acts[f"q.{layer}"]
    rotary = read_rotary(architecture, layer, queries.shape[1], queries)
    for kind in "qk":
        plain = read_head_norm(architecture, kind, layer).apply(acts[f"{kind}.{layer}"]).transpose(1, 2)
        call = acts[f"rot_{kind}.{layer}"].transpose(1, 2)
        yield Site(f"rot_{kind}", layer), device_gap(rotary.rotate(plain) if rotary else plain, call)
    if not architecture.bridged:
        values = acts[f"v.{layer}"]
        if architecture.layers[layer].v_norm is not None:
            values = read_head_norm(architecture, "v", layer).apply(values)
        yield Site("v", layer), device_gap(values, acts[Site(VALUES, layer)])
