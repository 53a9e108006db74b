"""Attaches listeners to a module's sites for the length of a `with` block, and takes them off again.

Edits, captures and watches are all listeners. At any one place the edits run first, outermost first,
and then the readers, so a reader always sees the edited value.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from jaxtyping import Int
from torch import Tensor

from interp.engine.anatomy import Anatomy
from interp.engine.attention import AttentionTap
from interp.engine.bridged_attention import BridgedAttentionTap
from interp.engine.calls import CallFollower, Pass
from interp.engine.feed import Feed
from interp.engine.foreign import let_collectors_run_last
from interp.engine.sites import INSIDE_ATTENTION, Site
from interp.engine.taps import tap, through
from interp.errors import InterpError


class Listener:
    """An interest in one site."""

    edit: Any = None
    """The `Edit` that this listener applies, if it is not a reader."""
    writes = False
    """Whether it may return another tensor than the one it was shown."""
    attends = False
    """Whether its edit is an `Attend`, which stands in for the attention kernel."""
    keeps_state = False
    """Whether it relies on row i of one pass continuing row i of the last, which beam search breaks."""

    def __init__(self, site: Site) -> None:
        self.site = site

    def visit(self, value: Tensor, feed: Feed | None) -> Tensor:
        """See `[batch, column, ...]`; without a feed, a tensor whose axes are not known to be tokens."""
        return value

    def visit_whole(self, value: Tensor, rows: Feed) -> Tensor:
        """See a tensor whose axes are not tokens. `rows` tells only which prompts its first axis may stand for."""
        return self.visit(value, None)

    def columns(self, feed: Feed) -> Int[Tensor, "batch chosen"] | None:
        """The only columns that it needs to see, for sites where the others cost something; None for all."""
        return None

    def start(self, current: Pass) -> None:
        """A pass of the user's own begins."""


Layout = Callable[[int, int], Feed | None]
"""For a batch that is not tokens: the feed of a tensor of so many rows and columns, if those are its positions."""


class _Finished(BaseException):
    """Ends a pass early. Not an `Exception`, so that no handler inside the model can swallow it."""


class Wiring:
    """The listeners on one module. All handles to a module share one, and so know of each other's edits."""

    _by_module: ClassVar["WeakValueDictionary[int, Wiring]"] = WeakValueDictionary()

    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy
        self._listeners: list[tuple[Anatomy, Listener]] = []
        self._handles: list[Any] = []
        self._follower: CallFollower | None = None
        self._feed: Feed | None = None
        self._logit_feed: Feed | None = None
        self._layout: Layout | None = None
        self._visits: Counter[Listener] = Counter()
        self._awaited: set[Listener] = set()
        self._proven: set[tuple[Site, bool]] = set()
        self._in_module = False
        self.ours = False
        """Whether the pass under way was started by `run`, rather than by the user."""

    @classmethod
    def of(cls, anatomy: Anatomy) -> "Wiring":
        return cls._by_module.setdefault(id(anatomy.module), cls(anatomy))

    @property
    def edits(self) -> list[Any]:
        """The active edits, outermost first."""
        edits = (listener.edit for _, listener in self._listeners if listener.edit is not None)
        return list({id(edit): edit for edit in edits}.values())

    @property
    def edited_sites(self) -> list[Site]:
        return [listener.site for _, listener in self._listeners if listener.edit is not None]

    @property
    def in_pass(self) -> bool:
        return self.ours or self._in_module or self._feed is not None

    @contextmanager
    def attached(self, anatomy: Anatomy, listeners: Sequence[Listener]) -> Iterator[None]:
        try:
            self._rewire([*self._listeners, *((anatomy, listener) for listener in listeners)])
            yield
        finally:
            mine = set(listeners)
            self._rewire([entry for entry in self._listeners if entry[1] not in mine])

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The bare model, for work that must not see the user's edits."""
        active = self._listeners
        try:
            self._rewire([])
            yield
        finally:
            self._rewire(active)

    def run(
        self, feed: Feed | Layout | None, args: Sequence[Any], kwargs: dict[str, Any], until: Sequence[Listener] = ()
    ) -> Any:
        """One pass of our own. With `until`, it ends as soon as those listeners have all been visited."""
        if self.ours:
            raise InterpError("The model was called from inside one of its own passes (from an edit?).")
        # A module named by its path may run several times in a pass, or never, which only a whole pass can show.
        editors = (listener for _, listener in self._listeners if listener.edit is not None)
        by_path = {(one.site, one.edit is None) for one in (*until, *editors) if one.site.path is not None}
        self.ours, self._logit_feed = True, None
        self._feed, self._layout = (feed, None) if isinstance(feed, Feed) else (None, feed)
        self._visits.clear()
        self._awaited = set(until) if by_path <= self._proven else set()
        try:
            output = self._anatomy.module(*args, **kwargs)
            self._check_visited(logits=True)
            self._proven |= by_path
            return output
        except _Finished:
            return None
        finally:
            self.ours, self._feed, self._layout, self._awaited = False, None, None, set()

    @contextmanager
    def unembedding_only(self, columns: Int[Tensor, "batch chosen"]) -> Iterator[None]:
        """Within a `run`, compute logits for these columns alone."""

        def narrow(_: Any, args: tuple[Any, ...]) -> Any:
            if self._feed is None or args[0].shape[:2] != self._feed.positions.shape:
                return None
            self._logit_feed = self._feed.narrow(columns)
            return (args[0].take_along_dim(columns.to(args[0].device)[..., None], dim=1), *args[1:])

        assert self._anatomy.unembed is not None
        with self._anatomy.unembed.register_forward_pre_hook(narrow):
            yield

    def _rewire(self, listeners: list[tuple[Anatomy, Listener]]) -> None:
        self._listeners, self._in_module = listeners, False
        while self._handles:
            self._handles.pop().remove()
        if not listeners and self._follower is not None:
            self._follower.remove()
            self._follower, self._feed = None, None
        if listeners and self._follower is None and self._anatomy.follows_calls:
            self._follower = CallFollower(self._anatomy, lambda: self.ours, self._refuse_beams, self._start, self._end)

        inside = defaultdict(list)
        # `mlp_in` shares its hook with `resid_mid`, but comes after the skip connection has branched off.
        ordered = sorted(listeners, key=lambda entry: (entry[1].site.kind == "mlp_in", entry[1].edit is None))
        for anatomy, listener in ordered:
            if listener.attends or listener.site.kind in INSIDE_ATTENTION:
                inside[listener.site.layer].append((anatomy, listener))
            else:
                self._handles.append(tap(anatomy, listener.site, partial(self._arrive, listener)))
                let_collectors_run_last(self._handles[-1].hooks_dict_ref())
        if listeners and not self._anatomy.follows_calls:
            self._handles.append(self._anatomy.module.register_forward_pre_hook(self._enter_module))
            self._handles.append(self._anatomy.module.register_forward_hook(self._leave_module, always_call=True))
        for layer, entries in inside.items():
            anatomy, waiting = entries[0][0], [listener for _, listener in entries]
            kind = BridgedAttentionTap if anatomy.bridged else AttentionTap
            self._handles.append(kind(anatomy, layer, waiting, self._feed_of_attention, self._deliver))

    def _arrive(self, listener: Listener, value: Tensor) -> Tensor:
        """Work out what a hooked tensor's axes are, and show it to the listener."""
        feed = self._feed_of_logits(value) if listener.site.kind == "logits" else self._feed
        if feed is not None:
            batch, columns = feed.positions.shape
            if value.ndim >= 3 and value.shape[1] == columns and value.shape[0] in (1, batch):
                tokens = value.expand(batch, *value.shape[1:])  # position embeddings are shared by the rows
            elif value.ndim == 2 and len(value) == batch * columns and (columns > 1 or listener.site.path is None):
                tokens = value.unflatten(0, (batch, columns))
            else:
                return self._deliver(listener, value, None)
            changed = self._deliver(listener, tokens, feed)
            return value if changed is tokens else changed.flatten(0, 1) if value.ndim == 2 else changed
        is_map = value.ndim == 4 and listener.site.path is not None and self._anatomy.convolves
        sequence = not self._anatomy.reads_tokens and value.ndim >= 3 and not is_map
        return self._deliver(listener, value, (self._layout or Feed.unpadded)(*value.shape[:2]) if sequence else None)

    def _feed_of_attention(self, batch: int, columns: int) -> Feed:
        feed = self._feed
        if feed is None and not self._anatomy.reads_tokens:
            feed = (self._layout or Feed.unpadded)(batch, columns)
        if feed is None:
            raise InterpError("Sites inside attention need a call to the whole model, not to one of its layers.")
        return feed

    def _rows(self, count: int) -> Feed:
        """One column for each prompt of the pass."""
        feed = self._feed or (self._layout and self._layout(count, 0))
        if feed is None or len(feed.rows) != count:
            return Feed.unpadded(count, 1)
        return replace(Feed.unpadded(count, 1), rows=feed.rows, lengths=[1] * len(feed.all_lengths))

    def _deliver(self, listener: Listener, value: Tensor, feed: Feed | None, one_head: bool = False) -> Tensor:
        self._visits[listener] += 1
        if listener.edit is None and self._visits[listener] > 1 and self.in_pass:
            raise InterpError(
                f"'{listener.site}' runs more than once in a pass, so it has no single value. "
                "Name a module around it that runs once."
            )
        head = listener.site.head
        if feed is None and head is None:
            value = listener.visit_whole(value, self._rows(len(value) if value.ndim else 1))
        elif head is None or one_head:
            value = listener.visit(value, feed)
        else:
            value = through(lambda heads: heads[:, :, head], lambda part: listener.visit(part, feed))(value)
        if listener in self._awaited:
            self._awaited.remove(listener)
            if not self._awaited:
                raise _Finished
        return value

    def _feed_of_logits(self, logits: Tensor) -> Feed | None:
        if self.ours and self._logit_feed is not None:
            return self._logit_feed
        if self._follower is None:
            return None
        feed = self._feed if self.ours or self._follower.latest is None else self._follower.latest.feed
        if feed is None or logits.ndim != 3:
            return None
        kept = self._follower.logits_to_keep
        if not isinstance(kept, Tensor):
            kept = torch.arange(feed.positions.shape[1])[-logits.shape[1] :]
        return feed.narrow(kept.cpu().remainder(feed.positions.shape[1]).expand(len(logits), -1))

    def _start(self, current: Pass) -> None:
        self._feed = current.feed
        self._visits.clear()
        for _, listener in self._listeners:
            listener.start(current)

    def _end(self, succeeded: bool) -> None:
        self._feed = None
        if succeeded:
            self._check_visited(logits=False)

    def _enter_module(self, *_: Any) -> None:
        """A model that takes tensors has no feed to follow, but its passes still begin and end."""
        self._in_module = not self.ours
        self._visits.clear()

    def _leave_module(self, _: Any, args: Any, output: Any) -> None:
        self._in_module = False
        if output is not None:
            self._check_visited(logits=True)

    def _check_visited(self, logits: bool) -> None:
        for _, listener in self._listeners:
            if not self._visits[listener] and (logits or listener.site.kind != "logits"):
                raise InterpError(
                    f"The pass never came through '{listener.site}', so it could be neither read nor edited. "
                    "A container such as a ModuleList is never called, `inputs_embeds` skips 'embed', and "
                    "wrappers or torch.compile can bypass hooks."
                )

    def _refuse_beams(self, beams: int) -> None:
        for _, listener in self._listeners:
            if beams > 1 and listener.keeps_state:
                what = "A watch" if listener.edit is None else type(listener.edit).__name__
                raise InterpError(
                    f"{what} at '{listener.site}' follows each row from step to step, but beam search reorders "
                    "the rows. Generate with num_beams=1."
                )
