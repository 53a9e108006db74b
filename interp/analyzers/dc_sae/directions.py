"""Steering vectors toward a performer: by variation features, and the two that they are compared with."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.dc_sae.findings import DCSAEFindings
from interp.analyzers.dc_sae.spread import names_of
from interp.errors import InterpError, suggest
from interp.inputs import read_name

TOP, STRENGTH = 8, 0.5
_NEIGHBOURS = 32
"""A feature's random stand-in is one of so many that are nearest to it in density."""
Vector = Float[Tensor, "d"]


class Directions:
    """Steering vectors toward a performer, all as long as the activations' mean distance from their mean."""

    def __init__(self, tensors: Mapping[str, Tensor], found: DCSAEFindings, toward: Any, away_from: Any, count: int):
        self._tensors, self._scale, self._first = tensors, found.scale, found.latents
        names = names_of([one.performer for one in found.renditions])
        known = [name for index, name in enumerate(names) if not tensors["performer_codes"][index].isnan().any()]
        if len(known) < 2:
            raise InterpError("Steering needs a DC-SAE whose training renditions have two performers or more.")
        self.toward, self.away_from = read_name(toward), read_name(away_from)
        for name in [self.toward, *filter(None, [self.away_from])]:
            if name not in known:
                raise InterpError(
                    f"No training rendition is by {name!r}.{suggest(str(name), known)} "
                    f"Performers: {', '.join(known):.300}."
                )
        if self.toward == self.away_from:
            raise InterpError(f"`toward` and `away_from` are both {self.toward!r}.")
        if not isinstance(count, int) or count < 1:
            raise InterpError(f"`top` is how many to steer along, at least 1, not {count!r}.")
        self._target = names.index(str(self.toward))
        self._others = [names.index(name) for name in known if name != self.toward and self.away_from in (None, name)]
        top = self._difference("performer_codes").topk(min(count, self._first))
        self.features = (self._first + top.indices[top.values > 0]).tolist()
        self.weights = top.values[top.values > 0]
        if not self.features:
            raise InterpError(f"No variation feature is stronger for {self.toward!r} than for the others.")

    def of_features(self) -> Vector:
        return self._scaled(self.weights @ self._tensors["W_dec"][self.features])

    def of_random_features(self, random: np.random.Generator) -> Vector:
        """Other live variation features of about the same densities, with the same weights."""
        density = self._tensors["density"].numpy()
        free = [f for f in range(self._first, len(density)) if density[f] > 0 and f not in self.features]
        if len(free) < len(self.features):
            raise InterpError("Too few other variation features are alive to serve as controls. Lower `top`.")
        drawn = []
        for feature in self.features:
            nearest = np.abs(np.log(density[free] / density[feature])).argsort(kind="stable")[:_NEIGHBOURS]
            drawn.append(free.pop(random.choice(nearest)))
        return self._scaled(self.weights @ self._tensors["W_dec"][drawn])

    def of_means(self) -> Vector:
        return self._scaled(self._difference("performer_activations"))

    def _difference(self, name: str) -> Tensor:
        return self._tensors[name][self._target] - self._tensors[name][self._others].mean(0)

    def _scaled(self, vector: Tensor) -> Vector:
        return vector * (self._scale / vector.norm())
