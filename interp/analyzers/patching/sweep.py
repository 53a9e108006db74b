"""Runs a sweep: prompts in chunks that fit in memory, and in each chunk every cell."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from interp.analyzers.counterfactual.means import Means, without_lone
from interp.analyzers.counterfactual.metrics import fields_needed
from interp.analyzers.counterfactual.pairs import make_pairs
from interp.analyzers.counterfactual.templates import lone_prompts, template_sizes
from interp.analyzers.patching.effects import PromptPatchingFindings, PromptScores, summarise_effects
from interp.analyzers.patching.grid import Cell, find_senders, locate_place, make_grid, span_names
from interp.analyzers.patching.rows import Rows
from interp.analyzers.patching.settings import SweepSettings, mean_sides, needs_corrupt
from interp.analyzers.patching.view import PatchingResult
from interp.engine import (
    Activations,
    Model,
    OneDNNMatmul,
    Patch,
    Prompt,
    Replay,
    Site,
    Tokenized,
    Variant,
    at_once,
    pick,
    require_memory,
    slices,
)
from interp.errors import InterpError
from interp.progress import progress_bar
from interp.store import Checkpoint, to_plain

Variants = Callable[[Replay, Iterable[Patch]], Iterable[Variant]]
"""Turns each sender's patch into the rerun that is scored."""

_BASELINES = ("clean", "corrupt")
"""The first rows of a sweep's table; the cells follow."""
_NO_EFFECT_ON_VALUES = ("checkpoint", "memory_gb", "plain", "seed", "aggregate", "drop_bad")
_PAIRS_FOR_A_WORKER = 16
"""At most, because a checkpoint hears from a worker only when its chunk is done."""


class Sweep:
    """Runs every cell of a grid on a list of pairs."""

    def __init__(self, settings: SweepSettings, model: Model, prompts: Sequence[Prompt]) -> None:
        self._settings, self._model = settings, model
        find_senders(model, settings.site)  # a misspelt site is reported before any fault of the prompts
        self._mean_over, uses_corrupt = mean_sides(settings, prompts), needs_corrupt(settings, prompts)
        at = span_names(prompts) if settings.by == "span" and settings.at is None else settings.at
        self._pairs = make_pairs(
            model,
            prompts,
            needs=(*fields_needed(settings.metric), *["corrupt"] * uses_corrupt),
            at=at,
            aligned=uses_corrupt,
            whole="corrupt" in self._mean_over,
            sequences=True,
            drop_bad=settings.drop_bad,
        )
        if self._mean_over == ["clean"]:
            self._pairs = without_lone(self._pairs, settings.drop_bad)
        kept = self._pairs.kept
        self._sequences = any(pair.answers.are_sequences for pair in kept)
        self._sides = [side for side in _BASELINES if all(getattr(pair, side) is not None for pair in kept)]
        self._receiving = "corrupt" if settings.direction == "denoising" else "clean"
        self.grid = make_grid(model, settings.site, kept, at, settings.by)

    def run(
        self, variants: Variants, receivers: Sequence[Site], frozen: Sequence[str], spread: ParallelMap = map
    ) -> PatchingResult:
        settings, kept, cells = self._settings, self._pairs.kept, self.grid.cells
        shape = len(_BASELINES) + len(cells), len(kept)
        saved = Checkpoint(settings.checkpoint, self._identity(), shape, self._model)
        means = self._means() if self._mean_over else None
        here, label = spread in (map, resumable), name_of(settings)
        with saved, progress_bar(_undone(saved.table), label, " patches") as bar, torch.no_grad():

            def advance(count: int) -> None:
                bar.update(count)
                saved.tick()

            def fill(columns: slice) -> tuple[slice, NDArray[np.float64], str | None]:
                table = saved.table[:, columns]
                why = self._run_chunk(self._rows(columns), means, variants, receivers, saved, table, each_cell)
                return columns, table, why

            each_cell = advance if here else None
            most = None if here else min(-(-len(kept) // spread_width(spread)), _PAIRS_FOR_A_WORKER)
            for columns, table, why in spread(fill, self._chunks(most)):
                count, why_plain = _undone(saved.table[:, columns]) - _undone(table), why
                saved.table[:, columns] = table
                advance(count)

        clean, corrupt, patched = saved.table[0], saved.table[1], saved.table[len(_BASELINES) :]
        labels = self.grid.labels
        patched = patched.T.reshape(len(kept), *map(len, labels.values()))
        scores = PromptScores(clean, corrupt if "corrupt" in self._sides else None, patched)
        effects, cautions = summarise_effects(settings, scores)
        prompts = [pair.clean for pair in kept]
        findings = PromptPatchingFindings(
            **vars(effects),
            axes=list(labels),
            labels=labels,
            kind=self.grid.sites[0].kind,
            frozen=list(frozen),
            mean_over=self._mean_over,
            templates=template_sizes(prompts) if self._mean_over else None,
            corrupt_token_ids=[None if pair.corrupt is None else pair.corrupt.ids for pair in kept],
            dropped=self._pairs.dropped,
            why_plain=why_plain,
        )
        return PatchingResult.of(
            settings,
            self._model,
            prompts,
            findings,
            cautions=[*self._pairs.cautions, *cautions, *self._headless_layers()],
        )

    def _headless_layers(self) -> list[str]:
        model = self._model
        others = sorted(set(model.layers_with("attn_out")) - set(model.layers_with("z")))
        if not others or self.grid.sites[0].kind != "z" or len(self.grid.sites) < len(model.layers_with("z")):
            return []
        return [
            f"The mixers of layers {', '.join(map(str, others))} have no heads, and are not in this map. "
            "site='attn_out' patches every layer's mixer as one node."
        ]

    def _run_chunk(
        self,
        rows: Rows,
        means: Means | None,
        variants: Variants,
        receivers: Sequence[Site],
        saved: Checkpoint,
        table: NDArray[np.float64],
        advance: Callable[[int], None] | None,
    ) -> str | None:
        settings, model = self._settings, self._model
        replay = Replay(
            model,
            rows.prompts(self._receiving),
            [*self.grid.sites, *receivers],
            plain=settings.plain,
            memory_gb=settings.memory_gb,
        )
        shared = replay.why_plain is None
        outputs = {self._receiving: next(replay.outputs([Variant()]))}
        donated = None
        for side in (side for side in self._sides if side != self._receiving):
            outputs[side], donated = self._run_other(rows.prompts(side), shared)
        for side in self._sides:
            scores, row = next(rows.score(outputs[side][None], shared)).cpu().numpy(), table[_BASELINES.index(side)]
            # A fine-tune under the same name, or a metric that was rewritten, shows in the baselines.
            if (np.abs(scores - row) > 1e-2 * np.abs(scores).max() + 1e-6).any():
                raise saved.refusal(f"its {side} scores differ, so the model or the metric has changed")
            row[:] = np.where(np.isnan(row), scores, row)

        def patch(numbered: list[tuple[int, Cell]]) -> None:
            if not (waiting := [(index, cell) for index, cell in numbered if np.isnan(table[index]).any()]):
                return
            patches = patches_of([cell for _, cell in waiting])
            patched = replay.outputs(variants(replay, patches))
            for group in slices(len(waiting), rows.runs_at_once if shared else 1):
                indexes = [index for index, _ in waiting[group]]
                count = int(np.isnan(table[indexes]).sum())
                _write(table, indexes, rows.score(torch.stack([next(patched) for _ in indexes]), shared))
                if advance is not None:
                    advance(count)

        # A step is a whole site, so that a resumed run packs the same patches together, and rounds alike.
        by_site = groupby(enumerate(self.grid.cells, len(_BASELINES)), lambda numbered: numbered[1].site)
        patches_of = self._patcher(rows, donated, means, skip_prefix=shared)
        resumable_loop(patch, [list(numbered) for _, numbered in by_site], [table])
        return replay.why_plain

    def _run_other(self, prompts: list[Tokenized], shared: bool) -> tuple[Tensor, Activations | None]:
        """The output of the side that is not patched and, if it is the donor, its activations."""
        sites = self.grid.sites if self._settings.replacement == "corrupt" else []
        if not shared:
            logits = self._model.capture(prompts, "logits", at=["predicting"])
            return logits["logits"][logits.mask], self._model.capture(prompts, sites) if sites else None
        with OneDNNMatmul(self._model.device):
            acts = self._model.capture(prompts, [*sites, last := f"resid_post.{self._model.n_layers - 1}"])
        return torch.cat(
            [pick(acts[last][row], torch.tensor(prompt.spans["predicting"])) for row, prompt in enumerate(prompts)]
        ), acts if sites else None

    def _patcher(
        self, rows: Rows, donated: Activations | None, means: Means | None, skip_prefix: bool
    ) -> Callable[[list[Cell]], Iterator[Patch]]:
        """A function from some cells of one site to their patches."""
        receiving, paired = rows.prompts(self._receiving), self._settings.replacement == "corrupt"
        donors = rows.prompts("clean" if self._receiving == "corrupt" else "corrupt") if paired else receiving
        placements = [locate_place(receiving, donors, place) for place in self.grid.places]
        if paired and skip_prefix:
            placements = [placement.after([pair.shared_prefix for pair in rows.owners]) for placement in placements]
        blank = self._model.capture(receiving[0].ids[:2], self.grid.sites) if donated is means is None else None

        def patches(cells: list[Cell]) -> Iterator[Patch]:
            site = cells[0].site
            if donated is not None:
                held = donated[site]
            elif means is not None:
                held = means.laid_out(str(site), receiving)
            else:
                assert blank is not None
                held = torch.zeros_like(blank[site][0, 0]).expand(*placements[0].where.shape, *blank[site].shape[2:])
            for cell in cells:
                placement = placements[cell.place]
                yield Patch(cell.sender, placement.of_donor(cell.own(held)), placement.where)

        return patches

    def _chunks(self, most: int | None = None) -> list[slice]:
        kept, settings = self._pairs.kept, self._settings
        rows_per_pair = max(len(p.answers.answer) + len(p.answers.contrast) for p in kept) if self._sequences else 1
        longest = max(max(len(pair.clean), len(pair.corrupt or ())) for pair in kept)
        cached = Replay.bytes_per_token(self._model) * longest * rows_per_pair
        require_memory(cached, self._model.device, f"Patching a prompt of {longest:,} tokens", "Use shorter prompts.")
        logits = (
            self._model.vocabulary.logit_bytes * rows_per_pair * (settings.metric != "logit_diff" or self._sequences)
        )
        return slices(len(kept), at_once(cached + 2 * logits, most, settings.memory_gb and settings.memory_gb * 1e9))

    def _rows(self, columns: slice) -> Rows:
        return Rows(self._model, self._pairs.kept[columns], self._settings.metric, self._sequences)

    def _means(self) -> Means:
        rows = self._rows(slice(None))
        donors = [donor for side in self._mean_over for donor in rows.prompts(side, in_template=True)]
        every_position = self._sequences and self.grid.places == [None] and self._mean_over == ["clean"]
        if every_position and (lone := lone_prompts(donors)):
            raise InterpError(
                f"Prompt {rows.owners[lone[0]].index} has the longest answer of its template, whose last tokens would "
                "be their own mean. Name the prompt's positions or spans with `at`."
            )
        times_fed = Counter(pair.index for pair in rows.owners)
        weights = [1 / times_fed[pair.index] for _ in self._mean_over for pair in rows.owners]
        return Means.of(self._model, donors, self.grid.sites, weights, at_once=self._chunks()[0].stop)

    def _identity(self) -> dict[str, Any]:
        """Saved checkpoints hold hashes of this, so it must not change. A setting at its default is left out, so
        that adding one orphans none of them."""
        settings = {
            key: getattr(self._settings, key)
            for key, default in defaults(self._settings).items()
            if key not in _NO_EFFECT_ON_VALUES and getattr(self._settings, key) != default
        }
        # A checkpoint whose means were taken across templates must not be resumed with these.
        if self._mean_over and len(template_sizes([pair.clean for pair in self._pairs.kept])) > 1:
            settings["mean"] = "by template"
        model = {key: value for key, value in self._model.describe().items() if key in ("name", "revision", "dtype")}
        if self._model.activation_dtype != self._model.dtype:
            model["compute"] = "float32"
        prompts = [
            [[side.ids, side.spans] if side else None for side in (pair.clean, pair.corrupt)]
            + [pair.answers.answer, pair.answers.contrast]
            for pair in self._pairs.kept
        ]
        return {
            "analyzer": name_of(self._settings),
            "settings": to_plain(settings, brief=True),
            "model": to_plain(model),
            "prompts": to_plain(prompts),
            "edits": to_plain(self._model.edits, brief=True),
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
    return int(np.isnan(table[len(_BASELINES) :]).sum())
