"""DIAL: an adapter whose change to the model is bounded, whatever its control."""

from interp.analyzers.steering.dial.analyzer import DIAL
from interp.analyzers.steering.dial.composition import compose

__all__ = ["DIAL", "compose"]
