"""Probes, their trajectories through a model's reasoning, and the methods next to them."""

from interp.analyzers.probes.attention_profile.analyzer import AttentionProfile, FittedProfile
from interp.analyzers.probes.attention_profile.view import ProfileResult
from interp.analyzers.probes.commitment.analyzer import Commitment
from interp.analyzers.probes.commitment.view import CommitmentResult
from interp.analyzers.probes.data.examples import Reply
from interp.analyzers.probes.data.labelling import replies
from interp.analyzers.probes.data.stories import arithmetic_stories, first_result, is_wrong
from interp.analyzers.probes.evaluation.trajectory_features import TrajectoryFeatures
from interp.analyzers.probes.first_token.analyzer import FirstToken, FittedFirstToken
from interp.analyzers.probes.first_token.view import FirstTokenResult
from interp.analyzers.probes.outcome.analyzer import Outcome
from interp.analyzers.probes.outcome.fitted import FittedOutcome
from interp.analyzers.probes.probe.analyzer import Probe
from interp.analyzers.probes.probe.fitted import FittedProbe
from interp.analyzers.probes.probe.monitor import ProbeMonitor, Reading
from interp.analyzers.probes.probe.view import ProbeResult
from interp.analyzers.probes.transfer.analyzer import ProbeTransfer
from interp.analyzers.probes.transfer.fitted import FittedTransfer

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
