"""Gated Subspace Steering against verbatim memorisation, and the audit that finds it."""

from interp.analyzers.steering.gss.analyzer import GSS
from interp.analyzers.steering.gss.audit import Memorisation

__all__ = ["GSS", "Memorisation"]
