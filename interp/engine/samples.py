"""The bare model on one fixed input, for self-checks and fingerprints."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from interp.engine.activations import Activations
from interp.engine.capturing import capture_tokens
from interp.engine.products import FastProducts
from interp.engine.sites import Site

if TYPE_CHECKING:
    from interp.engine.model import Model


def capture_sample(model: "Model", sites: Iterable[Site], length: int) -> Activations:
    """Stored fingerprints depend on this input: it must never change."""
    names = {site: str(site) for site in sites}
    size, length = model.vocabulary.size or 2, min(length, model.vocabulary.context or length)
    ids = [(257 + 997 * step * step) % size for step in range(1, length + 1)]
    with model.wiring.suspended(), torch.autocast(model.device.type, enabled=False), FastProducts():
        return capture_tokens(model, model.tokenize(ids), names)
