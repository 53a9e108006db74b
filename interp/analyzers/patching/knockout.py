"""Attention knockout (Geva et al. 2023): some tokens may not attend to others, in a window of layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeInt, PositiveInt

from interp.analyzers.base.parallel import ParallelMap
from interp.analyzers.base.settings import checked
from interp.analyzers.counterfactual.metrics import Metric
from interp.analyzers.counterfactual.pairs import positions_of
from interp.analyzers.counterfactual.units import UnitReader
from interp.analyzers.patching.grid import Cell, Grid, find_senders, locate_place, place_positions
from interp.analyzers.patching.plan import Donated, Patcher, SweepPlan
from interp.analyzers.patching.rows import Rows
from interp.analyzers.patching.settings import SweepSettings, chosen_metric
from interp.analyzers.patching.sweep import Sweep
from interp.analyzers.patching.view import KnockoutResult, PatchingResult
from interp.engine import At, Knockout, Model, Patch, Prompt, Replay, Site, checked_at
from interp.errors import InterpError


@checked
@dataclass(frozen=True, kw_only=True)
class AttentionKnockout:
    """Attention knockout: in which layers the answer needs some tokens to attend to others."""

    keys: int | str | list[int | str] | None = None
    """The positions or spans that may not be attended to. By default each span by itself, or else each position."""
    at: int | str | list[int | str] = -1
    """The tokens whose attention is cut."""
    window: PositiveInt = 1
    """Cut it in so many neighbouring layers together."""
    by: Literal["position", "span"] | None = None
    """Hide each of the `keys` by itself."""
    metric: Metric | None = None
    """By default `logit_diff`, or `prob` for prompts without a contrast."""
    drop_bad: bool = False
    checkpoint: Path | None = None
    plain: bool = False
    """One ordinary pass for each knockout: slow, and a check on the fast path."""
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "attention-knockout"
    result_type: ClassVar[type] = KnockoutResult
    written_settings: ClassVar[tuple[str, ...]] = ("checkpoint",)

    def run(self, model: Model, prompts: Sequence[Prompt], spread: ParallelMap = map) -> PatchingResult:
        if model.modality != "text" or not model.causal:
            raise InterpError(f"Attention knockout needs a causal language model, and {model.name} is not one.")
        usual = None if self.keys is not None else "span" if any(prompt.spans for prompt in prompts) else "position"
        own = replace(self, metric=chosen_metric(self.metric, prompts), by=self.by or usual)  # type: ignore[arg-type]
        shared = {key: getattr(own, key) for key in ("by", "metric", "drop_bad", "checkpoint", "plain", "seed")}
        settings = SweepSettings(direction="noising", replacement="zero", at=checked_at(self.keys), **shared)  # type: ignore[arg-type]
        grid = Grid(find_senders(UnitReader(model), "scores").sites, None)
        clean = [replace(prompt, corrupt=None, corrupt_spans={}) for prompt in prompts]
        return Sweep(own, _KnockoutPlan(settings, model, grid, clean, self.window, self.at)).run(spread)


class _KnockoutPlan(SweepPlan):
    """Its places are the keys."""

    def __init__(
        self, settings: SweepSettings, model: Model, grid: Grid, prompts: Sequence[Prompt], window: int, queries: At
    ) -> None:
        super().__init__(settings, UnitReader(model), grid, prompts, window)
        self._queries = queries
        reach = min(filter(None, (model.window(site.layer or 0) for site in grid.sites)), default=self.longest)
        for pair in self.runs:
            asking = positions_of(pair.clean, queries)
            hidden = [set(place_positions(pair.clean, place)) for place in self.grid.places]
            if min(map(min, hidden)) > max(asking):
                raise InterpError(
                    f"In {pair.clean} the `keys` come after the tokens `at`, which cannot attend to them."
                )
            for query in (q for q in asking for keys in hidden if keys.issuperset(range(max(q + 1 - reach, 0), q + 1))):
                raise InterpError(f"In {pair.clean} these `keys` would leave token {query} nothing to attend to.")

    @property
    def replayed_sites(self) -> list[Site]:
        return []

    def patcher(self, rows: Rows, replay: Replay, donated: Donated) -> Patcher:
        prompts, keys = rows.prompts("clean"), self.placements(rows, skip_prefix=False)
        asking = locate_place(prompts, prompts, self._queries).where

        def patches(cells: list[Cell]) -> Iterator[list[Patch]]:
            for cell in cells:
                hidden = keys[cell.place].where
                after_a_key = asking & (torch.cumsum(hidden, 1) > 0)
                yield [Knockout(site, hidden, after_a_key) for site in self.window_of(cell.site)]

        return patches
