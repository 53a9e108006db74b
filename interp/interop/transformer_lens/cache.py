"""A capture as a TransformerLens `ActivationCache`."""

import re
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import get_act_name

from interp.engine import Activations, Model, Site
from interp.engine.architecture.site_names import moved_on, resolve_sites
from interp.engine.capture.recording import MEAN
from interp.engine.positions import is_single
from interp.engine.sites import MAPS, unalias, usual_name
from interp.errors import InterpError, MissingError
from interp.interop.transformer_lens.names import hook_name
from interp.interop.transformer_lens.stand_in import CacheModel

_SCALE = re.compile(r"(?:blocks\.([0-9]+)\.(ln[12])|ln_final)\.hook_scale")


def to_cache(acts: Activations, model: Model, *, allow_padding: bool = False) -> ActivationCache:
    """`to_cache(model.capture(prompts, model.sites), model).decompose_resid()`.

    The position axis holds the captured positions, and is kept for a single `at`. Prompts of different lengths are
    refused, since `pos_slice=-1` would read padding; with `allow_padding` they are padded on the right with NaN.
    """
    if not isinstance(acts, Activations) or not isinstance(model, Model):
        raise InterpError("`to_cache` takes a capture and the model that made it: to_cache(acts, model).")
    single = is_single(acts.at)
    if acts._vocabulary is not model.vocabulary or acts.mask is None or acts.at == MEAN:
        raise InterpError("`to_cache` takes a capture of text that this very model made, with no pooling.")
    real = acts.mask[:, None] if single else acts.mask
    if not real.all() and not allow_padding:
        raise InterpError(
            "These prompts differ in length, so TransformerLens's pos_slice=-1 would read padding. Capture with "
            "at=-1 or a span, or pass allow_padding=True to fill the gaps with NaN."
        )
    tensors, moved = {}, moved_on(model.architecture)
    for name in acts:
        (site,) = resolve_sites(model.architecture, name)
        if site.head is not None:
            raise InterpError(f"TransformerLens has no name for one head. Capture '{site.kind}.{site.layer}' whole.")
        axis = 2 if site.kind in MAPS else 1
        tensor = acts[name].unsqueeze(axis) if single else acts[name]
        if not real.all():
            by_token = tensor.movedim(axis, 1)
            padding = ~real.view(*real.shape, *[1] * (tensor.ndim - 2)).to(tensor.device)
            tensor = by_token.masked_fill(padding, torch.nan).movedim(1, axis)
        key = hook_name(site)
        tensors["logits" if site.kind == "logits" and key in moved else key] = tensor
    edited = {site for edit in acts.edits for site in resolve_sites(model.architecture, edit.site)}
    return CapturedActivationCache(tensors, CacheModel(model), edited)


class CapturedActivationCache(ActivationCache):
    """An `ActivationCache` that computes norms' scales from the stream, and raises where a part would be left out."""

    model: Any

    def __init__(self, tensors: dict[str, Tensor], model: Any, edited: set[Site], has_batch_dim: bool = True) -> None:
        super().__init__(tensors, model, has_batch_dim)
        self._edited = edited
        self.has_embed, self.has_pos_embed = True, "pos_embed" not in model.handle.architecture.refused

    def __getitem__(self, key: Any) -> Tensor:
        if not isinstance(key, str):
            kind, layer, *rest = (*key, None) if len(key) == 1 else key
            key = get_act_name(str(kind), layer + self.model.cfg.n_layers if layer and layer < 0 else layer, *rest)
        name = key if key in self.cache_dict else get_act_name(key)
        if name in self.cache_dict:
            return self.cache_dict[name]
        if match := _SCALE.fullmatch(name):
            return self._scale(match[2], None if match[1] is None else int(match[1]))
        ours = usual_name(name, self.model.cfg.n_layers, moved_on(self.model.handle.architecture), self.cache_dict)
        for other, tensor in self.cache_dict.items():
            if unalias(other) == ours:
                return tensor
        raise MissingError(f"{name!r} is not in this cache" + (f": capture {ours!r} too." if ours != name else "."))

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> ActivationCache:
        sliced = super().apply_slice_to_batch_dim(batch_slice)
        return CapturedActivationCache(sliced.cache_dict, self.model, self._edited, sliced.has_batch_dim)

    def decompose_resid(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_edited("resid_pre", "resid_mid", "resid_post", "module")
        return super().decompose_resid(*args, **kwargs)

    def get_full_resid_decomposition(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_edited("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "module")
        return super().get_full_resid_decomposition(*args, **kwargs)

    def logit_lens(self, **kwargs: Any) -> NoReturn:
        raise InterpError("This method needs a bridge. interp.trace(model, prompts, 'lens') is the same analysis.")

    def _scale(self, norm: str | None, layer: int | None) -> Tensor:
        model = self.model.handle
        if layer is None:
            return model.weights.final_norm().scale(self["resid_post", -1])[..., None]
        if norm == "ln1":
            return model.weights.attention(layer).norm.scale(self["resid_pre", layer])[..., None]
        read = Site("mlp_in", layer)
        if hook_name(read) not in self.cache_dict and read not in self._edited:
            read = Site("resid_pre" if model.architecture.parallel(layer) else "resid_mid", layer)
        return model.weights.mlp(layer).norm.scale(self[hook_name(read)])[..., None]

    def _refuse_edited(self, *kinds: str) -> None:
        if sites := sorted(str(site) for site in self._edited if site.kind in kinds):
            raise InterpError(f"This capture was made with {sites[0]!r} edited, so these parts would not add up.")
