"""`interp.load`."""

from interp.engine import load

__all__ = ["load"]
