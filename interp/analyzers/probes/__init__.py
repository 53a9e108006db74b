"""Probes, their trajectories through a model's reasoning, and the methods next to them."""

from interp.analyzers.probes.analyzer import Probe
from interp.analyzers.probes.commitment import Commitment
from interp.analyzers.probes.examples import Reply
from interp.analyzers.probes.features import TrajectoryFeatures
from interp.analyzers.probes.first_token import FirstToken
from interp.analyzers.probes.fitted import FittedProbe
from interp.analyzers.probes.labelling import replies
from interp.analyzers.probes.live import ProbeMonitor, Reading
from interp.analyzers.probes.outcome import Outcome
from interp.analyzers.probes.outcome_view import FittedOutcome
from interp.analyzers.probes.profile_probe import AttentionProfile
from interp.analyzers.probes.transfer import ProbeTransfer
from interp.analyzers.probes.view import ProbeResult

__all__ = [
    "AttentionProfile",
    "Commitment",
    "FirstToken",
    "FittedOutcome",
    "FittedProbe",
    "Outcome",
    "Probe",
    "ProbeMonitor",
    "ProbeResult",
    "ProbeTransfer",
    "Reading",
    "Reply",
    "TrajectoryFeatures",
    "replies",
]
