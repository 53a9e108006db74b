"""Runs the model with a signal changed, and with random signals of its size changed instead."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from interp.analyzers.acc.circuit import SIDE_NAMES, PromptCircuit
from interp.analyzers.acc.edits.edit import Keys, at_keys
from interp.analyzers.acc.edits.shifts import Scope, is_global, shifts
from interp.analyzers.acc.edits.view import (
    MeanChange,
    Readings,
    SignalEditsFindings,
    SignalEditsResult,
    SignalTrial,
    TrialSummary,
)
from interp.analyzers.acc.recomputed_signals import Signal, signals_of
from interp.analyzers.acc.source_circuits import chosen_edges, circuits_for
from interp.analyzers.base.guards import refuse_edits
from interp.analyzers.base.predictions import ExplainedPrediction
from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.base.settings import checked
from interp.engine import Model, OneDNNMatmul, Prompt, Tokenized
from interp.errors import InterpError
from interp.progress import advancing, progress_bar
from interp.stats import Estimate, Floats, class_codes, estimate_mean, estimate_ratio


@checked
@dataclass(frozen=True, kw_only=True)
class SignalEdits:
    """Ablate or boost a circuit's signals: the effect on attention and on the answer, beside random signals."""

    circuit: Any = None
    """A result of acc, its file, one circuit, or an `ACC` to trace with; by default the prompts are traced."""
    unit: Literal["edge", "side", "firing"] = "edge"
    """What is changed at once: one edge, all into a firing's query or into its key, or all into a firing."""
    top: PositiveInt | None = 8
    """How many edges, or else firings, of each circuit: those that lead most strongly to the output. None: all."""
    edges: int | list[int] | None = None
    """The edges to change, instead of the `top` ones."""
    scale: float = -1.0
    """The multiple of the signal to add: -1 ablates it, and 1 doubles it."""
    scope: Scope = "local"
    """`local`: only the head that reads it sees the change. `global`: every later layer does."""
    keys: Keys = "all"
    """Change a key's signal at `all` keys, as it was traced, or only at the `src`."""
    controls: PositiveInt = 8
    """Random signals for each."""
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "signal-edits"
    result_type: ClassVar[type] = SignalEditsResult

    def __post_init__(self) -> None:
        if self.scale == 0:
            raise InterpError("signal-edits.scale cannot be 0, which changes nothing. To ablate, give -1.")
        if self.edges is not None and self.unit != "edge":
            raise InterpError("signal-edits.edges needs unit='edge'.")

    def run(self, model: Model, prompts: Sequence[Prompt]) -> SignalEditsResult:
        refuse_edits(model, self.name)
        tokenized = model.tokenize(prompts)
        circuits = circuits_for(model, tokenized, self.circuit)
        planned = [self._groups(circuit, len(circuits)) for circuit in circuits]

        def tried(index: int) -> list[SignalTrial]:
            prompt, circuit, groups, own = tokenized[index], circuits[index], planned[index], []
            signals = signals_of(model, circuit, [edge for group in groups for edge in group])
            for group in groups:
                random = np.random.default_rng([self.seed, *group, *prompt.ids])
                changed = [at_keys(signals[edge], self.keys) for edge in group]
                found = resumable_call(self._measure, model, prompt, circuit.prediction, changed, random)
                own.append(SignalTrial(index, circuit.edges[group[0]].downstream, group, *found))
                bar.update()
            return own

        trials = []
        with progress_bar(sum(map(len, planned)), self.name, self.unit) as bar:
            for index, groups in enumerate(planned):
                with advancing(bar, len(groups)):
                    trials += resumable_call(tried, index)
        return SignalEditsResult.of(
            self, model, tokenized, SignalEditsFindings(circuits, trials, self._summary(trials) if trials else None)
        )

    def _groups(self, circuit: PromptCircuit, prompts: int) -> list[list[int]]:
        if self.unit == "edge":
            return [[edge] for edge in chosen_edges(circuit, self.edges, self.top, prompts)]
        into, edges = circuit.incoming, circuit.edges
        groups = [into[node] for node in circuit.main_firings()[: self.top]]
        if self.unit == "side":
            groups = [[i for i in group if edges[i].side == side] for group in groups for side in SIDE_NAMES]
        return [group for group in groups if group]

    def _measure(
        self,
        model: Model,
        prompt: Tokenized,
        prediction: ExplainedPrediction,
        signals: list[Signal],
        random: np.random.Generator,
    ) -> tuple[Readings, Readings, str]:
        """One batch: the prompt as it is, with the signals changed, and with each draw of random ones changed."""
        draws = [[one.at_random(random, is_global(one, self.scope)) for one in signals] for _ in range(self.controls)]
        variants = [[(signal, self.scale) for signal in variant] for variant in ([], signals, *draws)]
        firing = signals[0].firing
        pattern = f"pattern.{firing.layer}.{firing.head}"
        with model.edit(shifts(model, variants, self.scope, prompt.ids)), OneDNNMatmul(model.device):
            at = sorted({firing.dest, len(prompt) - 1})
            acts = model.capture([prompt] * len(variants), [pattern, "logits"], at=at)
        log_probs = acts["logits"][:, -1].cpu().double().log_softmax(-1)
        answer, contrast = (
            log_probs[:, [ids[0] for ids in options]] for options in (prediction.answer_ids, prediction.contrast_ids)
        )
        score = answer.mean(1) - contrast.mean(1) if contrast.numel() else answer.logsumexp(1)
        rows = acts[pattern][:, 0, firing.src].tolist(), score.tolist()
        attention, scored = (Readings(before, after, control) for before, after, *control in rows)
        return attention, scored, "logit_diff" if contrast.numel() else "log_prob"

    def _summary(self, trials: list[SignalTrial]) -> TrialSummary:
        prompts = class_codes([trial.prompt for trial in trials])

        def changes(readings: Iterable[Readings]) -> Floats:
            return np.array([np.array([one.after, *one.control]) - one.before for one in readings])

        def mean(moved: Floats) -> MeanChange:
            return MeanChange(_mean(moved[:, 0], prompts, self.seed), _mean(moved[:, 1:].mean(1), prompts, self.seed))

        attention, answer = changes(trial.attention for trial in trials), changes(trial.answer for trial in trials)
        ahead, alike = np.sign(self.scale) * (attention[:, :1] - attention[:, 1:]), len({t.metric for t in trials}) == 1
        return TrialSummary(
            _share(ahead.mean(1) > 0), _share(ahead.min(1) > 0), mean(attention), mean(answer) if alike else None
        )


def _mean(values: np.ndarray, prompts: np.ndarray, seed: int) -> Estimate:
    """Trials of one prompt are not independent, and a few prompts are too few to resample: the wider is taken."""
    by_prompt = estimate_ratio([np.bincount(prompts, values)], [np.bincount(prompts)], seed)
    return max(estimate_mean(values, seed=seed), by_prompt, key=lambda one: (one.high or 0) - (one.low or 0))


def _share(won: np.ndarray) -> Estimate:
    """With an exact interval, since a bootstrap of trials that all won has no width."""
    from scipy.stats import binomtest  # takes a second to import, which a plain trace need not wait for

    interval = binomtest(int(won.sum()), len(won)).proportion_ci()
    return Estimate(float(won.mean()), float(interval.low), float(interval.high))
