"""The settings that the kinds of patching share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat

from interp.analyzers.base.settings import Names
from interp.analyzers.counterfactual.metrics import Metric
from interp.engine import Prompt, checked_at
from interp.errors import InterpError


@dataclass(frozen=True, kw_only=True)
class PatchSettings:
    """What is patched, with what, and how that is scored."""

    site: Names | None = None
    """What is patched, one at a time: a kind (by default `z`; `mlp_out`, ...), one layer of it, paths, or a list."""
    direction: Literal["denoising", "noising"] | None = None
    """Clean values into the corrupt run, or the reverse."""
    replacement: Literal["corrupt", "mean", "zero"] = "corrupt"
    """What noising puts in. Mean and zero are ablations, and need no corrupt prompt."""
    mean_over: Literal["corrupt", "clean", "both"] | None = None
    """The prompts of a template that the mean is taken over: by default the corrupt ones, if there are any."""
    metric: Metric | None = None
    """By default `logit_diff`, or `prob` for prompts without a contrast."""
    at: int | str | list[int | str] | None = None
    """The positions or spans to patch; by default all."""
    by: Literal["position", "span"] | None = None
    """Patch each position, or each named span, by itself. With `at`, only those that it names."""
    drop_bad: bool = False
    """Leave out, and list, prompts that cannot be used, instead of refusing them all."""
    seed: NonNegativeInt = 0
    """Of the bootstrap, and of anything drawn at random."""

    def _settle(self, usual_direction: str, usual_site: str = "z") -> None:
        ablation = self.replacement in ("mean", "zero")
        object.__setattr__(self, "site", self.site or usual_site)
        object.__setattr__(self, "direction", self.direction or ("noising" if ablation else usual_direction))
        object.__setattr__(self, "at", checked_at(self.at))
        name = getattr(self, "name", "patching")
        if ablation and self.direction != "noising":
            raise InterpError(
                f"{name}: a mean or zero replacement ablates the clean run, so it needs direction='noising'."
            )
        if self.mean_over is not None and self.replacement != "mean":
            raise InterpError(f"{name}: mean_over needs replacement='mean'.")


@dataclass(frozen=True, kw_only=True)
class SweepSettings(PatchSettings):
    """The settings of an exact sweep."""

    aggregate: Literal["ratio of means", "mean of ratios"] = "ratio of means"
    """How changes are divided by the gap between clean and corrupt."""
    checkpoint: Path | None = None
    """A file that keeps finished work, so that the same call resumes after an interruption."""
    memory_gb: PositiveFloat | None = None
    """About how much to spend on cached activations, in place of the usual memory budget."""
    plain: bool = False
    """One ordinary pass for each patch, sharing nothing: slow, and a check on the fast path."""

    written_settings: ClassVar[tuple[str, ...]] = ("checkpoint",)


def chosen_metric(given: Metric | None, prompts: Sequence[Prompt]) -> Metric:
    if given is not None:
        return given
    return "logit_diff" if any(prompt.contrast is not None for prompt in prompts) else "prob"


def mean_sides(settings: PatchSettings, prompts: Sequence[Prompt]) -> list[str]:
    """Which of `clean` and `corrupt` a mean is taken over."""
    over = settings.mean_over or ("corrupt" if any(prompt.corrupt is not None for prompt in prompts) else "clean")
    return [side for side in ("clean", "corrupt") if over in (side, "both") and settings.replacement == "mean"]


def needs_corrupt(settings: PatchSettings, prompts: Sequence[Prompt]) -> bool:
    return settings.replacement == "corrupt" or "corrupt" in mean_sides(settings, prompts)
