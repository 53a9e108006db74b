"""A sweep's findings: from each prompt's scores to means, normalised effects and their intervals."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from interp.analyzers.counterfactual.metrics import gap_is_negligible, metric_label
from interp.analyzers.counterfactual.pairs import Dropped
from interp.analyzers.patching.settings import SweepSettings
from interp.errors import InterpError, counted
from interp.stats import Floats, Interval, mean_interval, percentile_interval, resampled_ratio


@dataclass(frozen=True)
class PromptScores:
    """The metric of each prompt: unpatched `[prompt]`, and under each patch `[prompt, *axes]`."""

    clean: Floats
    corrupt: Floats | None
    values: Floats


@dataclass(frozen=True, kw_only=True)
class SweepEffects:
    """Means over the prompts. The arrays are `[*axes]`."""

    clean: float
    corrupt: float | None
    values: Floats
    changes: Floats
    changes_interval: Interval | None
    effects: Floats | None
    """The changes as shares of clean minus corrupt; None without such a gap."""
    effects_interval: Interval | None
    per_prompt: PromptScores


@dataclass(frozen=True, kw_only=True)
class PatchingFindings(SweepEffects):
    """The effects, with what was patched and how."""

    axes: list[str]
    labels: dict[str, list[Any]]
    kind: str
    frozen: list[str]
    mean_over: list[str]

    corrupt_token_ids: list[list[int] | None] | None
    dropped: list[Dropped]
    why_plain: str | None


@dataclass(frozen=True, kw_only=True)
class PromptPatchingFindings(PatchingFindings):
    """The same for a causal language model, whose prompts have templates."""

    templates: list[int] | None
    """How many prompts each mean is over."""
    explained: list[str | None] | None = None
    """Where some prompts had no answer: the top prediction of each of those, which stood in for it."""
    noise_std: float | None = None


def summarise_effects(settings: SweepSettings, scores: PromptScores) -> tuple[SweepEffects, list[str]]:
    """The effects of a sweep, and any cautions about them."""
    clean, corrupt, patched = scores.clean, scores.corrupt, np.where(np.isfinite(scores.values), scores.values, np.nan)
    if not all(np.isfinite(side).all() for side in (clean, corrupt) if side is not None):
        raise InterpError("The metric is NaN or infinite for some prompt before any patch. Check the metric.")
    unpatched = corrupt if settings.direction == "denoising" and corrupt is not None else clean
    changes = (patched.T - unpatched).T
    effects, interval, cautions = (
        (None, None, []) if corrupt is None else _normalised(settings, changes, clean, corrupt)
    )
    if not np.isfinite(patched).all():
        cautions.insert(0, "Some patched runs gave no finite score; they are null.")
    found = SweepEffects(
        clean=clean.mean(),
        corrupt=None if corrupt is None else corrupt.mean(),
        values=patched.mean(0),
        changes=changes.mean(0),
        changes_interval=mean_interval(changes, settings.seed),
        effects=effects,
        effects_interval=interval,
        per_prompt=PromptScores(clean, corrupt, patched),
    )
    return found, cautions


def _normalised(
    settings: SweepSettings, changes: Floats, clean: Floats, corrupt: Floats
) -> tuple[Floats | None, Interval | None, list[str]]:
    """The changes divided by the gap between clean and corrupt, their interval, and why either is missing."""
    gaps, name = clean - corrupt, metric_label(settings.metric)
    each = settings.aggregate == "mean of ratios"
    compared = zip(clean, corrupt, strict=True) if each else [(clean.mean(), corrupt.mean())]
    if flat := [(a, b) for a, b in compared if gap_is_negligible(a, b, settings.metric or "logit_diff")]:
        which = f"For {counted(len(flat), 'prompt')} the" if each else "The"
        no_gap = (
            f"{which} clean and corrupt {name} are nearly equal ({flat[0][0]:.4g} and {flat[0][1]:.4g}), so there is "
            "no gap to divide by: `effects` is null, and raw changes are shown. Does the corruption change the answer?"
        )
        return None, None, [no_gap]
    if each:
        ratios = (changes.T / gaps).T
        return ratios.mean(0), mean_interval(ratios, settings.seed), []
    effects = changes.mean(0) / gaps.mean()
    if (drawn := resampled_ratio([changes], [gaps], settings.seed)) is not None:
        return effects, percentile_interval(drawn), []
    if (gap := mean_interval(gaps, settings.seed)) is None:
        return effects, None, []
    unsteady = (
        f"The gap between clean and corrupt {name} ({gaps.mean():.3g}) could be zero (95% interval "
        f"{gap.low:.3g} to {gap.high:.3g}), so the effects that are divided by it have no interval."
    )
    return effects, None, [unsteady]
