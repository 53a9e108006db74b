"""Checked prompts in chunks that fit in memory, and their scores under any number of ablations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import median
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from numpy.typing import NDArray
from torch import Tensor

from interp.analyzers.base.guards import refuse_edits
from interp.analyzers.base.resuming import resumable, resumable_call
from interp.analyzers.counterfactual.means import donor_of, mean_label, without_lone
from interp.analyzers.counterfactual.metrics import Metric, MetricScorer, SequenceScorer, fields_needed
from interp.analyzers.counterfactual.pairs import Dropped, Pair, Pairs, make_pairs
from interp.analyzers.counterfactual.templates import template_sizes
from interp.analyzers.counterfactual.units import UnitReader
from interp.analyzers.edges.graph import EdgeGraph, EdgeSet
from interp.analyzers.edges.replacements import Replacement, ReplacementValues
from interp.analyzers.edges.routing import EdgeRouter
from interp.analyzers.edges.units import Unit, keeping, require_heads, sites_of
from interp.engine import (
    At,
    Edit,
    OneDNNMatmul,
    Prompt,
    Site,
    Tokenized,
    at_once,
    longest_first,
    pick,
    require_memory,
    upcast,
    upload,
)
from interp.errors import InterpError, counted
from interp.progress import advancing, progress_bar

Ablation = Callable[[ReplacementValues], list[Edit]]
LAST = "resid_post.-1"
_FEW_DONORS = 4


@dataclass(frozen=True, kw_only=True)
class AblationFindings:
    """What EAP and faithfulness both record of their runs."""

    full: float
    """The mean metric with nothing ablated."""
    empty: float
    """The same with everything ablated."""
    dropped: list[Dropped]
    mean_over: list[str]
    templates: list[int] | None
    """How many prompts each mean is over."""

    def replaced_by(self, replacement: Replacement) -> str:
        """Completes "every edge ..."."""
        if self.mean_over:
            return f"set to {mean_label(self.mean_over, self.templates)}"
        return "set to zero" if replacement == "zero" else "taken from the corrupt prompt"


@dataclass(frozen=True)
class FedRow:
    """A pair as it is fed: with an answer of several tokens, followed by all but the last of them."""

    column: int
    """Its prompt's place among those kept."""
    pair: Pair
    option: tuple[list[int], float]
    """Those tokens, and their weight in the metric."""


@dataclass(frozen=True)
class Chunk:
    """Prompts that fit in memory together, with their clean activations and replacement values."""

    rows: list[int]
    prompts: list[Tokenized]
    scored: list[int]
    """How many of each one's last positions predict its answer."""
    donors: ReplacementValues
    scorer: MetricScorer | SequenceScorer
    clean: Mapping[str, Tensor]
    full: NDArray[np.float64]
    """Each prompt's metric with nothing ablated."""

    def at_ends(self, values: Float[Tensor, "prompt position d"]) -> Float[Tensor, "readout d"]:
        return _at_ends(values, self.prompts, self.scored)

    @cached_property
    def live(self) -> Bool[Tensor, "prompt position"]:
        """The tokens that may differ from their replacement."""
        lengths = torch.tensor([len(prompt) for prompt in self.prompts])
        first = torch.zeros_like(lengths) if self.donors.unchanged is None else self.donors.unchanged
        positions = torch.arange(int(lengths.max()))
        return (first[:, None] <= positions) & (positions < lengths[:, None])

    def difference(self, site: str, positions: slice = slice(None)) -> Float[Tensor, "prompt position ..."]:
        """`replacement - output` at a sending site, in at least float32, and zero where not `live`."""
        output, live = upcast(self.clean[site][:, positions]), self.live[:, positions]
        rows, places = torch.arange(len(output))[:, None], torch.arange(self.live.shape[1])[positions]
        dead = upload(~live, output.device).view(*live.shape, *[1] * (output.ndim - 2))
        return (self.donors.at(site, rows, places, output) - output).masked_fill_(dead, 0)


class AblationRuns:
    """`full, ablated = runs.measure([runs.keeping_edges(kept)], "label")` scores each prompt both ways."""

    def __init__(
        self,
        name: str,
        reader: UnitReader,
        prompts: Sequence[Prompt],
        metric: Metric,
        replacement: Replacement,
        drop_bad: bool,
        at: Sequence[int | str] = (),
        kinds: Sequence[str] = (),
    ) -> None:
        """`kinds` are those of the units that will be ablated, if not edges."""
        refuse_edits(model := reader.model, name)
        self.reader, self._kinds = reader, kinds
        self.model, self.graph, self.layers = model, EdgeGraph.of(model), model.weights.attention_layers()
        self._metric, self._replacement = metric, replacement
        given = any(prompt.corrupt is not None for prompt in prompts)
        self._uses_corrupt = replacement == "corrupt" or (replacement == "mean" and given)
        self._side = "corrupt" if self._uses_corrupt else "clean"
        if not self._uses_corrupt:
            prompts = [replace(prompt, corrupt=None, corrupt_spans={}) for prompt in prompts]
        needs = (*fields_needed(metric), *(["corrupt"] if self._uses_corrupt else []))
        # An answer's own tokens lengthen a row, and have no mean in its template.
        self._sequences = replacement != "mean" and not any(isinstance(place, int) and place < 0 for place in at)
        self.pairs = make_pairs(model, prompts, needs=needs, sequences=self._sequences, drop_bad=drop_bad)
        if at:  # whole prompts must line up, as checked above, and must also have these places
            self.pairs = self._having(prompts, at, needs, drop_bad)
        if replacement == "mean" and not self._uses_corrupt:
            self.pairs = without_lone(self.pairs, drop_bad)
        self.prompts = [pair.clean for pair in self.pairs.kept]
        self._sequences = any(pair.answers.are_sequences for pair in self.pairs.kept)
        self.fed = [row for column, pair in enumerate(self.pairs.kept) for row in self._rows_of(column, pair)]
        """One row for each prompt or, when answers are sequences, for each of their alternatives."""
        self._sites = sites_of(kinds) or self.graph.sender_sites

    def by_prompt(self, values: NDArray[Any], axis: int = -1) -> NDArray[Any]:
        """From an axis of the `fed` rows, whose metrics add up to their prompt's."""
        firsts = np.flatnonzero(np.diff([row.column for row in self.fed], prepend=-1))
        return np.add.reduceat(values, firsts, axis) if self._sequences else values

    def record(self, full: float, empty: float) -> AblationFindings:
        averaged = self._replacement == "mean"
        return AblationFindings(
            full=full,
            empty=empty,
            dropped=self.pairs.dropped,
            mean_over=[self._side] if averaged else [],
            templates=template_sizes(self.prompts) if averaged else None,
        )

    @property
    def cautions(self) -> list[str]:
        sizes = template_sizes(self.prompts)
        typical = median(size for size in sizes for _ in range(size))
        if self._replacement != "mean" or typical >= _FEW_DONORS:
            return self.pairs.cautions
        thin = (
            f"A typical mean here is over {counted(typical, 'prompt')}, so it is close to one prompt's own value. "
            "Means are taken over prompts of the same length and span positions: give more of each."
        )
        return [*self.pairs.cautions, thin]

    def keeping_edges(self, kept: EdgeSet) -> Ablation:
        # What a receiver reads does not matter if no kept edge carries it on, so its edges are skipped.
        mask = (~kept & self.graph.heard(kept)).float()
        return lambda donors: EdgeRouter(self.model, self.graph, self.layers, mask, donors).edits()

    def keeping_units(self, kept: Sequence[Unit], inverted: bool = False) -> Ablation:
        if "z" in self._kinds:
            require_heads(self.model, self.graph)
        return lambda donors: keeping(self.reader, self._kinds, kept, donors, inverted)

    def measure(self, ablations: Sequence[Ablation], label: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The metric without ablation, `[prompt]`, and under each, `[ablation, prompt]`."""
        full, values = np.empty(len(self.fed)), np.empty((len(ablations), len(self.fed)))

        def measured(rows: list[int]) -> tuple[NDArray[np.float64], list[NDArray[np.float64]]]:
            chunk, scores = self.chunk(rows), []
            for score in resumable(partial(self.score, chunk), ablations):
                scores.append(score)
                bar.update(len(rows))
            return chunk.full, scores

        with progress_bar(values.size, label, "run") as bar:
            for rows in self.batches(holds=self.sender_bytes):
                with advancing(bar, len(rows) * len(ablations)):
                    full[rows], scores = resumable_call(measured, rows)
                values[:, rows] = np.reshape(scores, (len(ablations), len(rows)))
        return self.by_prompt(full), self.by_prompt(values)

    def score(self, chunk: Chunk, ablation: Ablation) -> NDArray[np.float64]:
        with OneDNNMatmul(self.model.device), torch.no_grad(), self.model.edit(ablation(chunk.donors)):
            last = self.model.capture(chunk.prompts, LAST, batch_size=len(chunk.rows))[LAST]
            return finite(chunk.scorer.of_residual(chunk.at_ends(last)), "The metric")

    @property
    def sender_bytes(self) -> int:
        """What every sender's output takes for one token."""
        model = self.model
        neurons = model.n_layers * model.footprint.site(Site("mlp_post"), 0) * ("mlp_post" in self._kinds)
        senders = len(self.graph.senders) * model.d_model * max(model.dtype.itemsize, 4)
        return max(senders, neurons) + 2 * self.reader.feature_bytes

    def batches(self, weight: float = 1.0, holds: float = 0) -> list[list[int]]:
        """Rows of similar length that fit in memory together. `weight` is the memory that a token will need, relative
        to an ablated pass, which holds each sender's difference and as much again. It `holds` at least so many bytes.
        """
        lengths, model = [len(row.pair.clean) for row in self.fed], self.model
        what = f"Following the edges of a prompt of {max(lengths):,} tokens"
        require_memory(holds * max(lengths), model.device, what, "Use shorter prompts.")
        logits = 2 * model.vocabulary.logit_bytes * (self._metric != "logit_diff" or self._sequences)
        logits *= max(len(row.option[0]) for row in self.fed)
        return longest_first(
            lengths, lambda length: at_once(2 * self.sender_bytes * weight * length + logits, len(lengths))
        )

    def chunk(
        self, rows: list[int], sites: Sequence[str | Site] = (), clean: Mapping[str, Tensor] | None = None
    ) -> Chunk:
        """These prompts, with these sites of their clean run, unless that is at hand."""
        with OneDNNMatmul(self.model.device), torch.no_grad():
            return self._chunk(rows, sites, clean)

    def _chunk(self, rows: list[int], sites: Sequence[str | Site], clean: Mapping[str, Tensor] | None) -> Chunk:
        pairs, options = [self.fed[row].pair for row in rows], [self.fed[row].option for row in rows]
        prompts = [pair.clean for pair in pairs]
        clean = self.model.capture(prompts, [LAST, *sites]) if clean is None else clean
        scored = [len(ids) for ids, _ in options]
        last = _at_ends(clean[LAST], prompts, scored)
        logits = self.model.weights.unembedding().logits(last) if self._metric == "kl" else None
        scorer = (
            SequenceScorer(self.model, self._metric, options)
            if self._sequences
            else MetricScorer(self.model, self._metric, [pair.answers for pair in pairs], logits)
        )
        if self._replacement == "corrupt":
            donors = ReplacementValues.paired(self.reader, [donor_of(pair, "corrupt") for pair in pairs], self._sites)
            donors = replace(donors, unchanged=torch.tensor([pair.shared_prefix for pair in pairs]))
        else:
            donors = self._means.narrow(rows) if self._replacement == "mean" else ReplacementValues()
        return Chunk(rows, prompts, scored, donors, scorer, clean, finite(scorer.of_residual(last), "The metric"))

    @cached_property
    def _means(self) -> ReplacementValues:
        return ReplacementValues.averaged(
            self.reader, [donor_of(pair, self._side) for pair in self.pairs.kept], self._sites
        )

    def _rows_of(self, column: int, pair: Pair) -> list[FedRow]:
        if not self._sequences:
            return [FedRow(column, pair, ([0], 1.0))]

        def longer(prompt: Tokenized | None, ids: list[int]) -> Any:
            return prompt and replace(prompt, ids=[*prompt.ids, *ids[:-1]])

        return [
            FedRow(
                column, replace(pair, clean=longer(pair.clean, ids), corrupt=longer(pair.corrupt, ids)), (ids, weight)
            )
            for ids, weight in SequenceScorer.options_of(pair.answers, self._metric)
        ]

    def _having(self, prompts: Sequence[Prompt], at: At, needs: Sequence[str], drop_bad: bool) -> Pairs:
        placed = make_pairs(
            self.model, prompts, needs=needs, at=at, aligned=False, sequences=self._sequences, drop_bad=drop_bad
        )
        dropped = {row.index: row for row in (*placed.dropped, *self.pairs.dropped)}
        if not (kept := [pair for pair in self.pairs.kept if pair.index not in dropped]):
            raise InterpError(f"No prompt can be used. The first: {dropped[0].reason}")
        return replace(self.pairs, kept=kept, dropped=[dropped[index] for index in sorted(dropped)])


def _at_ends(values: Tensor, prompts: Sequence[Tokenized], counts: Sequence[int]) -> Float[Tensor, "readout d"]:
    places = [(row, at) for row, one in enumerate(prompts) for at in range(len(one) - counts[row], len(one))]
    return pick(values, *torch.tensor(places).unbind(1))


def finite(values: Tensor, what: str) -> NDArray[Any]:
    if not (values := values.cpu()).isfinite().all():
        raise InterpError(f"{what} is NaN or infinite for some prompt. Check the metric.")
    return values.numpy()
