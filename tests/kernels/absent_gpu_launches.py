"""Runs Triton's real dispatch and autotuner for a GPU that is not there, with launches that only record.

python -m tests.kernels.absent_gpu_launches
"""

import torch
import triton
from interp_kernels import SummaryCache, _backends, _triton, dash_attention
from interp_kernels._dash_attention import triton_attention, triton_tiles
from interp_kernels._dash_attention.settings import checked_settings
from interp_kernels._dash_attention.triton_path import Slab
from triton.compiler import CompiledKernel

from tests.kernels.compile_triton import AbsentGPU

launches = []


def record_launches(built):
    built._run = lambda *arguments: launches.append((built.name, built.metadata.num_stages, arguments))


def described(argument):
    is_tensor = isinstance(argument, torch.Tensor)
    return (argument.shape, argument.dtype) if is_tensor else argument if isinstance(argument, int | float) else None


def check_that_a_repeated_step_passes_what_triton_would():
    q, k = torch.zeros(1, 4, 1, 64, dtype=torch.bfloat16), torch.zeros(1, 2, 1, 64, dtype=torch.bfloat16)
    cache, u = SummaryCache(1024), torch.zeros(2, 64)
    cache.append(k, k)
    for _ in range(2):
        dash_attention(q, k, k, u, cache=cache, append=True, backend="triton")
    found = [(name, list(map(described, arguments))) for name, _, arguments in launches]
    assert [name for name, _ in found] == ["route_step", "attend_step"] * 2
    assert found[:2] == found[2:]


def check_that_autotuning_keeps_the_quickest_depth():
    def pretended_time(call, **_):
        call()
        return [abs(launches[-1][1] - 4)] * 3

    AbsentGPU.get_benchmarker = lambda self: pretended_time
    q, settings = (
        torch.zeros(1, 1, 256, 64, dtype=torch.bfloat16),
        checked_settings(64, 64, 1, 1, "raw", 1.5, None, "tensor"),
    )
    slab, tile = Slab(q, q, q, q, None, settings, backward=False), triton_tiles.HOPPER.shared
    arguments = (q, q.stride()[:3], slab.weights, q.stride()[:3], *slab.shared, slab.tiles, *slab.inputs)
    for expected in ([2, 3, 4, 5, 4], [4]):
        launches.clear()
        kernel = _triton.with_best_stages(triton_attention.attend_shared, tile)
        _triton.launch(kernel, (1,), *arguments, **slab.constants(tile), TOKENS=slab.tokens)
        assert [stages for _, stages, _ in launches] == expected


if __name__ == "__main__":
    _backends._device_obstacle = lambda device: None
    _triton.card_of = lambda device: _triton.Card(90, 132, 80 * 2**30)
    triton.runtime.driver.set_active(AbsentGPU(90))
    CompiledKernel._init_handles = record_launches
    check_that_a_repeated_step_passes_what_triton_would()
    check_that_autotuning_keeps_the_quickest_depth()
    print("passed")
