"""Follows the user's own `forward` and `generate` calls, to tell which tokens each pass is fed."""

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from interp.engine.architecture.architecture import Architecture
from interp.engine.architecture.wrappers import unwrapped
from interp.engine.hooks.call_arguments import (
    as_id_list,
    cached_length,
    find_cache,
    packs_sequences,
    parameter_names,
    real_tokens,
)
from interp.engine.hooks.hook_points import first_tensor
from interp.engine.hooks.prompt_ends import RecentCalls, Remembered, looks_padded, real_rows, stated_lengths
from interp.engine.prompts.tokenization import Tokenized
from interp.engine.runtime.feed import BatchKey, Feed
from interp.engine.runtime.threads import borrowed, in_owning_thread, require_thread
from interp.errors import InterpError


@dataclass(eq=False)
class Call(BatchKey):
    """One batch of sequences: a first pass, and the passes that continue it."""

    prompt_lengths: Int[Tensor, "batch"]
    real: Bool[Tensor, "batch key"]
    """Which of the tokens fed so far are not padding."""
    stop_ids: list[int] = field(default_factory=list)
    """After one of these, `generate` feeds a row nothing but padding."""
    extends: Literal["this block", "an earlier block"] | None = None
    """Where the call was made whose tokens, with one more that the model may have generated, are this one's prompt."""
    looks_padded: bool = False
    """Whether it has no mask, though its rows seem to be padded on the right."""
    positions_unknown: str | None = None
    """Why its columns cannot be counted as positions, if they cannot."""
    masks_only_padding: bool = False
    """Whether its latest pass was given no mask, or one that can only mark padding."""


@dataclass(frozen=True)
class Pass:
    """One forward pass of the user's own."""

    call: Call
    feed: Feed
    cached: int
    """How many columns came before this pass, in the cache."""


class CallHost(Protocol):
    """The object that a `CallFollower` reports passes to."""

    recent_calls: RecentCalls

    @property
    def follows_pass(self) -> bool:
        """Whether the pass under way is one of the user's that the hooks should act on."""

    @property
    def stated_prompts(self) -> Sequence[Tokenized]:
        """The prompts that the user says their calls start with."""

    def before_generate(self, beams: int) -> None: ...

    def start_pass(self, current: Pass) -> None: ...

    def end_pass(self, succeeded: bool) -> None: ...


@dataclass
class _Generating:
    """A call of `generate`. It may also run other sequences than its prompts, as guidance and token healing do."""

    ids: Int[Tensor, "batch column"] | None
    columns: int | None
    """The width of its prompts, with whatever a cache held already."""
    stop_ids: list[int]
    is_stock: bool
    """Whether it is transformers' own loop, which gives every new token a 1 in the mask."""
    main: Call | None = None
    calls: set[Call] = field(default_factory=set)

    def prompt_lengths(self, real: Bool[Tensor, "batch key"]) -> Int[Tensor, "batch"]:
        """A prompt may be fed in chunks. Those still to come are taken to hold no padding, until they are seen."""
        return real[:, : self.columns].sum(1) + max((self.columns or 0) - real.shape[1], 0)

    def decodes(self, call: Call | None, cached: int) -> bool:
        """Whether a pass on this cache feeds nothing but generated tokens."""
        return self.is_stock and call is not None and call is self.main and cached >= (self.columns or cached + 1)

    def is_main(self, ids: Tensor | None, cached: int, total: int) -> bool:
        """Whether a pass that continues no known cache is over its prompts."""
        if self.columns is None or (self.main is not None and total < self.columns):
            return False
        if ids is None or self.ids is None or cached or self.ids.shape[1] != self.columns:
            return True
        shared, copies = min(total, self.columns), len(ids) // len(self.ids)
        return torch.equal(ids[:, :shared].cpu(), self.ids[:, :shared].repeat_interleave(copies, dim=0).cpu())


class CallFollower:
    """Hooks the model until `remove`, and reports each pass's start and end."""

    def __init__(self, architecture: Architecture, host: CallHost) -> None:
        self._architecture, self._host, self._thread = architecture, host, threading.get_ident()
        self._by_cache: WeakKeyDictionary[Any, Call] = WeakKeyDictionary()
        self._latest_state: tuple[Any, Call] | None = None
        """A cache that is a list cannot be a weak key."""
        self._generating: _Generating | None = None
        self._recent, self._block = host.recent_calls, object()
        self._awaiting_logits: Remembered | None = None
        self._parameters = parameter_names(architecture.trunk)
        self._generator = unwrapped(architecture.given) if architecture.is_decoder else architecture.module
        self.latest: Pass | None = None
        self.logits_to_keep: Any = 0
        self.attach()

    def attach(self) -> None:
        """After `remove`, this goes on with the calls and caches that were being followed."""
        architecture = self._architecture
        self._handles = [
            architecture.module.register_forward_pre_hook(self._note_logits_kept, with_kwargs=True),
            architecture.trunk.register_forward_pre_hook(self._start, with_kwargs=True),
            architecture.trunk.register_forward_hook(self._end, always_call=True),
            architecture.module.register_forward_hook(self._note_prediction, always_call=True),
        ]
        self._own_generate = vars(self._generator).get("generate")
        if hasattr(self._generator, "generate"):
            vars(self._generator)["generate"] = self._following(self._generator.generate)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        vars(self._generator).pop("generate", None)
        if self._own_generate is not None:
            vars(self._generator)["generate"] = self._own_generate

    def _following(self, generate: Any) -> Callable[..., Any]:
        """Without a cache, only `generate`'s arguments tell where the prompt ends."""
        module = self._architecture.module

        @functools.wraps(generate)
        def followed(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs
            configs = (given.get("generation_config"), getattr(self._generator, "generation_config", None))

            def setting(name: str) -> Any:
                values = (getattr(config, name, None) for config in configs)
                return given.get(name, next((value for value in values if value is not None), None))

            with borrowed(module) if given.get("streamer") is not None else nullcontext():
                require_thread(module)
                if not self._handles and threading.get_ident() != self._thread:
                    raise InterpError("The `with` block ended before this thread began to generate. Stream inside it.")
                if given.get("cache_implementation") == "paged":
                    raise InterpError(
                        "Continuous batching packs its sequences in a thread of its own. Use another cache."
                    )
                self._host.before_generate(setting("num_beams") or 1)
                # What MusicGen is given is the text that it is conditioned on. A model may draft for itself.
                if not self._architecture.reads_tokens or self._generating is not None:
                    return generate(*args, **kwargs)
                ids = next((given[name] for name in ("inputs", "input_ids") if given.get(name) is not None), None)
                widths = (given.get("attention_mask"), given.get("inputs_embeds"), ids)
                columns = next((one.shape[1] for one in widths if one is not None and one.ndim in (2, 3)), None)
                stop_ids, is_stock = as_id_list(setting("eos_token_id")), _generates_as_usual(self._generator, given)
                if self._architecture.is_decoder:  # its prompt is its start token, after any that it was given
                    ids, columns = None, _decoder_prompt_length(given, setting) if is_stock else None
                generating = self._generating = _Generating(ids, columns, stop_ids, is_stock)
                try:
                    output = generate(*args, **kwargs)
                finally:
                    self._generating = None
                self._remember_generated(generating, getattr(output, "sequences", output))
                return output

        return followed

    def _remember_generated(self, generating: _Generating, sequences: Any) -> None:
        if (call := generating.main) is None or not isinstance(sequences, Tensor) or len(sequences) != len(call.real):
            return
        if (fed := sequences[:, :-1]).shape[1] <= call.real.shape[1]:
            remembered = self._recent.add(
                call, self._block, real_rows(fed, call.real[:, : fed.shape[1]]), extends=False
            )
            remembered.predicted = sequences[:, -1].clone()

    def _is_followed(self) -> bool:
        return self._host.follows_pass and in_owning_thread(self._architecture.module)

    def _note_logits_kept(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if in_owning_thread(self._architecture.module):
            self.logits_to_keep = kwargs.get("logits_to_keep", 0)

    def _note_prediction(self, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if not self._is_followed() or self._awaiting_logits is None or self._architecture.unembed is None:
            return
        waiting, self._awaiting_logits, found = self._awaiting_logits, None, first_tensor(output)
        if found is not None and found[1].ndim == 3 and not isinstance(self.logits_to_keep, Tensor):
            waiting.note_logits(found[1], waiting.call.real)

    def _start(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._host.follows_pass:
            return
        require_thread(self._architecture.module)
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        ids = given.get("input_ids")
        if self._architecture.reads_codes and ids is not None:  # each sequence is one row for each codebook
            given["inputs_embeds"] = ids.reshape(-1, self._architecture.config.num_codebooks, ids.shape[-1])[:, 0]
            ids = None
        if (tokens := given.get("inputs_embeds") if ids is None else ids) is None:
            return  # the model will say what is missing
        if tokens.ndim < 2:
            raise InterpError(f"Call the model with ids of shape [batch, position], not {list(tokens.shape)}.")
        (rows, columns), cache, mask = tokens.shape[:2], find_cache(given), given.get("attention_mask")
        earlier, counted = self._call_of(cache, rows), cached_length(cache)
        cached = counted if counted is not None else 0 if earlier is None else earlier.real.shape[1]
        if earlier is not None and not 0 < cached <= earlier.real.shape[1]:
            earlier = None
        decodes = self._generating is not None and self._generating.decodes(earlier, cached)
        # Reading a mask waits for the device, so one that can hold nothing new is left unread.
        real = real_tokens(None if decodes else mask, rows, cached, columns, None if earlier is None else earlier.real)
        self._refuse_shifted_positions(real, given.get("position_ids"))

        self._awaiting_logits = None
        call = earlier if self._continues(earlier, cached) else None
        call = call or self._uncached_or_new(tokens, ids, real, cached)
        call.real, call.masks_only_padding = real, decodes or mask is None or getattr(mask, "ndim", None) == 2
        if mask is None and ids is not None and rows > 1 and not cached and self._generating is None:
            config = self._architecture.config
            pad_ids = [one for name in ("pad", "eos") for one in as_id_list(getattr(config, f"{name}_token_id", None))]
            call.looks_padded = not self._host.stated_prompts and looks_padded(ids, pad_ids)
        if self._generating is not None and call is self._generating.main and not self._host.stated_prompts:
            call.prompt_lengths = self._generating.prompt_lengths(real)
        if counted is None and earlier is None:
            call.positions_unknown = "its recurrent cache was filled outside the block, or copied, and counts no tokens"
        elif packs_sequences(given.get("position_ids"), real[:, cached:]):
            call.positions_unknown = "its `position_ids` show packed sequences, several to a row"
        feed = Feed.from_mask(real, columns, call.prompt_lengths, batch=call)
        self.latest = Pass(call, replace(feed, token_ids=ids), cached)
        self._host.start_pass(self.latest)

    def _end(self, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if not self._is_followed():
            return
        if self.latest is not None and (cache := find_cache(output)) is not None:
            if isinstance(cache, list | tuple):
                self._latest_state = cache, self.latest.call
            else:
                self._by_cache[cache] = self.latest.call
        self._host.end_pass(output is not None)  # the output is None when the pass raised

    def _call_of(self, cache: Any, rows: int) -> Call | None:
        """The call that filled this cache."""
        if isinstance(cache, list | tuple):
            call = self._latest_state[1] if self._latest_state and self._latest_state[0] is cache else None
        else:
            call = None if cache is None else self._by_cache.get(cache)
        return call if call is not None and len(call.real) == rows else None

    def _continues(self, earlier: Call | None, cached: int) -> bool:
        """Inside `generate` a cropped cache means rejected draft tokens; outside it, a new continuation."""
        if self._generating is not None:
            return earlier in self._generating.calls
        return earlier is not None and earlier.real.shape[1] == cached

    def _uncached_or_new(self, tokens: Tensor, ids: Tensor | None, real: Tensor, cached: int) -> Call:
        generating, stated = self._generating, self._host.stated_prompts
        is_main = generating is not None and generating.is_main(ids, cached, real.shape[1])
        if is_main and generating is not None and generating.main is not None:
            return generating.main  # it has no cache, or has dropped it, as Phi-3 does where its rotation changes
        rows = [] if cached or not self._architecture.reads_tokens else real_rows(tokens, real)
        if cached and is_main and generating is not None and getattr(generating.ids, "shape", None) == real.shape:
            rows = real_rows(generating.ids, real)  # type: ignore[arg-type]
        extended, decoding = self._recent.extended_by(rows, self._block)
        here = extended if extended is not None and extended.block is self._block else None

        if stated and (is_main or generating is None):
            call = Call(stated_lengths(stated, ids, real), real)
            if here is not None and [hash(row[:-1]) for row in rows] == here.hashes:
                call = here.call if torch.equal(here.call.prompt_lengths, call.prompt_lengths) else call
        else:
            own = real[:, : cached or None].sum(1)
            call = Call(generating.prompt_lengths(real) if is_main and generating is not None else own, real)
            call.extends = None if not decoding else "an earlier block" if here is None else "this block"

        if generating is not None:
            call.stop_ids = generating.stop_ids
            generating.calls.add(call)
            generating.main = call if is_main else generating.main
        if rows and not is_main:
            self._awaiting_logits = self._recent.add(call, self._block, rows, here is not None)
        return call

    def _refuse_shifted_positions(self, real: Bool[Tensor, "batch key"], position_ids: Any) -> None:
        family = self._architecture.known_family
        if family is None or not family.pos_embed or family.positions_from_mask:
            return
        if position_ids is None and not real[:, 0].all():
            raise InterpError(
                "This call is padded on the left without `position_ids`, so the model would give the shorter prompts "
                "the wrong position embeddings. Pass position_ids=(mask.cumsum(1) - 1).clamp(min=0), or pad right."
            )


def _decoder_prompt_length(given: dict[str, Any], setting: Callable[[str], Any]) -> int:
    if (ids := given.get("decoder_input_ids")) is None:
        return 1
    start = setting("decoder_start_token_id")
    start = as_id_list(setting("bos_token_id") if start is None else start)
    return ids.shape[1] + all(first not in start for first in ids[:, 0].tolist())


def _generates_as_usual(module: nn.Module, arguments: dict[str, Any]) -> bool:
    from transformers import GenerationMixin

    steps = ("generate", "_sample", "_update_model_kwargs_for_generation")
    inherited = all(getattr(type(module), name, None) is getattr(GenerationMixin, name) for name in steps)
    return inherited and arguments.get("custom_generate") is None
