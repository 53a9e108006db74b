"""Causal scrubbing, after Chan et al. 2022: resample all that a hypothesis calls irrelevant, and see what is left."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from interp.analyzers.base.guards import refuse_edits, require_plain_blocks
from interp.analyzers.base.resuming import resumable_loop
from interp.analyzers.base.settings import checked
from interp.analyzers.counterfactual.metrics import Metric, MetricScorer, fields_needed, gap_is_negligible, metric_label
from interp.analyzers.counterfactual.pairs import make_pairs
from interp.analyzers.scrubbing.classes import AlignedPrompts, describe, layouts
from interp.analyzers.scrubbing.hypothesis import BoundClaim, bind, read_hypothesis
from interp.analyzers.scrubbing.scrubber import Scrubber
from interp.analyzers.scrubbing.view import ClaimSummary, ScrubbingFindings, ScrubbingResult
from interp.engine import Model, OneDNNMatmul, Prompt, slices
from interp.progress import progress_bar
from interp.stats import estimate_mean, estimate_ratio

_TOKENS_PER_DRAW = 2048
"""Donors are drawn for this many tokens at a time. It is fixed, so that a seed gives the same donors anywhere."""
_RUNS = ("scrubbed", "control", "random")
Scores = dict[str, NDArray[np.float64]]
"""For `clean` and each of the runs, the metric `[draw, prompt]`."""


@checked
@dataclass(frozen=True, kw_only=True)
class Scrubbing:
    """Causal scrubbing: how much of a behaviour is left when all that a hypothesis calls irrelevant is resampled."""

    hypothesis: Any
    """The output's claimed parents: a list of `Claim`s or of dicts with their fields, or the path of a JSON file."""
    metric: Metric = "logit_diff"
    """`logit_diff`, `prob`, `kl`, or a function `(logits, answers) -> [prompt]`."""
    draws: PositiveInt = 10
    """How many times the donors are drawn."""
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "scrubbing"
    result_type: ClassVar[type] = ScrubbingResult

    def __post_init__(self) -> None:
        object.__setattr__(self, "hypothesis", read_hypothesis(self.hypothesis))

    def run(self, model: Model, prompts: Sequence[Prompt]) -> ScrubbingResult:
        unembedding = model.weights.unembedding()
        refuse_edits(model, self.name)
        require_plain_blocks(model, self.name)
        roots = bind(model, self.hypothesis)
        examples = make_pairs(model, prompts, needs=fields_needed(self.metric), aligned=False).kept
        groups = layouts(examples, roots)
        random = np.random.default_rng(self.seed)
        scores = {run: np.empty((1 if run == "clean" else self.draws, len(examples))) for run in ("clean", *_RUNS)}

        def scrub(index: int) -> None:
            layout = groups[index]
            residuals = self._residuals(Scrubber(model, roots, layout, random), layout, random, bar.update)
            clean_logits = unembedding.logits(residuals["clean"][0]) if self.metric == "kl" else None
            scorer = MetricScorer(model, self.metric, [example.answers for example in layout.examples], clean_logits)
            columns = [example.index for example in layout.examples]
            for run, draws in residuals.items():
                scores[run][:, columns] = torch.stack([scorer.of_residual(draw) for draw in draws]).cpu().numpy()
            bar.update(2 * self.draws * sum(len(done.examples) for done in groups[: index + 1]) - bar.n)

        with OneDNNMatmul(model.device), progress_bar(2 * self.draws * len(examples), "scrubbing", "prompt") as bar:
            resumable_loop(scrub, range(len(groups)), [scores, random])

        findings, cautions = self._summary(scores, _claims(roots, groups), len(groups))
        return ScrubbingResult.of(self, model, [example.clean for example in examples], findings, cautions=cautions)

    def _residuals(
        self, scrubber: Scrubber, layout: AlignedPrompts, random: np.random.Generator, advance: Callable[[int], object]
    ) -> dict[str, Float[Tensor, "draw prompt d_model"]]:
        own = np.arange(len(layout.examples))
        rows, size = np.tile(own, self.draws), max(_TOKENS_PER_DRAW // len(layout.examples[0].clean), 1)
        # All three runs share these donors, so a hypothesis about parts that do nothing recovers exactly zero.
        rest = layout.anyone.draw(rows, random)
        found = {"clean": [scrubber.unscrubbed(own)], "random": [scrubber.unscrubbed(rest)]}

        def scrub(part: tuple[str, slice]) -> None:
            run, chunk = part
            found.setdefault(run, []).append(scrubber.scrubbed(rows[chunk], rest[chunk], control=run == "control"))
            advance(len(found[run][-1]))

        chunks = slices(len(rows), size)
        resumable_loop(scrub, list(product(("scrubbed", "control"), chunks)), [found, random])
        return {run: torch.cat(chunks).unflatten(0, (-1, len(own))) for run, chunks in found.items()}

    def _summary(self, scores: Scores, claims: list[ClaimSummary], layouts: int) -> tuple[ScrubbingFindings, list[str]]:
        values = {run: draws.mean(0) for run, draws in scores.items()}
        changes = {run: np.abs(scores[run] - scores["clean"]).mean(0) for run in _RUNS}
        clean, random = float(values["clean"].mean()), float(values["random"].mean())
        recovered, cautions = None, []
        if gap_is_negligible(clean, random, self.metric):
            cautions.append(
                f"The {metric_label(self.metric)} is {clean:.4g} on the prompts and {random:.4g} on random donors, so "
                "there is nothing to recover. Do the prompts' answers differ, and does the model know them?"
            )
        else:
            gap = values["clean"] - values["random"]
            recovered = {
                run: estimate_ratio([values[run] - values["random"]], [gap], self.seed)
                for run in ("scrubbed", "control")
            }
            if recovered["scrubbed"].low is None:
                cautions.append("The prompts do not score reliably above random donors, so the share has no interval.")
        findings = ScrubbingFindings(
            recovered=recovered,
            means={run: estimate_mean(samples, seed=self.seed) for run, samples in values.items()},
            mean_absolute_changes={run: estimate_mean(samples, seed=self.seed) for run, samples in changes.items()},
            values={run: samples.tolist() for run, samples in values.items()},
            absolute_changes={run: samples.tolist() for run, samples in changes.items()},
            claims=claims,
            layouts=layouts,
        )
        return findings, cautions


def _claims(roots: Sequence[BoundClaim], groups: Sequence[AlignedPrompts]) -> list[ClaimSummary]:
    """The tree, flattened depth first, with how freely each claim's donors were drawn."""
    claims = []
    for node in (node for root in roots for node in root.walk()):
        counts = np.concatenate([layout.donors[node].counts for layout in groups])
        claim, agree = node.claim, describe(node.claim.features)
        claims.append(
            ClaimSummary(node.depth, str(claim), claim.at, claim.into, agree, counts.min(), np.median(counts))
        )
    return claims
