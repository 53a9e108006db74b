"""Follows the user's own `forward` and `generate` calls, to tell which tokens each pass is fed."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from interp.engine.anatomy import Anatomy
from interp.engine.feed import Batch, Feed
from interp.errors import InterpError, warn

_COUNT_FROM_THE_MASK = ("opt", "roberta")


@dataclass(eq=False)
class Call(Batch):
    """One batch of sequences: a first pass, and the passes that continue it."""

    prompt_lengths: Int[Tensor, "batch"]
    stop_ids: list[int] = field(default_factory=list)
    """After one of these, `generate` feeds a row nothing but padding."""
    fed: int = 0


@dataclass(frozen=True)
class Pass:
    call: Call
    feed: Feed
    token_ids: Int[Tensor, "batch column"] | None
    cached: int
    """How many columns came before this pass, in the cache."""


@dataclass
class _Generating:
    prompt_columns: int | None
    stop_ids: list[int]
    uncached: Call | None = None


class CallFollower:
    """Hooks the model until `remove`, and reports each pass's start and end."""

    def __init__(
        self,
        anatomy: Anatomy,
        is_ours: Callable[[], bool],
        on_generate: Callable[[int], None],
        on_start: Callable[[Pass], None],
        on_end: Callable[[bool], None],
    ) -> None:
        self._anatomy = anatomy
        self._is_ours, self._on_generate, self._on_start, self._on_end = (
            is_ours,
            on_generate,
            on_start,
            on_end,
        )
        self._by_cache: WeakKeyDictionary[Any, Call] = WeakKeyDictionary()
        self._generating: _Generating | None = None
        self._parameters = parameter_names(anatomy.trunk)
        self.latest: Pass | None = None
        self.logits_to_keep: Any = 0
        self._handles = [
            anatomy.module.register_forward_pre_hook(self._note_logits, with_kwargs=True),
            anatomy.trunk.register_forward_pre_hook(self._start, with_kwargs=True),
            anatomy.trunk.register_forward_hook(self._end, always_call=True),
        ]
        self._own_generate = vars(anatomy.module).get("generate")
        if hasattr(anatomy.module, "generate"):
            vars(anatomy.module)["generate"] = self._following(anatomy.module.generate)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        vars(self._anatomy.module).pop("generate", None)
        if self._own_generate is not None:
            vars(self._anatomy.module)["generate"] = self._own_generate

    def _following(self, generate: Any) -> Callable[..., Any]:
        """Without a cache, only `generate`'s arguments tell where the prompt ends."""

        @functools.wraps(generate)
        def followed(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs
            configs = (
                given.get("generation_config"),
                getattr(self._anatomy.module, "generation_config", None),
            )

            def setting(name: str) -> Any:
                values = (getattr(config, name, None) for config in configs)
                return given.get(name, next((value for value in values if value is not None), None))

            self._on_generate(setting("num_beams") or 1)
            prompts = [given.get(name) for name in ("inputs_embeds", "inputs", "input_ids")]
            columns = next((prompt.shape[1] for prompt in prompts if prompt is not None), None)
            if self._anatomy.reads_tokens:  # what MusicGen is given is the text that it is conditioned on
                self._generating = _Generating(columns, as_id_list(setting("eos_token_id")))
            try:
                return generate(*args, **kwargs)
            finally:
                self._generating = None

        return followed

    def _note_logits(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.logits_to_keep = kwargs.get("logits_to_keep", 0)

    def _start(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_ours():
            return
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        ids = given.get("input_ids")
        if self._anatomy.reads_codes and ids is not None:  # each sequence is one row for each codebook
            given["inputs_embeds"] = ids.reshape(-1, self._anatomy.config.num_codebooks, ids.shape[-1])[:, 0]
            ids = None
        if (tokens := given.get("inputs_embeds") if ids is None else ids) is None:
            return  # the model will say what is missing
        if tokens.ndim < 2:
            raise InterpError(f"Call the model with ids of shape [batch, position], not {list(tokens.shape)}.")
        batch, columns = tokens.shape[:2]
        cache = given.get("past_key_values")
        cached = int(cache.get_seq_length()) if cache is not None else 0
        real = _real_tokens(given.get("attention_mask"), batch, cached + columns)
        self._warn_of_shifted_positions(real, given.get("position_ids"))

        call = self._continued(cache, cached, batch) or self._new_call(real, cached)
        call.fed = cached + columns
        if self._generating is not None and given.get("use_cache") is False:
            self._generating.uncached = call
        self.latest = Pass(call, Feed.from_mask(real, columns, call.prompt_lengths, batch=call), ids, cached)
        self._on_start(self.latest)

    def _end(self, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if self._is_ours():
            return
        if output is not None and self.latest is not None:  # the output is None when the pass raised
            for part in output.values() if isinstance(output, Mapping) else output:
                if hasattr(part, "get_seq_length"):
                    self._by_cache[part] = self.latest.call
        self._on_end(output is not None)

    def _continued(self, cache: Any, cached: int, batch: int) -> Call | None:
        if not cached:
            return self._generating.uncached if self._generating is not None and cache is None else None
        call = self._by_cache.get(cache)
        if call is None or len(call.prompt_lengths) != batch:
            return None
        # Inside `generate` a cropped cache means rejected draft tokens; outside it, a new continuation.
        return call if self._generating is not None or call.fed == cached else None

    def _new_call(self, real: Bool[Tensor, "batch key"], cached: int) -> Call:
        if self._generating is None or self._generating.prompt_columns is None:
            return Call(real[:, : cached or None].sum(1))
        columns = self._generating.prompt_columns
        still_to_come = max(columns - real.shape[1], 0)  # a prompt may be fed in chunks
        return Call(real[:, :columns].sum(1) + still_to_come, self._generating.stop_ids)

    def _warn_of_shifted_positions(self, real: Bool[Tensor, "batch key"], position_ids: Any) -> None:
        family = self._anatomy.known_family
        if family is None or not family.pos_embed or family.name in _COUNT_FROM_THE_MASK:
            return
        if position_ids is None and not real[:, 0].all():
            warn(
                "This call is padded on the left without `position_ids`, so the model gives the shorter prompts "
                "the wrong position embeddings. Pass position_ids=(mask.cumsum(1) - 1).clamp(min=0), or pad right."
            )


def parameter_names(module: nn.Module) -> list[str]:
    """Of its class's `forward`. nnsight puts one on the instance that takes `*args`."""
    return list(inspect.signature(type(module).forward).parameters)[1:]


def as_id_list(ids: Any) -> list[int]:
    """A token id, several, or none, as configurations write them."""
    try:
        return [] if ids is None else torch.as_tensor(ids).reshape(-1).tolist()
    except (TypeError, ValueError):
        raise InterpError(f"Stop tokens are given as ids, not {ids!r}: `model.tokenizer.encode` finds them.") from None


def _real_tokens(mask: Any, batch: int, total: int) -> Bool[Tensor, "batch key"]:
    if isinstance(mask, Mapping):
        mask = mask.get("full_attention", next(iter(mask.values())))
    if mask is None:
        return torch.ones(batch, total, dtype=torch.bool)
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 4) or mask.shape[-1] < total:
        raise InterpError(
            f"Positions cannot be read from this attention mask: it must be a tensor that covers all {total} "
            "tokens, the cached ones included."
        )
    if mask.ndim == 4:  # padding is what no query may look at
        mask = (mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min).any(2).any(1)
    return mask[:, :total].bool().expand(batch, total).cpu()
