"""Checks that a block's output is the sum of its branches, and that an edit of each arrives where it should."""

from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor

from interp.engine.capture.fixed_input import capture_sample
from interp.engine.checks.gaps import LENGTH, Gaps, device_gap
from interp.engine.edits.applying import EditHook
from interp.engine.edits.edit import Apply
from interp.engine.runner import Runner
from interp.engine.runtime.activations import Activations
from interp.engine.sites import BRANCHES, STREAM, Site


def checked_layers(model: Runner) -> range:
    """Images and sounds have so many positions that only the first layer is checked."""
    return range(model.n_layers if model.architecture.follows_calls else 1)


def offered(model: Runner, kinds: Iterable[str], layers: Iterable[int | None]) -> list[Site]:
    return [Site(kind, layer) for layer in layers for kind in kinds if model.architecture.offers(kind, layer)]


def edited_sample(model: Runner, sites: Iterable[Site], values: dict[Site, Tensor]) -> Activations:
    """The fixed input's activations, with these values put in."""
    edits = [EditHook(site, Apply(site.name, lambda x, new=new: new.to(x))) for site, new in values.items()]  # type: ignore[misc]
    return capture_sample(model, sites, LENGTH, edits)


def stream_gaps(model: Runner) -> Gaps:
    architecture = model.architecture
    layers = [layer for layer in checked_layers(model) if offered(model, BRANCHES, [layer])]
    crossed = _cross_attention(model)
    embeddings = offered(model, STREAM[:2], [None])
    sites = [*embeddings, *offered(model, STREAM[2:], checked_layers(model)), *crossed.values()]
    with ExitStack() as hooks:
        normalised = list[Tensor]()
        if architecture.reads_tokens and architecture.offers("final_norm"):
            norm = architecture.part(architecture.family.final_norm)
            hooks.enter_context(norm.register_forward_pre_hook(lambda _, args: normalised.append(args[0].clone())))
            sites.append(Site("final_norm"))
        acts = capture_sample(model, sites, LENGTH)
    for entering in normalised[-1:]:  # trials of the blocks' axes may come first
        last = acts[f"resid_post.{model.n_layers - 1}"]
        yield (
            Site("final_norm"),
            device_gap(entering, last) if entering.shape == last.shape else torch.tensor(torch.inf),
        )
    if embeddings and not architecture.family.norms_stream:
        parts = [acts[site] for site in embeddings]
        yield Site("embed"), device_gap(torch.stack(parts).sum(0), acts["resid_pre.0"], *parts)
    for layer in layers:
        yield from _sums(model, acts, layer, crossed)
        if layer + 1 in checked_layers(model):
            post = acts[f"resid_post.{layer}"]
            yield Site("resid_post", layer), device_gap(post, acts[f"resid_pre.{layer + 1}"])
    distinct = [layer for layer in architecture.distinct_layers() if layer in layers]
    if distinct and architecture.reads_tokens and not architecture.family.norms_stream:
        yield from _edits_arrive(model, acts, distinct)
        yield from _read_apart(model, acts, [layer for layer in distinct if architecture.parallel(layer)])


def _sums(model: Runner, acts: Activations, layer: int, crossed: dict[int, Site], edited: bool = False) -> Gaps:
    architecture, block = model.architecture, model.architecture.layers[layer]

    def settled(path: str | None, stream: Tensor) -> Tensor:
        return architecture.part(path, layer).forward(stream).to(stream) if block.norms_stream else stream

    pre = acts[f"resid_pre.{layer}"]
    attn, mlp, extra = (acts.get(f"{kind}.{layer}", torch.zeros_like(pre)) for kind in BRANCHES)
    middle = settled(block.attn_norm, pre + attn + (acts[crossed[layer]] if layer in crossed else 0))
    sums = {"resid_mid": middle, "attn_in": pre, "mlp_in": pre if architecture.parallel(layer) else middle}
    sums["extra_in"] = middle + mlp
    if edited:
        middle, sums = acts.get(f"resid_mid.{layer}", middle), {}
    sums["resid_post"] = settled(block.mlp_norm, middle + mlp + extra) * block.stream_scale
    for kind, total in sums.items():
        if f"{kind}.{layer}" in acts:
            yield Site(kind, layer), device_gap(total, acts[f"{kind}.{layer}"], pre, attn, mlp)


def _edits_arrive(model: Runner, plain: Activations, layers: list[int]) -> Gaps:
    """One more pass, with the tokens of the stream in reverse, and each branch given an input of its own.

    A mixer that gets its usual input must give its usual output, and an MLP must treat each token by itself.
    """
    architecture, values, expected = model.architecture, {}, {}
    for layer in layers:
        values[Site("resid_pre", layer)] = plain[f"resid_pre.{layer}"].flip(1)
        if (site := Site("attn_in", layer)) in plain and not architecture.layers[layer].shares_kv:
            values[site], expected[site] = plain[site], plain[f"attn_out.{layer}"]
        elif (site := Site("attn_out", layer)) in plain:
            values[site] = plain[site].roll(1, 1)
        if (site := Site("resid_mid", layer)) in plain:
            values[site] = plain[site].roll(2, 1)
        if (site := Site("mlp_in", layer)) in plain:
            values[site], expected[site] = plain[site].roll(3, 1), plain[f"mlp_out.{layer}"].roll(3, 1)
    acts = edited_sample(model, offered(model, STREAM[2:], layers), values)
    for site, output in expected.items():
        yield site, device_gap(acts[Site(site.kind.replace("_in", "_out"), site.layer)], output)
    for layer in layers:
        yield from _sums(model, acts, layer, {}, edited=True)


def _read_apart(model: Runner, plain: Activations, layers: list[int]) -> Gaps:
    """In a parallel block, an edit of what the MLP reads must leave the mixer alone."""
    if inputs := offered(model, ["mlp_in"], layers):
        values = {site: plain[site] for site in offered(model, ["resid_pre"], layers)}
        values |= {site: plain[site].flip(1) for site in inputs}
        for name, output in edited_sample(model, offered(model, ["attn_out"], layers), values).items():
            yield Site("mlp_in", int(name.partition(".")[2])), device_gap(output, plain[name])


def _cross_attention(model: Runner) -> dict[int, Site]:
    """Each layer's cross-attention, if the model has an encoder."""
    architecture, family = model.architecture, model.architecture.family
    if family.cross_attn is None or not getattr(architecture.module.config, "is_encoder_decoder", False):
        return {}
    paths = {part: path for path, part in architecture.module.named_modules()}
    parts = {layer: architecture.part(family.cross_attn, layer) for layer in checked_layers(model)}
    return {layer: Site("module", path=paths[part]) for layer, part in parts.items()}
