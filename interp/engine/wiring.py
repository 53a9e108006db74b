"""Attaches listeners to a module's sites for the length of a `with` block, and takes them off again.

Edits, captures and watches are all listeners. At any one place the edits run first, outermost first,
and then the readers, so a reader always sees the edited value.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
from interp.engine.checkpointing import in_backward, in_checkpoint, not_checkpointed
from interp.engine.feed import Feed
from interp.engine.foreign import let_collectors_run_last
from interp.engine.module_outputs import Arguments, ModuleOutputs
from interp.engine.sites import INSIDE_ATTENTION, Site
from interp.engine.taps import tap, through
from interp.engine.threads import claimed, in_owning_thread, require_thread
from interp.engine.tokens import Tokenized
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

    def require_positions(self, current: Pass) -> None:
        if reason := current.call.positions_unknown:
            raise InterpError(
                f"{'A watch' if self.edit is None else repr(self.edit)} needs each token's position, which this call "
                f"does not show: {reason}. Feed one sequence to a row, from its start, inside the block."
            )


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
        self._stated: list[Sequence[Tokenized]] = []
        self._pass_scope = ExitStack()
        self._differentiable = True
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

    @property
    def follows_pass(self) -> bool:
        return not in_backward() and not (self.ours and in_owning_thread(self._anatomy.module))

    @property
    def stated_prompts(self) -> Sequence[Tokenized]:
        return next((prompts for prompts in reversed(self._stated) if prompts), ())

    @contextmanager
    def attached(
        self, anatomy: Anatomy, listeners: Sequence[Listener], prompts: Sequence[Tokenized] = ()
    ) -> Iterator[None]:
        """`prompts` are what the user's own calls start with, for as long as the block lasts."""
        with claimed(anatomy.module):
            if not self._listeners:
                self._anatomy = anatomy
            self.measure_outputs(anatomy, listeners)
            self._stated.append(prompts)
            try:
                self._rewire([*self._listeners, *((anatomy, listener) for listener in listeners)])
                yield
            finally:
                in_owning_thread(anatomy.module)  # waits for a thread that is still streaming
                mine = set(listeners)
                self._stated.remove(prompts)
                self._rewire([entry for entry in self._listeners if entry[1] not in mine])

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The bare model, for work that must not see the user's edits."""
        with claimed(self._anatomy.module):
            active, follower = self._listeners, self._follower
            try:
                self._rewire([])
                yield
            finally:
                self._rewire(active)
                if follower is not None and self._follower is not None:
                    self._follower.take_over(follower)

    def measure_outputs(
        self, anatomy: Anatomy, listeners: Sequence[Listener], arguments: Arguments | None = None
    ) -> None:
        """Run the trials that these listeners' sites need, once. A model that reads no text is tried on `arguments`."""
        if arguments is None and not anatomy.reads_tokens:
            return
        outputs, edited = _outputs_of(anatomy), [one.site for one in listeners if one.edit is not None]
        if outputs.lacks([one.site for one in listeners], edited):
            with self.suspended():
                outputs.measure(edited, arguments)

    def run(
        self, feed: Feed | Layout | None, args: Sequence[Any], kwargs: dict[str, Any], until: Sequence[Listener] = ()
    ) -> Any:
        """One pass of our own. With `until`, it ends as soon as those listeners have all been visited."""
        if self.ours:
            raise InterpError("The model was called from inside one of its own passes (from an edit?).")
        if not self._anatomy.follows_calls:
            for anatomy, listener in self._listeners:
                self.measure_outputs(anatomy, [listener], (args, kwargs))
        # A module named by its path may run several times in a pass, or never, which only a whole pass can show.
        editors = (listener for _, listener in self._listeners if listener.edit is not None)
        by_path = {(one.site, one.edit is None) for one in (*until, *editors) if one.site.path is not None}
        self.ours, self._logit_feed = True, None
        self._feed, self._layout = (feed, None) if isinstance(feed, Feed) else (None, feed)
        self._visits.clear()
        self._awaited = set(until) if by_path <= self._proven else set()
        try:
            self._differentiable = torch.is_grad_enabled()
            output = self._anatomy.module(*args, **kwargs)
            self._check_visited(logits=True)
            self._proven |= by_path
            return output
        except _Finished:
            return None
        finally:
            self.ours, self._feed, self._layout, self._awaited = False, None, None, set()

    @contextmanager
    def unembedding_only(self, anatomy: Anatomy, columns: Int[Tensor, "batch chosen"]) -> Iterator[None]:
        """Within a `run`, compute logits for these columns alone."""

        def narrow(_: Any, args: tuple[Any, ...]) -> Any:
            if self._feed is None or args[0].shape[:2] != self._feed.positions.shape:
                return None
            self._logit_feed = self._feed.narrow(columns)
            return (args[0].take_along_dim(columns.to(args[0].device)[..., None], dim=1), *args[1:])

        assert anatomy.unembed is not None
        with anatomy.unembed.register_forward_pre_hook(narrow):
            yield

    def _rewire(self, listeners: list[tuple[Anatomy, Listener]]) -> None:
        self._listeners, self._in_module = listeners, False
        self._pass_scope.close()
        while self._handles:
            self._handles.pop().remove()
        if not listeners and self._follower is not None:
            self._follower.remove()
            self._follower, self._feed = None, None
        if listeners and self._follower is None and self._anatomy.follows_calls:
            self._follower = CallFollower(self._anatomy, self)

        inside = defaultdict(list)
        # `mlp_in` shares its hook with `resid_mid`, but comes after the skip connection has branched off.
        ordered = sorted(listeners, key=lambda entry: (entry[1].site.kind == "mlp_in", entry[1].edit is None))
        for anatomy, listener in ordered:
            if listener.attends or listener.site.kind in INSIDE_ATTENTION:
                inside[listener.site.layer].append((anatomy, listener))
            else:
                self._handles.append(tap(anatomy, listener.site, partial(self._arrive, _outputs_of(anatomy), listener)))
                let_collectors_run_last(self._handles[-1].hooks_dict_ref())
        if listeners and not self._anatomy.follows_calls:
            self._handles.append(self._anatomy.module.register_forward_pre_hook(self._enter_module))
            self._handles.append(self._anatomy.module.register_forward_hook(self._leave_module, always_call=True))
        for layer, entries in inside.items():
            anatomy, waiting = entries[0][0], [listener for _, listener in entries]
            kind = BridgedAttentionTap if anatomy.bridged else AttentionTap
            self._handles.append(kind(anatomy, layer, waiting, self._feed_of_attention, self._deliver))

    def _arrive(self, outputs: ModuleOutputs, listener: Listener, value: Tensor) -> Tensor:
        """Show a hooked tensor to the listener, by token if it has positions."""
        if not self._acts_now():
            return value
        feed = self._feed_of_logits(value) if listener.site.kind == "logits" else self._feed
        axes = outputs.axes(listener.site, value)
        if feed is not None:
            if axes is None or (tokens := axes.as_tokens(value, *feed.positions.shape)) is None:
                return self._deliver(listener, value, None)
            changed = self._deliver(listener, tokens, feed)
            return value if changed is tokens else axes.restored(changed)
        is_map = value.ndim == 4 and listener.site.path is not None and self._anatomy.convolves
        sequence = not self._anatomy.reads_tokens and value.ndim >= 3 and not is_map and axes is not None
        return self._deliver(listener, value, (self._layout or Feed.unpadded)(*value.shape[:2]) if sequence else None)

    def _acts_now(self) -> bool:
        """A checkpointed layer that runs again in `backward` had no hook of ours in it the first time."""
        if in_backward():
            return False
        require_thread(self._anatomy.module)
        return True

    def _feed_of_attention(self, batch: int, columns: int) -> Feed | None:
        if not self._acts_now():
            return None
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
        if listener.writes and (self._differentiable or not self.in_pass) and in_checkpoint():
            raise InterpError(
                f"'{listener.site}' lies inside a gradient checkpoint that transformers did not set, which would "
                "recompute it unchanged during `backward`. Turn checkpointing off around it, or name a site outside."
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

    def start_pass(self, current: Pass) -> None:
        self._begin()
        self._feed = current.feed
        for _, listener in self._listeners:
            listener.start(current)

    def end_pass(self, succeeded: bool) -> None:
        self._feed = None
        self._pass_scope.close()
        if succeeded:
            self._check_visited(logits=False)

    def _begin(self) -> None:
        """A pass of the user's own begins. Ours run in eval mode, where transformers checkpoints nothing."""
        self._visits.clear()
        self._differentiable = torch.is_grad_enabled() or in_checkpoint()
        self._pass_scope.close()
        if self._differentiable:
            self._pass_scope.enter_context(not_checkpointed(self._anatomy, [one.site for _, one in self._listeners]))

    def _enter_module(self, *_: Any) -> None:
        """A model that takes tensors has no feed to follow, but its passes still begin and end."""
        if self._acts_now() and not self.ours:
            self._begin()
            self._in_module = True

    def _leave_module(self, _: Any, args: Any, output: Any) -> None:
        if in_backward() or not in_owning_thread(self._anatomy.module):
            return
        self._in_module = False
        self._pass_scope.close()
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

    def before_generate(self, beams: int) -> None:
        for _, listener in self._listeners:
            if beams > 1 and listener.keeps_state:
                what = "A watch" if listener.edit is None else type(listener.edit).__name__
                raise InterpError(
                    f"{what} at '{listener.site}' follows each row from step to step, but beam search reorders "
                    "the rows. Generate with num_beams=1."
                )


def _outputs_of(anatomy: Anatomy) -> ModuleOutputs:
    """They are kept with the anatomy, and so are measured again when the model changes."""
    if anatomy.outputs is None:
        anatomy.outputs = ModuleOutputs(anatomy)
    return anatomy.outputs
