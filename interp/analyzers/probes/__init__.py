"""Probes, their trajectories through a model's reasoning, and the methods next to them."""

from interp.analyzers.probes.attention_profile.analyzer import AttentionProfile
from interp.analyzers.probes.commitment.analyzer import Commitment
from interp.analyzers.probes.data.examples import Reply
from interp.analyzers.probes.data.labelling import replies
from interp.analyzers.probes.data.stories import arithmetic_stories, first_result, is_wrong
from interp.analyzers.probes.evaluation.trajectory_features import TrajectoryFeatures
from interp.analyzers.probes.first_token.analyzer import FirstToken
from interp.analyzers.probes.outcome.analyzer import Outcome
from interp.analyzers.probes.probe.analyzer import Probe
from interp.analyzers.probes.probe.monitor import Reading
from interp.analyzers.probes.transfer.analyzer import ProbeTransfer

__all__ = [
    "AttentionProfile",
    "Commitment",
    "FirstToken",
    "Outcome",
    "Probe",
    "ProbeTransfer",
    "Reading",
    "Reply",
    "TrajectoryFeatures",
    "arithmetic_stories",
    "first_result",
    "is_wrong",
    "replies",
]
