"""The findings of a fitted probe, and of tracing with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from interp.analyzers.probes.data.labelling import Labelling
from interp.analyzers.probes.evaluation.cross_validation import Band, HeldOutMetrics, Scoreboard
from interp.analyzers.probes.probe.readouts import Pool
from interp.stats import Estimate
from interp.store import Omittable


@dataclass(frozen=True, kw_only=True)
class Transcription:
    """How a probe's texts were made and divided."""

    chat: bool
    template: str | None
    think_tags: Sequence[str] | None
    answer_marker: str | None
    answer_from: bool
    """Whether a function placed the answer. It cannot be saved."""

    @classmethod
    def of(cls, labelling: Labelling) -> "Transcription":
        return Transcription(
            chat=labelling.chat,
            template=labelling.template,
            think_tags=labelling.think_tags,
            answer_marker=labelling.answer_marker,
            answer_from=labelling.answer_from is not None,
        )


@dataclass(frozen=True, kw_only=True)
class ProbeReads(Transcription):
    """Which sites and tokens a probe reads."""

    sites: list[str]
    pool: Pool
    skip: int
    skip_prompt: bool
    prior: float
    until_answer: bool


@dataclass(frozen=True)
class SiteScore:
    """The best linear probe at one site."""

    site: str
    penalty: float
    validation_loss: float
    auroc: Estimate


@dataclass(frozen=True, kw_only=True)
class ProbeSelection:
    """What validation chose: the epoch of a pooled probe, or the site and penalty of any other."""

    validation_loss: Omittable[list[float]] = None
    epoch: Omittable[int] = None
    sweep: Omittable[list[SiteScore]] = None
    site: Omittable[str] = None
    penalty: Omittable[float] = None


@dataclass(frozen=True, kw_only=True)
class ProbeMetrics(ProbeSelection, HeldOutMetrics):
    """A probe's held-out figures, and what was chosen on the way."""


@dataclass(frozen=True)
class TrajectorySample:
    """The end of a test text, with the probability at each token that was read."""

    label: bool
    tokens: list[str]
    trajectory: list[float | None]


@dataclass(frozen=True, kw_only=True)
class ProbeFindings:
    metrics: ProbeMetrics
    reads: ProbeReads
    kind: str
    bands: Omittable[dict[str, Band]] = None
    samples: Omittable[list[TrajectorySample]] = None
    """Saved only with the texts."""


@dataclass(frozen=True, kw_only=True)
class TrajectoryFindings:
    trajectories: list[list[float]]
    spans: list[dict[str, list[int]]]
    first_read: list[int]
    probe: dict[str, Any]
    """What the fitted probe records of itself."""
    metrics: Scoreboard | dict[str, Any]
    """Empty for a probe that was moved without labels."""
    outcomes: Omittable[list[float | None]] = None
    stopped_at: Omittable[list[int | None]] = None
