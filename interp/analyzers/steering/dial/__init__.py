"""DIAL: an adapter whose change to the model is bounded, whatever its control."""

from interp.analyzers.steering.dial.analyzer import DIAL
from interp.analyzers.steering.dial.composition import Composition, compose
from interp.analyzers.steering.dial.fitted import FittedDIAL

__all__ = ["DIAL", "Composition", "FittedDIAL", "compose"]
