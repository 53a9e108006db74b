"""Times each Triton kernel at other tile sizes, one choice at a time. Compare each line with that of `as shipped`.

Triton keeps its builds on disk, so all the candidates are first compiled side by side.
"""

import multiprocessing
import os
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
from interp_kernels import _triton, dash_attention, dial
from interp_kernels._dash_attention import triton_path, triton_step, triton_tiles
from interp_kernels._dial import triton_path as dial_path
from interp_kernels._triton import Tile

from benchmarks import kernels
from benchmarks.gpu.timings import recorded_inputs
from benchmarks.gpu.worker import Cases, Machine
from benchmarks.kernel_inputs import GPU, Setup, gamma_for


def tiles(*choices: Any) -> list[Tile]:
    """Every combination. A choice is a value, or a list of them."""
    return [Tile(*chosen) for chosen in product(*(one if isinstance(one, list) else [one] for one in choices))]


CANDIDATES: dict[str, dict[str, list[Any]]] = {
    "prefill": {
        "route": tiles(64, [32, 64], 4, [1, 2, 3], [168, 255])
        + tiles(128, [32, 64], 8, [2, 3])
        + tiles(64, 32, 4, 2, 128),
        "shared": tiles(128, 64, 8, [2, 3, 5], [128, 255], [False, True])
        + tiles(64, 64, 4, [2, 3, 5], 255, [False, True])
        + tiles(128, 64, 4, [3, 5], 255, [False, True])
        + tiles(256, 64, 8, 3, 255, [False, True])
        + tiles(64, 64, 4, 3, 168, [False, True]),
        "gathered": tiles(64, 64, 4, [1, 2, 3, 5], [168, 255], [False, True])
        + tiles(128, 64, 8, [2, 3, 5], [128, 255], True)
        + tiles(64, 64, 4, [1, 2], 128)
        + tiles(32, 64, 4, 3, 128),
        "merge": tiles(4, [4, 8], [1, 2, 4], 1, [None, 96]) + tiles(4, 16, 4, 1, None) + tiles(1, [8, 16], 1, 1, None),
        "popular": [0.01, 0.15, 0.25, 0.4, 0.5, 0.75, 1.01],
        "segment": [4096, 16384, 32768],
    },
    "training": {
        "key_gradients": tiles([16, 32, 64], 64, [4, 8], 3, 255, [False, True]),
        "partial_gradients": tiles(64, 64, 4, [1, 3], 255, [False, True]) + tiles(128, 64, 8, 3, 255, [False, True]),
    },
    "decode": {
        "step_route": tiles([8192, 32768], [64, 128, 256], [8, 16], 1, None) + tiles(8192, [64, 128], 4, 1, None),
        "step_attend": tiles([1, 2, 3, 4, 6], 64, 4, [2, 3, 5], None)
        + tiles([2, 4], 64, [2, 8], 3, None)
        + tiles([4, 8], 32, [2, 4], 3, None),
    },
    "dial": {
        "project": tiles([64, 128], [64, 128], 4, [2, 4], None)
        + tiles(128, 64, 8, 3, None)
        + tiles([16, 32], 128, 4, 3, None),
        "steer": tiles(64, [32, 64, 128], 4, 3, None)
        + tiles(128, [32, 64], 8, 3, [None, 128])
        + tiles([16, 32], [64, 128], 4, 3, None)
        + tiles(64, [32, 64], 4, 3, 128),
        "gradients": tiles(64, [32, 64], 4, 2) + tiles(32, 64, 4, 2),
        "programs": [1, 2, 8, 16],
    },
}


@contextmanager
def chosen(part: str, change: dict[str, Any]) -> Iterator[None]:
    if part == "dial":
        with patch.object(dial_path, "NARROW", dial_path.NARROW._replace(**change)):
            yield
        return

    def tiles_for(q: torch.Tensor) -> triton_tiles.Tiles:
        return triton_tiles.tiles_for(q)._replace(autotuned=False, **change)

    with patch.object(triton_path, "tiles_for", tiles_for), patch.object(triton_step, "tiles_for", tiles_for):
        yield


def by_kernel(setup: Setup, call: Callable[[], object]) -> dict[str, float]:
    """Milliseconds for the call, and for each of its Triton kernels."""
    figures, marks, launch = {"all": 1e3 * kernels.race(setup, {"": call})[""]}, [], _triton.launch

    def timed_launch(kernel: Any, *arguments: Any, **constants: Any) -> None:
        marks.append((kernel.__name__, *(torch.cuda.Event(enable_timing=True) for _ in range(2))))
        marks[-1][1].record()
        launch(kernel, *arguments, **constants)
        marks[-1][2].record()

    if setup.device == "cuda":
        with patch.object(_triton, "launch", timed_launch):
            call()
        torch.cuda.synchronize()
    spent: Counter[str] = Counter()
    for name, start, end in marks:
        spent[name] += start.elapsed_time(end)
    return {name: round(value, 3) for name, value in (figures | spent).items()}


def setup_of(machine: Machine) -> Setup:
    if machine.rehearsal:
        return replace(GPU, device="cpu", heads=2, kv_heads=1, dim=16, tokens=(130, 130), batches=(1,), rounds=1)
    return replace(GPU, rounds=2)


@cache
def attention_work(machine: Machine, compiling: bool) -> dict[str, tuple[tuple[torch.Tensor, ...], float]]:
    """Inputs and their gamma."""
    setup = setup_of(machine)
    if compiling or machine.rehearsal:
        tokens = min(setup.tokens[0], 2048)
        return {"small": (setup.inputs(tokens, tokens), 10.0)}
    correlated, gaussian = (setup.inputs(setup.tokens[0], setup.tokens[0], correlated=flag) for flag in (True, False))
    work = {"correlated, 75%": (correlated, 0.75), "Gaussian, 93.75%": (gaussian, 0.9375)}
    work |= {"recorded, 75%": (recorded_inputs(machine), 0.75)} if machine.recorded else {}
    return {name: (inputs, gamma_for(*inputs[:2], inputs[3], target)[0]) for name, (inputs, target) in work.items()}


@lru_cache(maxsize=4)
def decoding_work(setup: Setup, batch: int) -> tuple[kernels.Decoding, float]:
    decoding = kernels.Decoding(setup, setup.tokens[-1], batch)
    return decoding, gamma_for(decoding.q, decoding.k, decoding.u, 0.9375)[0]


def trial(machine: Machine, part: str, change: dict[str, Any], compiling: bool = False) -> dict[str, Any]:
    setup, figures = setup_of(machine), {}
    with chosen(part, change):
        if part in ("prefill", "training"):
            for name, (inputs, gamma) in attention_work(machine, compiling).items():
                if name.startswith("recorded") and not (change.keys() <= {"popular", "segment"} and part == "prefill"):
                    continue  # its shape has builds of its own
                leaves = tuple(tensor.detach().requires_grad_(part == "training") for tensor in inputs)
                call = partial(dash_attention, *leaves, gamma=gamma, backend="triton")
                figures[name] = by_kernel(
                    setup, call if part == "prefill" else partial(kernels.both_ways, call, leaves[0], leaves)
                )
        elif part == "decode":
            for kv_heads, batch in product(
                (setup.kv_heads, 2)[: 2 - machine.rehearsal], (1,) if compiling else setup.batches
            ):
                if compiling or machine.rehearsal:
                    q, k, v, u = replace(setup, kv_heads=kv_heads).inputs(64, 1, batch)
                    held = kernels.SummaryCache(setup.tokens[-1] + kernels.STEPS)
                    held.append(k, v)
                    dash_attention(q, k[:, :, :1], v[:, :, :1], u, cache=held, append=True, backend="triton")
                    continue
                decoding, gamma = decoding_work(replace(setup, kv_heads=kv_heads), batch)
                seconds = kernels.race(replace(setup, rounds=1), {"": decoding.sparse(gamma, "triton", as_graph=True)})[
                    ""
                ]
                figures[f"{kv_heads} KV heads, batch {batch}, µs"] = round(
                    1e6 * seconds / kernels.STEPS / decoding.layers, 1
                )
        else:
            for rows in (4,) if machine.rehearsal else (16384, 2048):
                leaves = setup.dial_inputs(rows, 32 if machine.rehearsal else 4096)
                call = partial(dial, *leaves, 1.5, backend="triton")
                if "gradients" in change or not change:
                    both = partial(
                        dial,
                        *(wanting := [tensor.detach().requires_grad_() for tensor in leaves]),
                        1.5,
                        backend="triton",
                    )
                    figures[f"{rows} rows, both ways"] = by_kernel(
                        setup, partial(kernels.both_ways, both, leaves[0], wanting)
                    )
                ten = partial(kernels.repeated, call, 1 if machine.rehearsal else 10)
                seconds = kernels.race(setup, {"": ten if machine.rehearsal else kernels.graphed(ten)})[""]
                figures[f"{rows} rows, µs"] = round(1e5 * seconds, 1)
    return figures


def trials(machine: Machine) -> dict[str, tuple[str, dict[str, Any]]]:
    found = {}
    for part, fields in CANDIDATES.items():
        found[f"{part}, as shipped"] = part, {}
        for field, values in list(fields.items())[: 1 if machine.rehearsal else None]:
            for value in values[: 1 if machine.rehearsal else None]:
                found[f"{part}, {field} = {tuple(value) if isinstance(value, Tile) else value}"] = part, {field: value}
    return found


def compile_trial(machine: Machine, name: str) -> None:
    with suppress(Exception):  # the timed trial reports it
        trial(machine, *trials(machine)[name], compiling=True)


def prepare(machine: Machine, names: list[str]) -> None:
    if not machine.rehearsal:
        with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")) as pool:
            list(pool.map(partial(compile_trial, machine), names))


def cases(machine: Machine) -> Cases:
    return {name: partial(trial, machine, *arguments) for name, arguments in trials(machine).items()}
