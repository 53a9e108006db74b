"""`interp generate`: the same prompts continued with and without steers, and followed by probes."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from interp.analyzers.base.artifact import Artifact
from interp.analyzers.base.generation_batches import generation_batches
from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.base.settings import checked
from interp.analyzers.fitting.adjustable import Adjustable
from interp.analyzers.fitting.steer import Steer
from interp.analyzers.steering.dial import compose
from interp.analyzers.steering.dial.fitted import INFINITE, FittedDIAL
from interp.analyzers.steering.generation.edit_size import Meter
from interp.analyzers.steering.generation.view import (
    UNSTEERED,
    GenerationFindings,
    GenerationResult,
    GenerationRun,
    SteerChange,
)
from interp.analyzers.steering.passages import require_language_model
from interp.engine import Edit, Model, Prompt, Tokenized
from interp.errors import InterpError
from interp.progress import progress_bar


@checked
@dataclass(frozen=True, kw_only=True)
class Generate:
    """Continues each prompt with and without the steers in `using`, and follows both with the probes in it."""

    using: Any = ()
    """Edits, fitted artifacts, or their folders. A steer with a list of strengths or controls is swept."""
    ceiling: PositiveFloat | None = None
    """A bound on the sum of the DIAL adapters."""
    max_new_tokens: PositiveInt = 40
    temperature: NonNegativeFloat = 0.0
    top_k: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: NonNegativeInt = 0
    """All runs of a prompt share their random draws, so they differ only through the steer."""

    name: ClassVar[str] = "generate"
    result_type: ClassVar[type] = GenerationResult

    def run(self, model: Model, prompts: Sequence[Prompt]) -> GenerationResult:
        tokenized = require_language_model(model).tokenize(prompts)
        given = self.using if isinstance(self.using, list | tuple) else [self.using]
        opened: list[Any] = [Artifact.open(one) if isinstance(one, str | os.PathLike) else one for one in given]
        for one in opened:
            check_generates(one, getattr(one, "name", type(one).__name__))
        steers, probes = [one for one in opened if _steers(one)], [one for one in opened if not _steers(one)]
        # A bare edit may have a row for each prompt, so then they all go in one call.
        bare = any(isinstance(one, Edit) for one in steers)
        batches = [list(range(len(tokenized)))] if bare else generation_batches(model, tokenized)
        # Another model's artifact is refused here, before any text is generated.
        plans = {
            size: [(labels, self._edits(model, own)) for labels, own in self._plans(steers, size)]
            for size in set(map(len, batches))
        }

        for probe in probes:
            probe.monitor(model)
        # Checking reads every weight, and once is enough.
        probes = [one.using(check_model=False) if isinstance(one, Artifact) else one for one in probes]

        def generated(rows: list[int], labels: list[str], edits: list[Edit]) -> list[GenerationRun]:
            found = self._runs(model, [tokenized[row] for row in rows], labels, edits, probes)
            return [replace(run, prompt=rows[run.prompt]) for run in found]

        by_prompt: list[list[GenerationRun]] = [[] for _ in tokenized]
        with progress_bar(len(tokenized) if batches[1:] else 1, "generate", "prompt") as bar:
            for rows in batches:
                for labels, edits in [([UNSTEERED], []), *(plans[len(rows)] if steers else [])]:
                    for run in resumable_call(generated, rows, labels, edits):
                        by_prompt[run.prompt].append(run)
                bar.update(len(rows))
        runs = [run for alike in zip(*by_prompt, strict=True) for run in alike]
        return GenerationResult.of(replace(self, using=opened), model, tokenized, GenerationFindings(runs))

    def _plans(self, steers: list[Any], prompts: int) -> list[tuple[list[str], list[Any]]]:
        """For each call of `generate`, the labels of the runs in it and their steers."""
        swept = [one for one in steers if isinstance(one, Adjustable) and isinstance(getattr(one, one.knob), tuple)]
        if not swept:
            return [(["steered"], steers)]
        if len(swept) > 1:
            raise InterpError("Only one steer can be swept at a time. Give the others one value each.")
        (one,) = swept
        levels = getattr(one, one.knob)
        # A greedy sweep is one batch. In a batch, the repeats of a prompt would be sampled with other draws.
        return [
            (
                [f"{one.knob} {level if abs(level) < INFINITE else level * math.inf:g}" for level in batch],
                [
                    one.with_strength([x for x in batch for _ in range(prompts)]) if other is one else other
                    for other in steers
                ],
            )
            for batch in ([[level] for level in levels] if self.temperature else [levels])
        ]

    def _edits(self, model: Model, steers: list[Any]) -> list[Edit]:
        if self.ceiling is not None:
            adapters = [one for one in steers if isinstance(one, FittedDIAL)]
            steers = [compose(*adapters, ceiling=self.ceiling), *(one for one in steers if one not in adapters)]
        return [edit for one in steers for edit in ([one] if isinstance(one, Edit) else one.edits(model))]

    def _runs(
        self, model: Model, prompts: list[Tokenized], labels: list[str], edits: list[Edit], probes: list[Any]
    ) -> list[GenerationRun]:
        meters = {edit: Meter(edit) for edit in edits if isinstance(edit, Steer)}
        monitors = [probe.monitor(model) for probe in probes]
        sampling = {key: getattr(self, key) for key in ("max_new_tokens", "temperature", "top_k", "top_p", "seed")}
        with model.edit(*(meters[edit].edits if isinstance(edit, Steer) else edit for edit in edits)):
            out = model.generate(prompts * len(labels), monitor=monitors, **sampling)
        followed = {
            index: monitor.trajectories for index, monitor in enumerate(monitors) if hasattr(monitor, "trajectories")
        }
        return [
            GenerationRun(
                prompt=row % len(prompts),
                run=labels[row // len(prompts)],
                text=out.text[row],
                token_ids=ids,
                tokens=model.vocabulary.tokens(ids),
                stopped=out.stopped[row],
                halted=out.halted[row],
                changes=[_change(meter, row, len(out.prompt_ids[row]) + len(ids)) for meter in meters.values()],
                trajectories=[trajectories[row] for trajectories in followed.values()],
            )
            for row, ids in enumerate(out.token_ids)
        ]


def check_generates(found: Any, name: str) -> None:
    """Refuse what can neither steer nor follow a generation."""
    if isinstance(found, type) and hasattr(found, "fit"):
        raise InterpError(
            f"{name} must be fitted first: `interp fit {name} --data FILE --out {name}/`, then `--with ./{name}`."
        )
    if isinstance(found, type) or not (_steers(found) or callable(getattr(found, "monitor", None))):
        advice = " Use it with `interp trace`." if hasattr(found, "run") else " Is its plug-in installed?"
        raise InterpError(f"{name} can neither steer a generation nor follow one.{advice}")


def _steers(found: Any) -> bool:
    return isinstance(found, Edit) or callable(getattr(found, "edits", None))


def _change(meter: Meter, row: int, length: int) -> SteerChange:
    """The last token predicts nothing, so the steer need not have seen it."""
    steps = [meter.steps[row][position] for position in range(length - 1)]
    return SteerChange(str(meter.steer.site), steps, meter.largest[row], getattr(meter.steer, "bound", None))
