import pytest
import torch
from interp_kernels import dash_attention, dash_routing
from torch.nn.functional import scaled_dot_product_attention

from tests.kernels.cases import assert_near, attention_inputs, spans_mask, with_gradients

SPARSE = {"chunk_size": 8, "gamma": 8.0, "sigma": 1.0}


def dense(q, k, v):
    return scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True, enable_gqa=True)


def test_one_chunk_is_dense_attention(backend):
    q, k, v, u = attention_inputs(23)
    assert_near(dash_attention(q, k, v, u, gamma=50.0, prior="raw", backend=backend), dense(q, k, v), 1e-6)


@pytest.mark.parametrize("sigma", [0.5, 1e6])
def test_gamma_zero_is_dense_attention(backend, sigma):
    q, k, v, u = attention_inputs(70, group=3)
    assert_near(dash_attention(q, k, v, u, 16, gamma=0.0, sigma=sigma, backend=backend), dense(q, k, v), 2e-6)
    assert dash_routing(q, k, u, 16, gamma=0.0, backend=backend).sparsity == 0


@pytest.mark.parametrize("new", [1, 5, 20])
def test_tokens_on_a_cache_equal_those_rows_of_a_prefill(backend, new):
    q, k, v, u = attention_inputs(49)
    prefill = dash_attention(q, k, v, u, **SPARSE, backend=backend)
    assert_near(dash_attention(q[:, :, -new:], k, v, u, **SPARSE, backend=backend), prefill[:, :, -new:], 1e-5)


def test_later_tokens_never_change_earlier_outputs(backend):
    inputs, others = attention_inputs(50), attention_inputs(50)
    changed = [torch.cat([a[:, :, :29], 9 * b[:, :, 29:]], 2) for a, b in zip(inputs[:3], others[:3], strict=True)]
    before = dash_attention(*inputs, **SPARSE, backend=backend)
    assert_near(dash_attention(*changed, inputs[3], **SPARSE, backend=backend)[:, :, :29], before[:, :, :29], 1e-5)


def test_on_the_sequence_grid_a_padded_sequence_gives_what_it_gives_alone(backend):
    q, k, v, u = attention_inputs(44, batch=2)
    spans = [(11, 44), (3, 30)]
    out = dash_attention(q, k, v, u, **SPARSE, valid=spans_mask(44, *spans), grid="sequence", backend=backend)
    for row, (start, end) in enumerate(spans):
        alone = dash_attention(*(t[row, None, :, start:end] for t in (q, k, v)), u, **SPARSE, backend="reference")
        assert_near(out[row, None, :, start:end], alone, 1e-5)
        assert not out[row, :, :start].any()
        assert not out[row, :, end:].any()


def test_what_padding_holds_reaches_neither_outputs_nor_gradients(backend):
    *tensors, u = attention_inputs(36, batch=2)
    valid, upstream = spans_mask(36, (10, 31), (0, 0)), torch.randn_like(tensors[0])
    poisoned = [tensor.masked_fill(~valid[:, None, :, None], torch.nan) for tensor in tensors]
    results = (
        with_gradients(
            lambda *t, name=name: dash_attention(*t, **SPARSE, valid=valid, backend=name), [*given, u], upstream
        )
        for given, name in ((poisoned, backend), (tensors, "reference"))
    )
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, 1e-4)


@pytest.mark.parametrize("alpha", [1.5, 1.25])
def test_a_nan_key_shows_in_every_later_token_instead_of_being_routed_around(backend, alpha):
    q, k, v, u = attention_inputs(40)
    k[0, 0, 10, 0] = torch.nan
    out = dash_attention(q, k, v, u, **SPARSE, alpha=alpha, backend=backend)
    assert out[:, :, 10:].isnan().all()
    assert out[:, :, :8].isfinite().all()


def test_scores_far_above_the_own_chunks_do_not_overflow(backend):
    q, k, v, u = attention_inputs(48)
    k[:, :, 8:16] *= 100
    expected = dash_attention(q.double(), k.double(), v.double(), u, 8, gamma=0.0, backend="reference")
    assert_near(dash_attention(q, k, v, u, 8, gamma=0.0, backend=backend), expected, 1e-4)


def test_routing_on_a_case_worked_by_hand(backend):
    """Scores 1, 0.5 and -2 under sparsemax: the threshold is 0.25, which leaves 0.75 and 0.25."""
    k = torch.tensor([1.5, 0.5, 0.5, 0.5, -2.0, -2.0, 7.0]).view(1, 1, 7, 1)
    routing = dash_routing(torch.ones(1, 1, 1, 1), k, torch.zeros(1, 1), 2, sigma=2.0, alpha=2.0, backend=backend)
    assert routing.weights.flatten().tolist() == pytest.approx([0.75, 0.25, 0, 0], abs=1e-6)
    assert routing.bias.flatten().tolist() == pytest.approx([0.274653, -0.274653, -torch.inf, 0], abs=1e-5)
    assert (routing.active.item(), routing.visible.item(), routing.sparsity) == (3, 4, 0.25)


@pytest.mark.parametrize("alpha", [1.02, 1.25, 1.5, 2.0, 3.0])
@pytest.mark.parametrize("spread", [0.0, 0.01, 0.1, 30.0])
def test_the_solver_converges_on_long_flat_rows_and_on_peaked_ones(backend, alpha, spread):
    """With chunks of one token and d = 1, the keys are the scores."""
    k = spread * torch.randn(1, 1, 2500, 1)
    q, u = torch.ones(1, 1, 1, 1), torch.zeros(1, 1)
    weights = dash_routing(q, k, u, 1, alpha=alpha, backend=backend).weights
    exact = dash_routing(q.double(), k.double(), u, 1, alpha=alpha, backend="torch").weights.flatten()
    inside, scores = exact > 1e-12, (alpha - 1) * k.flatten().double()
    thresholds = (scores - exact ** (alpha - 1))[inside]  # entmax is the one solution of these three conditions
    assert float(exact.sum()) == pytest.approx(1, abs=1e-9)
    assert thresholds.max() - thresholds.min() < 1e-9
    assert (scores[:-1][exact[:-1] == 0] <= thresholds.max()).all()
    assert float(weights.sum()) == pytest.approx(1, abs=2e-5)
    assert_near(weights.flatten(), exact, 2e-5)


def test_alpha_near_one_keeps_chunks_whose_probability_underflows(backend):
    k = torch.tensor([0.0, -95.0, -105.0, 0.0]).view(1, 1, 4, 1)
    routing = dash_routing(torch.ones(1, 1, 1, 1), k, torch.zeros(1, 1), 1, alpha=1.01, backend=backend)
    assert routing.selected.flatten().tolist() == [True, True, False, True]
