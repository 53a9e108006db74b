"""Edits inside an nnsight trace.

nnsight runs a trace's body as a worker that takes turns with the model. `apply_edits` adds workers of its own,
which hold the engine's hooks for the length of the run, so positions and steps are read as in any other call.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from nnsight.intervention.interleaver import Mediator, OutOfOrderError
from torch import Tensor, nn

from interp.engine import Feed, Model, load
from interp.engine.edits.applying import edit_hooks
from interp.engine.hooks.calls import Pass
from interp.engine.hooks.hook import Hook
from interp.engine.hooks.hook_set import HookSet
from interp.errors import InterpError
from interp.interop.active_edits import refuse_edges_with_other_edits

__all__ = ["apply_edits"]

_WORK = compile("work()", "<interp>", "exec")


def apply_edits(model: Any, *edits: Any) -> None:
    """As the first statement inside `with model.trace(...)` or `model.generate(...)`, edits every pass of that run.

    Takes whatever `model.edit` takes. Inside `tracer.invoke(prompt)` it acts on that invoke's rows alone. `model` is
    the nnsight model or, to save checking it on each call, `interp.load` of it.
    """
    try:
        caller = Mediator.current("apply_edits")
    except ValueError:
        raise InterpError(
            "`apply_edits` belongs inside `with model.trace(prompt):`, or inside a `tracer.invoke` of it."
        ) from None
    interleaver = caller.interleaver
    run = next((worker for worker in interleaver.mediators if isinstance(worker, _Run)), None)
    if interleaver.counts != caller.counts_at_start or (run is not None and run.worker is not None):
        raise InterpError("The model has started to run. Call `apply_edits` before reading or setting any value.")
    with _paused(interleaver):
        handle = load(model)
        site_hooks: list[Any] = edit_hooks(handle, edits)
        handle.hook_set.measure_outputs(handle.architecture, site_hooks)
    if id(handle.architecture.module) not in interleaver.envoys:
        raise InterpError(f"This trace is of another model than {handle.name}.")
    if handle.edits:
        raise InterpError("`model.edit` is active around this trace. Give its edits to `apply_edits` instead.")
    if run is None:
        run = _Run(handle)
        interleaver.mediators.append(run)  # last, so that it starts once every invoke has had its say
    if interleaver.batcher.batching and caller.batch_group is not None:
        start, size = caller.batch_group
        site_hooks = [_OnRows(site_hook, start, size, interleaver.batcher.total) for site_hook in site_hooks]
    run.site_hooks += site_hooks
    refuse_edges_with_other_edits(run.site_hooks)


class _Worker(Mediator):
    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(_WORK, {"work": work}, {})


class _Run(_Worker):
    """nnsight unwinds every worker when a run ends, however it ends, and that takes the hooks off."""

    def __init__(self, model: Model) -> None:
        super().__init__(self._work)
        self._model = model
        self.site_hooks: list[Any] = []

    def _work(self) -> None:
        before = {module: set(module._forward_hooks) for module in self._model.architecture.module.modules()}
        with HookSet(self._model.architecture).attached(self._model.architecture, self.site_hooks):
            for module, known in before.items():
                added = [key for key in module._forward_hooks if key not in known]
                added = [key for key in added if key not in module._forward_hooks_always_called]
                if added and id(module) in self.interleaver.envoys:
                    self._serve_first(module, [module._forward_hooks.pop(key) for key in added])
            try:
                Mediator.value("result")
            except OutOfOrderError:  # the user stopped the run, so a position may rightly not have been reached
                return
        for site_hook in self.site_hooks:
            site_hook.finish()

    def _serve_first(self, module: nn.Module, callbacks: list[Callable[..., Any]]) -> None:
        """nnsight hands out `.output` before PyTorch's hooks run, and the user must read the edited value."""
        location = f"{self.interleaver.envoys[id(module)].path}.output"

        def work() -> None:
            with suppress(OutOfOrderError):  # there was no further step
                for step in itertools.count():
                    worker.iteration = step
                    output = Mediator.value(location)
                    for callback in callbacks:
                        output = callback(module, (), output)
                    Mediator.swap(location, output)

        worker = _Worker(work)
        worker.start(self.interleaver)
        self.interleaver.mediators.insert(0, worker)


class _OnRows(Hook):
    """An edit that sees one invoke's rows as its whole batch."""

    writes = True

    def __init__(self, inner: Any, start: int, size: int, total: int) -> None:
        if inner.attends:
            raise InterpError(f"{inner.edit!r} acts on the whole batch. Apply it inside an empty `tracer.invoke()`.")
        super().__init__(inner.site)
        self.edit, self.keeps_state, self.finish = inner.edit, inner.keeps_state, inner.finish
        self._inner, self._rows, self._total = inner, slice(start, start + size), total

    def start(self, current: Pass) -> None:
        self._inner.start(current)

    def visit(self, value: Tensor, feed: Feed | None) -> Tensor:
        if len(value) != self._total:
            raise InterpError(
                f"'{self.site}' has {len(value)} rows for {self._total} prompts, so {self.edit!r} cannot be kept to "
                "one invoke. Trace that prompt alone."
            )
        rows, part = self._rows, value[self._rows]
        if feed is not None:
            narrowed = {name: getattr(feed, name)[rows] for name in ("positions", "key_positions", "prompt_lengths")}
            ids = None if feed.token_ids is None else feed.token_ids[rows]
            feed = replace(feed, **narrowed, rows=torch.arange(len(part)), token_ids=ids)
        changed = self._inner.visit(part, feed)
        return value if changed is part else torch.cat([value[: rows.start], changed, value[rows.stop :]])


@contextmanager
def _paused(interleaver: Any) -> Iterator[None]:
    """Self-checks and artifacts run the model, which must not count as the trace's own pass."""
    interleaver.interleaving = False
    try:
        yield
    finally:
        interleaver.interleaving = True
