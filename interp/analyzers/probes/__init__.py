"""Probes, their trajectories through a model's reasoning, and the methods next to them."""

from interp.analyzers.probes.analyzer import Probe
from interp.analyzers.probes.commitment import Commitment
from interp.analyzers.probes.commitment_view import CommitmentResult
from interp.analyzers.probes.examples import Reply
from interp.analyzers.probes.features import TrajectoryFeatures
from interp.analyzers.probes.first_token import FirstToken, FittedFirstToken
from interp.analyzers.probes.first_token_view import FirstTokenResult
from interp.analyzers.probes.fitted import FittedProbe
from interp.analyzers.probes.labelling import replies
from interp.analyzers.probes.live import ProbeMonitor, Reading
from interp.analyzers.probes.outcome import Outcome
from interp.analyzers.probes.outcome_fitted import FittedOutcome
from interp.analyzers.probes.profile_probe import AttentionProfile, FittedProfile
from interp.analyzers.probes.profile_view import ProfileResult
from interp.analyzers.probes.stories import arithmetic_stories, first_result, is_wrong
from interp.analyzers.probes.transfer import ProbeTransfer
from interp.analyzers.probes.transfer_view import FittedTransfer
from interp.analyzers.probes.view import ProbeResult

__all__ = [
    "AttentionProfile",
    "Commitment",
    "CommitmentResult",
    "FirstToken",
    "FirstTokenResult",
    "FittedFirstToken",
    "FittedOutcome",
    "FittedProbe",
    "FittedProfile",
    "FittedTransfer",
    "Outcome",
    "Probe",
    "ProbeMonitor",
    "ProbeResult",
    "ProbeTransfer",
    "ProfileResult",
    "Reading",
    "Reply",
    "TrajectoryFeatures",
    "arithmetic_stories",
    "first_result",
    "is_wrong",
    "replies",
]
