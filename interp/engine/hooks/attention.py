"""The sites inside attention: rotated queries and keys, scores and the pattern.

The model's own kernel still computes the output unless scores or pattern are being changed. Reading them
costs only the rows and heads asked for, and leaves every output bit-identical.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.engine.architecture.architecture import Architecture
from interp.engine.hooks.attention_override import override_attention
from interp.engine.hooks.hook import Hook
from interp.engine.hooks.kv_cache import CacheTakeover, KVCache
from interp.engine.runtime.feed import PADDING, Feed
from interp.engine.runtime.softmax import capped, with_sink
from interp.engine.runtime.transfers import upload
from interp.engine.sites import MAPS, VALUES
from interp.errors import InterpError

Deliver = Callable[[Hook, Tensor, Feed, bool], Tensor]
"""Shows a hook a tensor; the flag says that its head has been picked already."""
FeedOf = Callable[[int, int], Feed | None]
"""The feed of the pass under way, given its rows and columns; None if the hooks are not to see this pass."""


@dataclass(frozen=True)
class AttentionCall:
    """The arguments of one attention call, from which any rows of the scores can be computed."""

    query: Float[Tensor, "batch head query d_head"]
    key: Float[Tensor, "batch kv_head key d_head"]
    mask: Tensor | None
    scale: float
    first_key: int
    """The key column of the first query."""
    window: int | None
    eager: bool
    """Fused kernels form their scores in float32; the eager one rounds them to the model's precision."""
    causal: bool = True
    cap: float | None = None
    sinks: Float[Tensor, "head"] | None = None

    def bias(self, rows: Int[Tensor, "batch row"] | None, keys: int | None = None) -> Float[Tensor, "batch row 1 key"]:
        """What the mask adds to these query rows: 0 where they may look, and -inf where not."""
        batch, _, queries, _ = self.query.shape
        keys, device = keys or self.key.shape[2], self.key.device
        rows = upload(torch.arange(queries)[None] if rows is None else rows, device)
        if self.mask is not None and self.mask.ndim == 4:
            if self.mask.shape[1] != 1:
                raise InterpError("Scores and patterns cannot be read under a mask that differs by head.")
            mask = self.mask[:, 0, :, :keys].expand(batch, queries, keys)
            mask = mask[torch.arange(batch, device=device)[:, None], rows]
        else:  # the kernel knows by itself whether it is causal, and is told of padding at most
            behind = rows[..., None] + self.first_key - torch.arange(keys, device=device)
            mask = ((behind >= 0) & (behind < (self.window or keys))) | (not self.causal)
            if self.mask is not None:
                mask = mask & self.mask[:, None, -keys:].bool()
        if mask.dtype == torch.bool:
            return torch.where(mask, 0.0, -torch.inf)[:, :, None]
        return mask.masked_fill(mask <= torch.finfo(mask.dtype).min, -torch.inf)[:, :, None]

    def scores(
        self, rows: Int[Tensor, "batch row"] | None = None, head: int | None = None
    ) -> Float[Tensor, "batch row head key"]:
        """Unmasked scores as the model's kernel forms them, returned in at least float32."""
        query, key = self.query, self.key
        if head is not None:
            group = query.shape[1] // key.shape[1]
            query, key = query[:, head, None], key[:, head // group, None]
        if rows is not None:
            query = query.take_along_dim(upload(rows, query.device)[:, None, :, None], dim=2)
        exact = torch.promote_types(query.dtype, torch.float32)
        dtype = query.dtype if self.eager else exact
        grouped = query.to(dtype).unflatten(1, (key.shape[1], -1))
        scores = grouped @ key.to(dtype)[:, :, None].mT * self.scale
        return capped(scores, self.cap).flatten(1, 2).transpose(1, 2).to(exact)

    def pattern(self, scores: Float[Tensor, "batch row head key"], head: int | None = None) -> Tensor:
        return with_sink(scores, self.sinks if self.sinks is None or head is None else self.sinks[head])


class AttentionHooks:
    """Calls the hooks at one layer's `rot_q`, `rot_k`, `scores` and `pattern` until `remove` is called."""

    def __init__(
        self,
        architecture: Architecture,
        layer: int,
        hooks: Sequence[Hook],
        feed: FeedOf,
        deliver: Deliver,
    ) -> None:
        self._hooks, self._feed, self._deliver, self._causal = hooks, feed, deliver, architecture.causal
        self._override = override_attention(architecture, layer, self.attend)
        self._takeover: CacheTakeover | None = None
        if (standing_in := self._at("z")) and standing_in[0].brings_cache:
            attention = architecture.part(architecture.layers[layer].attn, layer)
            self._takeover = CacheTakeover(attention, standing_in[0].edit.new_cache, defers=not self._at("rot_k"))

    def remove(self) -> None:
        self._override.remove()
        if self._takeover is not None:
            self._takeover.remove()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
        if (feed := self._feed(query.shape[0], query.shape[2])) is None:
            return self._override.kernel(self._override.implementation, query, key, value, mask, **options)
        pending = None if self._takeover is None else self._takeover.pending(key, value)
        count = key.shape[2] + (0 if pending is None else pending.cache.length)
        keys, first_key = feed.over_keys(count), min(feed.key_positions.shape[1], count) - query.shape[2]
        for hook in self._at("rot_q"):
            query = self._deliver(hook, query.transpose(1, 2), feed, False).transpose(1, 2)
        for hook in self._at("rot_k"):
            if hook.writes:  # the cache keeps the unedited keys, so every pass edits them all
                key = self._deliver(hook, key.transpose(1, 2), keys, False).transpose(1, 2)
            else:
                self._deliver(hook, key.narrow(2, first_key, query.shape[2]).transpose(1, 2), feed, False)
        for hook in self._at(VALUES):
            self._deliver(hook, value.transpose(1, 2), keys, False)

        scale = options.get("scaling") or query.shape[-1] ** -0.5
        feed = feed.with_keys(keys.positions)
        if maps := self._at("z", *MAPS):
            _refuse_unmodelled(mask, options)
            eager = self._override.implementation == "eager"
            window, cap, sinks = (options.get(name) for name in ("sliding_window", "softcap", "s_aux"))
            call = AttentionCall(query, key, mask, scale, first_key, window, eager, self._causal, cap, sinks)
            if self._at("z"):
                cache = None if pending is None else pending.cache
                z = stand_in(self._at("z") + self._at(*MAPS), call, value, feed, self._deliver, cache)
                if pending is not None and self._takeover is not None:
                    self._takeover.show(pending.layer, pending.cache)
                return z, None
            if any(hook.writes for hook in maps):
                return self._explicit(call, value, feed, options.get("dropout", 0.0))
            for hook in maps:
                self._read(hook, call, feed)
        return self._override.kernel(self._override.implementation, query, key, value, mask, **options)

    def _at(self, *kinds: str) -> list[Hook]:
        return [hook for hook in self._hooks if hook.site.kind in kinds]

    def _read(self, hook: Hook, call: AttentionCall, feed: Feed) -> None:
        rows, head = hook.columns(feed), hook.site.head
        values = _masked(call.scores(rows, head), call.bias(rows))
        if hook.site.kind == "pattern":
            values = call.pattern(values, head)
        values = values if head is None else values[:, :, 0]
        self._deliver(hook, values, feed if rows is None else feed.narrow(rows), True)

    def _explicit(self, call: AttentionCall, value: Tensor, feed: Feed, dropout: float) -> tuple[Tensor, Tensor]:
        """Attention written out. The mask is applied again after each edit, so none can see the future."""
        bias = call.bias(None)
        hidden = bias.isinf()
        scores = _masked(call.scores(), bias)
        for hook in self._at("scores"):
            scores = self._deliver(hook, scores, feed, False)
            scores = scores.masked_fill(hidden, torch.finfo(scores.dtype).min)
        pattern = call.pattern(scores)
        for hook in self._at("pattern"):
            pattern = self._deliver(hook, pattern, feed, False).masked_fill(hidden, 0.0)
        pattern = nn.functional.dropout(pattern.transpose(1, 2).to(value.dtype), dropout)
        mixed = pattern.unflatten(1, (value.shape[1], -1)) @ value[:, :, None]
        return mixed.flatten(1, 2).transpose(1, 2).contiguous(), pattern


def stand_in(
    hooks: Sequence[Hook],
    call: AttentionCall,
    value: Tensor,
    feed: Feed,
    deliver: Deliver,
    cache: KVCache | None = None,
) -> Tensor:
    """Compute `z` with the first hook's `Attend` edit. Any other hook on this layer's attention is refused.

    With a `cache`, the keys and values are only the new ones, which the edit appends to it.
    """
    hook, *rivals = hooks
    edit = hook.edit
    what = f"{type(edit).__name__} at '{hook.site}'"
    if rivals:
        raise InterpError(f"{what} replaces this layer's attention, so '{rivals[0].site}' cannot be used with it.")
    window = call.window if call.window is not None and call.window <= feed.positions.max() else None
    for name, part in (("a sliding window", window), ("a soft-cap", call.cap), ("sinks", call.sinks)):
        if part is not None:
            raise InterpError(f"{what} cannot replace attention that has {name}.")
    if not call.causal:
        raise InterpError(f"{what} is causal, and this model's attention is not.")
    # In a step, a mask that the model made from the user's padding is not read, which would wait for the device.
    is_plain_step = call.query.shape[2] == 1 and getattr(feed.batch, "masks_only_padding", False)
    masked = feed.prompts is None and call.mask is not None and not is_plain_step and not _is_plainly_causal(call, feed)
    if masked or getattr(feed.batch, "positions_unknown", None):
        raise InterpError(
            f"{what} attends causally to every real token, so it would ignore this call's own attention mask "
            "or its packed sequences."
        )
    arguments = call.query, call.key, value, call.scale, hook.site, feed
    return deliver(hook, edit.attend(*arguments) if cache is None else edit.append(cache, *arguments), feed, False)


def _is_plainly_causal(call: AttentionCall, feed: Feed) -> bool:
    bias = call.bias(None, feed.key_positions.shape[1])[:, :, 0]
    keys, queries = feed.key_positions[:, None].to(bias.device), feed.positions[..., None].to(bias.device)
    hidden = (keys > queries) | (keys == PADDING)
    return bool((torch.where(hidden, bias.isinf(), bias == 0) | (queries == PADDING)).all())


def _masked(scores: Tensor, bias: Tensor) -> Tensor:
    """Hidden keys get the lowest finite number, as in transformers, so a row of padding is not NaN."""
    return (scores + bias).clamp_min(torch.finfo(scores.dtype).min)


def _refuse_unmodelled(mask: Any, options: dict[str, Any]) -> None:
    if mask is not None and not isinstance(mask, Tensor):
        raise InterpError("Scores and patterns cannot be read under flex attention: use 'sdpa' or 'eager'.")
    if options.get("position_bias") is not None:
        raise InterpError("This model's attention uses a position bias, which interp's scores do not include.")
