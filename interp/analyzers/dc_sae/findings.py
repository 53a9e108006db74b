"""What a fitted DC-SAE records beside its tensors, and the galleries of its features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from interp.analyzers.dc_sae.evaluation import DCSAEMetrics, MetricsBesidePlain
from interp.store import Omittable


@dataclass(frozen=True, kw_only=True)
class EvaluatedRendition:
    """One of the renditions that the probes and galleries read."""

    work: str
    rendition: str
    performer: str | None
    held_out: bool


@dataclass(frozen=True, kw_only=True)
class RenditionExample(EvaluatedRendition):
    """A feature's values over a window of a rendition. Saved without its texts, an example is no more than this."""

    values: list[float]
    peak: float


@dataclass(frozen=True, kw_only=True)
class TextExample(RenditionExample):
    """An example with its tokens."""

    token_ids: list[int]
    tokens: list[str]


@dataclass(frozen=True, kw_only=True)
class ClipExample(RenditionExample):
    """An example of a sound: its file and its `seconds` there, or `why` it cannot be played."""

    clip: str | None
    seconds: Omittable[list[float]] = None
    why: Omittable[str] = None


@dataclass(frozen=True, kw_only=True)
class PlayableExample(ClipExample):
    """The same with its sound, in base 64."""

    mp3: str | None


@dataclass(frozen=True)
class FeatureSpread:
    """How a feature is spread over works or performers. `strongest` lists names with their shares."""

    groups: int
    active: int
    explained: float
    chance: float
    strongest: list[tuple[str, float]]


@dataclass(frozen=True, kw_only=True)
class BranchGallery:
    """One feature's spread and examples."""

    feature: int
    branch: str
    density: float
    spread: dict[str, FeatureSpread | None]
    top: list[TextExample | PlayableExample | ClipExample | RenditionExample]
    random: list[TextExample | PlayableExample | ClipExample | RenditionExample]

    @property
    def has_excerpts(self) -> bool:
        return any(isinstance(one, TextExample | PlayableExample) for one in self.top)


@dataclass(frozen=True, kw_only=True)
class ExampleSources:
    """What turns the saved places of examples into galleries."""

    renditions: list[EvaluatedRendition]
    tokens: Omittable[dict[str, str]] = None
    """For text: each token's spelling, by its id."""
    clips: Omittable[dict[str, list[Any]]] = None
    """For sound: each row's file, and its start and end in seconds."""


@dataclass(frozen=True, kw_only=True)
class DCSAEFindings(ExampleSources):
    metrics: MetricsBesidePlain | DCSAEMetrics
    site: str
    shape: Sequence[int]
    skip: int
    latents: int
    k: int
    bos: bool | None
    context: int | None
    view: str
    scale: float
    galleries: list[BranchGallery]
