"""The arguments of a DashAttention call, checked."""

from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interp_kernels._errors import KernelError, check_floats, checked_number

FLOOR = 1e-30
"""The least probability on entmax's support. With alpha near 1 the true one underflows, and the chunk would be lost."""


class Settings(NamedTuple):
    chunk_size: int
    scale: float
    gamma: float
    sigma: float
    alpha: float
    centered: bool


def checked_settings(
    dim: int, chunk_size: Any, gamma: Any, sigma: Any, prior: Any, alpha: Any, scale: Any, grid: Any
) -> Settings:
    if not isinstance(chunk_size, (int, Integral)) or isinstance(chunk_size, bool) or not 0 < int(chunk_size) < 2**31:
        raise KernelError(f"`chunk_size` must be a whole number of tokens above 0, not {chunk_size!r}.")
    if prior not in ("centered", "raw"):
        raise KernelError(f"`prior` is 'centered' or 'raw', not {prior!r}.")
    if grid not in ("tensor", "sequence"):
        raise KernelError(f"`grid` is 'tensor' or 'sequence', not {grid!r}.")
    alpha = checked_number("alpha", alpha)
    if not 1 < alpha <= 4:
        raise KernelError(
            f"`alpha` must be above 1 and at most 4, not {alpha}: at 1 entmax is softmax and skips nothing, "
            "and beyond 4 float32 cannot resolve its weights."
        )
    return Settings(
        int(chunk_size),
        dim**-0.5 if scale is None else checked_number("scale", scale),
        checked_number("gamma", gamma, zero=True),
        checked_number("sigma", sigma),
        alpha,
        prior == "centered",
    )


def check_tensors(q: Tensor, k: Tensor, v: Tensor, summary_query: Tensor, valid: Tensor | None, held: int = 0) -> None:
    """`held` keys, in a cache, come before these."""
    check_floats(q=q, k=k, v=v, summary_query=summary_query)
    q_shape, k_shape = q.shape, k.shape
    if len(q_shape) != 4 or len(k_shape) != 4:
        raise KernelError(f"`q` and `k` must be [batch, head, token, d], not {list(q.shape)} and {list(k.shape)}.")
    (batch, heads, queries, dim), (key_batch, kv_heads, keys, key_dim) = q_shape, k_shape
    if (batch, dim) != (key_batch, key_dim) or not dim:
        raise KernelError(f"`q` {list(q.shape)} and `k` {list(k.shape)} need the same batch and the same d, above 0.")
    if v.shape != k_shape:
        raise KernelError(f"`v` is {list(v.shape)} but `k` is {list(k.shape)}; they must have one shape.")
    if not q.dtype == k.dtype == v.dtype:
        raise KernelError(f"`q`, `k` and `v` must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}.")
    if not heads or not kv_heads or heads % kv_heads:
        raise KernelError(
            f"{heads} query heads cannot be shared out among {kv_heads} KV heads. The axes are [batch, head, token, d]."
        )
    if queries > keys or not keys:
        raise KernelError(
            f"There are {queries} queries but {keys} keys. The queries are the last tokens among the keys."
        )
    if summary_query.shape != (kv_heads, dim):
        raise KernelError(
            f"`summary_query` must be [KV head, d] = {[kv_heads, dim]}, not {list(summary_query.shape)}. "
            "Zeros make each summary its chunk's mean key."
        )
    if valid is None:
        return
    if not isinstance(valid, Tensor) or valid.dtype != torch.bool:
        given = valid.dtype if isinstance(valid, Tensor) else type(valid).__name__
        raise KernelError(f"`valid` must be a bool tensor, not {given}. For an attention mask, pass `mask.bool()`.")
    keys += held
    if valid.shape != (batch, keys):
        raise KernelError(f"`valid` must be [batch, key] = {[batch, keys]}, cache included, not {list(valid.shape)}.")
    if valid.device != q.device and not valid.is_cpu:
        raise KernelError(f"`valid` is on {valid.device} but `q` is on {q.device}. Keep it there or on the CPU.")
