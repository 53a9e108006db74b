"""Tells whether a model is the one that a store or an artifact was made with, whatever it is called."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from interp.engine.naming import SiteNames
from interp.engine.samples import capture_sample, has_sample
from interp.engine.sites import MAPS, Site
from interp.errors import InterpError

if TYPE_CHECKING:
    from interp.engine.model import Model

_POSITIONS, _DIRECTIONS = 12, 8
_TENSORS, _ENTRIES = 48, 8
_SAME = 5e-3
"""In float32, Pythia's activations move by up to 2e-4 with the attention kernel."""
_ROUNDED = 0.9
"""How far rounding may move the activations of a model whose weights are the same. Pythia's last z: 0.46."""


@dataclass(frozen=True)
class Fingerprint:
    """`Fingerprint.of(model, sites).difference(other)` is None for a copy in any precision, and else a reason.

    Half precision can move activations further than a light fine-tune does, so there a sample of the weights decides.
    """

    tokenizer: str | None
    epsilon: float
    """That of the model's arithmetic."""
    activations: dict[str, list[list[float]]]
    """For each site, some positions of a fixed input, along a few fixed directions."""
    weights: list[float]

    @classmethod
    def of(cls, model: "Model", sites: SiteNames = ()) -> "Fingerprint":
        """Active edits play no part. Without `sites`, the last block's output stands for the model."""
        sites = sites or (["resid_post.-1"] if model.n_layers else [])
        found = list(model.anatomy.resolve(sites)) if sites and has_sample(model) else []
        acts = capture_sample(model, found, _POSITIONS) if found else None
        sketches = {site.name: _sketch(acts[site], site) for site in found if acts is not None}
        return cls(_tokenizer_hash(model.tokenizer), torch.finfo(model.precision).eps, sketches, _sampled(model))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Fingerprint":
        try:
            return cls(**saved)
        except TypeError:
            raise InterpError("The record of which model this was made with is damaged.") from None

    def difference(self, model: "Model | Fingerprint") -> str | None:
        """Two fingerprints are compared at the sites that both have, or else by their weights."""
        try:
            other = model if isinstance(model, Fingerprint) else Fingerprint.of(model, list(self.activations))
        except InterpError as error:
            return f"its sites cannot be read here ({str(error).rstrip('.')})"
        if None not in (self.tokenizer, other.tokenizer) and self.tokenizer != other.tokenizer:
            return "its tokenizer has another vocabulary"
        coarsest = max(self.epsilon, other.epsilon)
        same_weights = len(self.weights) == len(other.weights) and torch.allclose(
            torch.tensor(self.weights), torch.tensor(other.weights), rtol=2 * coarsest, atol=1e-7
        )
        shared = [site for site in self.activations if site in other.activations]
        if not (gaps := {site: _gap(self.activations[site], other.activations[site]) for site in shared}):
            return None if same_weights else "its weights differ"
        site = max(gaps, key=gaps.__getitem__)
        if gaps[site] <= (_ROUNDED if same_weights and coarsest > 1e-6 else _SAME):
            return None
        size = "" if gaps[site] == torch.inf else f" by {gaps[site]:.1%}"
        return f"its activations at '{site}' differ{size}"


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


def _sampled(model: "Model") -> list[float]:
    plain = (w for w in model.anatomy.module.parameters() if type(w.data) is Tensor and not w.is_meta)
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
