"""Finding the gamma that gives each layer a target sparsity."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from interp.analyzers.dash_attention.edit import DashAttention, DashLayer
from interp.engine import Attend, Feed, Model, OneDNNMatmul, Site
from interp.errors import InterpError
from interp.progress import progress_bar

TOLERANCE = 1e-3
_GAMMAS = (1e-4, 1e4)
_MOST_TOKENS = 16384  # of the one batch; a sparsity is a mean over tokens, and needs far fewer


def calibrate(model: Model, prompts: Any, sparsity: float, dash: DashAttention | None = None) -> DashAttention:
    """`calibrate(model, texts, 0.75)` is a `DashAttention` each of whose layers skips 75% of its visible chunks.

    `dash` gives the other settings. It takes one pass, in which each layer is solved on what the sparse layers
    below give it. Sparsity grows with length, so use prompts as long as those to come. The first of them are
    used, up to 16,384 tokens.
    """
    calibrated, reached = calibrate_nearest(model, prompts, sparsity, dash or DashAttention())
    layer = min(reached, key=reached.__getitem__)
    if reached[layer] < sparsity - 10 * TOLERANCE:
        raise InterpError(
            f"Layer {layer} cannot skip {sparsity:.1%} of its chunks on these prompts, only {reached[layer]:.1%}: "
            "every token keeps its own chunk and each head's best. Use longer prompts or a smaller chunk_size."
        )
    return calibrated


def calibrate_nearest(
    model: Model, prompts: Any, sparsity: float, dash: DashAttention
) -> tuple[DashAttention, dict[int, float]]:
    """The nearest that each layer can come, and the sparsity that it has there."""
    check_sparsity(sparsity)
    tokenized = model.tokenize(prompts)
    batch = tokenized[: max(_MOST_TOKENS // max(map(len, tokenized)), 1)]
    layers = dash.edits(model)
    with progress_bar(len(layers), "calibrate", "layer") as bar:
        solvers = [_Solver(layer.site, layer, sparsity, bar.update) for layer in layers]
        with model.edit(solvers), OneDNNMatmul(model.device):
            model.capture(batch, layers[-1].site, at=-1, batch_size=len(batch))
    found = {number: solution for solver in solvers for number, solution in solver.found.items()}
    return replace(dash, gamma={n: gamma for n, (gamma, _) in found.items()}), {n: s for n, (_, s) in found.items()}


def check_sparsity(sparsity: float) -> None:
    if not isinstance(sparsity, int | float) or not 0 <= sparsity < 1:
        raise InterpError(f"A sparsity is the share of chunks skipped, from 0 to below 1, not {sparsity!r}.")


def solve_gamma(sparsity_at: Callable[[float], float], target: float) -> tuple[float, float]:
    """Bisects on log gamma, with which sparsity only grows. Returns the nearest gamma tried, and its sparsity."""
    if target == 0:
        return 0.0, 0.0
    (low, high), tried = _GAMMAS, {}
    for _ in range(20):
        gamma = math.sqrt(low * high)
        tried[gamma] = sparsity_at(gamma)
        if abs(tried[gamma] - target) <= TOLERANCE:
            break
        low, high = (gamma, high) if tried[gamma] < target else (low, gamma)
    return min(tried.items(), key=lambda entry: abs(entry[1] - target))


@dataclass(frozen=True, eq=False, repr=False)
class _Solver(Attend):
    """An edit that solves for one layer's gamma as the pass reaches it."""

    layer: DashLayer
    target: float
    done: Callable[[], object]
    found: dict[int, tuple[float, float]] = field(default_factory=dict)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, site: Site, feed: Feed) -> Tensor:
        assert site.layer is not None
        gamma, _ = self.found[site.layer] = solve_gamma(
            lambda gamma: self.layer.routing(gamma, query, key, scale, feed).sparsity, self.target
        )
        self.done()
        return self.layer.attend_with(gamma, query, key, value, scale, feed)
