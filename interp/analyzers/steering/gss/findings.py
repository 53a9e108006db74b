"""The findings of a fitted gated steer, and of tracing with it."""

from dataclasses import dataclass
from typing import Any

from interp.analyzers.steering.evaluation import SteerScores
from interp.analyzers.steering.fitted import SteerFindings
from interp.analyzers.steering.gss.suppression import Recitations, VerbatimRuns
from interp.store import Omittable


@dataclass(frozen=True, kw_only=True)
class GateSetting:
    """The site, rank and strength of a gated steer."""

    site: str
    rank: int
    strength: float


@dataclass(frozen=True, kw_only=True)
class GateTrial(SteerScores[Recitations], GateSetting):
    """One setting, on validation data."""

    effect: Recitations


@dataclass(frozen=True)
class FreeGeneration:
    """Verbatim runs on so many test windows, under the fitted steer and a random one."""

    windows: int
    fitted: VerbatimRuns
    random_1: VerbatimRuns


@dataclass(frozen=True, kw_only=True)
class GSSMetrics(GateSetting):
    test: dict[str, SteerScores[Recitations]]
    generation: FreeGeneration
    sizes: dict[str, int]


@dataclass(frozen=True)
class AuditCounts:
    """How much of the texts the model reproduced before the fit."""

    texts: int
    windows: int
    reproduced: int
    high: float
    """The share of the fitted tokens that beat the reference by the `margin`."""
    margin: float


@dataclass(frozen=True)
class GatedWindow:
    """A window of the set named `text`, with the steer's step at each token."""

    text: str
    tokens: list[str]
    steps: list[float]


@dataclass(frozen=True)
class Continuations:
    """A memorised prompt's greedy continuation, without the steer and with it."""

    prompt: str
    unsteered: str
    steered: str


@dataclass(frozen=True, kw_only=True)
class GSSFindings(SteerFindings):
    metrics: GSSMetrics
    audit: AuditCounts
    reference: str
    overlap: dict[str, float]
    trials: list[GateTrial]
    firing: Omittable[list[GatedWindow]] = None
    """This and `examples` are saved only with the texts."""
    examples: Omittable[list[Continuations]] = None


@dataclass(frozen=True, kw_only=True)
class GateFindings:
    steps: list[list[float]]
    fired: list[float]
    on_clean_text: dict[str, float]
    steer: dict[str, Any]
    """What the fitted steer records of itself."""
