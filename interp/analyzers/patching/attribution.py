"""Attribution patching: every patch estimated from one gradient, and the largest checked exactly."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

import numpy as np
import torch
from jaxtyping import Float
from pydantic import NonNegativeInt
from torch import Tensor

from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.base.settings import checked
from interp.analyzers.counterfactual.units import UnitReader
from interp.analyzers.patching.attribution_view import AttributionPatchingResult, EstimatedPatches, ScoredPatch
from interp.analyzers.patching.grid import Grid, Placement, find_senders
from interp.analyzers.patching.plan import SweepPlan, readouts
from interp.analyzers.patching.settings import PatchSettings, SweepSettings, chosen_metric
from interp.analyzers.patching.sweep import Sweep
from interp.engine import Model, OneDNNMatmul, Prompt, Site, indexes_for, pick, require_memory, upcast
from interp.errors import InterpError, counted
from interp.interop.saes import FEATURES, pull_back
from interp.progress import progress_bar
from interp.stats import Floats, Ints, estimate_mean

_LISTED = 20


@checked
@dataclass(frozen=True, kw_only=True)
class AttributionPatching(PatchSettings):
    """Attribution patching: ranks every head, MLP, neuron or feature from one gradient, and checks the largest."""

    sae: Any = None
    """An SAE, whose features are then ranked."""
    sae_id: str | None = None
    verify: NonNegativeInt = 10
    """Patch this many of the largest exactly, with as many random ones, and the largest of the first layer."""

    name: ClassVar[str] = "attribution-patching"
    result_type: ClassVar[type] = AttributionPatchingResult

    def __post_init__(self) -> None:
        self._settle("denoising", "z" if self.sae is None else "feature")
        if self.metric == "kl" and self.direction == "noising":
            raise InterpError(
                f"{self.name}: metric='kl' needs direction='denoising' and corrupt prompts. On the clean run the KL is "
                "at its minimum, so every score would be 0."
            )

    def run(self, model: Model, prompts: Sequence[Prompt]) -> AttributionPatchingResult:
        if model.modality != "text" or not model.causal:
            raise InterpError(f"{self.name} needs a causal language model. Activation patching works on {model.name}.")
        own = replace(self, metric=chosen_metric(self.metric, prompts))
        reader = UnitReader.of(model, self.sae, self.sae_id)
        settings = SweepSettings(**{field.name: getattr(own, field.name) for field in fields(PatchSettings)})
        plan = SweepPlan(settings, reader, find_senders(reader, self.site, by_neuron=True), prompts)
        grid, (estimates, baselines) = plan.grid, _estimates(plan)
        mean = estimates.mean(0, dtype=np.float64)
        order = np.argsort(-np.abs(mean), kind="stable")
        top, rest = order[: self.verify], order[self.verify :]
        first = rest[_in_first_layer(grid, rest)][: self.verify]
        random = np.random.default_rng(self.seed).choice(rest, min(self.verify, len(rest)), replace=False)

        exact: dict[int, Floats] = {}
        if chosen := sorted({*top.tolist(), *first.tolist(), *random.tolist()}):
            scores, _ = Sweep(own, plan).measure([*map(grid.cell, chosen)])
            exact = dict(zip(chosen, scores.values.T - getattr(scores, plan.receiving), strict=True))
            if not all(np.isfinite(one).all() for one in exact.values()):
                raise InterpError("The metric is NaN or infinite after some patch. Check the metric.")

        def listed(index: int) -> ScoredPatch:
            cell, checked = grid.cell(index), estimate_mean(exact[index], seed=self.seed) if index in exact else None
            place = grid.place_labels[cell.place] if grid.place_axis else None
            return ScoredPatch(str(cell.sender), place, estimate_mean(estimates[:, index], seed=self.seed), checked)

        typical = np.median([abs(exact[index].mean()) for index in top]) if len(top) else 0
        missed = [index for index in first if abs(exact[index].mean()) > typical]
        findings = EstimatedPatches(
            axes=list(grid.labels),
            labels=grid.labels,
            kind=grid.kind,
            scores=mean.reshape([len(labels) for labels in grid.labels.values()]),
            clean=baselines["clean"],
            corrupt=baselines.get("corrupt"),
            largest=[listed(index) for index in ([*top, *missed] if self.verify else order[:_LISTED])],
            control=[listed(index) for index in random],
            mean_over=plan.mean_over,
            explained=plan.explained,
            dropped=plan.pairs.dropped,
        )
        clean = [pair.clean for pair in plan.pairs.kept]
        return AttributionPatchingResult.of(own, model, clean, findings, cautions=plan.pairs.cautions)


def _in_first_layer(grid: Grid, cells: Ints) -> Any:
    """A patch there moves the stream furthest, so its linear estimate is the worst."""
    senders = grid.listed or grid.sites
    return np.array([site.layer == 0 for site in senders])[cells // (len(grid) // len(senders))]


def _estimates(plan: SweepPlan) -> tuple[np.ndarray[Any, Any], dict[str, float]]:
    """`[prompt, cell]`, and the mean metric of each unpatched side."""
    model, count = plan.model, len(plan.runs)
    what = f"Scoring {len(plan.grid):,} patches for each of {counted(count, 'prompt')}"
    require_memory(8 * count * len(plan.grid), torch.device("cpu"), what, "Use fewer prompts, sites or positions.")
    found, graph = [], 1.4 * model.n_layers * model.footprint.layer(plan.longest) / plan.longest
    with progress_bar(count, "attribution-patching", "prompt") as bar, torch.no_grad():
        for columns in plan.chunks(token_bytes=graph):
            found.append(resumable_call(lambda columns: _chunk(plan, columns), columns))
            bar.update(columns.stop - columns.start)
    estimates, baselines = (torch.cat([one[part] for one in found]) for part in (0, 1))
    if not (estimates.isfinite().all() and baselines.isfinite().all()):
        raise InterpError("The metric or its gradient is NaN or infinite for some prompt. Check the metric.")
    return estimates.numpy(), dict(zip(plan.sides, baselines.mean(0).tolist(), strict=True))


def _chunk(plan: SweepPlan, columns: slice) -> tuple[Float[Tensor, "pair cell"], Float[Tensor, "pair side"]]:
    model, grid, rows = plan.model, plan.grid, plan.rows(columns)
    prompts, last, donated, scores = rows.prompts(plan.receiving), Site("resid_post", model.n_layers - 1), None, []
    # Edits may act after the last block, and some models' logits cannot be read from their residual.
    residual = not (model.edits or not model.check() or model.weights.why_not("logits"))
    wanted = [*plan.replayed_sites, *([plan.reader.features.input.site] if FEATURES in plan.sites else [])]
    for side in plan.sides:
        if side != plan.receiving:
            output, is_residual, donated = plan.run_other(rows, side, residual)
            scores.append(next(rows.score(output[None], is_residual)))
            continue
        with torch.enable_grad(), OneDNNMatmul(model.device):
            acts = model.capture(prompts, [*wanted, end := last if residual else Site("logits")], grad=True)
            scores.append(metric := next(rows.score(readouts(acts[end], prompts)[None], residual)))
            if not metric.requires_grad:
                raise InterpError("This needs the metric's gradient, but it has none. Compute it with torch alone.")
            inputs = [acts[site] for site in plan.replayed_sites]
            gradients = torch.autograd.grad(metric.sum(), inputs, materialize_grads=True)

    placements, by_site = plan.placements(rows, skip_prefix=True), {}
    for site, own, gradient in zip(plan.sites, inputs, gradients, strict=True):
        if site == FEATURES:
            own, gradient = _features(plan, acts[plan.reader.features.input.site], gradient, acts.mask)
        held = plan.replacement(site, rows, donated)
        by_site[site] = torch.stack([_first_order(own, gradient, held, at, rows.columns) for at in placements], dim=-1)

    def of(site: Site, units: int | list[int] | None) -> Tensor:
        return by_site[site].sum(1) if units is None else pick(by_site[site], slice(None), torch.tensor(units))

    if grid.listed:
        estimates = torch.stack([of(one.whole, one.head) for one in grid.listed], dim=1)
    else:
        estimates = torch.stack([of(site, grid.heads) for site in grid.sites], dim=1)
    return estimates.flatten(1).cpu(), torch.stack([one.detach().cpu() for one in scores], dim=1)


def _features(plan: SweepPlan, read: Tensor, gradient: Tensor, real: Any) -> tuple[Tensor, Tensor]:
    """The features, and the gradient at them from that at the SAE's output."""
    sae = plan.reader.features
    x = sae.input.read(read.detach())
    gradient = pull_back(sae.sae_runner, x, real, upcast(gradient).flatten(2))
    gradient[:, : sae.untrained_positions] = 0
    return sae.sae_runner.run(x)[0], gradient


def _first_order(
    own: Tensor, gradient: Tensor, held: Tensor | None, place: Placement, pairs: Tensor
) -> Float[Tensor, "pair unit"]:
    """`(replacement - activation) . gradient`, summed over a place's tokens and over each pair's rows."""
    row, position = place.where.nonzero(as_tuple=True)
    moved = -upcast(pick(own, row, position))
    if held is not None:
        moved += pick(held, row, place.source[row, position])
    effect = moved * pick(gradient, row, position)
    effect = effect.flatten(2).sum(2) if effect.ndim > 2 else effect if effect.ndim == 2 else effect[:, None]
    (owners,) = indexes_for(effect, pairs[row])
    return effect.new_zeros(int(pairs.max()) + 1, effect.shape[1]).index_add_(0, owners, effect)
