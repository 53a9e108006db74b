"""How an analyzer marks the steps of its work, so that an interrupted command goes on from the last finished one.

A resumed command runs the analyzer again from its first line, and a step that is finished gives its saved value at
once. Steps are known by the function, the item and their place in the run. Outside a command, these are plain loops.
"""

import hashlib
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, wraps
from itertools import tee
from typing import Any, TypeVar

import numpy as np
import torch

from interp.analyzers.base.parallel import ParallelMap, spread_width
from interp.engine import Fingerprint, Model
from interp.errors import InterpWarning, warn
from interp.store.packing import PackingError, pack, unpack
from interp.store.saved_work import LARGE_BYTES, SavedWork, digest

Item = TypeVar("Item")
Value = TypeVar("Value")
_BYTES_PER_SECOND = 50e6
"""A step that gives more than this for each second of its work is about as quick to do again as to save."""
_WORK_PER_SNAPSHOT = 20
"""A loop spends at most one part in this many on copying its state."""


@dataclass
class _Scope:
    """A run, or one step of it. The steps inside a step are counted apart, since a resumed run may skip them all."""

    work: SavedWork
    warned: list[str]
    key: str = ""
    calls: Counter[str] = field(default_factory=Counter)

    def next_key(self, function: Callable[..., Any]) -> str:
        function = function.func if isinstance(function, partial) else function
        label = getattr(function, "__qualname__", type(function).__qualname__)
        self.calls[label] += 1
        return digest([self.key, label, self.calls[label]])

    def call(self, key: str, function: Callable[[Item], Value], item: Item) -> Value:
        token = _scope.set(_Scope(self.work, self.warned, key))
        try:
            return function(item)
        finally:
            _scope.reset(token)

    def load(self, key: str) -> tuple[Any, list[str]] | None:
        """A step's value and its warnings."""
        with suppress(PackingError):
            return None if (packed := self.work.get(key)) is None else unpack(packed)
        return None

    def save(self, key: str, value: Any, warned: list[str], seconds: float) -> None:
        with suppress(PackingError):  # it is then done again
            self.work.put(key, pack((value, warned), LARGE_BYTES + _BYTES_PER_SECOND * seconds))


_scope: ContextVar[_Scope | None] = ContextVar("resuming", default=None)


@contextmanager
def resuming(work: SavedWork) -> Iterator[None]:
    """In this block, steps are saved to `work` and taken from it."""
    warned: list[str] = []
    usual = warnings.showwarning

    def show(message: Any, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, InterpWarning):
            warned.append(str(message))
        usual(message, category, *where, **more)

    token, warnings.showwarning = _scope.set(_Scope(work, warned)), show
    try:
        yield
    finally:
        warnings.showwarning = usual
        _scope.reset(token)


def is_resuming() -> bool:
    return _scope.get() is not None


@dataclass(frozen=True)
class Resumable:
    """`for found in resumable(function, items):` yields what `map` would, and saves each value as a step.

    As with `spread`, the function returns what it finds and changes nothing outside itself. A value is saved if it is
    made of numbers, text, tensors, arrays, lists, tuples, dicts and dataclasses; any other is computed again.
    """

    spread: ParallelMap = map

    @property
    def width(self) -> int:
        return spread_width(self.spread)

    def __call__(self, function: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
        if (scope := _scope.get()) is None:
            return iter(self.spread(function, items))
        return self._steps(scope, scope.next_key(function), function, items)

    def _steps(self, scope: _Scope, base: str, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        keyed = ((digest([base, index, _checksum(item)]), item) for index, item in enumerate(items))
        steps: Iterator[Any] = ((key, item, scope.load(key)) for key, item in keyed)
        computed = None
        if self.spread is not map:
            steps, ahead = tee(steps)
            computed = iter(self.spread(function, (item for _, item, saved in ahead if saved is None)))
        for key, item, saved in steps:
            if saved is not None:
                yield _replayed(*saved)
                continue
            since, before = time.monotonic(), len(scope.warned)
            value = scope.call(key, function, item) if computed is None else next(computed)
            scope.save(key, value, scope.warned[before:], time.monotonic() - since)
            yield value


resumable = Resumable()


def resumable_call(function: Callable[..., Value], /, *arguments: Any) -> Value:
    """`function(*arguments)`, as one step."""
    return next(resumable(wraps(function)(lambda given: function(*given)), [arguments]))


def resumable_loop(step: Callable[[Item], object], items: Sequence[Item], state: Sequence[Any]) -> None:
    """Calls `step` on each item, where the steps build on each other, as in training.

    `state` lists all that they change: tensors, arrays, lists, dicts, random generators, and anything with
    `state_dict` and `load_state_dict`. It is saved between steps, and restored in place.
    """
    if (scope := _scope.get()) is None:
        for item in items:
            step(item)
        return
    key, done, before = digest([scope.next_key(step), _checksum(items)]), 0, len(scope.warned)
    if (saved := scope.load(key)) is not None:
        done, snapshots = _replayed(*saved)
        for part, snapshot in zip(state, snapshots, strict=True):
            _restore(part, snapshot)
    due = 0.0
    for index in range(done, len(items)):
        scope.call(f"{key}.{index}", step, items[index])
        if (now := time.monotonic()) >= due or index == len(items) - 1:
            warned = list(dict.fromkeys(scope.warned[before:]))
            scope.save(key, (index + 1, list(map(_snapshot, state))), warned, np.inf)
            due = now + _WORK_PER_SNAPSHOT * (time.monotonic() - now)


def depends_on(value: Any) -> None:
    """Later steps are resumed only with this same value: a model or data that is in no file named by a setting."""
    if (scope := _scope.get()) is not None:
        known = identity_of(value) if isinstance(value, Model) else _checksum([value])
        scope.key = digest([scope.key, known or time.time_ns()])


def identity_of(model: Model) -> Any:
    return [model.describe(), Fingerprint.of(model).to_dict()]


def _replayed(value: Any, warned: list[str]) -> Any:
    for message in warned:
        warn(message)
    return value


def _checksum(value: Any) -> Any:
    """None for what cannot be packed, such as a model among a function's arguments."""
    if type(value) is tuple:
        return list(map(_checksum, value))
    with suppress(PackingError):
        return hashlib.sha256(pack(value)).hexdigest()
    return None


def _snapshot(part: Any) -> Any:
    match part:
        case torch.Tensor():
            return part.detach()
        case np.ndarray() | list() | dict():
            return part
        case np.random.Generator():
            return part.bit_generator.state
        case torch.Generator():
            return part.get_state()
    return dict(part.state_dict())


def _restore(part: Any, snapshot: Any) -> None:
    match part:
        case torch.Tensor():
            part.detach().copy_(snapshot)
        case np.ndarray():
            part[...] = snapshot
        case list():
            part[:] = snapshot
        case dict():
            part.clear()
            part.update(snapshot)
        case np.random.Generator():
            part.bit_generator.state = snapshot
        case torch.Generator():
            part.set_state(snapshot)
        case _:
            part.load_state_dict(snapshot)
