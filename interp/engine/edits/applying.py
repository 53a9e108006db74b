"""Applies edits: attaches one hook for each site, and limits it to the edit's tokens and heads."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import torch
from jaxtyping import Bool
from torch import Tensor

from interp.engine.architecture.site_names import resolve_sites
from interp.engine.edits.edit import Ablate, Add, Apply, Attend, CachedAttend, Edit, Replace
from interp.engine.hooks.calls import Pass
from interp.engine.hooks.compiling import running_eagerly
from interp.engine.hooks.hook import Hook
from interp.engine.prompts.tokenization import Tokenized
from interp.engine.runner import Runner
from interp.engine.runtime.feed import PADDING, Feed, padded
from interp.engine.runtime.transfers import upload
from interp.engine.sites import Site
from interp.errors import InterpError, warn

_BUILT_IN = (Add, Replace, Ablate, Apply)
"""Only `at` and `tokens` make these depend on positions. A subclass may read the feed for itself."""


@runtime_checkable
class EditSource(Protocol):
    """Anything that `model.edit` accepts besides an `Edit`, such as a fitted steering vector."""

    def edits(self, model: Any) -> Iterable[Edit]: ...


class EditHook(Hook):
    """Applies one edit at one site."""

    writes = True

    def __init__(self, site: Site, edit: Edit) -> None:
        super().__init__(site)
        self.edit, self.keeps_state, self.attends = edit, edit.keeps_state, isinstance(edit, Attend)
        self.brings_cache = isinstance(edit, CachedAttend)
        self.unreached: set[int] | None = None
        """In the user's own calls, which may yet go on: the named positions not fed so far."""
        self.saw_generation = self.saw_pass = self.visited = False
        self._may_be_decoding = self._landed = self._missed_cached = False

    def start(self, current: Pass) -> None:
        edit, call, self.saw_pass = self.edit, current.call, True
        # A block for each call makes each its own prompt, which is plainly meant with `at` alone.
        for_replies = edit.tokens == "generated" or type(edit) not in _BUILT_IN
        self._may_be_decoding = call.extends == "this block" or (call.extends is not None and for_replies)
        if (
            edit.at is not None or edit.tokens != "all" or for_replies
        ) and not self.attends:  # see `stand_in` for those
            self.require_positions(current)
        if call.looks_padded and any(
            isinstance(at, int) and at < 0 for at in (edit.at if isinstance(edit.at, list) else [edit.at])
        ):
            raise InterpError(
                f"{edit!r} counts from the end of each prompt, and these rows look padded on the right. Pass their "
                "`attention_mask`; if every token is meant, a mask of ones."
            )

    def visit(self, value: Tensor, feed: Feed | None) -> Tensor:
        self.visited = True
        if self.attends:  # the value is its own work
            return value
        if feed is None:
            return self.visit_whole(value, Feed.unpadded(len(value), 1))
        if self._may_be_decoding and feed.prompts is None:
            self._refuse_if_prompt_matters(value, feed)
        chosen = self._chosen(feed)
        if not chosen.any() and not self.keeps_state:
            return value
        changed = self.edit.change(value, self.site, feed, chosen)
        keep = chosen.view(*chosen.shape, *[1] * (value.ndim - 2))
        if self.edit.heads is not None:
            named = torch.isin(torch.arange(value.shape[2]), torch.tensor(self.edit.heads))
            keep = keep & named.view(-1, *[1] * (value.ndim - 3))
        return changed.contiguous() if keep.all() else torch.where(upload(keep, value.device), changed, value)

    def visit_whole(self, value: Tensor, rows: Feed) -> Tensor:
        self.visited = True
        if self.edit.at is not None or self.edit.tokens != "all" or self.edit.heads is not None:
            raise InterpError(
                f"{self.edit!r} names tokens or heads, but '{self.site}' gave a tensor of shape "
                f"{list(value.shape)} whose positions are unknown: it has no position axis after that of the "
                "prompts, or it ran outside the model's forward pass."
            )
        if not self.edit.allows_padding:  # a function expects the module's own shape
            return self.edit.change(value, self.site, rows, rows.real)
        return self.edit.change(value[:, None], self.site, rows, rows.real)[:, 0].contiguous()

    def _refuse_if_prompt_matters(self, value: Tensor, feed: Feed) -> None:
        """The last token of this call's prompt may really be a generated one. Is the edit the same either way?"""
        shorter = replace(feed, prompt_lengths=feed.prompt_lengths - 1)
        chosen = self._chosen(feed)
        same = torch.equal(chosen, self._chosen(shorter))
        if same and not self.keeps_state and type(self.edit) not in _BUILT_IN and chosen.any():
            with torch.no_grad():
                same = torch.equal(*(self.edit.change(value, self.site, one, chosen) for one in (feed, shorter)))
        if not same:
            raise InterpError(
                f"{self.edit!r} depends on where the prompt ends, and this call is an earlier one with one more token, "
                "as in a decoding loop. Say what the prompt is, with `model.edit(..., prompt=prompt)`. If each call is "
                "a prompt of its own, give each a block with that as its `prompt`."
            )
        self._may_be_decoding = False

    def _chosen(self, feed: Feed) -> Bool[Tensor, "batch column"]:
        chosen = feed.real
        if self.edit.at is not None:
            named = padded(feed.locate(self.edit.at))
            chosen = chosen & (feed.positions[:, :, None] == named[:, None, :]).any(-1)
            allowed = (named >= feed.prompt_lengths[:, None]) == (self.edit.tokens == "generated")
            if self.edit.tokens != "all" and not (allowed & (named != PADDING)).any(1).all():
                raise InterpError(
                    f"{self.edit!r} can never act: `at` names no {self.edit.tokens} token. Negative positions and "
                    "spans lie in the prompt; for every new token, give tokens='generated' without `at`."
                )
            if feed.max_new_tokens is None:
                missing = set(named[named > feed.key_positions.amax(1, keepdim=True)].tolist())
                self.unreached = missing if self.unreached is None else self.unreached & missing
                self.saw_generation |= bool(feed.generated.any())
                self._landed |= bool(chosen.any())
                self._missed_cached |= bool(((named != PADDING) & (named < feed.positions[:, :1])).any())
        if self.edit.tokens != "all":
            chosen = chosen & (feed.generated == (self.edit.tokens == "generated"))
        return chosen

    def finish(self) -> None:
        if self.saw_pass and not self.visited and self.site.kind == "logits":
            raise InterpError(f"{self.edit!r} had no effect: call the model itself, not its `forward` or its base.")
        if self._missed_cached and not self._landed and self.site.kind != "logits":
            raise InterpError(
                f"{self.edit!r} had no effect: its position was in the cache already. Tokens fed to a cache count as "
                "generated, unless `model.edit(..., prompt=prompt)` says where the prompt ends. Give that, or fill "
                "the cache inside the block."
            )
        if self.unreached:
            message = (
                f"{self.edit!r} had no effect at position {min(self.unreached)}: it is out of range for a row "
                "of your call. Positions count each row's real tokens from 0, never padding."
            )
            if not self.saw_generation:
                raise InterpError(message)
            warn(message)  # generation may rightly have ended first


class EditBlock:
    """The `with` block of `Model.edit`. Its edits are checked against the model when it is made."""

    def __init__(self, model: Runner, edits: Iterable[Any], prompts: Sequence[Tokenized] = ()) -> None:
        self._model, self._prompts, self._open = model, prompts, ExitStack()
        self._unused = False
        self._placed = edit_hooks(model, edits)
        self._editors: list[EditHook] = []
        self._unused = True

    def __enter__(self) -> None:
        if self._editors:
            raise InterpError("This block is open already. Call `model.edit` again to apply its edits twice.")
        self._unused = False
        fresh = [EditHook(placed.site, placed.edit) for placed in self._placed]
        self._open.enter_context(self._model.hook_set.attached(self._model.architecture, fresh, self._prompts))
        self._open.enter_context(running_eagerly())
        self._editors = fresh

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        finished, self._editors = self._editors, []
        self._open.close()
        for editor in finished if raised is None else ():
            editor.finish()

    def __del__(self) -> None:
        if self._unused:
            warn("`model.edit(...)` had no effect, because it acts only as `with model.edit(...):`.")


def edit_hooks(model: Runner, edits: Iterable[Any]) -> list[EditHook]:
    """A hook for each site of each edit, in order, checked against the model."""
    placed = []
    for edit in flatten_edits(model, edits):
        for site in resolve_sites(model.architecture, edit.site):
            if edit.heads is not None and site.head is not None:
                raise InterpError(f"{edit!r} names heads twice: in the site and in `heads`.")
            if isinstance(edit, Attend) and (site.kind != "z" or site.head is not None):
                raise InterpError(f"{edit!r} needs a whole layer's attention, such as 'z.5' or 'z.*'.")
            for head in edit.heads or ():
                model.architecture.check_head(site, head)
            placed.append(EditHook(site, edit))
    return placed


def flatten_edits(model: Runner, edits: Iterable[Any]) -> Iterator[Edit]:
    for edit in edits:
        if isinstance(edit, Edit):
            yield edit
        elif isinstance(edit, EditSource) and callable(edit.edits):
            yield from flatten_edits(model, edit.edits(model))
        elif isinstance(edit, list | tuple):
            yield from flatten_edits(model, edit)
        else:
            raise InterpError(
                f"A {type(edit).__name__} is not an edit. Use Add, Replace or Ablate, or give a function its "
                "site with Apply(site, function). To keep a circuit and ablate the rest, use Circuit."
            )
