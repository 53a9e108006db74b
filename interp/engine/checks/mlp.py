"""Checks the sites inside an MLP: its neurons, or its router and experts. One block of each kind stands for all."""

import torch
from torch import Tensor

from interp.engine.capture.fixed_input import capture_sample
from interp.engine.checks.gaps import LENGTH, Gaps, device_gap
from interp.engine.checks.stream import checked_layers, edited_sample, offered
from interp.engine.edits.applying import EditHook
from interp.engine.edits.edit import Replace
from interp.engine.runner import Runner
from interp.engine.runtime.transfers import widest
from interp.engine.sites import ROUTING, Site


def neuron_gaps(model: Runner) -> Gaps:
    """With the gate held at one number, the neurons are a multiple of the other branch. With the two swapped, not."""
    architecture = model.architecture
    for layer in _layers_with(model, "mlp_pre"):
        block, seen = architecture.layers[layer], list[Tensor]()
        branch = architecture.part(block.mlp_linear or block.mlp_pre, layer)
        branch = getattr(branch, "hook_out", branch) if architecture.bridged else branch
        held = [EditHook(site := Site("mlp_pre", layer), Replace(site.name, torch.tensor(1.0)))]
        with branch.register_forward_hook(lambda _, args, value, seen=seen: seen.append(widest(value))):
            acts = capture_sample(model, offered(model, ("mlp_post", "mlp_out"), [layer]), LENGTH, held)
        neurons = acts[f"mlp_post.{layer}"]
        wide = widest(neurons).flatten(0, -2)
        if seen[0].shape[-1] != wide.shape[1] * (1 + block.fuses_gate):
            yield site, torch.tensor(torch.inf)
        linear = seen[0].flatten(0, -2)[:, -wide.shape[1] :].to(wide) if block.mlp_linear else torch.ones_like(wide)
        yield site, device_gap(linear * (linear * wide).sum() / linear.square().sum().clamp_min(1e-300), wide)
        if not architecture.bridged:
            with model.running():
                for path in filter(None, (block.mlp_proj, block.mlp_post_norm)):
                    neurons = architecture.part(path, layer)(neurons)
            yield (
                Site("mlp_post", layer),
                device_gap(neurons * block.outputs("mlp_out")[0][1], acts[f"mlp_out.{layer}"]),
            )


def routing_gaps(model: Runner) -> Gaps:
    """A token that is given another's router logits must get its experts, and the experts' outputs must add up."""
    for layer in _layers_with(model, "router_logits"):
        logits, chosen, weights, by_expert = (Site(kind, layer) for kind in ROUTING)
        entering, output = Site("mlp_in", layer), Site("mlp_out", layer)
        sites = offered(model, (*ROUTING, "mlp_in", "mlp_out"), [layer])
        plain = capture_sample(model, sites, LENGTH)
        if chosen not in plain:  # only the output shows the choice, so the input must go along
            flipped = {site: plain[site].flip(1) for site in (entering, logits) if site in plain}
            if entering in flipped:
                yield logits, device_gap(edited_sample(model, [output], flipped)[output], plain[output].flip(1))
            continue
        moved = edited_sample(model, [chosen, weights], {logits: plain[logits].flip(1)})
        ours, theirs = (_dense(acts[chosen], acts[weights], plain[logits].shape[-1]) for acts in (moved, plain))
        yield logits, device_gap(ours, theirs.flip(1))
        halved = (edited_sample(model, [output], {site: plain[site] / 2})[output] for site in (by_expert, weights))
        yield by_expert, device_gap(*halved)


def _dense(chosen: Tensor, weights: Tensor, count: int) -> Tensor:
    """The order of a token's experts is arbitrary."""
    return weights.new_zeros(*weights.shape[:-1], count).scatter_add(-1, chosen, weights)


def _layers_with(model: Runner, kind: str) -> list[int]:
    distinct = (layer for layer in model.architecture.distinct_layers() if layer in checked_layers(model))
    return [layer for layer in distinct if model.architecture.offers(kind, layer)]
