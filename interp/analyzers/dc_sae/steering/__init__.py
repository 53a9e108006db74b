"""Steering along a DC-SAE's variation features, scored on generated text."""

from interp.analyzers.dc_sae.steering.analyzer import DCSAESteering, FittedDCSAESteering

__all__ = ["DCSAESteering", "FittedDCSAESteering"]
