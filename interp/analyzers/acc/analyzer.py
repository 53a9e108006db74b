"""The settings of ACC++, and the steps from a prompt to its circuit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from interp.analyzers.acc.circuit import Node, PromptCircuit, RemovalSummary
from interp.analyzers.acc.named_heads import named_firings
from interp.analyzers.acc.removal import Quadrature
from interp.analyzers.acc.seeds import Seeds, likeliest_tokens, linear_seeds, probability_seeds
from interp.analyzers.acc.sides import Frame
from interp.analyzers.acc.stream import Stream, TracedBatch, stream_bytes, traced_layers
from interp.analyzers.acc.tracer import GrowingCircuit, Tracer
from interp.analyzers.acc.view import ACCResult, CircuitsFindings
from interp.analyzers.base.guards import refuse_edits
from interp.analyzers.base.parallel import ParallelMap, spread_width
from interp.analyzers.base.predictions import ExplainedPrediction, record_prediction
from interp.analyzers.base.settings import Names, checked, listed
from interp.engine import Answers, Model, Prompt, Tokenized, at_once, capped, longest_first, require_memory, upload
from interp.errors import InterpError, counted
from interp.progress import progress_bar
from interp.stats import estimate_mean

_CONTROL_DRAWS = 8
_MOST_PROMPTS = 32
_Share = Annotated[float, Field(gt=0, le=1)]


def _as_text(given: object) -> object:
    if isinstance(given, float):
        raise ValueError("Write it as text, since as a number 9.10 would be 9.1")
    return given


@dataclass(frozen=True)
class _Start:
    """What a prompt's circuit explains, and where it begins."""

    answers: Answers
    prediction: ExplainedPrediction
    seeding: str
    seeds: Seeds
    nodes: dict[Node, float]
    """The seeds, with their weights."""


@checked
@dataclass(frozen=True, kw_only=True)
class ACC:
    """ACC++ circuit: which heads write the answer, and which upstream signals make each attend where it does."""

    seeding: Literal["linear", "prob"] | None = None
    """Start from the logit difference, or from the answer's probability. None: linear if there is a contrast."""
    tau: _Share = 0.8
    """With `prob`: the share of the gain in log-probability that removing the seeds must undo."""
    top_k: PositiveInt | None = None
    """With `prob` and no answer: explain this many of the likeliest tokens."""
    top_p: _Share | None = None
    """Or the fewest tokens that hold this much probability."""
    vector: Tensor | None = None
    """Start from this direction of the residual stream, such as a probe's, instead of the logits."""
    layer: int = -1
    """The layer after which `vector` is read."""
    head: Annotated[Names, BeforeValidator(_as_text)] | None = None
    """Start from these heads instead: "9.1" at the last token, "9.1@5" at another, or "9.1@5->2" for one source."""
    depth: PositiveInt | None = None
    """Explain only this many heads in a row, counted from the seeds."""
    threshold_scale: PositiveFloat = 2.5
    """A firing is explained once its weight is under this many times uniform attention."""
    threshold: _Share | Callable[[int], float] | None = None
    """Or under this constant, or this function of the destination's position."""
    ig_steps: PositiveInt = 64
    """Of the integrated gradients that rank the signals."""
    max_removals: Annotated[int, Field(ge=2)] = 1000
    """A query or key that needs this many removals gets no edges."""
    signals: bool = False
    """Record each edge's signal and partner as vectors, not only the signal's norm."""
    signal_frame: Frame = "rotated"
    """As traced; `normalised` leaves out RoPE, and `raw` the norm's scale too."""
    seed: NonNegativeInt = 0
    """Of the random channels in the control."""
    batch_size: PositiveInt | None = None
    """How many prompts to trace together; by default as many as the memory budget holds, up to 32."""

    name: ClassVar[str] = "acc"
    result_type: ClassVar[type] = ACCResult

    def __post_init__(self) -> None:
        if self.top_k and self.top_p:
            raise InterpError("acc.top_k and top_p exclude each other.")
        if (self.top_k or self.top_p) and (self.seeding == "linear" or self.vector is not None):
            raise InterpError("acc.top_k and top_p need seeding='prob'.")
        if self.vector is not None and self.seeding == "prob":
            raise InterpError("acc.vector needs seeding='linear'.")
        if self.head is not None and (self.seeding or self.top_k or self.top_p or self.vector is not None):
            raise InterpError("acc.head says where to start, so it takes no seeding, top_k, top_p or vector.")
        if self.vector is None and self.layer != -1:
            raise InterpError("acc.layer needs a vector.")

    def run(self, model: Model, prompts: Sequence[Prompt], spread: ParallelMap = map) -> ACCResult:
        refuse_edits(model, self.name)
        traced_layers(model)
        tokenized = model.tokenize(prompts)
        return ACCResult.of(self, model, tokenized, CircuitsFindings(self.circuits(model, tokenized, spread)))

    def circuits(self, model: Model, tokenized: list[Tokenized], spread: ParallelMap = map) -> list[PromptCircuit]:
        """The findings alone, for an analyzer that builds on them."""
        answers = [model.answers(prompt) for prompt in tokenized]
        if (self.top_k or self.top_p) and any(given.answer for given in answers):
            raise InterpError("acc.top_k and acc.top_p choose the tokens to explain, so give no answer with them.")
        batches = self._batches(model, [len(prompt) for prompt in tokenized], spread_width(spread))
        cases = ([(tokenized[row], answers[row]) for row in rows] for rows in batches)
        circuits: dict[int, PromptCircuit] = {}
        with progress_bar(len(tokenized), "acc", "prompt") as bar, torch.no_grad():
            for rows, found in zip(batches, spread(lambda batch: self._circuits(model, batch), cases), strict=True):
                circuits.update(zip(rows, found, strict=True))
                bar.update(len(rows))
        return [circuits[row] for row in sorted(circuits)]

    def _batches(self, model: Model, lengths: list[int], workers: int) -> list[list[int]]:
        def size_for(length: int) -> int:
            if model.rescales_positions(length):  # its rotation is then not that of shorter prompts
                return 1
            needed = stream_bytes(model, length) + 8 * model.n_layers * model.n_heads * length**2  # and their capture
            return self.batch_size or at_once(needed, min(_MOST_PROMPTS, math.ceil(len(lengths) / workers)))

        what = f"ACC++ on a prompt of {max(lengths):,} tokens"
        require_memory(stream_bytes(model, max(lengths)), model.device, what, "Trace the end of it, or use `eap`.")
        return longest_first(lengths, size_for)

    def _circuits(self, model: Model, cases: list[tuple[Tokenized, Answers]]) -> list[PromptCircuit]:
        batch = TracedBatch(model, [prompt for prompt, _ in cases])
        rule, streams = Quadrature.trapezoid(self.ig_steps, batch.device), batch.streams()
        starts = [
            self._start(stream, rule, *case, logits)
            for stream, case, logits in zip(streams, cases, batch.uncapped_logits(), strict=True)
        ]
        random = np.random.default_rng(self.seed)
        shuffles = torch.as_tensor(np.stack([random.permutation(model.d_head) for _ in range(_CONTROL_DRAWS)], axis=1))
        grown = [
            GrowingCircuit(stream, self._threshold, start.nodes if self.head else {}, self.depth)
            for stream, start in zip(streams, starts, strict=True)
        ]
        frame = self.signal_frame if self.signals else None
        tracer = Tracer(batch, grown, rule, self.max_removals, upload(shuffles, batch.device), frame)
        tracer.grow((row, *seed) for row, start in enumerate(starts) for seed in start.nodes.items())
        return [self._circuit(case[0], start, one) for case, start, one in zip(cases, starts, grown, strict=True)]

    def _circuit(self, prompt: Tokenized, start: _Start, grown: GrowingCircuit) -> PromptCircuit:
        nodes, edges, firings = grown.numbered()
        return PromptCircuit(
            token_ids=prompt.ids,
            prediction=start.prediction,
            seeding=start.seeding,
            directed=self.vector is not None,
            seed_total=start.seeds.total,
            nodes=nodes,
            edges=edges,
            firings=firings,
            rows=grown.rows(),
            control=self._control(grown),
            notes=self._notes(start.seeds, start.seeding, start.answers, grown),
        )

    def _start(self, stream: Stream, rule: Quadrature, prompt: Tokenized, answers: Answers, uncapped: Tensor) -> _Start:
        model, unembedding = stream.batch.model, stream.batch.unembedding
        logits = capped(uncapped, unembedding.cap)
        if self.top_k or self.top_p:
            answers = Answers([[token] for token in likeliest_tokens(logits, self.top_k, self.top_p)], [])
        answers, prediction = record_prediction(model, prompt, answers, logits)
        if self.head is not None:
            named = named_firings(model, stream, prompt, listed(self.head))
            return _Start(answers, prediction, "head", Seeds({}, sum(named.values())), named)
        seeding = self.seeding or ("linear" if answers.contrast or self.vector is not None else "prob")
        layers = model.layer(self.layer) + 1

        def node(component: int) -> Node:
            return stream.node(component, layers, stream.length - 1)

        seeds = self._seeds(stream, uncapped, layers, seeding, answers, rule, node)
        return _Start(answers, prediction, seeding, seeds, {node(one): weight for one, weight in seeds.weights.items()})

    def _seeds(
        self,
        stream: Stream,
        uncapped: Tensor,
        layers: int,
        seeding: str,
        answers: Answers,
        rule: Quadrature,
        node: Callable[[int], Node],
    ) -> Seeds:
        unembedding, last = stream.batch.unembedding, stream.last(layers)
        if self.vector is not None:
            if self.vector.shape != last.shape:
                raise InterpError(f"acc.vector has shape {list(self.vector.shape)}, not {list(last.shape)}.")
            return linear_seeds(stream.read_last(layers, unembedding.norm.centre(self.vector.to(last))))
        scale = float(unembedding.norm.scale(last))

        def contributions(direction: Tensor) -> Tensor:
            return stream.read_last(layers, direction.to(last) / scale)

        if seeding == "linear":
            readout = answers.readout(unembedding.vocab_size)
            if unembedding.cap is not None and not answers.contrast:  # under a cap, a common shift does matter
                readout += 1 / len(readout)
            return linear_seeds(contributions(unembedding.direction(readout)))
        return probability_seeds(
            unembedding,
            last / scale,
            uncapped,
            answers.answer_ids,
            self.tau,
            rule,
            contributions,
            lambda component: stream.written(node(component))[-1] / scale,
        )

    def _threshold(self, dest: int, visible: int) -> float:
        if self.threshold is None:
            return min(1.0, self.threshold_scale / visible)
        return self.threshold(dest) if callable(self.threshold) else self.threshold

    def _control(self, grown: GrowingCircuit) -> RemovalSummary | None:
        rows = [
            (grown.attention[firing.node], outcome.after, outcome.control)
            for firing in grown.firings
            for outcome in (firing.dest, firing.src)
            if outcome.after is not None
        ]
        if not rows:
            return None
        attention, after, control = np.array(rows).T
        return RemovalSummary(attention.mean(), after.mean(), estimate_mean(control, seed=self.seed), len(rows))

    def _nearest_miss(self, grown: GrowingCircuit) -> str:
        heads = [node for node in grown.attention if grown.could_fire(node)]
        if not heads:
            return ""
        node = max(heads, key=lambda node: grown.attention[node] or 0.0)
        return (
            f" The strongest, {node.layer}.{node.head}, has {grown.attention[node]:.2f} where "
            f"{grown.threshold_at(node):.2f} is needed. Lower `threshold{'_scale' * (self.threshold is None)}` to "
            "trace weaker attention; by default, short prompts need the most."
        )

    def _notes(self, seeds: Seeds, seeding: str, answers: Answers, grown: GrowingCircuit) -> list[str]:
        notes = []
        kinds = {node.kind for node in grown.attention}
        if seeding == "head":
            if not all(map(grown.could_fire, grown.named)):
                notes.append(
                    "A head of layer 0 has only embeddings upstream, and the first token only itself to attend "
                    "to, so neither is expanded."
                )
        elif not seeds.weights:
            favoured = "the direction" if self.vector is not None else "the answer"
            favoured += " over the contrast" if answers.contrast and seeding == "linear" and self.vector is None else ""
            notes.append(
                f"There is no circuit: the model's components do not favour {favoured} (together they give "
                f"{seeds.total:+.2f}), so there is nothing to explain."
            )
        elif "head" not in kinds:
            notes.append(
                f"The circuit ends here: {'only MLPs write' if kinds == {'mlp'} else 'no head writes'} the answer, "
                "and ACC++ explains only why heads attend. It does not trace what an MLP reads."
                + ("" if answers.contrast else " With a contrast, heads may be found too.")
            )
        elif not grown.firings:
            notes.append(
                "The circuit ends here: every head that writes the answer is in layer 0, at the first token, or "
                f"attends with less than the threshold.{self._nearest_miss(grown)}"
            )
        if seeds.exhausted:
            notes.append(f"Removing every helpful component undoes less than tau={self.tau} of the answer's gain.")
        if unsolved := [side.removals for f in grown.firings for side in (f.dest, f.src) if side.after is None]:
            notes.append(
                f"{counted(len(unsolved), 'side')} of a firing stayed above the threshold through {max(unsolved)} "
                "removals, and have no edges."
            )
        return notes
