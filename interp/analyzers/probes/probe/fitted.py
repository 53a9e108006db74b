"""A fitted probe: an artifact that traces texts and monitors generation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar, TypeVar

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import Tensor

from interp.analyzers.base.artifact import Artifact
from interp.analyzers.base.functions import Function
from interp.analyzers.base.generation_batches import in_generation_steps
from interp.analyzers.probes.data.examples import Example, activations_of
from interp.analyzers.probes.data.forms import FittedOnForm
from interp.analyzers.probes.data.transcripts import Transcriber, spoken
from interp.analyzers.probes.evaluation.cross_validation import Scoreboard
from interp.analyzers.probes.probe.findings import ProbeFindings, TrajectoryFindings
from interp.analyzers.probes.probe.monitor import ProbeMonitor, Reading, Track
from interp.analyzers.probes.probe.readouts import Readout, TrajectoryScorer
from interp.analyzers.probes.probe.view import ProbeResult, probe_report
from interp.engine import Model, Prompt, Tokenized
from interp.errors import InterpError
from interp.report import Block
from interp.store import Store

_READOUT = "readout."


Probed = TypeVar("Probed", bound=ProbeFindings)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedProbe(FittedOnForm[Probed]):
    """`interp.trace(model, texts, probe)` gives a probability at every token; `probe.monitor(model)` does so live."""

    max_new_tokens: NonNegativeInt = 0
    """If above 0, tracing continues each prompt and follows the reply."""
    temperature: NonNegativeFloat = 0.0
    seed: NonNegativeInt = 0
    stop_above: Annotated[float, Field(ge=0, le=1)] | None = None
    """Ends a reply at its first token whose probability is higher."""
    answer_marker: str | None = None
    """By default the one that it was fitted with."""
    answer_from: Function | None = None
    """A function is not saved, so give it again."""

    result_type: ClassVar[type[ProbeResult]] = ProbeResult
    texts: ClassVar[tuple[str, ...]] = ("samples",)

    @staticmethod
    def named(readout: Readout) -> dict[str, Tensor]:
        return {_READOUT + name: tensor for name, tensor in readout.tensors.items()}

    @cached_property
    def scorer(self) -> TrajectoryScorer:
        reads = self.found.reads
        tensors = {name.removeprefix(_READOUT): t for name, t in self.tensors.items() if name.startswith(_READOUT)}
        return TrajectoryScorer(Readout(tensors, reads.pool), reads.sites, reads.skip, reads.skip_prompt, reads.prior)

    @property
    def direction(self) -> Tensor:
        """A linear probe's weights, in the raw coordinates of its site."""
        tensors = self.scorer.readout.tensors
        if "mean" in tensors or "left" in tensors:
            raise InterpError(f"This probe is {self.found.kind}, and only a linear one has a single direction.")
        return tensors["weight"][0].clone()

    def run(self, model: Model, prompts: Sequence[Prompt]) -> ProbeResult:
        tokenized = model.tokenize(prompts)
        self._check_form(tokenized)
        if self.max_new_tokens:
            return self._followed(model, tokenized, self._generated(model, tokenized))
        if self.stop_above is not None or self.temperature:
            raise InterpError("`stop_above` and `temperature` act on generation. Set `max_new_tokens` too.")
        self.check_use(model)
        reader = self._reader(model)
        examples = [reader.given(prompt, index) for index, prompt in enumerate(tokenized)]
        states = activations_of(model, self.scorer.sites, examples, [range(len(example.ids)) for example in examples])
        followed = {index: self.scorer.trajectory(examples[index], block).tolist() for index, block in states}
        trajectories, lengths = [followed[e.index] for e in examples], [len(e.spans.prompt) for e in examples]
        return self._result(model, tokenized, examples, trajectories, list(map(self.scorer.first_read, lengths)))

    def monitor(
        self, model: Model, on_token: Callable[[Reading], Any] | None = None, stop_above: float | None = None
    ) -> ProbeMonitor:
        """`model.generate(prompts, monitor=probe.monitor(model, on_token=print, stop_above=0.9))` follows it live.

        `on_token` gets a `Reading` for each generated token, and may return True to end that row.
        """
        if stop_above is not None and not (isinstance(stop_above, int | float) and 0 <= stop_above <= 1):
            raise InterpError(f"`stop_above` is a probability, from 0 to 1, not {stop_above!r}.")
        if on_token is not None and not callable(on_token):
            raise InterpError(f"`on_token` is a function of a reading, not a {type(on_token).__name__}.")
        probe = self if stop_above is None else replace(self, stop_above=stop_above)
        probe.check_use(model)
        return probe._monitor(model, on_token)

    def score_replies(self, model: Model, questions: Sequence[Tokenized], replies: Sequence[list[int]]) -> list[float]:
        """As a judge: its probability at the end of each reply. One that was fitted on plain texts reads it alone."""
        after = self.found.reads.chat or self.found.reads.skip_prompt
        fed = [
            [*(question.ids if after else model.vocabulary.lead), *reply]
            for question, reply in zip(questions, replies, strict=True)
        ]
        self.check_use(model)
        reader = self._reader(model)
        examples = [
            reader.example(ids, len(ids) - len(reply) if after else None, "", index)
            for index, (ids, reply) in enumerate(zip(fed, replies, strict=True))
        ]
        states = activations_of(model, self.scorer.sites, examples, [range(len(ids)) for ids in fed])
        last = {index: float(self.scorer.trajectory(examples[index], block)[-1]) for index, block in states}
        return [last[index] for index in range(len(fed))]

    def check_use(self, source: Model | Store) -> None:
        """As `check`. Where another model is allowed, it must still have the probe's sites and width."""
        self.check(source)
        if not self.check_model:
            tensors, sites = self.scorer.readout.tensors, list(self.scorer.sites)
            acts = source[0] if isinstance(source, Store) else source.capture(Prompt([0]), sites, at=0)
            width, found = tensors.get("mean", tensors["weight"]).shape[1], acts[sites[0]][0].numel()
            if found != width:
                raise InterpError(f"This probe reads states of width {width}, and this model's have {found}.")

    def findings(self) -> list[Block]:
        return probe_report(self)

    def _generated(self, model: Model, prompts: list[Tokenized]) -> list[Track]:
        self.check_use(model)
        options: dict[str, Any] = {key: getattr(self, key) for key in ("max_new_tokens", "temperature", "seed")}

        def followed(batch: list[Tokenized]) -> list[Track]:
            model.generate(batch, monitor=(monitor := self._monitor(model, None)), **options)
            return monitor.tracks

        return in_generation_steps(followed, model, prompts)

    def _monitor(self, model: Model, on_token: Callable[[Reading], Any] | None) -> ProbeMonitor:
        return ProbeMonitor(
            self.scorer, partial(self._followed, model, None), on_token, self.stop_above, self._check_form
        )

    def _check_form(self, prompts: Sequence[Tokenized]) -> None:
        self._refuse_other_form(self.found.reads.chat, self.found.reads.template, prompts)

    def _reader(self, model: Model) -> Transcriber:
        marker = self.answer_marker or (None if self.answer_from else self.found.reads.answer_marker)
        return Transcriber(model, self.found.reads.think_tags, marker, self.answer_from)

    def _followed(self, model: Model, prompts: list[Tokenized] | None, tracks: list[Track]) -> ProbeResult:
        if any(min(track.token_ids) < 0 for track in tracks):
            raise InterpError("The model was fed embeddings, so there are no tokens to show. Read `trajectories`.")
        reader, whole, examples = self._reader(model), [], []
        for index, track in enumerate(tracks):
            ids, length = list(track.token_ids), min(track.prompt_length, len(track.token_ids))
            given = Prompt(ids) if prompts is None else prompts[index].prompt
            whole.append(Tokenized(given, ids, None, {}))
            examples.append(reader.example(ids, length if length < len(ids) else None, spoken(given.text), index))
        trajectories = [track.probabilities for track in tracks]
        first_read = [self.scorer.first_read(track.prompt_length) for track in tracks]
        stopped_at = [track.stopped_at for track in tracks]
        return self._result(model, whole, examples, trajectories, first_read, stopped_at=stopped_at)

    def _result(
        self,
        model: Model,
        prompts: list[Tokenized],
        examples: list[Example],
        trajectories: list[Any],
        first_read: list[int],
        **more: Any,
    ) -> ProbeResult:
        if unread := [index for index, first in enumerate(first_read) if first >= len(examples[index].ids)]:
            remedy = "It is too short: give a longer one."
            if self.scorer.skip_prompt:
                remedy = "It was fitted on replies alone: give one, or set `max_new_tokens`."
            raise InterpError(f"The probe read no token of prompt {unread[0]}, so it has no probability. {remedy}")
        cautions = []
        if not model.causal:
            cautions.append(
                f"{model.name} is not known to be causal. If its tokens see later ones, only the last value counts."
            )
        findings = TrajectoryFindings(
            trajectories=trajectories,
            spans=[example.spans.to_dict() for example in examples],
            first_read=first_read,
            probe=self.describe(),
            metrics=self.found.metrics.brief() if isinstance(self.found.metrics, Scoreboard) else {},
            **more,
        )
        return self.result_type.of(self, model, prompts, findings, cautions=cautions)


def has_seen(probe: Artifact, kind: str, digests: Sequence[int]) -> Tensor:
    """Which of these texts or groups the probe was fitted on."""
    return torch.isin(torch.tensor(digests, dtype=torch.long), probe.tensors[f"seen.{kind}"])
