"""Measures what a model loses to DashAttention, beside what it loses to top-k blocks at the same sparsity."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from interp.analyzers.base.data import Data, require_model
from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.base.settings import checked
from interp.analyzers.dash_attention.calibration import calibrate_nearest, check_sparsity
from interp.analyzers.dash_attention.edit import DashAttention, layer_numbers
from interp.analyzers.dash_attention.fitting import fit_summary_queries
from interp.analyzers.dash_attention.measuring import measure, token_losses
from interp.analyzers.dash_attention.summary_queries import SummaryQueries
from interp.analyzers.dash_attention.view import DashRoutingResult, RoutingFindings
from interp.engine import Model, OneDNNMatmul, Prompt, Tokenized
from interp.errors import InterpError
from interp.progress import progress_bar


@checked
@dataclass(frozen=True, kw_only=True)
class DashRouting:
    """DashAttention: the chunks each layer routes to, and loss against sparsity beside top-k blocks."""

    sparsities: tuple[float, ...] | float = (0.5, 0.75)
    """The shares of visible chunks to skip. Each layer's gamma is calibrated to each, on the prompts."""
    layers: tuple[int, ...] | int | None = None
    """Those to make sparse; by default all that have no sliding window."""
    chunk_size: int | None = None
    """By default that of the summary queries, or 64, halved until the longest prompt has 32 chunks."""
    summary_queries: SummaryQueries | Path | None = None
    """Fitted ones, or their folder. Without them a summary is a mean key."""
    alpha: float = 1.5
    """Of entmax; larger is sparser."""
    prior: Literal["centered", "raw"] = "centered"
    """The bias that a chunk's routing weight `w` adds to its scores: `centered`, or `raw`, which is `ln w`."""
    sigma: float = 1e6
    """What the centered prior is divided by."""
    check_model: bool = True
    steps: PositiveInt = 40
    """Of L-BFGS, in fitting summary queries. Fitting also reads `layers`, `chunk_size` and `seed`."""
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "dash-attention"
    result_type: ClassVar[type] = DashRoutingResult
    artifact_type: ClassVar[type] = SummaryQueries

    def __post_init__(self) -> None:
        if not self._targets():
            raise InterpError("dash-attention.sparsities needs at least one number, such as 0.75.")
        for target in self._targets():
            check_sparsity(target)
        DashAttention(chunk_size=64 if self.chunk_size is None else self.chunk_size, **self._router())

    def fit(self, model: Model | None, data: Any) -> SummaryQueries:
        options: dict[str, Any] = {"layers": self.layers, "steps": self.steps, "seed": self.seed}
        handle = require_model(model, "to fit summary queries, which learn from its attention")
        return fit_summary_queries(handle, Data.of(data).inputs(), chunk_size=self.chunk_size or 64, **options)

    def run(self, model: Model, prompts: Sequence[Prompt]) -> DashRoutingResult:
        tokenized = model.tokenize(prompts)
        dash, targets = self._dash(tokenized), sorted(self._targets())
        layers = sorted(layer_numbers(model, self.layers))
        dash.edits(model)  # refuses another model's summary queries before any work
        points, cautions = [], []
        with (
            progress_bar(len(tokenized) * (1 + 2 * len(targets)), "dash-attention", "pass") as bar,
            OneDNNMatmul(model.device),
        ):
            dense = resumable_call(token_losses, model, tokenized, bar.update)
            for target in targets:
                calibrated, reached = resumable_call(calibrate_nearest, model, tokenized, target, dash)
                points.append(
                    resumable_call(measure, model, tokenized, target, calibrated, dense, self.seed, bar.update)
                )
                if (least := min(reached.values())) < target - 0.01:
                    cautions.append(
                        f"The prompts are too short for every layer to skip {target:.0%} of its chunks; one "
                        f"reaches only {least:.0%}. The sparsities shown are the measured ones."
                    )
        findings = RoutingFindings(dash.chunk_size, layers, len(dense), float(dense.mean()), points)
        return DashRoutingResult.of(self, model, tokenized, findings, cautions=cautions)

    def _targets(self) -> Sequence[float]:
        return self.sparsities if isinstance(self.sparsities, Sequence) else [self.sparsities]

    def _router(self) -> dict[str, Any]:
        return {"alpha": self.alpha, "prior": self.prior, "sigma": self.sigma, "check_model": self.check_model}

    def _dash(self, prompts: Sequence[Tokenized]) -> DashAttention:
        queries, longest = self.summary_queries, max(map(len, prompts))
        if queries is not None and not isinstance(queries, SummaryQueries):
            queries = SummaryQueries.open(queries)
        fitting = min(2 ** max((longest // 32).bit_length() - 1, 0), 64)
        size = self.chunk_size or (fitting if queries is None else queries.chunk_size)
        if longest <= 2 * size:
            raise InterpError(
                f"The longest prompt has {longest} tokens, so with chunk_size={size} no token has a chunk to skip. "
                f"Give a prompt of more than {2 * size} tokens; the method is meant for thousands."
            )
        return DashAttention(layers=self.layers, summary_queries=queries, chunk_size=size, **self._router())
