"""The shapes and inputs on which the kernels are checked and timed."""

from dataclasses import dataclass
from functools import partial

import torch
from interp_kernels import dash_routing
from torch import Tensor

SPARSITIES = (0.75, 0.9375)
_RUN, _IN_COMMON = 256, 0.8
"""Correlated queries share this part of their variance, in runs of so many tokens. At 8,000 tokens and 75% sparsity, 21
neighbours then choose 2.6 times as many chunks between them as each one does; SmolLM2-135M's choose 2.0 to 2.4."""
_WINDOWS, _WINDOW = 16, 64


@dataclass(frozen=True)
class Setup:
    device: str
    dtype: torch.dtype
    heads: int
    kv_heads: int
    dim: int
    tokens: tuple[int, ...]
    batches: tuple[int, ...]
    """Of decoding."""
    backends: tuple[str, ...]
    rounds: int

    def inputs(self, tokens: int, queries: int, batch: int = 1, correlated: bool = False) -> tuple[Tensor, ...]:
        """Gaussian q, k and v, and a summary query of zeros."""
        torch.manual_seed(0)
        draw = partial(torch.randn, device=self.device, dtype=self.dtype)
        k, v = (draw(batch, self.kv_heads, tokens, self.dim) for _ in range(2))
        q = draw(batch, self.heads, queries, self.dim)
        if correlated:
            common = draw(batch, self.heads, -(-queries // _RUN), self.dim).repeat_interleave(_RUN, 2)[:, :, :queries]
            q = q * (1 - _IN_COMMON) ** 0.5 + common * _IN_COMMON**0.5
        return q, k, v, torch.zeros_like(k[0, :, 0])

    def dial_inputs(self, rows: int, dim: int, rank: int = 16) -> tuple[Tensor, ...]:
        """The hidden states, directions and gate."""
        torch.manual_seed(0)
        draw = partial(torch.randn, device=self.device)
        return draw(rows, dim, dtype=self.dtype), draw(dim, rank) / dim**0.5, draw(dim)


CPU = Setup("cpu", torch.float32, 8, 2, 64, (16384,), (1,), ("cpp", "torch"), 5)
GPU = Setup("cuda", torch.bfloat16, 32, 8, 128, (32768, 98304), (1, 8), ("triton",), 5)
"""The heads of Llama-3.1-8B. The authors' 8B model has 2 KV heads, and their batch size is not published."""


def sparsity_at(q: Tensor, k: Tensor, u: Tensor, gamma: float) -> float:
    """Of evenly spaced windows of the queries, if there are many."""
    queries, cached = q.shape[2], k.shape[2] - q.shape[2]
    size, stride = (_WINDOW, queries // _WINDOWS) if queries > _WINDOW * _WINDOWS else (queries, queries)
    read = visible = 0
    for first in range((stride - size) // 2, queries - size + 1, stride):
        routing = dash_routing(q[:, :, first : first + size], k[:, :, : cached + first + size], u, gamma=gamma)
        read, visible = read + routing.selected.sum(), visible + routing.visible.sum() * k.shape[1]
    return float(1 - read / visible)


def gamma_for(q: Tensor, k: Tensor, u: Tensor, target: float) -> tuple[float, float]:
    """The gamma that gives this sparsity, and the sparsity that it really gives."""
    from interp.analyzers.dash_attention.calibration import solve_gamma

    return solve_gamma(partial(sparsity_at, q, k, u), target)
