"""The sites inside attention for a module that computes it in its own `forward`, as BLOOM, Falcon and GPT-Neo do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from interp.engine.architecture.architecture import Architecture
from interp.engine.hooks.attention import Deliver, FeedOf
from interp.engine.hooks.hook import Hook
from interp.engine.hooks.intercepting import Intercept, Interception
from interp.engine.sites import MAPS, VALUES
from interp.errors import InterpError

SDPA = "scaled_dot_product_attention"
_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


def factors(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """Those of a product of two batches of matrices; None for any other call."""
    if name not in ("matmul", "__matmul__", "bmm", "baddbmm"):
        return None
    pair = (kwargs["batch1"], kwargs["batch2"]) if "batch1" in kwargs else args[-2:]
    return pair if all(isinstance(one, Tensor) and one.ndim > 2 for one in pair) else None


def sdpa_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | kwargs


class InlineAttentionHooks:
    """`AttentionHooks` at the module's first product, its softmax and the product after that, or at its SDPA call."""

    def __init__(
        self, architecture: Architecture, layer: int, hooks: Sequence[Hook], feed: FeedOf, deliver: Deliver
    ) -> None:
        for hook in (hook for hook in hooks if hook.attends):
            raise InterpError(f"{type(hook.edit).__name__} cannot replace attention that a module computes by itself.")
        self._hooks, self._feed, self._deliver, self._heads = hooks, feed, deliver, architecture.heads(layer)
        self.remove = Interception(architecture.part(architecture.layers[layer].attn, layer), self._intercept).remove

    def _intercept(self) -> Intercept:
        products = 0

        def intercept(name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            nonlocal products
            if name == SDPA:
                return self._sdpa(func, sdpa_arguments(args, kwargs))
            if name == "softmax":
                return self._softmax(args[0], lambda scores: func(scores, *args[1:], **kwargs))
            if (pair := factors(name, args, kwargs)) is None:
                return func(*args, **kwargs)
            products += 1
            if products > 1:
                self._vectors(VALUES, pair[1], pair[0].shape[-2])
                return func(*args, **kwargs)
            queries = pair[0].shape[-2]
            pair = self._vectors("rot_q", pair[0], queries), self._vectors("rot_k", pair[1].mT, queries).mT
            if "batch1" in kwargs:
                return func(*args, **kwargs | {"batch1": pair[0], "batch2": pair[1]})
            return func(*args[:-2], *pair, **kwargs)

        return intercept

    def _at(self, *kinds: str) -> list[Hook]:
        return [hook for hook in self._hooks if hook.site.kind in kinds]

    def _vectors(self, kind: str, value: Tensor, queries: int) -> Tensor:
        """The cache keeps the unedited keys, so every pass edits them all."""
        heads = self._heads.queries if kind == "rot_q" else self._heads.keys
        tokens = before = value.reshape(-1, heads, *value.shape[-2:]).transpose(1, 2)
        for hook in self._at(kind):
            if (feed := self._feed(len(tokens), queries)) is None:
                break
            if kind == "rot_q":
                tokens = self._deliver(hook, tokens, feed, False)
            elif hook.writes:
                tokens = self._deliver(hook, tokens, feed.over_keys(tokens.shape[1]), False)
            else:
                first = min(feed.key_positions.shape[1], tokens.shape[1]) - queries
                self._deliver(hook, tokens.narrow(1, first, queries), feed, False)
        return value if tokens is before else tokens.transpose(1, 2).reshape(value.shape)

    def _softmax(self, scores: Tensor, softmax: Callable[[Tensor], Tensor]) -> Tensor:
        """The mask is applied again after each edit, so none can see the future."""
        lowest = torch.finfo(scores.dtype).min
        hidden = scores <= lowest / 2
        return self._map("pattern", softmax(self._map("scores", scores, hidden, lowest)), hidden, 0.0)

    def _map(self, kind: str, value: Tensor, hidden: Tensor, unseen: float) -> Tensor:
        def as_tokens(x: Tensor) -> Tensor:
            return x.reshape(-1, self._heads.queries, *x.shape[-2:]).transpose(1, 2)

        tokens, hidden = as_tokens(value), as_tokens(hidden)
        if not (hooks := self._at(kind)) or (feed := self._feed(*tokens.shape[:2])) is None:
            return value
        feed, tokens = feed.with_keys(feed.over_keys(value.shape[-1]).positions), tokens.masked_fill(hidden, unseen)
        for hook in hooks:
            tokens = self._deliver(hook, tokens, feed, False).masked_fill(hidden, unseen)
        return tokens.transpose(1, 2).reshape(value.shape) if any(hook.writes for hook in hooks) else value

    def _sdpa(self, kernel: Callable[..., Any], given: dict[str, Any]) -> Tensor:
        queries = given["query"].shape[-2]
        for name, kind in (("query", "rot_q"), ("key", "rot_k"), ("value", VALUES)):
            given[name] = self._vectors(kind, given[name], queries)
        if not (maps := self._at(*MAPS)):
            return kernel(**given)
        query, mask, lowest = given["query"], given.get("attn_mask"), torch.finfo(given["query"].dtype).min
        key, value = (
            given[name].repeat_interleave(query.shape[1] // given[name].shape[1], 1) for name in ("key", "value")
        )
        scores = query @ key.mT * (given.get("scale") or query.shape[-1] ** -0.5)
        if given.get("is_causal"):
            mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        if mask is not None:
            scores = (
                scores.masked_fill(~mask, lowest) if mask.dtype == torch.bool else (scores + mask).clamp_min(lowest)
            )
        pattern = self._softmax(scores, lambda scores: scores.softmax(-1))
        if not any(hook.writes for hook in maps):
            return kernel(**given)
        return torch.nn.functional.dropout(pattern, given.get("dropout_p", 0.0)) @ value
