"""The sites inside attention on a TransformerLens bridge, which computes attention itself and has hook points."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from interp.engine.architecture.architecture import Architecture
from interp.engine.hooks.attention import AttentionCall, Deliver, FeedOf, stand_in
from interp.engine.hooks.hook import Hook
from interp.engine.sites import MAPS
from interp.errors import InterpError


class BridgedAttentionHooks:
    """`AttentionHooks` for an attention module that TransformerLens has bridged."""

    def __init__(
        self, architecture: Architecture, layer: int, hooks: Sequence[Hook], feed: FeedOf, deliver: Deliver
    ) -> None:
        self._architecture, self._hooks, self._feed, self._deliver = architecture, hooks, feed, deliver
        bridge: Any = architecture.part(architecture.layers[layer].attn, layer)
        self._bridge, self._layer, self._rotates = bridge, layer, architecture.layers[layer].rotary is not None
        self._window = architecture.window(layer)
        self._seen: dict[str, Any] = {}
        points = {
            "rot_q": bridge.hook_rot_q if self._rotates else bridge.q,
            "rot_k": bridge.hook_rot_k if self._rotates else bridge.k,
        }
        visits: dict[Any, Callable[[Tensor], Tensor]] = {p: partial(self._vectors, kind) for kind, p in points.items()}
        visits |= {bridge.hook_attn_scores: self._scores, bridge.hook_pattern: self._pattern}
        self._handles = [
            point.register_forward_hook(lambda _, args, output, visit=visit: visit(output))
            for point, visit in visits.items()
        ]
        if self._at("z"):
            vars(bridge)["_update_kv_cache"] = self._note_keys
            self._handles.append(bridge.o.register_forward_pre_hook(self._stand_in))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        vars(self._bridge).pop("_update_kv_cache", None)

    def _at(self, *kinds: str) -> list[Hook]:
        return [hook for hook in self._hooks if hook.site.kind in kinds]

    def _vectors(self, kind: str, value: Tensor) -> Tensor:
        """Keys pass here before the cache, so each is edited once."""
        tokens = (
            value.transpose(1, 2) if self._rotates else self._architecture.split_heads(kind[-1], self._layer, value)
        )
        for hook in self._at(kind):
            if (feed := self._feed(*tokens.shape[:2])) is not None:
                tokens = self._deliver(hook, tokens, feed, False)
        if self._at("z"):
            self._seen[kind] = tokens.transpose(1, 2)
        return tokens.transpose(1, 2) if self._rotates else tokens.flatten(2)

    def _scores(self, scores: Tensor) -> Tensor:
        lowest = torch.finfo(scores.dtype).min
        self._seen["hidden"] = (scores <= lowest / 2).transpose(1, 2)
        return self._map("scores", scores, lowest)

    def _pattern(self, pattern: Tensor) -> Tensor:
        pattern = self._map("pattern", pattern, 0.0)
        if not self._at("z"):
            self._seen.clear()
        return pattern

    def _map(self, kind: str, value: Tensor, unseen: float) -> Tensor:
        if not (hooks := self._at(kind)) or self._at("z") or "hidden" not in self._seen:
            return value
        if (feed := self._feed(value.shape[0], value.shape[2])) is None:
            return value
        feed, hidden = feed.with_keys(feed.over_keys(value.shape[3]).positions), self._seen["hidden"]
        tokens = value.transpose(1, 2).masked_fill(hidden, unseen)
        for hook in hooks:
            tokens = self._deliver(hook, tokens, feed, False).masked_fill(hidden, unseen)
        return tokens.transpose(1, 2) if any(hook.writes for hook in hooks) else value

    def _note_keys(self, *args: Any, **kwargs: Any) -> Any:
        self._seen["keys"] = type(self._bridge)._update_kv_cache(self._bridge, *args, **kwargs)
        return self._seen["keys"]

    def _stand_in(self, _: Any, args: tuple[Any, ...]) -> Any:
        """The bridge has computed dense attention by now, which is thrown away."""
        seen, self._seen, own = self._seen, {}, self._bridge.original_component
        if not seen.keys() >= {"rot_q", "keys", "hidden"}:
            raise InterpError("This bridge does not show its queries and keys, so its attention cannot be replaced.")
        query, (key, value), mask = seen["rot_q"], seen["keys"], ~seen["hidden"][:, None, :, 0]
        if (feed := self._feed(query.shape[0], query.shape[2])) is None:
            return args
        feed = feed.with_keys(feed.over_keys(key.shape[2]).positions)
        call = AttentionCall(
            query,
            key,
            mask,
            getattr(own, "scaling", query.shape[-1] ** -0.5),
            key.shape[2] - query.shape[2],
            self._window,
            eager=True,
            causal=self._architecture.causal,
            cap=getattr(own, "attn_logit_softcapping", None),
            sinks=getattr(own, "sinks", None),
        )
        return (stand_in(self._at("z") + self._at(*MAPS), call, value, feed, self._deliver).flatten(2), *args[1:])
