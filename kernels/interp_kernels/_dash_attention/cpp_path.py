"""Calls dash_attention.cpp. Arguments go as one packed struct, which is far quicker than ctypes' own conversions."""

import struct
from collections.abc import Sequence
from ctypes import c_char_p, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from interp_kernels._backends import exact_dtype
from interp_kernels._dash_attention.settings import Settings
from interp_kernels._dash_attention.summaries import GrowingSummaries
from interp_kernels._native.build import FORMATS, library

SOURCE = Path(__file__).with_name("dash_attention.cpp")
_PROBLEM = struct.Struct("31q4d")  # `Problem` in router.h
_GRADIENTS = struct.Struct("17q")  # `Gradients` in tile.h
_STRIDES = struct.Struct("8q")
_CPU = torch.device("cpu")
_MOST_SHARES = 8  # each share of the backward pass holds gradients of all keys and values


def routing_weights(q: Tensor, k: Tensor, summaries: Tensor, spans: Tensor | None, settings: Settings) -> Tensor:
    shape = (*k.shape[:2], q.shape[2], summaries.shape[2] + 1)
    weights = q.new_zeros(shape, dtype=exact_dtype(q))
    library(SOURCE, q.dtype).route(_problem(q, k, k, summaries, spans, settings), c_void_p(weights.data_ptr()))
    return weights


def forward(
    q: Tensor, k: Tensor, v: Tensor, summaries: Tensor, spans: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor]:
    allocate, exact = torch.empty if spans is None else torch.zeros, exact_dtype(q)
    batch, heads, queries, dim = q.shape
    out = allocate(batch, heads, queries, dim, dtype=exact, device=_CPU)
    lse = allocate(batch, heads, queries, dtype=exact, device=_CPU)
    problem = _problem(q, k, v, summaries, spans, settings)
    library(SOURCE, q.dtype).forward(problem, c_void_p(out.data_ptr()), c_void_p(lse.data_ptr()))
    return out if exact == q.dtype else out.to(q.dtype), lse


class CppStepper:
    """Decode steps on a cache's memory, for tokens that are laid out as these are."""

    def __init__(self, token: Sequence[Tensor], memory: Sequence[Tensor], kept: GrowingSummaries, s: Settings) -> None:
        assert kept.memory is not None
        q, k, v, _ = token
        self._memory, self._kept, self._exact, self._length = memory, kept, exact_dtype(q), 0
        self._problem = _problem(q, memory[0], memory[1], kept.memory, kept.spans, s)
        self._strides, self._run = _STRIDES.pack(*k.stride(), *v.stride()), library(SOURCE, q.dtype).step
        self._run.argtypes = [c_char_p, c_char_p, *[c_void_p] * 4, c_int64, c_int64]
        self._allocate = Tensor.new_empty if kept.spans is None else Tensor.new_zeros

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self._kept.extend(self._memory[0], self._length)
        out, self._length = self._allocate(q, q.shape, dtype=self._exact), self._length + 1
        pointers = q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr()
        self._run(self._problem, self._strides, *pointers, self._length, torch.get_num_threads())
        return out if self._exact is q.dtype else out.to(q.dtype)

    def seek(self, length: int) -> None:
        self._length = length


def backward(
    gradient: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    summaries: Tensor,
    spans: Tensor | None,
    settings: Settings,
) -> tuple[Tensor, ...]:
    dim, threads, pairs = q.shape[3], torch.get_num_threads(), k.shape[0] * k.shape[1]
    pitch = -(-dim // 16) * 16
    shares = min(-(-threads // pairs), _MOST_SHARES, -(-q.shape[2] // 32))
    sums = [lse.new_zeros(n, *t.shape[:3], pitch) for n, t in ((1, q), (shares, k), (shares, v), (shares, summaries))]
    pointers = (tensor.data_ptr() for tensor in (lse, *sums))
    heads = (out.data_ptr(), *out.stride(), gradient.data_ptr(), *gradient.stride())
    gradients = _GRADIENTS.pack(*heads, *pointers, pitch, shares)
    library(SOURCE, q.dtype).backward(_problem(q, k, v, summaries, spans, settings), gradients)
    return tuple((parts[0] if len(parts) == 1 else parts.sum(0))[..., :dim] for parts in sums)


def _problem(q: Tensor, k: Tensor, v: Tensor, summaries: Tensor, spans: Tensor | None, s: Settings) -> bytes:
    (batch, heads, queries, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    return _PROBLEM.pack(
        q.data_ptr(), *q.stride(), k.data_ptr(), *k.stride(), v.data_ptr(), *v.stride(),
        summaries.data_ptr(), *summaries.stride(), 0 if spans is None else spans.data_ptr(), FORMATS[q.dtype],
        batch, kv_heads, heads // kv_heads, queries, keys, dim, s.chunk_size, s.centered, torch.get_num_threads(),
        s.scale, s.gamma, s.sigma, s.alpha,
    )  # fmt: skip
