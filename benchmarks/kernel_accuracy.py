"""The kernels against their float64 references, at the shapes of real models. A failure raises.

Attention uses the raw prior, under which a chunk that rounding lets in cannot move the result.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from interp_kernels import SummaryCache, dash_attention, dial, dial_bound
from torch import Tensor

from benchmarks.kernel_inputs import Setup

_ROUTER = {"gamma": 8.0, "prior": "raw", "grid": "sequence"}
_STEPS = 6


@contextmanager
def poisoned() -> Iterator[None]:
    """New tensors start as NaN or as the largest integer, so that reading what was never written shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def relative_error(found: Tensor, wanted: Tensor, limit: float, what: str) -> float:
    error = float((found - wanted).norm() / wanted.norm())
    if not error <= limit:
        raise AssertionError(f"{what} is off by {error:.1e} of its norm, and may be by {limit:.1e}.")
    return float(f"{error:.2g}")


def against_reference(function: Callable[..., Tensor], tensors: Sequence[Tensor], backend: str) -> dict[str, float]:
    """The errors of the output and of the worst gradient. A second run must repeat every bit."""

    def results(path: str, dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
        leaves = [tensor.detach().to(dtype or tensor.dtype).requires_grad_() for tensor in tensors]
        out = function(*leaves, backend=path)
        return out.detach(), *torch.autograd.grad(out, leaves, upstream.to(out.dtype))

    upstream, eps = torch.randn_like(tensors[0]), torch.finfo(tensors[0].dtype).eps
    with poisoned():
        (out, *gradients), again = results(backend), results(backend)
    wanted, *exact = results("reference", torch.float64)
    errors = {"output": relative_error(out, wanted, max(2 * eps, 1e-4), "The output")}
    errors["gradients"] = max(
        relative_error(found, gradient, max(8 * eps, 1e-4), f"The gradient of argument {index}")
        for index, (found, gradient) in enumerate(zip(gradients, exact, strict=True))
    )
    if not all(map(torch.equal, (out, *gradients), again)):
        raise AssertionError("A second run gave other bits.")
    return errors


def attention(setup: Setup, backend: str, tokens: int, padded: bool = False) -> dict[str, object]:
    """A prefill, some queries on a context eight times as long, and decode steps across a chunk's end on that."""

    def case(keys: int, queries: int) -> tuple[list[Tensor], Tensor | None]:
        q, k, v, u = setup.inputs(keys, queries, batch=2, correlated=True)
        valid = torch.arange(keys) >= torch.tensor([[0], [67]]) if padded else None
        return [q, k, v, torch.randn_like(u)], valid

    errors, long = {}, 8 * tokens // 64 * 64 + _STEPS // 2
    for name, sizes in (("prefill", (tokens, tokens)), ("on a long context", (long, min(tokens, 70)))):
        tensors, valid = case(*sizes)
        errors[name] = against_reference(partial(dash_attention, **_ROUTER, valid=valid), tensors, backend)

    (q, k, v, u), valid = case(long + 64, _STEPS + 64)
    first, cache, outputs = long - _STEPS, SummaryCache(long + 64), []
    with poisoned():
        cache.append(k[:, :, :first], v[:, :, :first])
        for step, position in enumerate(range(first, long + 64)):
            new = q[:, :, step, None], k[:, :, position, None], v[:, :, position, None]
            padding = None if valid is None or step else valid[:, : first + 1]
            outputs.append(dash_attention(*new, u, **_ROUTER, valid=padding, cache=cache, append=True, backend=backend))
    wanted = dash_attention(q.double(), k.double(), v.double(), u, **_ROUTER, valid=valid, backend="reference")
    limit = max(2 * torch.finfo(setup.dtype).eps, 1e-4)
    return errors | {"decode": relative_error(torch.cat(outputs, 2), wanted, limit, "Decoding")}


def steering(setup: Setup, backend: str, rows: int, dim: int, rank: int = 16) -> dict[str, float]:
    """DIAL's output and gradients, and its strict bound."""
    hidden, directions, gate = setup.dial_inputs(rows, dim, rank)
    errors = against_reference(partial(dial, control=1.5), (hidden, directions, gate), backend)
    strict = dial(50 * hidden, 30 * directions, gate, 1e4, strict=True, backend=backend)
    if not (strict.double() - (50 * hidden).double()).abs().max() <= dial_bound(gate):
        raise AssertionError("Strict DIAL broke its bound.")
    return errors
