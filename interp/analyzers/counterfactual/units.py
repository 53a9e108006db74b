"""Reads an SAE's features beside the model's own sites, so that a feature is patched as a head or a neuron is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from interp.engine import Model, Site, Tokenized
from interp.errors import InterpError
from interp.interop.saes import FEATURES, AttachedSAE, given_sae, require_editable


@dataclass(frozen=True)
class UnitReader:
    """A model's sites, and with an SAE the site `feature`, whose units are `feature.123`."""

    model: Model
    sae: AttachedSAE | None = None

    @classmethod
    def of(cls, model: Model, sae: Any, sae_id: str | None = None) -> "UnitReader":
        """From an analyzer's settings."""
        if sae is None:
            if sae_id is not None:
                raise InterpError("`sae_id` chooses within a release, and no `sae` was given.")
            return cls(model)
        require_editable(attached := given_sae(model, sae, sae_id=sae_id))
        return cls(model, attached)

    @property
    def features(self) -> AttachedSAE:
        if self.sae is None:
            raise InterpError("Features belong to an SAE. Give it as the setting `sae`.")
        return self.sae

    @property
    def feature_bytes(self) -> int:
        """What one token's features take."""
        return 0 if self.sae is None else 4 * self.sae.d_sae

    def resolve(self, name: str) -> list[Site]:
        kind, _, number = name.partition(".")
        if kind != FEATURES.kind or not (number.isdecimal() or (self.sae and number in ("", "*"))):
            return self.model.resolve(name)
        return [
            replace(FEATURES, head=self.features.checked_features(int(number))[0]) if number.isdecimal() else FEATURES
        ]

    def count(self, site: Site) -> int:
        """How many units a site has."""
        return self.features.d_sae if site.kind == FEATURES.kind else self.model.head_count(site)

    def capture(self, prompts: Sequence[Tokenized], sites: Sequence[str | Site]) -> dict[str, Tensor]:
        if not any(site in (FEATURES, FEATURES.kind) for site in sites):
            return dict(self.model.capture(list(prompts), list(sites)))
        others = [site for site in sites if site not in (FEATURES, FEATURES.kind)]
        found = self.features.capture(list(prompts), sites=others)
        return {**found.activations, FEATURES.kind: found.values}
