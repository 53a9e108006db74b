"""The cache for decoding: keys, values and summaries in memory that is allocated ahead."""

from typing import Any

import torch
from torch import Tensor

from interp_kernels._backends import is_capturing, needs_operator, record, unit_stride
from interp_kernels._dash_attention import cpp_path, operators, reference
from interp_kernels._dash_attention.layout import OPEN, Padding, find_spans, padding_of
from interp_kernels._dash_attention.settings import Settings
from interp_kernels._dash_attention.summaries import GrowingSummaries
from interp_kernels._errors import KernelError, check_floats

_SPARE = 256  # tokens; a cache that outgrows its capacity leaves room for these and an eighth more
_NO_GRADIENTS = "A SummaryCache is written in place and carries no gradient. Decode under `torch.no_grad()`."
_NOT_CAPTURABLE = (
    "Only a step of one token on the Triton path can be captured in a graph, and only after one such step outside it, "
    "with the same settings and summary query."
)


class SummaryCache:
    """`dash_attention(q, k, v, u, cache=cache, append=True)` adds new tokens to the cache, and attends to all it holds.

    It is one layer's KV cache for one batch, with room for `capacity` tokens; past that it moves to larger memory.
    Each chunk is summarised once. Summaries are kept only for the cache's own keys, and made again if those, the
    summary query or a setting has changed. Any other keys are summarised in every call, so none can be stale.

    On a GPU, a step of one token can be captured in a CUDA graph, after one step outside it. The graph then serves
    every step up to the capacity, also after `crop`. Beyond that, or after any other change of the cache, it gives NaN.
    """

    def __init__(self, capacity: int = 0) -> None:
        if type(capacity) is not int or capacity < 0:
            raise KernelError(f"`capacity` is a number of tokens, not {capacity!r}.")
        self._capacity, self._length = capacity, 0
        self._memory: tuple[Tensor, Tensor] | None = None
        self._version = 0
        """Of the keys' memory, by which torch shows a write that was not the cache's own."""
        self._padding: Padding = ()
        self._kept: GrowingSummaries | None = None
        self._stepper: Any = None
        self._stepper_inputs: tuple = ()
        self._path = ""
        self._captured = False
        self._retired: list[Any] = []
        """A graph still holds their addresses."""

    @property
    def length(self) -> int:
        """How many tokens it holds. Once a graph has been captured, this waits for the device."""
        if self._captured and self._stepper is not None and self._kept is not None:
            self._length = self._kept.length = self._stepper.length()
        return self._length

    @property
    def keys(self) -> Tensor | None:
        """`[batch, kv_head, key, d]`, a view of the cache's memory."""
        return None if self._memory is None else self._memory[0].narrow(2, 0, self.length)

    @property
    def values(self) -> Tensor | None:
        """Like `keys`."""
        return None if self._memory is None else self._memory[1].narrow(2, 0, self.length)

    @property
    def summaries(self) -> Tensor | None:
        """`[batch, kv_head, chunk, d]`, of its own keys, once it has attended. Chunks of padding hold zeros."""
        return None if self._kept is None else self._kept.of(min(self.length, self._kept.length + 1))

    @property
    def starts(self) -> list[int] | None:
        """Each sequence's first real token. None before any token, or if a sequence has ended in padding."""
        if self._memory is None or any(end != OPEN for _, end in self._padding):
            return None
        return [start for start, _ in self._padding] or [0] * self._memory[0].shape[0]

    def append(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Adds `[batch, kv_head, token, d]` without attending, and returns all the keys and values."""
        check_floats(k=k, v=v)
        if k.ndim != 4 or k.shape != v.shape or k.dtype != v.dtype:
            raise KernelError("`k` and `v` must be [batch, kv_head, token, d], with one shape and one dtype.")
        self._check_continues(k, v)
        return self._append(k, v)

    def crop(self, length: int) -> None:
        """Forgets the tokens from `length` on, as when a draft is rejected."""
        if type(length) is not int or not 0 <= length <= self.length:
            raise KernelError(f"This cache holds {self.length} tokens, and cannot be cropped to {length!r}.")
        self._set_padding(padding_of(self._padding, length))
        self._length = length
        if self._memory is not None:  # native steps will overwrite these keys, which a backward pass may yet need
            torch.autograd.graph.increment_version(self._memory)
            self._version += 1
        if self._kept is not None:
            self._kept.crop(length)
        if self._stepper is not None:
            self._stepper.seek(length)

    def reorder(self, rows: Tensor) -> None:
        """Keeps these rows of the batch, in this order, as beam search does."""
        self._release_stepper()
        if self._memory is not None:
            with torch.inference_mode(False):
                keys, values = (held[rows.to(held.device)] for held in self._memory)
            self._memory, self._kept = (keys, values), None
            if self._padding:
                self._padding = padding_of([self._padding[row] for row in rows.tolist()], self._length)

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own summaries and launches."""
        own: dict[str, Any] = {
            "_length": self.length,
            "_kept": None,
            "_stepper": None,
            "_captured": False,
            "_retired": [],
        }
        return vars(self) | own

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        summary_query: Tensor,
        valid: Tensor | None,
        from_first_token: bool,
        settings: Settings,
        backend: str,
        options: tuple,
    ) -> Tensor:
        """`dash_attention` with `append`, whose arguments have been checked. `options` are the settings as given."""
        if torch.is_grad_enabled() and (q.requires_grad or summary_query.requires_grad):
            raise KernelError(_NO_GRADIENTS)
        self._check_continues(k, v)
        if valid is not None:
            self._set_padding(padding_of(find_spans(valid, False).tolist(), valid.shape[1]))
        elif self._padding and self.starts is None:
            raise KernelError("A sequence in this cache has ended in padding. Give `valid`, with more padding for it.")
        path = backend if backend == "reference" else operators.path_name(backend, q)

        if path in ("cpp", "triton") and self._memory is not None and q.shape[2] == k.shape[2] == 1 and q.numel():
            token = q, k, v, summary_query
            if (out := self._step(*token, options)) is None and not is_capturing(q):
                self._start_stepping(token, options, path, from_first_token, settings)
                out = self._step(*token, options)
            if out is not None:
                return out
        if is_capturing(q):
            raise KernelError(_NOT_CAPTURABLE)
        keys, values = self._append(k, v)
        kept = self._summarised(summary_query, from_first_token, settings)
        if not q.numel():
            return q.clone()
        if path == "reference":
            record(path)
            return reference.forward(q, keys, values, summary_query, kept.spans, settings)
        forward = operators.module_of(path).forward
        return forward(unit_stride(q), keys, values, kept.of(self._length), kept.spans, settings)[0]

    def _summaries_of(
        self, k: Tensor, summary_query: Tensor, spans: Tensor | None, settings: Settings
    ) -> Tensor | None:
        """The kept summaries, if `k` is the cache's own keys and they suit this call. `spans` may be on the CPU."""
        own, kept = self.keys, self._kept
        tracked = torch.is_grad_enabled() and (k.requires_grad or summary_query.requires_grad)
        if own is not None and kept is not None and not tracked and own.device == k.device and own.is_set_to(k):
            rows = [] if spans is None else spans.tolist()
            recipe = summary_query, padding_of(rows, self._length), any(row[0] for row in rows), settings
            if own._version == self._version and kept.length >= self._length - 1 and kept.are_for(*recipe):
                return kept.of(self._length)
        return None

    def _append(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self._release_stepper()
        old, new = self._length, k.shape[2]
        keys, values = self._with_room(k, old + new)
        keys.narrow(2, old, new).copy_(k)
        values.narrow(2, old, new).copy_(v)
        self._length, self._version = old + new, keys._version
        return keys.narrow(2, 0, old + new), values.narrow(2, 0, old + new)

    def _with_room(self, like: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """The memory of keys and values, large enough for `length`. Drops the summaries of keys changed by hand."""
        old = self._memory
        if old is not None and old[0]._version != self._version:
            self._kept = None
        if self._memory is None or length > self._memory[0].shape[2]:
            capacity = self._capacity if length <= self._capacity else length + length // 8 + _SPARE
            with torch.inference_mode(False):  # or torch would not count the writes to them
                keys, values = (like.new_empty(*like.shape[:2], capacity, like.shape[3]) for _ in range(2))
            self._memory = keys, values
            for new, held in zip(self._memory, old or (), strict=False):
                new[:, :, : self._length] = held[:, :, : self._length]
        self._version = self._memory[0]._version
        return self._memory

    def _summarised(self, summary_query: Tensor, from_first_token: bool, settings: Settings) -> GrowingSummaries:
        assert self._memory is not None
        recipe = summary_query, self._padding, from_first_token, settings
        if self._kept is None or not self._kept.are_for(*recipe):
            self._kept = GrowingSummaries(*recipe)
        self._kept.extend(self._memory[0], self._length)
        return self._kept

    def _step(self, q: Tensor, k: Tensor, v: Tensor, summary_query: Tensor, options: tuple) -> Tensor | None:
        """A step like the last, whose arguments need no checking. None if it is not, or the memory is full."""
        memory, kept = self._memory, self._kept
        if self._stepper is None or memory is None or kept is None or needs_operator(q, k, v, summary_query):
            return None
        if _signature((q, k, v, summary_query), options) != self._stepper_inputs or memory[0]._version != self._version:
            return None
        # The Triton kernels compare these themselves, without waiting for the device.
        if self._path == "cpp" and not torch.equal(summary_query, kept.summary_query):
            return None
        if is_capturing(q):
            self._captured = True
        elif self.length == memory[0].shape[2]:
            return None
        out = self._stepper(q, k, v)
        record(self._path)
        if not self._captured:
            self._length += 1
            kept.length += self._path == "triton"
        return out

    def _start_stepping(
        self, token: tuple[Tensor, ...], options: tuple, path: str, from_first_token: bool, settings: Settings
    ) -> None:
        """Makes a stepper, if the path's kernels can take this token."""
        self._release_stepper()
        q, k, _, summary_query = token
        memory = self._with_room(k, self._length + 1)
        stepper: Any = cpp_path.CppStepper
        if any(tensor.stride(3) != 1 for tensor in token[:3]):
            return
        if path == "triton":
            from interp_kernels._dash_attention import triton_step

            if not triton_step.can_step(q, memory[0], summary_query, settings):
                return
            stepper = triton_step.TritonStepper
        self._stepper = stepper(token, memory, self._summarised(summary_query, from_first_token, settings), settings)
        self._stepper.seek(self._length)
        self._stepper_inputs, self._path = _signature(token, options), path

    def _release_stepper(self) -> None:
        """Before any change that the stepper's launches would not follow."""
        if self._captured and self._stepper is not None:
            self._length = self.length
            self._stepper.retire()
            self._retired.append(self._stepper)
        self._stepper, self._captured = None, False

    def _set_padding(self, padding: Padding) -> None:
        if padding != self._padding:
            self._release_stepper()
            self._padding = padding

    def _check_continues(self, k: Tensor, v: Tensor) -> None:
        if torch.is_grad_enabled() and (k.requires_grad or v.requires_grad):
            raise KernelError(_NO_GRADIENTS)
        if self._memory is None:
            return
        held = self._memory[0]
        ours, theirs = held.shape, k.shape
        if (ours[0], ours[1], ours[3], held.dtype, held.device) != (theirs[0], theirs[1], theirs[3], k.dtype, k.device):
            raise KernelError(
                f"This cache holds {held.dtype} keys {[*ours[:2], self._length, ours[3]]} on {held.device}, which "
                f"{k.dtype} keys {list(theirs)} on {k.device} do not continue. Use one SummaryCache for each layer "
                "and batch."
            )


def _signature(token: tuple[Tensor, ...], options: tuple) -> tuple:
    """All of a step's arguments but the numbers in q, k and v."""
    summary_query = token[3]
    version = None if summary_query.is_inference() else summary_query._version
    return options, summary_query.data_ptr(), version, [(t.shape, t.stride(), t.dtype, t.device) for t in token]
