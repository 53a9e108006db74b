"""From each prompt's scores to means, normalised effects and their intervals."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from interp.analyzers.counterfactual.metrics import gap_is_negligible, metric_label
from interp.analyzers.patching.settings import SweepSettings
from interp.errors import InterpError
from interp.stats import mean_interval, percentile_interval, resampled_ratio

Scores = NDArray[np.float64]


def summarise_effects(
    settings: SweepSettings, clean: Scores, corrupt: Scores | None, patched: Scores
) -> tuple[dict[str, Any], list[str]]:
    """The findings of a sweep whose `patched` scores are `[prompt, *axes]`, and any cautions about them."""
    if not all(np.isfinite(scores).all() for scores in (clean, corrupt) if scores is not None):
        raise InterpError("The metric is NaN or infinite for some prompt before any patch. Check the metric.")
    patched = np.where(np.isfinite(patched), patched, np.nan)
    unpatched = corrupt if settings.direction == "denoising" and corrupt is not None else clean
    by_prompt = (-1, *[1] * (patched.ndim - 1))
    changes = patched - unpatched.reshape(by_prompt)
    findings: dict[str, Any] = {
        "clean": clean.mean(),
        "corrupt": None if corrupt is None else corrupt.mean(),
        "values": patched.mean(0),
        "changes": changes.mean(0),
        "changes_interval": mean_interval(changes, settings.seed),
        "effects": None,
        "effects_interval": None,
        "per_prompt": {"clean": clean, "corrupt": corrupt, "values": patched},
    }
    cautions = [] if np.isfinite(patched).all() else ["Some patched runs gave no finite score; they are null."]
    if corrupt is None:
        return findings, cautions

    gaps, name = clean - corrupt, metric_label(settings.metric)
    each = settings.aggregate == "mean of ratios"
    compared = zip(clean, corrupt, strict=True) if each else [(clean.mean(), corrupt.mean())]
    if flat := [(a, b) for a, b in compared if gap_is_negligible(a, b, settings.metric)]:
        which = f"For {len(flat)} prompt(s) the" if each else "The"
        cautions.append(
            f"{which} clean and corrupt {name} are nearly equal ({flat[0][0]:.4g} and {flat[0][1]:.4g}), so there is "
            "no gap to divide by: `effects` is null, and raw changes are shown. Does the corruption change the answer?"
        )
    elif each:
        ratios = changes / gaps.reshape(by_prompt)
        findings |= {"effects": ratios.mean(0), "effects_interval": mean_interval(ratios, settings.seed)}
    else:
        findings["effects"] = changes.mean(0) / gaps.mean()
        if (drawn := resampled_ratio([changes], [gaps], settings.seed)) is not None:
            findings["effects_interval"] = percentile_interval(drawn)
        elif (gap := mean_interval(gaps, settings.seed)) is not None:
            cautions.append(
                f"The gap between clean and corrupt {name} ({gaps.mean():.3g}) could be zero (95% interval "
                f"{gap.low:.3g} to {gap.high:.3g}), so the effects that are divided by it have no interval."
            )
    return findings, cautions
