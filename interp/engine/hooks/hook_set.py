"""Attaches hooks to a module's sites for the length of a `with` block, and removes them again.

Edits, captures and watches are all hooks. At any one place the edits run first, outermost first,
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

from interp.engine.architecture.architecture import Architecture
from interp.engine.hooks.attention import AttentionHooks
from interp.engine.hooks.bridged_attention import BridgedAttentionHooks
from interp.engine.hooks.calls import CallFollower, Pass
from interp.engine.hooks.checkpointing import in_backward, in_checkpoint, not_checkpointed
from interp.engine.hooks.hook import Hook
from interp.engine.hooks.hook_points import hook_site, visit_view
from interp.engine.hooks.inline_attention import InlineAttentionHooks
from interp.engine.hooks.module_outputs import Arguments, ModuleOutputs
from interp.engine.hooks.prompt_ends import RecentCalls
from interp.engine.prompts.tokenization import Tokenized
from interp.engine.runtime.feed import Feed
from interp.engine.runtime.threads import claimed, in_owning_thread, require_thread
from interp.engine.runtime.transfers import upload
from interp.engine.sites import INSIDE_ATTENTION, Site
from interp.errors import InterpError

Layout = Callable[[int, int], Feed | None]
"""For a batch that is not tokens: the feed of a tensor of so many rows and columns, if those are its positions."""


class _Finished(BaseException):
    """Ends a pass early. Not an `Exception`, so that no handler inside the model can swallow it."""


class HookSet:
    """The hooks on one module. Every `Model` of that module shares it, and so sees the others' edits."""

    _by_module: ClassVar["WeakValueDictionary[int, HookSet]"] = WeakValueDictionary()

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self._hooks: list[tuple[Architecture, Hook]] = []
        self._handles = ExitStack()
        self._follower: CallFollower | None = None
        self._feed: Feed | None = None
        self._logit_feed: Feed | None = None
        self._layout: Layout | None = None
        self._visits: Counter[Hook] = Counter()
        self._awaited: set[Hook] = set()
        self._proven: set[tuple[Site, bool]] = set()
        self._in_module = False
        self._stated: list[Sequence[Tokenized]] = []
        self.recent_calls = RecentCalls()
        self._pass_scope = ExitStack()
        self._differentiable = True
        self.ours = False
        """Whether the pass under way was started by `run`, rather than by the user."""

    @classmethod
    def of(cls, architecture: Architecture) -> "HookSet":
        return cls._by_module.setdefault(id(architecture.module), cls(architecture))

    @property
    def edits(self) -> list[Any]:
        """The active edits, outermost first."""
        edits = (hook.edit for _, hook in self._hooks if hook.edit is not None)
        return list({id(edit): edit for edit in edits}.values())

    @property
    def in_use(self) -> bool:
        return bool(self._hooks)

    @property
    def edited_sites(self) -> list[Site]:
        return [hook.site for _, hook in self._hooks if hook.edit is not None]

    @property
    def in_pass(self) -> bool:
        return self.ours or self._in_module or self._feed is not None

    @property
    def follows_pass(self) -> bool:
        return not in_backward() and not (self.ours and in_owning_thread(self._architecture.module))

    @property
    def stated_prompts(self) -> Sequence[Tokenized]:
        return next((prompts for prompts in reversed(self._stated) if prompts), ())

    @contextmanager
    def attached(
        self, architecture: Architecture, hooks: Sequence[Hook], prompts: Sequence[Tokenized] = ()
    ) -> Iterator[None]:
        """`prompts` are what the user's own calls start with, for as long as the block lasts."""
        with claimed(architecture.module):
            if not self._hooks:
                self._architecture = architecture
            self.measure_outputs(architecture, hooks)
            self._stated.append(prompts)
            try:
                self._reattach([*self._hooks, *((architecture, hook) for hook in hooks)])
                yield
            finally:
                in_owning_thread(architecture.module)  # waits for a thread that is still streaming
                mine = set(hooks)
                self._stated.remove(prompts)
                self._reattach([entry for entry in self._hooks if entry[1] not in mine])

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Detach every hook for the length of the block."""
        with claimed(self._architecture.module):
            active, follower = self._hooks, self._follower
            try:
                self._reattach([])
                yield
            finally:
                if follower is not None:
                    self._follower = follower
                    follower.attach()
                self._reattach(active)

    def measure_outputs(
        self, architecture: Architecture, hooks: Sequence[Hook], arguments: Arguments | None = None
    ) -> None:
        """Run the trials that these hooks' sites need, once. A model that reads no text is tried on `arguments`."""
        if arguments is None and not architecture.reads_tokens:
            return
        outputs, edited = _outputs_of(architecture), [one.site for one in hooks if one.edit is not None]
        if outputs.lacks([one.site for one in hooks], edited):
            with self.suspended():
                outputs.measure(edited, arguments)

    def run(
        self, feed: Feed | Layout | None, args: Sequence[Any], kwargs: dict[str, Any], until: Sequence[Hook] = ()
    ) -> Any:
        """Run one forward pass of our own. With `until`, it stops as soon as all those hooks have been called."""
        if self._architecture.is_decoder:
            raise InterpError(
                "A decoder needs its encoder's output, so it runs only in your own calls. Put `model.watch` or "
                "`model.edit` around `model.module.generate(...)`."
            )
        if self.ours:
            raise InterpError("The model was called from inside one of its own passes (from an edit?).")
        if not self._architecture.follows_calls:
            for architecture, hook in self._hooks:
                self.measure_outputs(architecture, [hook], (args, kwargs))
        # A module named by its path may run several times in a pass, or never, which only a whole pass can show.
        editors = (hook for _, hook in self._hooks if hook.edit is not None)
        by_path = {(one.site, one.edit is None) for one in (*until, *editors) if one.site.path is not None}
        self.ours, self._logit_feed = True, None
        self._feed, self._layout = (feed, None) if isinstance(feed, Feed) else (None, feed)
        self._visits.clear()
        self._awaited = set(until) if by_path <= self._proven else set()
        try:
            self._differentiable = torch.is_grad_enabled()
            output = self._architecture.module(*args, **kwargs)
            self._check_visited(logits=True)
            self._proven |= by_path
            return output
        except _Finished:
            return None
        finally:
            self.ours, self._feed, self._layout, self._awaited = False, None, None, set()

    @contextmanager
    def unembedding_only(self, architecture: Architecture, columns: Int[Tensor, "batch chosen"]) -> Iterator[None]:
        """Within a `run`, compute logits for these columns alone."""

        def narrow(_: Any, args: tuple[Any, ...]) -> Any:
            if self._feed is None or args[0].shape[:2] != self._feed.positions.shape:
                return None
            self._logit_feed = self._feed.narrow(columns)
            return (args[0].take_along_dim(upload(columns, args[0].device)[..., None], dim=1), *args[1:])

        assert architecture.unembed is not None
        with architecture.unembed.register_forward_pre_hook(narrow):
            yield

    def _reattach(self, hooks: list[tuple[Architecture, Hook]]) -> None:
        self._hooks, self._in_module = hooks, False
        self._pass_scope.close()
        self._handles.close()
        if not hooks and self._follower is not None:
            self._follower.remove()
            self._follower, self._feed = None, None
        if hooks and self._follower is None and self._architecture.follows_calls:
            self._follower = CallFollower(self._architecture, self)

        inside = defaultdict(list)
        # `mlp_in` shares its hook with `resid_mid`, but comes after the skip connection has branched off.
        ordered = sorted(hooks, key=lambda entry: (entry[1].site.kind == "mlp_in", entry[1].edit is None))
        for architecture, hook in ordered:
            if hook.attends or hook.site.kind in INSIDE_ATTENTION:
                inside[hook.site.layer].append((architecture, hook))
            else:
                visit = partial(self._on_tensor, _outputs_of(architecture), hook)
                self._handles.enter_context(hook_site(architecture, hook.site, visit))
        if hooks and not self._architecture.follows_calls:
            module = self._architecture.module
            self._handles.enter_context(module.register_forward_pre_hook(self._enter_module))
            self._handles.enter_context(module.register_forward_hook(self._leave_module, always_call=True))
        for layer, entries in inside.items():
            architecture, waiting = entries[0][0], [hook for _, hook in entries]
            assert layer is not None
            kind: Any = InlineAttentionHooks if architecture.layers[layer].attn_inline else AttentionHooks
            kind = BridgedAttentionHooks if architecture.bridged else kind
            self._handles.callback(kind(architecture, layer, waiting, self._feed_of_attention, self._deliver).remove)

    def _on_tensor(self, outputs: ModuleOutputs, hook: Hook, value: Tensor) -> Tensor:
        """Pass a site's tensor to a hook, as `[batch, column, ...]` if it has positions."""
        if not self._acts_now():
            return value
        feed = self._feed_of_logits(value) if hook.site.kind == "logits" else self._feed
        axes = outputs.axes(hook.site, value)
        if feed is not None:
            if axes is None or (tokens := axes.as_tokens(value, *feed.positions.shape)) is None:
                return self._deliver(hook, value, None)
            changed = self._deliver(hook, tokens, feed)
            return value if changed is tokens else axes.restored(changed)
        is_map = value.ndim == 4 and hook.site.path is not None and self._architecture.convolves
        sequence = not self._architecture.reads_tokens and value.ndim >= 3 and not is_map and axes is not None
        return self._deliver(hook, value, (self._layout or Feed.unpadded)(*value.shape[:2]) if sequence else None)

    def _acts_now(self) -> bool:
        """Whether hooks should act. They must not in `backward`, where only layers without hooks are recomputed."""
        if in_backward():
            return False
        require_thread(self._architecture.module)
        return True

    def _feed_of_attention(self, batch: int, columns: int) -> Feed | None:
        if not self._acts_now():
            return None
        feed = self._feed
        if feed is None and not self._architecture.reads_tokens:
            feed = (self._layout or Feed.unpadded)(batch, columns)
        if feed is None:
            raise InterpError("Sites inside attention need a call to the whole model, not to one of its layers.")
        return feed

    def _rows(self, count: int) -> Feed:
        """A feed with one column for each prompt of the pass."""
        feed = self._feed or (self._layout and self._layout(count, 0))
        if feed is None or len(feed.rows) != count:
            return Feed.unpadded(count, 1)
        return replace(Feed.unpadded(count, 1), rows=feed.rows, lengths=[1] * len(feed.all_lengths))

    def _deliver(self, hook: Hook, value: Tensor, feed: Feed | None, one_head: bool = False) -> Tensor:
        self._visits[hook] += 1
        if hook.edit is None and self._visits[hook] > 1 and self.in_pass:
            raise InterpError(
                f"'{hook.site}' runs more than once in a pass, so it has no single value. "
                "Name a module around it that runs once."
            )
        if hook.writes and (self._differentiable or not self.in_pass) and in_checkpoint():
            raise InterpError(
                f"'{hook.site}' lies inside a gradient checkpoint that transformers did not set, which would "
                "recompute it unchanged during `backward`. Turn checkpointing off around it, or name a site outside."
            )
        head = hook.site.head
        if feed is None and head is None:
            value = hook.visit_whole(value, self._rows(len(value) if value.ndim else 1))
        elif head is None or one_head:
            value = hook.visit(value, feed)
        else:
            value = visit_view(lambda heads: heads[:, :, head], lambda part: hook.visit(part, feed))(value)
        if hook in self._awaited:
            self._awaited.remove(hook)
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
        for _, hook in self._hooks:
            hook.start(current)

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
            self._pass_scope.enter_context(not_checkpointed(self._architecture, [one.site for _, one in self._hooks]))

    def _enter_module(self, *_: Any) -> None:
        """A model that takes tensors has no feed to follow, but its passes still begin and end."""
        if self._acts_now() and not self.ours:
            self._begin()
            self._in_module = True

    def _leave_module(self, _: Any, args: Any, output: Any) -> None:
        if in_backward() or not in_owning_thread(self._architecture.module):
            return
        self._in_module = False
        self._pass_scope.close()
        if output is not None:
            self._check_visited(logits=True)

    def _check_visited(self, logits: bool) -> None:
        for _, hook in self._hooks:
            if not self._visits[hook] and (logits or hook.site.kind != "logits"):
                raise InterpError(
                    f"The pass never came through '{hook.site}', so it could be neither read nor edited. "
                    "A container such as a ModuleList is never called, `inputs_embeds` skips 'embed', and "
                    "wrappers or torch.compile can bypass hooks."
                )

    def before_generate(self, beams: int) -> None:
        for _, hook in self._hooks:
            if beams > 1 and hook.keeps_state:
                what = "A watch" if hook.edit is None else type(hook.edit).__name__
                raise InterpError(
                    f"{what} at '{hook.site}' follows each row from step to step, but beam search reorders "
                    "the rows. Generate with num_beams=1."
                )


def _outputs_of(architecture: Architecture) -> ModuleOutputs:
    """The measured outputs of an architecture's modules. A changed model gets a new architecture, and new ones."""
    if architecture.outputs is None:
        architecture.outputs = ModuleOutputs(architecture)
    return architecture.outputs
