"""Launches a decode step's two Triton kernels, and holds the memory that they share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from interp_kernels import _triton
from interp_kernels._dash_attention import triton_decode
from interp_kernels._dash_attention.settings import Settings
from interp_kernels._dash_attention.summaries import GrowingSummaries
from interp_kernels._dash_attention.triton_path import score_factors, solver_arguments, solver_constants
from interp_kernels._dash_attention.triton_tiles import tiles_for
from interp_kernels._errors import KernelError
from interp_kernels._triton import block_for, cdiv, power_of_two

_MOST_CHUNKS = 8192  # one program holds a head's scores
_WIDEST_GROUP = 64
_MOST_PROGRAMS = 64  # for a pair; one of them joins all their results
_JOINED = 8192  # numbers that it holds at once


def can_step(q: Tensor, keys: Tensor, summary_query: Tensor, settings: Settings) -> bool:
    chunks, group = keys.shape[2] // settings.chunk_size + 1, q.shape[1] // keys.shape[1]
    return chunks <= _MOST_CHUNKS and group <= _WIDEST_GROUP and summary_query.is_contiguous()


class TritonStepper:
    """Decode steps on a cache's memory, with one set of settings. The length is on the device, and each step adds 1."""

    def __init__(self, token: Sequence[Tensor], memory: Sequence[Tensor], kept: GrowingSummaries, s: Settings) -> None:
        """Every `token` will be laid out as this q, k and v are, and have this summary query."""
        (q, k, v, summary_query), (keys, values) = token, memory
        self._strides = q.stride()[:2], k.stride()[:2], v.stride()[:2]
        summaries, spans = kept.memory, kept.spans
        assert summaries is not None
        (batch, kv_heads, self._capacity, dim), tiles = keys.shape, tiles_for(q)
        pairs, group, width = batch * kv_heads, q.shape[1] // kv_heads, block_for(dim)
        routing, attending = tiles.step_route, tiles.step_attend
        pitch, heads = max(power_of_two(summaries.shape[2]), routing.block), power_of_two(group)

        with torch.inference_mode(False):  # or it could not be set outside that mode
            self.state = q.new_zeros((pairs, 4), dtype=torch.int32)
        chosen, biases = self.state.new_empty(pairs, pitch), q.new_empty((pairs, pitch), dtype=torch.float32)
        shared = (keys, values, self.state, chosen, biases, spans, kv_heads, self._capacity)
        scale, strength = score_factors(s)
        layout: dict[str, Any] = {"GROUP": group, "CHUNK": s.chunk_size, "DIM": dim, "WIDTH": width}
        layout |= {"ROWS": block_for(group), "PITCH": pitch}

        programs = 1 + cdiv(summaries.shape[2], routing.block)
        self._route = _triton.RepeatedLaunch(
            triton_decode.route_step,
            pairs * programs,
            *(*shared, programs, scale, summaries, summaries.shape[2], summary_query, kept.summary_query),
            *(biases.new_zeros(pairs, group, pitch), *solver_arguments(s), strength),
            BLOCK=routing.block,
            CENTERED=s.centered,
            HEADS=min(heads, max(routing.rows // pitch, 1)),
            **layout,
            **solver_constants(s),
            **routing.options,
        )

        block, heads = min(attending.block, block_for(s.chunk_size)), min(heads, 4)
        programs = attending.rows * _triton.card_of(q.device).processors // pairs
        programs = max(min(programs, summaries.shape[2] // 4, _MOST_PROGRAMS), 1)
        self._attend = _triton.RepeatedLaunch(
            triton_decode.attend_step,
            pairs * programs,
            *(*shared, programs, scale),
            *(biases.new_empty(pairs, programs, group, dim), biases.new_empty(pairs, programs, group)),
            BLOCK=block,
            PARTS=cdiv(s.chunk_size, block),
            HEADS=heads,
            SLOTS=min(_JOINED // (heads * width), _MOST_PROGRAMS),
            **layout,
            **attending.options,
        )

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        of_q, of_k, of_v = self._strides
        self._route(q, *of_q, k, *of_k, v, *of_v)
        out = q.new_empty(q.shape)
        self._attend(q, *of_q, out)
        return out

    def seek(self, length: int) -> None:
        self.state[:, 0].fill_(length)

    def retire(self) -> None:
        """Any graph that was captured gives NaN from now on."""
        self.seek(self._capacity + 1)

    def length(self) -> int:
        """Waits for the device."""
        length = int(self.state[0, 0])
        if length > self._capacity:
            raise KernelError(
                f"A graph was replayed past this cache's capacity of {self._capacity} tokens, and gave NaN. "
                "Start again with a larger SummaryCache."
            )
        return length
