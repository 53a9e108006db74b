"""Checks that the folded views of the weights reproduce the activations and the logits."""

from collections.abc import Callable
from functools import partial

import torch

from interp.engine.capture.fixed_input import capture_sample
from interp.engine.checks.gaps import LENGTH, Gaps, device_gap
from interp.engine.checks.stream import offered
from interp.engine.runner import Runner
from interp.engine.runtime.activations import Activations
from interp.engine.runtime.passes import is_device_failure
from interp.engine.runtime.transfers import widest
from interp.engine.sites import PER_HEAD, PROJECTED, Site
from interp.engine.weights.views import Weights
from interp.errors import InterpError

_HEADS = (*(kind for kind in PER_HEAD if kind != "scores"), "resid_pre", "attn_out")
_MLP = ("resid_pre", "resid_mid", "mlp_in", "mlp_pre", "mlp_post", "mlp_out")


def weight_gaps(model: Runner) -> Gaps:
    """Only of the parts that the other checks have left."""
    weights, last = Weights(model.architecture, {}), model.n_layers - 1
    attending = [layer for layer in range(last + 1) if not weights.why_not("z", layer)]
    dense = [layer for layer in {*model.architecture.distinct_layers(), last} if not weights.why_not("mlp_pre", layer)]
    ends = [] if weights.why_not("logits") else [Site("resid_post", last), Site("logits")]
    sites = [site for site in offered(model, _HEADS, attending) if site not in model.architecture.failed]
    if not (sites := [*sites, *offered(model, _MLP, dense), *ends]):
        return
    acts = capture_sample(model, sites, LENGTH)
    parts: list[tuple[Site, Callable[[], Gaps]]] = [
        *((Site("attn_out", layer), partial(_attention, model, weights, acts, layer)) for layer in attending),
        *((Site("mlp_out", layer), partial(_mlp, weights, acts, layer)) for layer in dense),
        *((site, partial(_logits, weights, acts, last)) for site in ends[1:]),
    ]
    for site, gaps in parts:
        try:
            yield from gaps()
        except Exception as error:  # one part that cannot be read leaves the others sound
            if is_device_failure(error) or isinstance(error, InterpError):
                raise
            yield site, torch.tensor(torch.inf)


def _attention(model: Runner, weights: Weights, acts: Activations, layer: int) -> Gaps:
    attention, z = weights.attention(layer), acts[f"z.{layer}"]
    written, scale = attention.write(z), attention.output_scale(z)
    total, size = written.sum(-2) + attention.output_bias(folded=False), written.abs().amax(-2)
    total, size = (total, size) if scale is None else (total / scale[..., None], size / scale[..., None])
    yield Site("attn_out", layer), device_gap(total, acts[f"attn_out.{layer}"], size)
    entering = attention.norm.normalise(acts[f"resid_pre.{layer}"])
    for site in (Site(kind, layer) for kind in PROJECTED if Site(kind, layer) in acts):
        yield site, device_gap(attention.project(site.kind, entering).flatten(2), acts[site].flatten(2))
    if weights.why_not("scores", layer):
        return
    queries, keys = (acts[f"rot_{kind}.{layer}"][0].transpose(0, 1).to(entering) for kind in "qk")
    products = queries @ keys.repeat_interleave(attention.group, dim=0).mT * attention.scale
    softmax, positions = attention.softmax(slice(None)), torch.arange(products.shape[-1], device=products.device)
    ours = softmax(products.transpose(0, 1), softmax.mask(positions, len(positions))[:, None]).transpose(0, 1)
    noise = 4 * torch.finfo(model.precision).eps * widest(products.abs().max())
    gap = device_gap(ours, acts[f"pattern.{layer}"][0], torch.ones_like(ours))
    yield Site("pattern", layer), (gap - noise).clamp(min=0)


def _mlp(weights: Weights, acts: Activations, layer: int) -> Gaps:
    mlp = weights.mlp(layer)
    stream = next(acts[site] for kind in ("mlp_in", "resid_mid", "resid_pre") if (site := Site(kind, layer)) in acts)
    yield Site("mlp_pre", layer), device_gap(mlp.project(mlp.norm.normalise(stream)), acts[f"mlp_pre.{layer}"])
    yield Site("mlp_out", layer), device_gap(mlp.write(acts[f"mlp_post.{layer}"]), acts[f"mlp_out.{layer}"])


def _logits(weights: Weights, acts: Activations, last: int) -> Gaps:
    yield Site("logits"), device_gap(weights.unembedding().logits(acts[f"resid_post.{last}"]), acts["logits"])
