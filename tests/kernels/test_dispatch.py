"""Choosing and building a path, and living inside torch.compile and autocast."""

import warnings
from functools import partial

import pytest
import torch
from interp_kernels import KernelError, KernelWarning, SummaryCache, _backends, dash_attention, dial, last_backend
from interp_kernels._native import build

from tests.kernels.cases import assert_near, attention_inputs, spans_mask, with_gradients

SPARSE = {"chunk_size": 8, "gamma": 6.0, "sigma": 1.0}


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    """A process that has built nothing yet, and whose cache folder is empty."""
    monkeypatch.setenv("INTERP_KERNELS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(_backends, "_warned", set())
    build._outcome.cache_clear()
    yield tmp_path / "cache"
    build._outcome.cache_clear()


@pytest.fixture
def tiny_source(tmp_path):
    source = tmp_path / "answer.cpp"
    source.write_text('extern "C" __attribute__((visibility("default"))) int answer() { return 42; }')
    return source


def steering_inputs():
    return torch.randn(2, 5, 24), torch.randn(24, 4) / 3, torch.randn(24), torch.randn(2)


def test_a_cpu_gets_the_compiled_path():
    dash_attention(*attention_inputs(20))
    assert last_backend() == "cpp"


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-compiler", "was not found"), ("false", "false failed")])
def test_without_a_working_compiler_torch_runs_after_one_warning(unbuilt, monkeypatch, compiler, cause):
    monkeypatch.setenv("CXX", compiler)
    inputs = attention_inputs(40)
    with warnings.catch_warnings(record=True, action="always") as caught:
        outputs = [dash_attention(*inputs, **SPARSE) for _ in range(2)]
        dial(*steering_inputs())
    assert [warning.category for warning in caught] == [KernelWarning]
    assert cause in str(caught[0].message)
    assert last_backend() == "torch"
    assert_near(outputs[1], dash_attention(*inputs, **SPARSE, backend="reference"), 1e-5)
    with pytest.raises(KernelError, match=cause):
        dash_attention(*inputs, backend="cpp")


def test_a_build_is_kept_until_its_source_changes(unbuilt, tiny_source, monkeypatch):
    assert build.library(tiny_source, torch.float32).answer() == 42
    with monkeypatch.context() as patch:
        patch.setattr(build, "_compile", lambda _: pytest.fail("It was compiled again."))
        build._outcome.cache_clear()
        assert build.library(tiny_source, torch.float32).answer() == 42
    tiny_source.write_text(tiny_source.read_text().replace("42", "43"))
    build._outcome.cache_clear()
    assert build.library(tiny_source, torch.float32).answer() == 43
    assert len(list(unbuilt.iterdir())) == 2


def test_a_damaged_build_is_replaced(unbuilt, tiny_source, monkeypatch):
    build.library(tiny_source, torch.float32)
    (built,) = unbuilt.iterdir()
    damaged = unbuilt.with_name("other") / built.name  # this process would not load the first path again
    damaged.parent.mkdir()
    damaged.write_bytes(b"")
    monkeypatch.setenv("INTERP_KERNELS_CACHE", str(damaged.parent))
    build._outcome.cache_clear()
    assert build.library(tiny_source, torch.float32).answer() == 42
    assert damaged.stat().st_size > 0


def test_a_cache_folder_that_cannot_be_made_costs_only_the_reuse(unbuilt, tiny_source):
    unbuilt.write_text("a file is in the way")
    assert build.library(tiny_source, torch.float32).answer() == 42


def check_compiled(function, tensors, compiler):
    torch.compiler.reset()
    upstream = torch.randn_like(tensors[0])
    compiled = with_gradients(torch.compile(function, fullgraph=True, backend=compiler), tensors, upstream)
    for actual, expected in zip(compiled, with_gradients(function, tensors, upstream), strict=True):
        assert_near(actual, expected, 1e-4)


def test_each_path_compiles_into_one_graph_with_its_backward(backend):
    valid = spans_mask(20, (3, 20))
    check_compiled(partial(dash_attention, **SPARSE, valid=valid, backend=backend), attention_inputs(20), "aot_eager")
    check_compiled(partial(dial, backend=backend), steering_inputs(), "aot_eager")
    assert last_backend() == backend


def test_the_references_compile_too():
    torch.manual_seed(0)
    check_compiled(partial(dash_attention, **SPARSE, backend="reference"), attention_inputs(20), "eager")
    check_compiled(partial(dial, backend="reference"), steering_inputs(), "eager")


def test_inductor_runs_both_kernels_in_one_graph():
    def layer(q, k, v, u, directions, gate):
        return dial(dash_attention(q.transpose(1, 2), k, v, u, **SPARSE), directions, gate, 0.5).transpose(1, 2)

    torch.manual_seed(0)
    q, *others = attention_inputs(30)
    check_compiled(layer, [q.transpose(1, 2).contiguous(), *others, torch.randn(16, 2), torch.randn(16)], "inductor")


def test_a_compiled_call_takes_any_length_and_a_cache():
    torch.manual_seed(0)
    torch.compiler.reset()
    (q, k, v, u), cache = attention_inputs(40), SummaryCache()
    whole = torch.compile(partial(dash_attention, **SPARSE), fullgraph=True, dynamic=True, backend="aot_eager")
    step = torch.compile(partial(dash_attention, **SPARSE, cache=cache), backend="aot_eager")
    expected = dash_attention(q, k, v, u, **SPARSE)
    for last in (31, 32, 33, 34):
        assert_near(whole(q[:, :, :last], k[:, :, :last], v[:, :, :last], u), expected[:, :, :last], 1e-5)
        row = slice(last - 1, last)
        assert_near(step(q[:, :, row], k[:, :, :last], v[:, :, :last], u), expected[:, :, row], 1e-5)


def test_a_nan_control_is_refused_inside_a_compiled_graph():
    torch.compiler.reset()
    *weights, control = steering_inputs()
    with pytest.raises(KernelError, match="NaN"):
        torch.compile(dial, fullgraph=True, backend="aot_eager")(*weights, control * torch.nan)


def test_autocast_and_inference_mode_change_nothing(cpu_backend):
    attention, steering = attention_inputs(40), steering_inputs()

    def run():
        return dash_attention(*attention, **SPARSE, cache=SummaryCache(), backend=cpu_backend), dial(
            *steering, backend=cpu_backend
        )

    plain = run()
    with torch.autocast("cpu"), torch.inference_mode():
        assert all(map(torch.equal, run(), plain))
