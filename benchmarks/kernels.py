"""DashAttention against the fastest SDPA, and DIAL against eager torch, on a GPU if there is one.

    python -m benchmarks.kernels [check prefill decode training memory dial] [--tokens 16384] [--backends cpp]

Correctness is checked first, and a failure stops the run. Inputs are Gaussian, gamma is solved for each
sparsity, and times include summaries and routing. The contestants take turns, and medians are reported.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import torch
from interp_kernels import SummaryCache, dash_attention, dash_routing, dial, dial_bound
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

SPARSITIES = (0.75, 0.9375)
STEPS = 64
Call = Callable[[], object]


@dataclass(frozen=True)
class Setup:
    device: str
    dtype: torch.dtype
    heads: int
    kv_heads: int
    dim: int
    decode_batch: int
    tokens: tuple[int, ...]
    backends: tuple[str, ...]
    rounds: int

    def inputs(self, tokens: int, queries: int, batch: int = 1) -> tuple[Tensor, ...]:
        torch.manual_seed(0)
        draw = partial(torch.randn, device=self.device, dtype=self.dtype)
        k, v = (draw(batch, self.kv_heads, tokens, self.dim) for _ in range(2))
        return draw(batch, self.heads, queries, self.dim), k, v, torch.zeros_like(k[0, :, 0])


CPU = Setup("cpu", torch.float32, 8, 2, 64, 1, (16384,), ("cpp", "torch"), 5)
GPU = Setup("cuda", torch.bfloat16, 32, 2, 128, 8, (16384, 32768, 65536, 98304), ("triton",), 9)
"""The heads of the authors' 8B model. Their batch size is not published."""


def race(setup: Setup, calls: Mapping[str, Call], repeats: int = 1) -> dict[str, float]:
    """Median seconds per call, after a round to warm up."""
    wait = torch.cuda.synchronize if setup.device == "cuda" else lambda: None
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(setup.rounds + 1):
        for name, call in calls.items():
            wait()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            wait()
            times[name].append((time.perf_counter() - start) / repeats)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def show(title: str, seconds: dict[str, float], peer: str) -> None:
    fastest = min(value for name, value in seconds.items() if name.startswith(peer))
    print(title)
    for name, value in seconds.items():
        print(f"  {name:<44}{value * 1e3:>11.3f} ms{fastest / value:>8.2f}x", flush=True)


def solve_gamma(q: Tensor, k: Tensor, u: Tensor, target: float) -> tuple[float, float]:
    """The gamma that gives this sparsity, and the sparsity it really gives."""
    low, high = 1e-2, 1e4
    for _ in range(16):
        gamma = (low * high) ** 0.5
        low, high = (gamma, high) if dash_routing(q, k, u, gamma=gamma).sparsity < target else (low, gamma)
    return high, dash_routing(q, k, u, gamma=high).sparsity


def dense_calls(setup: Setup, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Call]:
    """Each fused SDPA that runs here. A decode step also tries the group as the query axis, which reads keys once."""

    def run(backend: SDPBackend, *tensors: Tensor, **options: bool) -> Tensor:
        if setup.device == "cpu":  # there is one fused kernel, and choosing it would only add to its time
            return sdpa(*tensors, **options)
        with sdpa_kernel(backend):
            return sdpa(*tensors, **options)

    forms = {"grouped": ((q, k, v), {"is_causal": q.shape[2] > 1, "enable_gqa": True})}
    if q.shape[2] == 1:
        forms["folded"] = ((q.view(len(q), setup.kv_heads, -1, setup.dim), k, v), {})
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    calls: dict[str, Call] = {}
    for backend in backends[: 1 if setup.device == "cpu" else None]:
        for form, (tensors, options) in forms.items():
            call = partial(run, backend, *tensors, **options)
            try:
                with warnings.catch_warnings(action="ignore"):
                    call()
            except RuntimeError:
                continue
            calls[f"sdpa {backend.name.split('_')[0].lower()}, {form}"] = call
    return calls


def attention_calls(setup: Setup, inputs: tuple[Tensor, ...], decoding: bool = False) -> dict[str, partial]:
    """Each contestant's work: all queries at once, or one step for each on a growing KV cache."""
    q, k, v, u = inputs
    steps = [(q, k, v)]
    if decoding:
        ends = range(k.shape[2] - q.shape[2] + 1, k.shape[2] + 1)
        steps = [(one.contiguous(), k[:, :, :n], v[:, :, :n]) for one, n in zip(q.split(1, 2), ends, strict=True)]
    dense = [dense_calls(setup, *step) for step in steps]
    calls = {name: [found[name] for found in dense] for name in dense[0]}
    for target in SPARSITIES:
        gamma, sparsity = solve_gamma(q, k, u, target)
        for backend in setup.backends:
            attend = partial(dash_attention, gamma=gamma, backend=backend, cache=SummaryCache() if decoding else None)
            calls[f"{backend}, {sparsity:.2%} sparse (gamma {gamma:.3g})"] = [partial(attend, *s, u) for s in steps]
    return {name: partial(in_turn, each) for name, each in calls.items()}


def in_turn(calls: list[Call]) -> object:
    return [call() for call in calls][-1]


def graphed(call: partial) -> Call:
    """A decode step on a GPU is shorter than Python takes to launch it, so both sides replay a CUDA graph."""
    call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    held = [step.keywords["cache"].summaries for step in call.args[0] if "cache" in step.keywords]
    with torch.cuda.graph(graph):
        call()
    return lambda: (graph.replay(), held)  # the graph reads the summaries that the cache had before it


def check(setup: Setup) -> None:
    """Against the float64 reference. Under the raw prior, a chunk that rounding lets in cannot move the result."""

    def compare(label: str, function: Callable[..., Tensor], tensors: tuple[Tensor, ...]) -> None:
        def results(dtype: torch.dtype, backend: str) -> tuple[Tensor, ...]:
            leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in tensors]
            out = function(*leaves, backend=backend)
            return out.detach(), *torch.autograd.grad(out, leaves, upstream.to(dtype))

        upstream = torch.randn_like(tensors[0])
        expected, limit = results(torch.float64, "reference"), max(8 * torch.finfo(setup.dtype).eps, 1e-4)
        for backend in setup.backends:
            pairs = zip(results(setup.dtype, backend), expected, strict=True)
            error = float(torch.stack([(got - wanted).norm() / wanted.norm() for got, wanted in pairs]).max())
            print(f"{label}, {backend}: output and gradients within {error:.1e} of the reference", flush=True)
            if not error <= limit:
                raise SystemExit(f"That is above {limit:.1e}, so nothing was timed.")

    for tokens, queries in ((1100, 1100), (8200, 1), (2100, 7)):
        compare(
            f"{queries} of {tokens} tokens",
            partial(dash_attention, gamma=8.0, prior="raw"),
            setup.inputs(tokens, queries),
        )
    hidden, directions, gate = dial_inputs(setup, 300, 4096)
    compare("DIAL", partial(dial, control=1.5), (hidden, directions.to(setup.dtype), gate.to(setup.dtype)))
    for backend in setup.backends:
        strict = dial(50 * hidden, 30 * directions, gate, 1e4, strict=True, backend=backend)
        if not (strict.double() - (50 * hidden).double()).abs().max() <= dial_bound(gate):
            raise SystemExit(f"Strict DIAL broke its bound on {backend}.")


def prefill(setup: Setup) -> None:
    for tokens in setup.tokens:
        show(f"Prefill, {tokens} tokens", race(setup, attention_calls(setup, setup.inputs(tokens, tokens))), "sdpa")


def decode(setup: Setup) -> None:
    """Each step has its own query, or the few chunks that it reads would stay in the processor's cache.

    The steps straddle a chunk boundary, so they make their share of summaries.
    """
    for tokens in setup.tokens:
        calls = attention_calls(setup, setup.inputs(tokens + STEPS // 2, STEPS, setup.decode_batch), decoding=True)
        title = f"{STEPS} decode steps, {tokens} tokens, batch {setup.decode_batch}"
        show(title, race(replace(setup, rounds=5 * setup.rounds), calls), "sdpa")
        if setup.device == "cuda":
            graphs = {name: graphed(call) for name, call in calls.items()}
            show(f"{title}, as CUDA graphs", race(setup, graphs), "sdpa")


def training(setup: Setup) -> None:
    inputs = tuple(tensor.requires_grad_() for tensor in setup.inputs(setup.tokens[0], setup.tokens[0]))
    upstream = torch.randn_like(inputs[0])
    calls = {name: partial(both_ways, call, upstream, inputs) for name, call in attention_calls(setup, inputs).items()}
    show(f"Forward and backward, {setup.tokens[0]} tokens", race(replace(setup, rounds=3), calls), "sdpa")


def both_ways(call: Callable, upstream: Tensor, leaves: tuple[Tensor, ...]) -> None:
    torch.autograd.grad(call(), leaves, upstream, allow_unused=True)


def peak_growth(setup: Setup, tokens: int, backend: str) -> float:
    """The MiB that a prefill adds to the peak, its output included. Needs a process of its own."""
    dash_attention(*setup.inputs(256, 256), backend=backend)
    inputs = setup.inputs(tokens, tokens)

    def peak() -> float:
        if setup.device == "cuda":
            return torch.cuda.max_memory_allocated() / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10

    before = peak()
    dash_attention(*inputs, gamma=100.0, backend=backend)
    return peak() - before


def memory(setup: Setup) -> None:
    print("Peak memory added by a prefill")
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
        for tokens in (24576, 49152, 98304):
            peaks = [
                f"{name} {pool.submit(peak_growth, setup, tokens, name).result():.0f} MiB" for name in setup.backends
            ]
            table = 4 * setup.heads * tokens**2 / 64 / 2**20
            print(
                f"  {tokens} tokens: {', '.join(peaks)}; a whole table of scores would be {table:.0f} MiB", flush=True
            )


def dial_inputs(setup: Setup, rows: int, dim: int) -> tuple[Tensor, ...]:
    torch.manual_seed(0)
    draw = partial(torch.randn, device=setup.device)
    return draw(rows, dim, dtype=setup.dtype), draw(dim, 16) / dim**0.5, draw(dim)


def eager_dial(hidden: Tensor, directions: Tensor, gate: Tensor, phi: str) -> Tensor:
    """As one would write it, with the scalars and the gate multiplied first."""
    directions, limit = directions.to(hidden.dtype), (gate.sigmoid() * 0.9).to(hidden.dtype)
    features = hidden * (hidden.square().mean(-1, keepdim=True) + 1e-6).rsqrt() if phi == "rms" else hidden
    return hidden + limit * torch.tanh(features @ directions @ directions.T)


def steering(setup: Setup) -> None:
    for rows, dim, phi in ((2048, 4096, "rms"), (2048, 4096, "identity"), (256, 768, "rms"), (1, 4096, "rms")):
        inputs = dial_inputs(setup, rows, dim)
        calls: dict[str, Call] = {"eager": partial(eager_dial, *inputs, phi)}
        calls |= {name: partial(dial, *inputs, 1.5, phi=phi, backend=name) for name in setup.backends}
        repeats = 3 if rows > 256 and setup.device == "cpu" else 100
        show(f"DIAL, {rows} x {dim}, rank 16, phi {phi}", race(replace(setup, rounds=15), calls, repeats), "eager")
        if (rows, phi) == (2048, "rms"):
            leaves, upstream = tuple(tensor.requires_grad_() for tensor in inputs), torch.randn_like(inputs[0])
            calls = {name: partial(both_ways, call, upstream, leaves) for name, call in calls.items()}
            show("The same, forward and backward", race(setup, calls, repeats), "eager")


def main() -> None:
    parts = {
        "check": check,
        "prefill": prefill,
        "decode": decode,
        "training": training,
        "memory": memory,
        "dial": steering,
    }
    setup = GPU if torch.cuda.is_available() else CPU
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["check", "prefill", "decode", "dial"], help=", ".join(parts))
    parser.add_argument("--tokens", nargs="+", type=int, default=setup.tokens)
    parser.add_argument("--backends", nargs="+", default=setup.backends)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default=str(setup.dtype).split(".")[1])
    for name in ("heads", "kv_heads", "dim", "decode_batch", "rounds"):
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=getattr(setup, name))
    options = vars(parser.parse_args())
    chosen = options.pop("parts")
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}")
    setup = replace(setup, **options | {"dtype": getattr(torch, options["dtype"])})
    machine = torch.cuda.get_device_name() if setup.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(
        f"{machine}, torch {torch.__version__}, {setup.dtype}, "
        f"{setup.heads} heads, {setup.kv_heads} KV heads, d = {setup.dim}"
    )
    for name in chosen:
        parts[name](setup)


if __name__ == "__main__":
    main()
