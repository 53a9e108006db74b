"""An SAE's edits. Each adds to the site a difference computed in the SAE's terms, so the rest is untouched."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from interp.engine import Edit, Feed, Model, Site
from interp.errors import InterpError
from interp.interop.saes.ports import Port
from interp.interop.saes.sae_runner import SAERunner
from interp.store import to_plain

FEATURES = Site("feature")
"""Stands for an SAE's features where a site is wanted. One of them is `feature.123`."""


@dataclass(frozen=True, eq=False, repr=False)
class PlacedSAE:
    """An SAE with the sites that it reads and writes: what its edits need."""

    model: Model
    sae_runner: SAERunner
    input: Port
    output: Port
    """The same as `input`, but for a transcoder."""
    sums_layers: bool = field(default=False, kw_only=True)
    """Whether its decoder is the sum of a cross-layer transcoder's, so that only its features mean anything."""

    @property
    def site(self) -> str:
        return str(self.input.site)


class Handover:
    """A transcoder's input, on its way from the site where it is read to the site that is edited."""

    def __init__(self) -> None:
        self.value: Tensor | None = None


@dataclass(frozen=True, eq=False, repr=False)
class TranscoderInput(Edit):
    """Records a transcoder's input for the edit at its output, and changes nothing."""

    handover: Handover

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        self.handover.value = value.clone()
        return value


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _SAEEdit(Edit):
    sae: PlacedSAE
    handover: Handover | None = None

    def difference(self, x: Tensor, target: Tensor) -> Tensor:
        """What to add to the site, from the SAE's input and from the site as the SAE would write it."""
        raise NotImplementedError

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        x, target = self.sae.input.read(self._source(value)), self.sae.output.read(value)
        x = x.to(target)
        difference = torch.zeros_like(target)
        if not self.sae.sae_runner.reads_context:
            difference[chosen] = self.difference(x[chosen][None], target[chosen][None])[0]
        elif feed.key_positions.shape != feed.positions.shape:
            raise InterpError(
                "A temporal SAE reads every earlier token, which a cached pass does not hold. Generate with "
                "use_cache=False."
            )
        else:
            for row, real in enumerate(feed.real):
                difference[row, real] = self.difference(x[row, real][None], target[row, real][None])[0]
        return (value + difference.view_as(value)).to(value.dtype)

    def _source(self, value: Tensor) -> Tensor:
        if self.handover is None:
            return value
        source, self.handover.value = self.handover.value, None
        if source is None or source.shape[:2] != value.shape[:2]:
            raise InterpError(f"The pass reached '{self.site}' without the transcoder's input, '{self.sae.site}'.")
        return source


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Splice(_SAEEdit):
    """Replaces a site with the SAE's reconstruction, with or without its error."""

    error: bool
    start: int = 0

    def difference(self, x: Tensor, target: Tensor) -> Tensor:
        reconstruction = self.sae.sae_runner.run(x)[1]
        difference = reconstruction - target
        # With the error held constant the value is the same to the last bit, and gradients go through the features.
        return difference - difference.detach() if self.error else difference

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        if not self.start:
            return super().change(value, site, feed, chosen)
        late = (feed.positions >= self.start).view(*chosen.shape, *[1] * (value.ndim - 2))
        return torch.where(late.to(value.device), super().change(value, site, feed, chosen), value)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SetFeatures(_SAEEdit):
    """Sets some features' activations."""

    features: Sequence[int]
    values: Tensor

    def difference(self, x: Tensor, target: Tensor) -> Tensor:
        def changed(features: Tensor) -> Tensor:
            features = features.clone()
            features[..., self.features] = self.new(features[..., self.features], self.values.to(features))
            return features

        return self.sae.sae_runner.run(x, changed)[1] - self.sae.sae_runner.run(x)[1]

    def new(self, old: Tensor, values: Tensor) -> Tensor:
        return values


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SteerFeatures(SetFeatures):
    """Adds to some features' activations."""

    def new(self, old: Tensor, values: Tensor) -> Tensor:
        return old + values

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        if self.sae.sae_runner.scales_each_token:
            return super().change(value, site, feed, chosen)
        rows = torch.stack([self.sae.sae_runner.direction(feature) for feature in self.features])
        return value + (self.values.to(rows) @ rows).view(value.shape[2:]).to(value)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ScaleFeatures(SetFeatures):
    """Multiplies some features' activations."""

    def new(self, old: Tensor, values: Tensor) -> Tensor:
        return old * values


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EditFeatures(_SAEEdit):
    """Applies any edit to the features, as if they were a site. Positions before `start` are left alone."""

    inner: Edit
    start: int

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        runner, x = self.sae.sae_runner, self.sae.input.read(self._source(value))
        if runner.reads_context and feed.positions[:, 0].any():
            raise InterpError("A circuit of a temporal SAE's features needs whole prompts, padded on the right.")
        edited = runner.run(x, lambda features: self.inner.change(features, FEATURES, feed, chosen))[1]
        late = (feed.positions >= self.start).view(*chosen.shape, *[1] * (value.ndim - 2)).to(value.device)
        return torch.where(late, value + (edited - runner.run(x)[1]).view_as(value).to(value), value)

    def describe(self) -> dict[str, Any]:
        return {"type": "EditFeatures", "site": str(self.site), "edit": to_plain(self.inner, brief=True)}


def require_editable(sae: PlacedSAE) -> None:
    if sae.sums_layers:
        raise InterpError(
            "SAELens loads this cross-layer transcoder with its decoders for all later layers summed, so its features "
            "can be read but not edited. Use a per-layer transcoder."
        )
    if not sae.output.writable:
        raise InterpError(f"This SAE works on '{sae.site}' {sae.output.conversion}, which can be read but not edited.")


def placed(kind: type[_SAEEdit], sae: PlacedSAE, where: dict[str, Any], **fields: Any) -> Edit | list[Edit]:
    """The edit at the SAE's output and, where its input lies elsewhere, the one that fetches that."""
    require_editable(sae)
    if sae.input is sae.output or (kind is SteerFeatures and not sae.sae_runner.scales_each_token):
        return kind(sae.output.site, sae=sae, **where, **fields)
    handover = Handover()
    return [
        TranscoderInput(sae.input.site, handover, **where),
        kind(sae.output.site, sae=sae, handover=handover, **where, **fields),
    ]
