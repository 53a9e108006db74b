"""Gated Subspace Steering against verbatim memorisation, and the audit that finds it."""

from interp.analyzers.steering.gss.analyzer import GSS
from interp.analyzers.steering.gss.audit import Memorisation
from interp.analyzers.steering.gss.audit_view import MemorisationResult
from interp.analyzers.steering.gss.fitted import FittedGSS
from interp.analyzers.steering.gss.view import GateResult

__all__ = ["GSS", "FittedGSS", "GateResult", "Memorisation", "MemorisationResult"]
