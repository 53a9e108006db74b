"""Monitors: objects that are shown some sites of every pass, such as a probe that follows generation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.engine.architecture.site_names import SiteNames, resolve_sites
from interp.engine.hooks.calls import Call, Pass
from interp.engine.hooks.hook import Hook
from interp.engine.runner import Runner
from interp.engine.runtime.feed import PADDING, Feed
from interp.engine.sites import Site
from interp.errors import InterpError

_NEVER = 2**62


@runtime_checkable
class Monitor(Protocol):
    """An observer for `model.watch` and `model.generate(monitor=...)`. An object with `monitor(model)` works too."""

    @property
    def sites(self) -> SiteNames: ...

    def observe(
        self, values: Mapping[str, Tensor], feed: Feed, token_ids: Int[Tensor, "batch column"] | None
    ) -> Bool[Tensor, "batch"] | None:
        """See each site's `[batch, column, ...]` of one pass, after any edits; they must not be changed or kept.

        Without a KV cache, earlier positions come again. `model.generate` ends the rows for which this returns true.
        """


def as_monitor(model: Runner, given: Any) -> Monitor | None:
    """None if `given` is no monitor, and so presumably names sites."""
    if callable(getattr(given, "monitor", None)):
        return given.monitor(model)
    return given if isinstance(given, Monitor) else None


class Monitoring:
    """Gathers a pass's sites for one monitor. It follows either our own passes or the user's, never both."""

    def __init__(self, model: Runner, monitor: Monitor, ours: bool) -> None:
        if not model.architecture.reads_tokens:
            raise InterpError(f"A monitor follows tokens, and {model.name} is not a text model.")
        self._monitor, self._hook_set, self._ours = monitor, model.hook_set, ours
        self._names, self._device = resolve_sites(model.architecture, monitor.sites), model.device
        self._values: dict[str, Tensor] = {}
        self._token_ids: Tensor | None = None
        self._pass: Pass | None = None
        self._last: WeakKeyDictionary[Call, Tensor] = WeakKeyDictionary()
        self.hooks = [_MonitorHook(site, self) for site in self._names]
        self.stopping: Bool[Tensor, "batch"] | None = None
        """The rows that the monitor asked to end in the latest pass."""

    def begin(self, token_ids: Tensor | None) -> None:
        self._values, self._token_ids, self.stopping = {}, token_ids, None

    def follow(self, current: Pass) -> None:
        """In the user's `generate`, a row that has ended is fed filler, which the monitor is shown as padding."""
        if current is self._pass:
            return
        self._pass, call, feed = current, current.call, current.feed
        self.begin(feed.token_ids)
        last = self._last.setdefault(call, torch.full_like(feed.prompt_lengths, _NEVER))
        if feed.token_ids is not None and call.stop_ids:
            stops = torch.isin(feed.token_ids.cpu(), torch.tensor(call.stop_ids)) & feed.generated
            self._last[call] = last.minimum(feed.positions.masked_fill(~stops, _NEVER).amin(1))

    def receive(self, site: Site, value: Tensor, feed: Feed | None) -> None:
        if self._hook_set.ours != self._ours or not self._hook_set.in_pass:
            return
        if feed is None:
            raise InterpError(f"'{site}' gave shape {list(value.shape)}, not [batch, position, ...].")
        self._values[self._names[site]] = value.detach().to(self._device, copy=True)  # it may yet change in place
        if len(self._values) == len(self._names):
            values, self._values = self._values, {}
            if not self._ours and self._pass is not None:
                filler = feed.positions > self._last[self._pass.call][:, None]
                feed = replace(feed, positions=feed.positions.masked_fill(filler, PADDING))
            with torch.no_grad():
                stopping = self._monitor.observe(values, feed, self._token_ids)
            self.stopping = None if stopping is None else stopping.cpu().bool()


class _MonitorHook(Hook):
    keeps_state = True

    def __init__(self, site: Site, monitoring: Monitoring) -> None:
        super().__init__(site)
        self._monitoring = monitoring

    def start(self, current: Pass) -> None:
        self.require_positions(current)
        self._monitoring.follow(current)

    def visit(self, value: Tensor, feed: Feed | None) -> Tensor:
        self._monitoring.receive(self.site, value, feed)
        return value
