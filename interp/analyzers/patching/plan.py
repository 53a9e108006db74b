"""What a sweep patches, with which values, in which pairs of prompts."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from interp.analyzers.base.resuming import depends_on
from interp.analyzers.counterfactual.means import Means, without_lone
from interp.analyzers.counterfactual.metrics import fields_needed
from interp.analyzers.counterfactual.pairs import Pair, Pairs, make_pairs
from interp.analyzers.counterfactual.templates import lone_prompts
from interp.analyzers.counterfactual.units import UnitReader
from interp.analyzers.patching.effects import SweepEffects
from interp.analyzers.patching.grid import Cell, Grid, Placement, locate_place, span_names, with_places
from interp.analyzers.patching.rows import Rows
from interp.analyzers.patching.settings import SweepSettings, chosen_metric, mean_sides, needs_corrupt
from interp.engine import (
    Answers,
    At,
    OneDNNMatmul,
    Patch,
    Prompt,
    Replay,
    Site,
    Tokenized,
    at_once,
    pick,
    require_memory,
    slices,
    upload,
)
from interp.errors import InterpError
from interp.interop.saes import FEATURES

SIDES = ("clean", "corrupt")
Donated = Mapping[str, Tensor] | None
Patcher = Callable[[list[Cell]], Iterator[list[Patch]]]
"""From some cells of one site to the patches of each."""


class SweepPlan:
    """Patches one prompt of each pair with the other's activations, with a mean, or with zeros."""

    draws = 1
    """How many times each pair is run."""
    noise_std: float | None = None

    def __init__(
        self, settings: SweepSettings, reader: UnitReader, grid: Grid, prompts: Sequence[Prompt], window: int = 1
    ) -> None:
        self.settings, self.reader, self.model, self._window = settings, reader, reader.model, window
        self.metric, self.mean_over = chosen_metric(settings.metric, prompts), mean_sides(settings, prompts)
        self.receiving = "corrupt" if settings.direction == "denoising" else "clean"
        at = span_names(prompts) if settings.by == "span" and settings.at is None else settings.at
        self.pairs, self.explained = self._answered(self._pairs(prompts, at))
        kept = self.pairs.kept
        self.sequences = any(pair.answers.are_sequences for pair in kept)
        self.grid = with_places(self.model, grid, kept, at, settings.by)
        self.runs = self._runs(kept)
        """Each pair, `draws` times."""
        self.sides = [side for side in SIDES if all(getattr(pair, side) is not None for pair in self.runs)]
        if window > 1 and any(site.layer is None for site in grid.sites):
            raise InterpError("`window` patches neighbouring layers, so it needs a site such as 'mlp_out'.")
        self.sites = list(dict.fromkeys(near for site in grid.sites for near in self.window_of(site)))
        if reader.sae is not None:
            depends_on(reader.sae.describe())

    @property
    def replayed_sites(self) -> list[Site]:
        return [self.reader.features.output.site if site == FEATURES else site for site in self.sites]

    def window_of(self, site: Site) -> list[Site]:
        """The site in the layers around its own. An even window has one more below than above, as in ROME."""
        if self._window == 1 or site.layer is None:
            return [site]
        first = site.layer - self._window // 2
        return [replace(site, layer=i) for i in self.model.layers_with(site.kind) if first <= i < first + self._window]

    def cautions(self, found: SweepEffects) -> list[str]:
        return []

    def chunks(self, most: int | None = None, token_bytes: float | None = None) -> list[slice]:
        """Of `runs`. `token_bytes` is what is held for each token, if not a replay's cache."""
        runs, model, memory_gb = self.runs, self.model, self.settings.memory_gb
        rows_per_pair = max(len(p.answers.answer) + len(p.answers.contrast) for p in runs) if self.sequences else 1
        held = ((token_bytes or Replay.bytes_per_token(model)) + 4 * self.reader.feature_bytes) * self.longest
        what = f"Patching a prompt of {self.longest:,} tokens"
        require_memory(held * rows_per_pair, model.device, what, "Use shorter prompts.")
        logits = model.vocabulary.logit_bytes * (self.metric != "logit_diff" or self.sequences)
        return slices(len(runs), at_once(rows_per_pair * (held + 2 * logits), most, memory_gb and memory_gb * 1e9))

    @property
    def longest(self) -> int:
        return max(max(len(pair.clean), len(pair.corrupt or ())) for pair in self.runs)

    def rows(self, columns: slice) -> Rows:
        return Rows(self.model, self.runs[columns], self.metric, self.sequences)

    def embeddings(self, rows: Rows) -> Patch | None:
        """What changes the receiving run before any patch."""
        return None

    def run_other(self, rows: Rows, side: str, residual: bool) -> tuple[Tensor, bool, Donated]:
        """The output of the side that is not patched, whether that is a residual or logits, and its activations if
        it is the donor."""
        prompts, reader = rows.prompts(side), self.reader
        sites = self.sites if self.paired else []
        if not residual:
            logits = reader.model.capture(prompts, "logits", at=["predicting"])
            return logits["logits"][logits.mask], False, reader.capture(prompts, sites) if sites else None
        with OneDNNMatmul(self.model.device):
            acts = reader.capture(prompts, [*sites, last := f"resid_post.{self.model.n_layers - 1}"])
        return readouts(acts[last], prompts), True, acts if sites else None

    @property
    def paired(self) -> bool:
        return self.settings.replacement not in ("mean", "zero")

    def placements(self, rows: Rows, skip_prefix: bool) -> list[Placement]:
        receiving = rows.prompts(self.receiving)
        donors = rows.prompts("clean" if self.receiving == "corrupt" else "corrupt") if self.paired else receiving
        placements = [locate_place(receiving, donors, place) for place in self.grid.places]
        if self.paired and skip_prefix:
            return [placement.after([pair.shared_prefix for pair in rows.owners]) for placement in placements]
        return placements

    def replacement(self, site: Site, rows: Rows, donated: Donated) -> Tensor | None:
        """`[row, position, ...]`, of the donors; None for zeros."""
        if donated is not None:
            return donated[str(site)]
        return None if self.means is None else self.means.laid_out(str(site), rows.prompts(self.receiving))

    def patcher(self, rows: Rows, replay: Replay, donated: Donated) -> Patcher:
        placements = self.placements(rows, skip_prefix=replay.why_plain is None)
        blank = None
        if donated is self.means is None:
            blank = self.reader.capture(self.model.tokenize(rows.prompts(self.receiving)[0].ids[:2]), self.sites)

        def held_at(site: Site) -> Tensor:
            if (held := self.replacement(site, rows, donated)) is not None:
                return held
            assert blank is not None
            zeros = torch.zeros_like(blank[str(site)][0, 0])
            return zeros.expand(*placements[0].where.shape, *zeros.shape)

        def patches(cells: list[Cell]) -> Iterator[list[Patch]]:
            held = {site: held_at(site) for site in self.window_of(cells[0].site)}
            finish = self._feature_patcher(replay) if FEATURES in held else Patch
            for cell in cells:
                where, of_donor = placements[cell.place].where, placements[cell.place].of_donor
                yield [finish(replace(site, head=cell.head), of_donor(cell.own(held[site])), where) for site in held]

        return patches

    @cached_property
    def means(self) -> Means | None:
        if not self.mean_over:
            return None
        rows = self.rows(slice(None))
        donors = [donor for side in self.mean_over for donor in rows.prompts(side, in_template=True)]
        every_position = self.sequences and self.grid.places == [None] and self.mean_over == ["clean"]
        if every_position and (lone := lone_prompts(donors)):
            raise InterpError(
                f"Prompt {rows.owners[lone[0]].index} has the longest answer of its template, whose last tokens would "
                "be their own mean. Name the prompt's positions or spans with `at`."
            )
        times_fed = Counter(pair.index for pair in rows.owners)
        weights = [1 / times_fed[pair.index] for _ in self.mean_over for pair in rows.owners]
        return Means.of(self.reader, donors, self.sites, weights, at_once=self.chunks()[0].stop)

    def _feature_patcher(self, replay: Replay) -> Callable[[Site, Tensor, Tensor], Patch]:
        """A feature is patched by moving the SAE's site along its direction. The others and the error stay."""
        sae = self.reader.features
        x, output = sae.input.read(replay.unpatched(sae.input.site)), replay.unpatched(sae.output.site)
        own = sae.sae_runner.run(x)[0]

        def patch(site: Site, values: Tensor, where: Tensor) -> Patch:
            where = where & (torch.arange(where.shape[1]) >= sae.untrained_positions)
            by = torch.where(upload(where, own.device), values.to(own) - own[..., site.head], 0)
            moved = sae.moved_by(x, site.head or 0, by).view_as(output)
            return Patch(sae.output.site, output + moved.to(output), (by != 0).cpu())

        return patch

    def _pairs(self, prompts: Sequence[Prompt], at: At | None) -> Pairs:
        settings, uses_corrupt = self.settings, self._needs_corrupt(prompts)
        needs = fields_needed(self.metric) if self.metric != "prob" else ()
        pairs = make_pairs(
            self.model,
            prompts,
            needs=(*needs, *["corrupt"] * uses_corrupt),
            at=at,
            aligned=uses_corrupt,
            whole="corrupt" in self.mean_over,
            sequences=True,
            drop_bad=settings.drop_bad,
        )
        return without_lone(pairs, settings.drop_bad) if self.mean_over == ["clean"] else pairs

    def _needs_corrupt(self, prompts: Sequence[Prompt]) -> bool:
        return needs_corrupt(self.settings, prompts)

    def _runs(self, pairs: list[Pair]) -> list[Pair]:
        return pairs

    def _answered(self, pairs: Pairs) -> tuple[Pairs, list[str | None] | None]:
        """With the top prediction for each answer that is needed and missing; and those, as text."""
        bare = [pair for pair in pairs.kept if not pair.answers.answer and self.metric == "prob"]
        if not bare:
            return pairs, None
        predictions = self.model.predict([pair.clean for pair in bare])
        tops = {pair.index: one for pair, one in zip(bare, predictions, strict=True)}
        kept = [
            replace(pair, answers=Answers([tops[pair.index].top_ids[:1]], [])) if pair.index in tops else pair
            for pair in pairs.kept
        ]
        return replace(pairs, kept=kept), [tops[one.index].top_tokens[0] if one.index in tops else None for one in kept]


def readouts(values: Tensor, prompts: Sequence[Tokenized]) -> Tensor:
    """`[readout, ...]`: at the positions that predict the answers."""
    places = torch.tensor([(row, at) for row, prompt in enumerate(prompts) for at in prompt.spans["predicting"]])
    return pick(values, *places.unbind(1))
