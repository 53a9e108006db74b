"""DashAttention against the fastest SDPA, and DIAL against eager torch, on a GPU if there is one.

    python -m benchmarks.kernels [check prefill decode training memory dial] [--tokens 16384] [--backends cpp]

Correctness is checked first, and a failure stops the run. Gamma is solved for each sparsity, and times include
summaries and routing. The contestants take turns, and medians are reported.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from interp_kernels import SummaryCache, dash_attention, dial
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from benchmarks import kernel_accuracy
from benchmarks.kernel_inputs import CPU, GPU, SPARSITIES, Setup, gamma_for

STEPS = 64
Call = Callable[[], object]
Figures = dict[str, Any]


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


def beside_first(seconds: dict[str, float], parts: int = 1) -> Figures:
    """The first contestant's milliseconds for one of the call's `parts`, and how many times as fast the others are."""
    (peer, slowest), *others = seconds.items()
    return {f"{peer}, ms": round(1e3 * slowest / parts, 4)} | {name: round(slowest / own, 2) for name, own in others}


def graphed(call: Call) -> Call:
    """As a CUDA graph, which takes Python out of the time."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return lambda: (graph.replay(), call)  # the graph needs the call's tensors


def fastest_dense(setup: Setup, work: list[tuple[Tensor, ...]], as_graph: bool = False) -> tuple[str, Call]:
    """The quickest fused SDPA over each q, k and v in turn. A step also tries the group as the query axis."""

    def run(backend: SDPBackend, folded: bool) -> Tensor:
        with sdpa_kernel(backend):
            for q, k, v in work:
                if folded:
                    out = sdpa(q.view(len(q), k.shape[1], -1, q.shape[3]), k, v)
                else:
                    out = sdpa(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
        return out

    calls: dict[str, Call] = {}
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        for folded in (False, True)[: 1 + (work[0][0].shape[2] == 1)]:
            call = partial(run, backend, folded)
            try:
                with warnings.catch_warnings(action="ignore"):
                    call()
            except RuntimeError:  # it does not run here, or not on these shapes
                continue
            calls[f"sdpa {backend.name.split('_')[0].lower()}{', folded' * folded}"] = (
                graphed(call) if as_graph else call
            )
    seconds = race(replace(setup, rounds=1 if work[0][0].shape[2] > 1 else 3), calls) if len(calls) > 1 else calls
    name = min(seconds, key=seconds.__getitem__)  # type: ignore[arg-type]
    return name, calls[name]


def prefill_calls(setup: Setup, inputs: tuple[Tensor, ...]) -> dict[str, Call]:
    q, k, v, u = inputs
    calls = dict([fastest_dense(setup, [(q, k, v)])])
    for target in SPARSITIES:
        gamma, sparsity = gamma_for(q, k, u, target)
        for backend in setup.backends:
            calls[f"{backend}, {sparsity:.1%}"] = partial(dash_attention, *inputs, gamma=gamma, backend=backend)
    return calls


def prefill(setup: Setup, inputs: tuple[Tensor, ...]) -> Figures:
    return beside_first(race(setup, prefill_calls(setup, inputs)))


def training(setup: Setup, inputs: tuple[Tensor, ...]) -> Figures:
    """Forward and backward."""
    inputs, upstream = tuple(tensor.requires_grad_() for tensor in inputs), torch.randn_like(inputs[0])
    calls = {name: partial(both_ways, call, upstream, inputs) for name, call in prefill_calls(setup, inputs).items()}
    return beside_first(race(replace(setup, rounds=3), calls))


def both_ways(call: Callable, upstream: Tensor, leaves: tuple[Tensor, ...]) -> None:
    torch.autograd.grad(call(), leaves, upstream, allow_unused=True)


class Decoding:
    """Layers that each hold `tokens` keys, and `STEPS` more tokens that cross a chunk's end.

    No step may find the chunks that it reads in the processor's cache. So on a CPU each step has its own query. A
    graph repeats its queries, so on a GPU there are many layers instead. Dense attention reads the same memory, always
    at the first length, and is not charged for appending.
    """

    def __init__(self, setup: Setup, tokens: int, batch: int) -> None:
        layer_bytes = 2 * batch * setup.kv_heads * tokens * setup.dim * setup.dtype.itemsize
        self.layers = 1 if setup.device == "cpu" else min(max(2**32 // layer_bytes, 2), 16)
        self._length, distinct = tokens - STEPS // 2, STEPS if self.layers == 1 else self.layers
        self.q, k, v, self.u = setup.inputs(self._length, distinct, batch)
        self._queries = [one.contiguous() for one in self.q.split(1, 2)]
        self._new = k[:, :, :1].contiguous(), v[:, :, :1].contiguous()
        self.caches = [SummaryCache(tokens + STEPS) for _ in range(self.layers)]
        self._held = [cache.append(k, v) for cache in self.caches]
        self.k = self._held[0][0]

    def dense(self, setup: Setup, as_graph: bool) -> tuple[str, Call]:
        steps = 1 if self.layers > 1 else STEPS
        work = [(self._query(step, n), *self._held[n]) for step in range(steps) for n in range(self.layers)]
        name, call = fastest_dense(setup, work, as_graph)
        return name, lambda: [call() for _ in range(STEPS // steps)]

    def sparse(self, gamma: float, backend: str, as_graph: bool) -> Call:
        """Only the latest graph can be used."""

        def step(index: int = 0) -> None:
            for layer, cache in enumerate(self.caches):
                query = self._query(index, layer)
                dash_attention(query, *self._new, self.u, gamma=gamma, cache=cache, append=True, backend=backend)

        def all_steps(one: Callable[[int], object]) -> None:
            for cache in self.caches:
                cache.crop(self._length)
            for index in range(STEPS):
                one(index)

        for cache in self.caches:
            cache.crop(self._length)
            cache.append(*(tensor[:, :, :0] for tensor in self._new))  # ends any earlier graph
        replay = graphed(step) if as_graph else None
        return partial(all_steps, step if replay is None else lambda index: replay())

    def _query(self, step: int, layer: int) -> Tensor:
        return self._queries[(step + layer) % len(self._queries)]


@torch.no_grad()
def decode(setup: Setup, tokens: int, batch: int) -> Figures:
    """The time is that of one layer's step."""
    decoding, figures = Decoding(setup, tokens, batch), {}
    solved = [gamma_for(decoding.q, decoding.k, decoding.u, target) for target in SPARSITIES]
    racing = replace(setup, rounds=setup.rounds * (5 if setup.device == "cpu" else 1))
    for as_graph in (False, True)[: 1 + (setup.device == "cuda")]:
        (peer, dense), seconds = decoding.dense(setup, as_graph), {}
        for gamma, sparsity in solved:
            sparse = {f"{name}, {sparsity:.1%}": decoding.sparse(gamma, name, as_graph) for name in setup.backends}
            seconds |= beside_first(race(racing, {peer: dense} | sparse), STEPS * decoding.layers)
        figures["as a graph" if as_graph else "called from Python"] = seconds
    return figures


def peak_growth(setup: Setup, tokens: int, backend: str) -> float:
    """The MiB that a prefill adds to the peak, its output included. On a CPU it needs a process of its own."""
    dash_attention(*setup.inputs(256, 256), backend=backend)
    inputs = setup.inputs(tokens, tokens)

    def peak() -> float:
        if setup.device == "cuda":
            return torch.cuda.max_memory_allocated() / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10

    if setup.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    before = peak()
    dash_attention(*inputs, gamma=100.0, backend=backend)
    return peak() - before


def memory(setup: Setup, tokens: int) -> Figures:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
        peaks = {
            f"{name}, MiB": round(pool.submit(peak_growth, setup, tokens, name).result()) for name in setup.backends
        }
    return peaks | {"a whole table of scores, MiB": round(4 * setup.heads * tokens**2 / 64 / 2**20)}


def eager_dial(hidden: Tensor, directions: Tensor, gate: Tensor, phi: str) -> Tensor:
    """As one would write it, with the scalars and the gate multiplied first."""
    directions, limit = directions.to(hidden.dtype), (gate.sigmoid() * 0.9).to(hidden.dtype)
    features = hidden * (hidden.square().mean(-1, keepdim=True) + 1e-6).rsqrt() if phi == "rms" else hidden
    return hidden + limit * torch.tanh(features @ directions @ directions.T)


def steering(setup: Setup, rows: int, dim: int, phi: str = "rms", backward: bool = False) -> Figures:
    """A copy of the hidden states moves the least that DIAL must."""
    inputs = setup.dial_inputs(rows, dim)
    calls: dict[str, Call] = {"eager": partial(eager_dial, *inputs, phi)}
    calls |= {name: partial(dial, *inputs, 1.5, phi=phi, backend=name) for name in setup.backends}
    repeats = 3 if rows > 256 and setup.device == "cpu" else 50
    if backward:
        leaves, upstream = tuple(tensor.requires_grad_() for tensor in inputs), torch.randn_like(inputs[0])
        calls = {name: partial(both_ways, call, upstream, leaves) for name, call in calls.items()}
        return beside_first(race(setup, calls, repeats))
    calls["copy"], setup = inputs[0].clone, replace(setup, rounds=3 * setup.rounds)
    figures = {"called from Python": beside_first(race(setup, calls, repeats))}
    if setup.device == "cuda":
        graphs = {name: graphed(partial(repeated, call, 10)) for name, call in calls.items()}
        figures["as a graph"] = beside_first(race(setup, graphs, 5), 10)
    return figures


def repeated(call: Call, times: int) -> None:
    for _ in range(times):
        call()


def cases(setup: Setup) -> dict[str, Callable[[], Figures]]:
    """Each name starts with the part that it belongs to."""
    found: dict[str, Callable[[], Figures]] = {}
    kinds = ("Gaussian", "correlated")[: 1 + (setup.device == "cuda")]  # the other paths treat both alike

    def on_inputs(measure: Callable[..., Figures], tokens: int, kind: str) -> Figures:
        return measure(setup, setup.inputs(tokens, tokens, correlated=kind == "correlated"))

    for tokens in setup.tokens:
        for batch in setup.batches:
            found[f"decode, {tokens} tokens, batch {batch}"] = partial(decode, setup, tokens, batch)
        for kind in kinds:
            found[f"prefill, {tokens} tokens, {kind} queries"] = partial(on_inputs, prefill, tokens, kind)
    found[f"training, {setup.tokens[0]} tokens"] = partial(on_inputs, training, setup.tokens[0], kinds[-1])
    rows = setup.tokens[0] // (8 if setup.device == "cpu" else 2)
    for shape in ((rows, 4096), (rows // 8, 768 if setup.device == "cpu" else 4096), (1, 4096)):
        found["dial, {} x {}".format(*shape)] = partial(steering, setup, *shape)
    found[f"dial, {rows} x 4096, phi identity"] = partial(steering, setup, rows, 4096, "identity")
    found[f"dial, {rows} x 4096, forward and backward"] = partial(steering, setup, rows, 4096, backward=True)
    return found


def main() -> None:
    setup = GPU if torch.cuda.is_available() else CPU
    parts = ("check", "prefill", "decode", "dial", "training", "memory")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=parts[:4], help=", ".join(parts))
    for name in ("tokens", "batches"):
        parser.add_argument(f"--{name}", nargs="+", type=int, default=getattr(setup, name))
    parser.add_argument("--backends", nargs="+", default=setup.backends)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default=str(setup.dtype).split(".")[1])
    for name in ("heads", "kv_heads", "dim", "rounds"):
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=getattr(setup, name))
    options = vars(parser.parse_args())
    chosen = options.pop("parts")
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}")
    setup = replace(setup, **options | {"dtype": getattr(torch, options["dtype"])})
    machine = torch.cuda.get_device_name() if setup.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{machine}, torch {torch.__version__}, {setup}")

    work = {
        f"check, attention, {name}": partial(kernel_accuracy.attention, setup, name, 1100) for name in setup.backends
    }
    work |= {
        f"check, DIAL, {name}": partial(kernel_accuracy.steering, setup, name, 300, 4096) for name in setup.backends
    }
    work |= cases(setup) | {
        f"memory, {tokens} tokens": partial(memory, setup, tokens) for tokens in (24576, 49152, 98304)
    }
    for name, measure in work.items():
        if name.partition(",")[0] in chosen:
            print(f"{name}: {measure()}", flush=True)


if __name__ == "__main__":
    main()
