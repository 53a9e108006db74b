"""The settings of edge attribution patching, and the check of its estimates against exact ablations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt

from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.base.settings import checked
from interp.analyzers.counterfactual.metrics import Metric, gap_is_negligible
from interp.analyzers.counterfactual.units import UnitReader
from interp.analyzers.edges.ablation_runs import AblationRuns, finite
from interp.analyzers.edges.eap_view import EAPFindings, EAPResult, ScoredEdge
from interp.analyzers.edges.gradients import edge_scores, gradient_bytes
from interp.analyzers.edges.replacements import Replacement
from interp.analyzers.edges.single_edges import exact_changes
from interp.engine import Model, Prompt, require_memory
from interp.errors import InterpError, counted
from interp.progress import advancing, progress_bar
from interp.stats import estimate_mean

_LISTED = 20


@checked
@dataclass(frozen=True, kw_only=True)
class EAP:
    """Edge attribution patching: estimates the effect of every edge from gradients, then checks the largest."""

    steps: PositiveInt = 5
    """1 is plain EAP, with the gradient of the clean run. More is EAP-IG: its mean along the input embeddings."""
    metric: Metric = "logit_diff"
    """`logit_diff`, `prob`, `kl`, or a function `(logits, answers) -> [prompt]`."""
    replacement: Replacement = "corrupt"
    """What an ablated edge carries: its `corrupt` value, its template's `mean`, or `zero`."""
    verify: NonNegativeInt = 10
    """Ablate this many of the largest edges one at a time, and as many random ones."""
    drop_bad: bool = False
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "eap"
    result_type: ClassVar[type] = EAPResult

    def __post_init__(self) -> None:
        if self.metric == "kl" and self.steps == 1:
            raise InterpError(
                "eap.metric='kl' needs steps above 1: on the clean run the KL is at its minimum, so every score would "
                "be 0."
            )
        if self.replacement == "zero" and self.steps > 1:
            raise InterpError(
                "eap.replacement='zero' needs steps=1: a norm's gradient at a zero embedding would swamp the other "
                "steps."
            )

    def run(self, model: Model, prompts: Sequence[Prompt]) -> EAPResult:
        runs = AblationRuns(self.name, UnitReader(model), prompts, self.metric, self.replacement, self.drop_bad)
        graph, (estimates, full, empty) = runs.graph, self._estimates(runs)
        mean = estimates.mean(0, dtype=np.float64)
        # A large model has millions of edges, whose whole order is needed only to draw the control from.
        sizes = np.abs(mean)
        least = 0 if self.verify else np.partition(sizes, -min(_LISTED, len(sizes)))[-_LISTED:].min()
        order = (ranked := np.flatnonzero(sizes >= least))[np.argsort(-sizes[ranked], kind="stable")]
        checked, rest = order[: self.verify], order[self.verify :]
        random = np.random.default_rng(self.seed).permutation(rest)[: self.verify]

        verified, listed_edges = [*checked, *random], order[: max(self.verify, _LISTED)]
        named = np.union1d(listed_edges, random)
        names = dict(zip(named, graph.names(graph.select(torch.as_tensor(named))), strict=True))
        exact = dict(zip(verified, exact_changes(runs, [names[edge] for edge in verified]), strict=True))

        def listed(edge: int) -> ScoredEdge:
            checked = estimate_mean(exact[edge], seed=self.seed) if edge in exact else None
            return ScoredEdge(names[edge], estimate_mean(estimates[:, edge], seed=self.seed), checked)

        def matrix(values: NDArray[Any]) -> NDArray[np.float64]:
            laid = np.full(graph.exists.shape, np.nan)
            laid[graph.exists.numpy()] = values
            return laid

        cautions = runs.cautions
        if gap_is_negligible(full, empty, self.metric):
            flat = (
                f"Ablating every edge moves the metric by only {abs(full - empty):.2g}, so there is little to explain."
            )
            cautions = [*cautions, flat]
        spread = estimates.std(0, ddof=1) / len(estimates) ** 0.5 if len(estimates) > 1 else None
        findings = EAPFindings(
            **vars(runs.record(full, empty)),
            axes=["sender", "receiver"],
            senders=graph.senders,
            receivers=graph.receivers,
            scores=matrix(mean),
            standard_errors=None if spread is None else matrix(spread),
            largest=[listed(edge) for edge in listed_edges],
            control=[listed(edge) for edge in random],
        )
        return EAPResult.of(self, model, runs.prompts, findings, cautions=cautions)

    def _estimates(self, runs: AblationRuns) -> tuple[NDArray[Any], float, float]:
        """The scores `[prompt, edge]`, and the mean metric with every edge and with none."""
        count, exists = len(runs.fed), runs.graph.exists
        dtype = np.float64 if runs.model.dtype == torch.float64 else np.float32
        what = f"Scoring {len(runs.graph):,} edges for each of {counted(count, 'prompt')}"
        require_memory(2 * count * len(runs.graph) * dtype().itemsize, torch.device("cpu"), what, "Use fewer prompts.")
        estimates, full, empty = np.empty((count, len(runs.graph)), dtype), 0.0, 0.0

        def estimated(rows: list[int]) -> tuple[NDArray[Any], float, float]:
            found = edge_scores(runs, rows, self.steps, bar.update)
            scores = finite(found.scores, "The metric's gradient")[:, exists.numpy()]
            return scores, found.chunk.full.sum(), finite(found.empty, "The metric").sum()

        with progress_bar(count * self.steps, "eap", "run") as bar, torch.no_grad():
            # The graph of a backward pass outweighs an ablated pass, and each step keeps its gradients.
            for rows in runs.batches(weight=1.5 + self.steps / 10, holds=2 * gradient_bytes(runs.model)):
                with advancing(bar, len(rows) * self.steps):
                    estimates[rows], with_all, with_none = resumable_call(estimated, rows)
                full, empty = full + with_all / len(runs.prompts), empty + with_none / len(runs.prompts)
        return runs.by_prompt(estimates, axis=0), full, empty
