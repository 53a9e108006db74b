"""Puts SAELens transcoders in the place of a frozen pass's MLPs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from interp.engine import Chain, FrozenBlock, FrozenMLP, FrozenNorm, FrozenPass, Linear, Model, Norm, Projection, pick
from interp.errors import InterpError
from interp.interop.saes import AttachedSAE, attach_sae, sae_ids

Transcoders = Mapping[int, AttachedSAE]


def attach_transcoders(model: Model, given: Any, sae_id: str | None = None) -> dict[int, AttachedSAE]:
    """By layer, as their metadata places them. In `sae_id`, `{layer}` stands for each layer's number."""
    layers = model.layers_with("mlp_out")
    if isinstance(given, str | os.PathLike):
        ids = [sae_id.replace("{layer}", str(layer)) for layer in layers] if sae_id else sae_ids(given)
        if not 0 < len(ids) <= len(layers):
            raise InterpError(
                f"{given} holds {len(ids)} dictionaries, and a graph needs one transcoder for each of {len(layers)} "
                f"layers. Choose them with `sae_id`, in which {{layer}} stands for the layer. Some ids: {ids[:3]}."
            )
        attached = [attach_sae(model, given, sae_id=one) for one in ids]
    elif isinstance(given, Mapping | Sequence | torch.nn.ModuleList) and len(given):
        each = given.values() if isinstance(given, Mapping) else given
        attached = [one if isinstance(one, AttachedSAE) else attach_sae(model, one) for one in each]
    else:
        raise InterpError("`transcoders` is a list with one for each layer, a folder of them, or a release's name.")
    by_layer = {_layer_of(model, one): one for one in attached}
    if len(by_layer) < len(attached):
        raise InterpError("Two of these transcoders are for the same layer.")
    return by_layer


def _layer_of(model: Model, sae: AttachedSAE) -> int:
    reads, writes = sae.input.site, sae.output.site
    if sae.model is not model:
        raise InterpError("This transcoder is attached to another model. Trace that one, or give `sae.sae`.")
    if sae.sums_layers:
        raise InterpError(
            "SAELens loads this cross-layer transcoder with its decoders for all later layers summed, so its edges "
            "would be wrong. Use per-layer transcoders."
        )
    fits = reads.kind in ("mlp_in", "resid_mid") and writes.kind == "mlp_out" and reads.layer == writes.layer
    if not (sae.sae_runner.transcodes and fits) or writes.layer is None:
        raise InterpError(f"A graph needs transcoders from an MLP's input to its output, and this is an {sae!r}.")
    return writes.layer


def with_transcoders(frozen: FrozenPass, transcoders: Transcoders) -> FrozenPass:
    """What a transcoder misses stays unexplained, as does all of an MLP that has none."""
    blocks = [_replaced(one, transcoders[i]) if i in transcoders else one for i, one in enumerate(frozen.blocks)]
    return replace(frozen, blocks=blocks)


def _replaced(block: FrozenBlock, attached: AttachedSAE) -> FrozenBlock:
    """Only the features that are active somewhere are held. None counts at the first position."""
    assert block.mlp_input is not None
    sae, stream = attached.sae, block.mlp_input
    read, late = attached.input.read(stream), (torch.arange(len(stream), device=stream.device) > 0)[:, None]
    features, reconstruction = (one[0] for one in attached.sae_runner.run(read[None], lambda all: all * late.to(all)))
    active = features.any(0).nonzero()[:, 0].cpu()

    def own(tensor: Tensor) -> Tensor:
        return tensor.detach().to(stream)

    encoder = Linear(lambda: Projection(own(pick(sae.W_enc.T, active)).T, own(pick(sae.b_enc, active))))
    decoder = Linear(lambda: Projection(own(pick(sae.W_dec, active)), own(sae.b_dec)))
    skip = (
        Linear(lambda: Projection(own(sae.W_skip).T, torch.zeros_like(stream[0]))) if hasattr(sae, "W_skip") else None
    )
    activations = pick(features, slice(None), active)
    slopes, weights = (activations != 0).to(stream), encoder.read()
    if not torch.allclose(
        (read @ weights.weight + weights.bias) * slopes, activations, 2e-2, 2e-2 * float(features.abs().max())
    ):
        raise InterpError(
            f"An active feature of {attached!r} is not its pre-activation, so its edges would not add up."
        )
    bare = Norm(torch.ones_like(stream[0]), torch.zeros_like(stream[0]), None, centres=bool(attached.input.convert))
    before = Chain([FrozenNorm.of(attached.input.norm or bare, stream)])
    mlp = FrozenMLP(before, [(encoder, slopes)], activations, decoder, Chain([]), skip, active.tolist())
    return replace(
        block, mlp=mlp, unexplained=block.unexplained | {"mlp_out": block.unexplained["mlp_out"] - reconstruction}
    )
