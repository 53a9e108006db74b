"""Steering along a DC-SAE's variation features, scored on generated text."""

from interp.analyzers.dc_sae.steering.analyzer import DCSAESteering
from interp.analyzers.dc_sae.steering.fitted import FittedDCSAESteering

__all__ = ["DCSAESteering", "FittedDCSAESteering"]
