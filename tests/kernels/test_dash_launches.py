"""What the Triton path of DashAttention launches."""

import pytest
from interp_kernels import SummaryCache, dash_attention, dash_routing
from interp_kernels._dash_attention.settings import checked_settings
from interp_kernels._dash_attention.summaries import summarise
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.cases import attention_inputs, check_against_reference, spans_mask
from tests.kernels.conftest import BACKENDS

only_triton = pytest.mark.parametrize("backend", [name for name in BACKENDS if name == "triton"], indirect=True)


class Operations(TorchDispatchMode):
    def __init__(self):
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


@only_triton
def test_a_step_is_two_launches_and_neither_reads_nor_copies_a_tensor(backend, monkeypatch):
    from interp_kernels import _triton

    (q, k, v, u), cache, launched = attention_inputs(21, queries=1), SummaryCache(40), []
    cache.append(k[:, :, :20], v[:, :, :20])
    step = q, k[:, :, 20:], v[:, :, 20:], u
    dash_attention(*step, 4, valid=spans_mask(21, (3, 21)), cache=cache, append=True, backend=backend)
    dash_attention(*step, 4, cache=cache, append=True, backend=backend)
    monkeypatch.setattr(_triton.RepeatedLaunch, "__call__", lambda self, *given: launched.append(self))
    with Operations() as operations:
        for _ in range(5):  # across a chunk's end
            dash_attention(*step, 4, cache=cache, append=True, backend=backend)
    assert launched == launched[:2] * 5
    assert operations.names == ["new_empty"] * 5


@only_triton
@pytest.mark.parametrize("popular", [0.01, 0.4, 1.01])
def test_the_result_is_the_same_however_the_choices_are_divided(backend, monkeypatch, popular):
    """Small segments and little memory, so that there are several lists and runs."""
    from interp_kernels._dash_attention import triton_path, triton_tiles

    tiles = triton_tiles.FLOAT32._replace(popular=popular, segment=64)
    monkeypatch.setattr(triton_path, "tiles_for", lambda q: tiles)
    monkeypatch.setattr(triton_path, "_budget", lambda q: 20_000)
    monkeypatch.setattr(triton_path, "_FEW_TILES", 0)
    options = {"chunk_size": 16, "gamma": 10.0, "sigma": 2.0}
    check_against_reference(attention_inputs(110, queries=40, kv_heads=2, group=3), options, backend, 1e-4, 1e-3)


@only_triton
def test_the_work_is_what_the_benchmark_counts_from_the_routing(backend, monkeypatch):
    from interp_kernels._dash_attention import triton_path, triton_tiles

    from benchmarks.dash_work import rows_computed

    (q, k, v, u), tiles = attention_inputs(160), triton_tiles.FLOAT32._replace(segment=128)
    monkeypatch.setattr(triton_path, "tiles_for", lambda q: tiles)
    monkeypatch.setattr(triton_path, "_FEW_TILES", 0)
    settings = checked_settings(16, 16, 12.0, 1e6, "centered", 1.5, None, "tensor")
    slab = triton_path.Slab(q, k, v, summarise(k, u, None, settings), None, settings, backward=False)
    shared = int(slab.shared[1].sum()) + slab.tiles  # each tile of 8 tokens also lies in one chunk
    gathered = int((slab.list_lengths[..., : slab.chunks] * 2 / 16).ceil().sum())
    selected = dash_routing(q, k, u, 16, 12.0, backend="reference").selected[0]
    assert (16 * shared, 16 * gathered) == rows_computed(selected, 2, 16, tiles)
    assert shared > slab.tiles
    assert gathered > 0
