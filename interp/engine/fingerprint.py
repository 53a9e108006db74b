"""Tells whether a model is the one that a store or an artifact was made with, whatever it is called."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from interp.engine.architecture.site_names import SiteNames, resolve_sites
from interp.engine.capture.fixed_input import capture_sample, has_sample
from interp.engine.model import Model
from interp.engine.sites import MAPS, Site
from interp.engine.weights.sketches import Stage, changed_tensor, sketch_weights
from interp.errors import InterpError

_POSITIONS, _DIRECTIONS = 12, 8
_TENSORS, _ENTRIES = 48, 8
_SAME = 5e-3
"""In float32, Pythia's activations move by up to 2e-4 with the attention kernel."""
_MARGIN = 4.0
"""How many times its measured size the effect of rounding may be. Eager attention gives 3.2 on Pythia."""
_ROUNDED = 0.9
"""The most that rounding may move the activations. Pythia's last z in bfloat16: 0.46."""
_HALF = 1e-6
"""A larger epsilon is that of half precision."""
_SETTING = re.compile(
    r"rope_|rotary_|sliding_window$|_eps(ilon)?$|_act$|activation(_function)?$|softcapping|multiplier"
)

Sketches = dict[str, list[list[float]]]


@dataclass(frozen=True)
class Fingerprint:
    """`Fingerprint.of(model, sites).difference(other)` is None for a copy in any precision, and else a reason.

    Every weight before the sites must be the same, and so must the activations there, up to the model's own rounding.
    """

    tokenizer: str | None
    epsilon: float
    """That of the model's dtype."""
    activations: Sketches
    """For each site, some positions of a fixed input, along a few fixed directions."""
    weights: list[float]
    """A small sample of the weights. It decides where one of two fingerprints has no `stages`."""
    stages: list[Stage] | None = None
    """A sketch of every weight before the sites: the embeddings, then each block, then the head."""
    rounding: dict[str, float] | None = None
    """In half precision, how far rounding moves the activations at each site."""
    settings: dict[str, str] | None = None
    """The entries of its configuration that change what the same weights compute."""

    @classmethod
    def of(cls, model: Model, sites: SiteNames = ()) -> "Fingerprint":
        """Active edits play no part. Without `sites` it covers all the weights, and the last block's output."""
        found = list(resolve_sites(model.architecture, sites)) if sites else []
        return cls._measure(model, found, _stages_before(found), torch.finfo(model.dtype).eps)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None or key == "tokenizer"}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Fingerprint":
        try:
            return cls(**saved)
        except TypeError:
            raise InterpError("The record of which model this was made with is damaged.") from None

    def difference(self, model: "Model | Fingerprint") -> str | None:
        """Two fingerprints are compared by the weights and at the sites that both cover."""
        if isinstance(model, Fingerprint):
            return self._difference(model)
        try:
            sites = list(resolve_sites(model.architecture, list(self.activations))) if self.activations else []
            other = self._measure(model, sites, len(self.stages or ()), rounded_to=0.0, saved=self.stages or ())
        except InterpError as error:
            return f"its sites cannot be read here ({str(error).rstrip('.')})"
        reason = self._difference(replace(other, rounding=dict.fromkeys(other.activations, 0.0)))
        if reason and sites and (coarsest := max(self.epsilon, other.epsilon)) > _HALF:  # it takes another pass
            return self._difference(replace(other, rounding=_rounding(model, sites, other.activations, coarsest)))
        return reason

    def _difference(self, other: "Fingerprint") -> str | None:
        if None not in (self.tokenizer, other.tokenizer) and self.tokenizer != other.tokenizer:
            return "its tokenizer has another vocabulary"
        for key, value in (self.settings or {}).items():
            if (other.settings or {}).get(key, value) != value:
                return f"its {key} is {(other.settings or {})[key]}, not {value}"
        changed, same_weights = self._compare_weights(other)
        shared = [site for site in self.activations if site in other.activations]
        if not shared:
            return None if same_weights else "its weights differ"
        gaps = {site: _gap(self.activations[site], other.activations[site]) for site in shared}
        for site in sorted(gaps, key=gaps.__getitem__, reverse=True):
            if gaps[site] > (self._allowed_gap(other, site) if same_weights else _SAME):
                size = "" if gaps[site] == torch.inf else f" by {gaps[site]:.1%}"
                weight = f", and so does its weight {changed}" if changed else ""
                return f"its activations at '{site}' differ{size}{weight}"
        return f"its weight {changed} differs" if changed else None

    @classmethod
    def _measure(
        cls, model: Model, sites: list[Site], stages: int | None, rounded_to: float, saved: Sequence[Stage] = ()
    ) -> "Fingerprint":
        """`rounded_to` is the epsilon whose effect is measured."""
        sites = sites or (list(resolve_sites(model.architecture, "resid_post.-1")) if model.n_layers else [])
        activations = _activations(model, sites) if sites and has_sample(model) else {}
        return cls(
            _tokenizer_hash(model.tokenizer),
            torch.finfo(model.dtype).eps,
            activations,
            _sampled(model),
            None if stages == 0 or model.processed else sketch_weights(model.architecture, stages, saved),
            _rounding(model, sites, activations, rounded_to) if activations and rounded_to > _HALF else None,
            _settings(model),
        )

    def _compare_weights(self, other: "Fingerprint") -> tuple[str | None, bool]:
        """A weight that both have and that differs, and whether they are known to be the same throughout."""
        if self.stages is None or other.stages is None:
            coarsest = max(self.epsilon, other.epsilon)
            ours, theirs = torch.tensor(self.weights), torch.tensor(other.weights)
            return None, ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=2 * coarsest, atol=1e-7)
        pairs = list(zip(self.stages, other.stages, strict=False))
        in_float16 = {one.epsilon == torch.finfo(torch.float16).eps for one in (self, other)}
        changed = changed_tensor(pairs, rounded_twice=len(in_float16) > 1)
        return changed, changed is None and all(ours.keys() == theirs.keys() for ours, theirs in pairs)

    def _allowed_gap(self, other: "Fingerprint", site: str) -> float:
        if max(self.epsilon, other.epsilon) < _HALF:
            return _SAME
        measured = [one.rounding[site] for one in (self, other) if one.rounding is not None]
        return min(_SAME + _MARGIN * max(measured, default=_ROUNDED), _ROUNDED)


def _stages_before(sites: list[Site]) -> int | None:
    """How many stages of weights can affect these sites; None for all."""
    if not sites or any(site.layer is None for site in sites):
        return None
    return max((site.layer or 0) + (1 if site.kind == "resid_pre" else 2) for site in sites)


def _settings(model: Model) -> dict[str, str]:
    """Each number and name by itself, so that an entry which a later transformers adds or drops changes nothing."""

    def entries(key: str, value: Any) -> dict[str, str]:
        if isinstance(value, Mapping):
            return {
                name: text for inner, part in value.items() for name, text in entries(f"{key}.{inner}", part).items()
            }
        return (
            {key: f"{value:g}" if isinstance(value, int | float) else value}
            if isinstance(value, int | float | str)
            else {}
        )

    config = getattr(model.architecture.config, "__dict__", {})
    return {
        name: text
        for key in sorted(filter(_SETTING.search, config))
        for name, text in entries(key, config[key]).items()
    }


def _activations(model: Model, sites: list[Site]) -> Sketches:
    with model.computing("native"):  # which `epsilon` and `rounding` describe
        acts = capture_sample(model, sites, _POSITIONS)
    return {site.name: _sketch(acts[site], site) for site in sites}


def _rounding(model: Model, sites: list[Site], plain: Sketches, epsilon: float) -> dict[str, float]:
    """How far the activations move when every layer's output is off by one rounding error."""

    def disturb(_: nn.Module, args: Any, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return output
        errors = torch.rand(output.shape, generator=random).sub(0.5).to(output.device)
        return (output * (1 + epsilon * errors)).to(output.dtype)

    random = torch.Generator().manual_seed(0)
    with model.hook_set.suspended(), ExitStack() as hooks:
        for part in model.architecture.module.modules():
            if part._parameters:
                hooks.enter_context(part.register_forward_hook(disturb))
        disturbed = _activations(model, sites)
    return {site: float(f"{_gap(plain[site], disturbed[site]):.3g}") for site in plain}


def _sketch(value: Tensor, site: Site) -> list[list[float]]:
    value = value[0].transpose(0, 1) if site.kind in MAPS and site.has_head_axis else value[0]
    rows = torch.atleast_2d(value)[:_POSITIONS].flatten(1).cpu().double()
    if site.kind == "scores":
        rows = rows.masked_fill(rows < -1e30, 0.0)
    # Not drawn from a generator, whose stream could change between versions of torch.
    index = torch.arange(1, rows.shape[1] * _DIRECTIONS + 1, dtype=torch.float64)
    directions = (index.square() % 1000003).sin().view(-1, _DIRECTIONS)
    return _rounded((rows @ directions).nan_to_num(0.0, 0.0, 0.0))


def _gap(ours: list[list[float]], theirs: list[list[float]]) -> float:
    """The relative difference at the median position."""
    first, second = torch.tensor(ours), torch.tensor(theirs)
    if first.shape != second.shape:
        return torch.inf
    return float(((first - second).norm(dim=1) / first.norm(dim=1).clamp_min(1e-20)).quantile(0.5))


def _sampled(model: Model) -> list[float]:
    plain = (w for w in model.architecture.module.parameters() if type(w.data) is Tensor and not w.is_meta)
    weights = [weight for weight in plain if weight.is_floating_point() and weight.numel()]
    if not weights:
        return []
    samples = []
    for index in sorted({step * (len(weights) - 1) // (_TENSORS - 1) for step in range(_TENSORS)}):
        flat = weights[index].detach().reshape(-1)
        samples.append(flat[torch.arange(1, _ENTRIES + 1) * 2654435761 % len(flat)].cpu().double())
    return [value for row in _rounded(torch.stack(samples)) for value in row]


def _rounded(rows: Tensor) -> list[list[float]]:
    return [[float(f"{value:.9g}") for value in row] for row in rows.tolist()]


def _tokenizer_hash(tokenizer: Any) -> str | None:
    """Of the vocabulary without added tokens, so that adding a padding token makes no other model."""
    if not hasattr(tokenizer, "get_vocab"):
        return None
    return _vocabulary_hash(tokenizer, getattr(tokenizer, "vocab_size", torch.inf))


@lru_cache(maxsize=8)
def _vocabulary_hash(tokenizer: Any, size: float) -> str:
    entries = sorted((index, token) for token, index in tokenizer.get_vocab().items() if index < size)
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()
