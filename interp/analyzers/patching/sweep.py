"""Runs a sweep: prompts in chunks that fit in memory, and in each chunk every cell."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from interp.analyzers.base.parallel import ParallelMap, spread_width
from interp.analyzers.base.registry import name_of
from interp.analyzers.base.resuming import resumable, resumable_loop
from interp.analyzers.base.settings import defaults
from interp.analyzers.counterfactual.templates import template_sizes
from interp.analyzers.patching.effects import PromptPatchingFindings, PromptScores, summarise_effects
from interp.analyzers.patching.grid import Cell
from interp.analyzers.patching.plan import SIDES, SweepPlan
from interp.analyzers.patching.rows import Rows
from interp.analyzers.patching.view import PatchingResult
from interp.engine import Patch, Replay, Site, Variant, slices
from interp.progress import progress_bar
from interp.store import Checkpoint, to_plain

Variants = Callable[[Replay, Iterable[list[Patch]]], Iterable[Variant]]
"""Turns each sender's patches into the rerun that is scored."""

_NO_EFFECT_ON_VALUES = ("checkpoint", "memory_gb", "plain", "seed", "aggregate", "drop_bad")
_USUAL = {"site": "z", "metric": "logit_diff"}
_PAIRS_FOR_A_WORKER = 16
"""At most, because a checkpoint hears from a worker only when its chunk is done."""


def total_effects(_: Replay, patches: Iterable[list[Patch]]) -> Iterator[Variant]:
    return map(Variant, patches)


@dataclass(frozen=True)
class Sweep:
    """Runs the cells of a plan. A table has a row for each of the `SIDES`, then for each cell."""

    analyzer: Any
    """Whose settings are recorded."""
    plan: SweepPlan
    variants: Variants = total_effects
    receivers: Sequence[Site] = ()
    frozen: Sequence[str] = ()

    def run(self, spread: ParallelMap = map) -> PatchingResult:
        plan, labels, kept = self.plan, self.plan.grid.labels, self.plan.pairs.kept
        scores, why_plain = self.measure(plan.grid.cells, spread)
        by_axis = scores.values.reshape(len(kept), *map(len, labels.values()))
        effects, cautions = summarise_effects(plan.settings, PromptScores(scores.clean, scores.corrupt, by_axis))
        prompts = [pair.clean for pair in kept]
        findings = PromptPatchingFindings(
            **vars(effects),
            axes=list(labels),
            labels=labels,
            kind=plan.grid.kind,
            frozen=list(self.frozen),
            mean_over=plan.mean_over,
            templates=template_sizes(prompts) if plan.mean_over else None,
            corrupt_token_ids=[None if pair.corrupt is None else pair.corrupt.ids for pair in plan.runs[:: plan.draws]],
            dropped=plan.pairs.dropped,
            why_plain=why_plain,
            explained=plan.explained,
            noise_std=plan.noise_std,
        )
        cautions = [*plan.pairs.cautions, *cautions, *plan.cautions(effects), *self._headless_layers()]
        return self.analyzer.result_type.of(self.analyzer, plan.model, prompts, findings, cautions=cautions)

    def measure(self, cells: Sequence[Cell], spread: ParallelMap = map) -> tuple[PromptScores, str | None]:
        """The metric `[prompt, cell]`, as a mean over any draws; and why work was not shared."""
        plan, shape = self.plan, (len(SIDES) + len(cells), len(self.plan.runs))
        saved = Checkpoint(plan.settings.checkpoint, self._identity(), shape, plan.model)
        here, _ = spread in (map, resumable), plan.means  # before the plan is sent to any worker
        with saved, progress_bar(_undone(saved.table), name_of(self.analyzer), " patches") as bar, torch.no_grad():

            def advance(count: int) -> None:
                bar.update(count)
                saved.tick()

            def fill(columns: slice) -> tuple[slice, NDArray[np.float64], str | None]:
                table = saved.table[:, columns]
                return columns, table, self._run_chunk(plan.rows(columns), cells, saved, table, each_cell)

            each_cell = advance if here else None
            most = None if here else min(-(-len(plan.runs) // spread_width(spread)), _PAIRS_FOR_A_WORKER)
            for columns, table, why in spread(fill, plan.chunks(most)):
                count, why_plain = _undone(saved.table[:, columns]) - _undone(table), why
                saved.table[:, columns] = table
                advance(count)
        table = saved.table.reshape(len(saved.table), -1, plan.draws).mean(2)
        return PromptScores(table[0], table[1] if "corrupt" in plan.sides else None, table[len(SIDES) :].T), why_plain

    def _headless_layers(self) -> list[str]:
        model, grid = self.plan.model, self.plan.grid
        others = sorted(set(model.layers_with("attn_out")) - set(model.layers_with("z")))
        if not others or grid.kind != "z" or len(grid.sites) < len(model.layers_with("z")):
            return []
        return [
            f"The mixers of layers {', '.join(map(str, others))} have no heads, and are not in this map. "
            "site='attn_out' patches every layer's mixer as one node."
        ]

    def _run_chunk(
        self,
        rows: Rows,
        cells: Sequence[Cell],
        saved: Checkpoint,
        table: NDArray[np.float64],
        advance: Callable[[int], None] | None,
    ) -> str | None:
        plan = self.plan
        replay = Replay(
            plan.model,
            rows.prompts(plan.receiving),
            [*plan.replayed_sites, *self.receivers],
            plain=plan.settings.plain,
            memory_gb=plan.settings.memory_gb,
            embeddings=plan.embeddings(rows),
        )
        shared, donated = replay.why_plain is None, None
        for side in plan.sides:
            if side == plan.receiving:
                output, is_residual = next(replay.outputs([Variant()])), shared
            else:
                output, is_residual, donated = plan.run_other(rows, side, shared)
            scores, row = next(rows.score(output[None], is_residual)).cpu().numpy(), table[SIDES.index(side)]
            # A fine-tune under the same name, or a metric that was rewritten, shows in the baselines.
            if (np.abs(scores - row) > 1e-2 * np.abs(scores).max() + 1e-6).any():
                raise saved.refusal(f"its {side} scores differ, so the model or the metric has changed")
            row[:] = np.where(np.isnan(row), scores, row)

        def patch(numbered: list[tuple[int, Cell]]) -> None:
            if not (waiting := [(index, cell) for index, cell in numbered if np.isnan(table[index]).any()]):
                return
            patched = replay.outputs(self.variants(replay, patches_of([cell for _, cell in waiting])))
            for group in slices(len(waiting), rows.runs_at_once if shared else 1):
                indexes = [index for index, _ in waiting[group]]
                count = int(np.isnan(table[indexes]).sum())
                _write(table, indexes, rows.score(torch.stack([next(patched) for _ in indexes]), shared))
                if advance is not None:
                    advance(count)

        # A step is a whole site, so that a resumed run packs the same patches together, and rounds alike.
        by_site = groupby(enumerate(cells, len(SIDES)), lambda numbered: numbered[1].site)
        patches_of = plan.patcher(rows, replay, donated)
        resumable_loop(patch, [list(numbered) for _, numbered in by_site], [table])
        return replay.why_plain

    def _identity(self) -> dict[str, Any]:
        """Saved checkpoints hold hashes of this, so it must not change. A setting at its default is left out, so
        that adding one orphans none of them."""
        plan = self.plan
        settings = {
            key: getattr(self.analyzer, key)
            for key, default in (defaults(self.analyzer) | _USUAL).items()
            if key not in _NO_EFFECT_ON_VALUES and getattr(self.analyzer, key, default) != default
        }
        settings |= {} if plan.noise_std is None else {"seed": plan.settings.seed}
        # A checkpoint whose means were taken across templates must not be resumed with these.
        if plan.mean_over and len(template_sizes([pair.clean for pair in plan.pairs.kept])) > 1:
            settings["mean"] = "by template"
        model = {key: value for key, value in plan.model.describe().items() if key in ("name", "revision", "dtype")}
        if plan.model.activation_dtype != plan.model.dtype:
            model["compute"] = "float32"
        prompts = [
            [[side.ids, side.spans] if side else None for side in (pair.clean, pair.corrupt)]
            + [pair.answers.answer, pair.answers.contrast]
            for pair in plan.pairs.kept
        ]
        return {
            "analyzer": name_of(self.analyzer),
            "settings": to_plain(settings, brief=True),
            "model": to_plain(model),
            "prompts": to_plain(prompts),
            "edits": to_plain(plan.model.edits, brief=True),
        }


def _write(table: NDArray[np.float64], indexes: list[int], scores: Iterable[Tensor]) -> None:
    """With one read from the device. If the user's metric is interrupted, what it has finished is kept."""
    done: list[Tensor] = []
    try:
        done.extend(scores)
    finally:
        if done:
            table[indexes[: len(done)]] = torch.stack(done).cpu().numpy()


def _undone(table: NDArray[np.float64]) -> int:
    return int(np.isnan(table[len(SIDES) :]).sum())
