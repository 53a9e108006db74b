"""One edit at one hook point."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from interp.engine import Activations, Add, Edit, Feed, Replace, Site
from interp.engine.hooks.hook import Hook
from interp.engine.hooks.hook_points import visit_view
from interp.engine.sites import MAPS
from interp.errors import InterpError
from interp.interop.transformer_lens.passes import BridgePasses


def put_back(site: Site, value: Tensor, changed: Tensor) -> Tensor:
    """What a hook returns at `hook_resid_mid` reaches only the MLP, so the skip connection's tensor is overwritten."""
    return value.copy_(changed) if site.kind == "resid_mid" else changed


class BridgeEditHook:
    """Applies one edit as a TransformerLens hook function."""

    def __init__(self, site_hook: Hook, passes: BridgePasses | None) -> None:
        self._site_hook, self._passes, self._edit = site_hook, passes, site_hook.edit
        self._last: Feed | None = None
        if passes is None:
            edit = self._edit
            if edit.at is not None or edit.tokens != "all" or edit.keeps_state or site_hook.site.kind in MAPS:
                _needs_prompts(edit)
            site_hook.edit = _EditWithoutPositions(edit)
        else:
            passes.check(self._edit)

    def __call__(self, value: Tensor, hook: Any) -> Tensor:
        site = self._site_hook.site
        if value.ndim != (4 if Site(site.kind).has_head_axis else 3):
            raise InterpError(f"{self._edit!r} needs the batch axis: run without `remove_batch_dim`.")
        tokens = value.transpose(1, 2) if site.kind in MAPS else value.clone() if site.kind == "resid_mid" else value
        feed = self._feed(tokens)
        tokens = tokens.expand(len(feed.positions), *tokens.shape[1:])  # position embeddings may be shared by rows
        if site.head is None:
            changed = self._site_hook.visit(tokens, feed)
        else:
            changed = visit_view(lambda x: x[:, :, site.head], lambda x: self._site_hook.visit(x, feed))(tokens)
        if site.kind in MAPS:
            return self._remasked(changed, tokens, feed).transpose(1, 2)
        return put_back(site, value, changed)

    def _feed(self, tokens: Tensor) -> Feed:
        if self._passes is None:
            return Feed.unpadded(*tokens.shape[:2])
        feed = self._passes.feed
        if feed is None or feed is self._last or feed.positions.shape[1] != tokens.shape[1]:
            raise InterpError(
                f"{self._edit!r} cannot tell which tokens this pass holds. Use all the hooks of `to_hooks` together "
                "and once, and feed the bridge tokens, without `start_at_layer`."
            )
        self._last = feed
        return feed

    def _remasked(self, changed: Tensor, before: Tensor, feed: Feed) -> Tensor:
        """As in the engine, an edit of scores or a pattern cannot unmask a key."""
        assert self._passes is not None
        if self._passes.window and feed.key_positions.shape[1] > self._passes.window:
            raise InterpError(f"As a hook, {self._edit!r} cannot follow a sliding window that has begun to slide.")
        queries, keys = feed.positions[:, :, None, None], feed.key_positions[:, None, None, :]
        return torch.where(((keys >= 0) & (keys <= queries)).to(before.device), changed, before)


@dataclass(frozen=True)
class _EditWithoutPositions:
    """An edit that runs without `prompts`, for as long as it does not ask where it is."""

    edit: Edit

    def __getattr__(self, name: str) -> Any:
        return getattr(self.edit, name)

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        edit = self.edit
        if type(edit) not in (Add, Replace):
            return edit.change(value, site, _NoFeed(edit), chosen)  # type: ignore[arg-type]
        operand = edit.vector if isinstance(edit, Add) else self.value
        if isinstance(operand, Activations) or operand.shape[: max(operand.ndim - value.ndim + 2, 0)].numel() > 1:
            _needs_prompts(edit)
        return edit.change(value, site, feed, chosen)


@dataclass(frozen=True)
class _NoFeed:
    edit: Edit

    def __getattr__(self, name: str) -> NoReturn:
        _needs_prompts(self.edit)


def _needs_prompts(edit: Edit) -> NoReturn:
    raise InterpError(
        f"{edit!r} tells tokens or prompts apart, and a hook cannot see the padding. Say what the bridge will be "
        "fed: to_hooks(bridge, edit, prompts=...)."
    )
