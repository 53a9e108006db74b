import math
import random
from functools import partial

import pytest
import torch
from interp_kernels import dial, dial_bound, last_backend

from tests.kernels.cases import assert_near, restrided, with_gradients

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def adapter(dim, rank, size=1.0):
    return size * torch.randn(dim, rank) / dim**0.5, torch.randn(dim)


def test_a_case_worked_by_hand(cpu_backend):
    hidden, directions = torch.tensor([3.0, 4.0]), torch.tensor([[1.0], [-0.5]])
    z = (3 - 2) / math.sqrt(12.5 + 1e-6)
    expected = [3 + 8 * 0.5 * math.tanh(1.5) * math.tanh(z), 4 + 8 * 0.75 * math.tanh(1.5) * math.tanh(-z / 2)]
    out = dial(hidden, directions, torch.tensor([0, math.log(3)]), 3.0, temperature=2.0, scale=8.0, backend=cpu_backend)
    assert out.tolist() == pytest.approx(expected, abs=1e-6)
    assert last_backend() == cpu_backend


@pytest.mark.parametrize("seed", range(18))
def test_outputs_and_gradients_match_the_reference(backend, seed):
    choose, dtype = random.Random(seed).choice, DTYPES[seed % 3]
    torch.manual_seed(seed)
    batch, tokens, dim = choose([1, 2, 3]), choose([1, 7, 19]), choose([1, 5, 64, 100, 300])
    hidden = restrided(3 * torch.randn(batch, tokens, dim).to(dtype), choose(["plain", "swapped", "sliced", "columns"]))
    directions, gate = adapter(dim, choose([1, 4, 16, 21, 40]))
    control = torch.randn(choose([(), (batch,), (batch, tokens), (1, tokens), (batch, 1)]))
    tensors = [hidden, restrided(directions, choose(["plain", "columns"])), gate, control, torch.tensor(0.7)]
    steer, upstream = partial(dial, phi=choose(["rms", "identity"]), scale=choose([1.0, 4.0])), torch.randn_like(hidden)
    actual = with_gradients(partial(steer, backend=backend), tensors, upstream)
    expected = with_gradients(partial(steer, backend="reference"), tensors, upstream, torch.float64)
    assert actual[0].dtype == dtype
    for got, wanted in zip(actual, expected, strict=True):
        assert_near(got, wanted, max(torch.finfo(got.dtype).eps / 2, 2e-5))


@pytest.mark.parametrize("path", ["torch", "cpp"])
def test_rows_shared_among_threads_and_tiles(path, threads):
    threads(3)
    tensors, upstream = [torch.randn(301, 1000), *adapter(1000, 16), torch.randn(301)], torch.randn(301, 1000)
    actual = with_gradients(partial(dial, backend=path), tensors, upstream, torch.float64)
    expected = with_gradients(partial(dial, backend="reference"), tensors, upstream, torch.float64)
    for got, wanted in zip(actual, expected, strict=True):
        assert_near(got, wanted, 1e-12)


@pytest.mark.parametrize("phi", ["rms", "identity"])
def test_gradients_match_finite_differences(cpu_backend, phi):
    tensors = [torch.randn(2, 3, 5), *adapter(5, 2), torch.randn(2, 3), torch.tensor(0.8)]
    steer = partial(dial, phi=phi, scale=2.0, backend=cpu_backend)
    assert torch.autograd.gradcheck(steer, [tensor.double().requires_grad_() for tensor in tensors])


def test_a_control_per_sequence_is_not_taken_for_one_per_token(backend):
    hidden, weights, control = torch.randn(3, 3, 8), adapter(8, 2), torch.tensor([-1.0, 0.3, 2.0])
    alone = [
        dial(rows, *weights, float(value), backend="reference") for rows, value in zip(hidden, control, strict=True)
    ]
    assert_near(dial(hidden, *weights, control, backend=backend), torch.stack(alone), 1e-6)


def test_the_change_is_zero_at_zero_odd_and_monotone(backend):
    hidden, controls = 0.01 * torch.randn(1, 40), torch.linspace(-4, 4, 17)
    change = dial(hidden.expand(17, 40), *adapter(40, 4), controls, backend=backend) - hidden
    assert not change[8].any()
    assert_near(change, -change.flip(0), 1e-7)
    assert (change.diff(dim=0) * change[-1].sign() >= 0).all()
    assert (change[-1] != 0).all()


@pytest.mark.parametrize("control", [1e4, math.inf, -math.inf])
def test_a_saturated_change_reaches_the_bound(backend, control):
    hidden, (directions, gate) = 1e-3 * torch.randn(16, 32), adapter(32, 8, size=30)
    bound = dial_bound(gate, scale=3.0)
    assert float(bound) == pytest.approx(3 / (1 + math.exp(-gate.max())))
    change = dial(hidden, directions, gate, control, scale=3.0, backend=backend) - hidden
    assert float(change.abs().max() / bound) == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("opening", [0.3, 0.5, 1e-6])
def test_strict_mode_holds_the_bound_that_rounding_breaks(backend, dtype, opening):
    hidden = (torch.randn(32, 128) * torch.logspace(-12, 3.5, 128)).to(dtype)
    directions, gate = adapter(128, 8, size=300)[0], torch.full((128,), opening).logit()
    loose, strict = (dial(hidden, directions, gate, 1e4, strict=mode, backend=backend) for mode in (False, True))
    bound = dial_bound(gate).double()
    assert (loose.double() - hidden.double()).abs().max() > bound
    assert 0.9 * bound < (strict.double() - hidden.double()).abs().max() <= bound
    assert ((strict == loose) | (strict == torch.nextafter(loose, hidden))).all()


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_a_control_of_zero_returns_every_finite_number_unchanged(backend, dtype):
    numbers = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    hidden = numbers.masked_fill(~(numbers.abs() < 1e18) | (numbers.abs() < 1e-30), 0).view(64, 1024)
    assert torch.equal(dial(hidden, *adapter(1024, 2), 0.0, strict=True, backend=backend), hidden)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_the_result_is_rounded_once_to_nearest(backend, dtype):
    hidden, weights = (torch.randn(16, 128) * torch.logspace(-7, 2, 128)).to(dtype), adapter(128, 4)
    steer = partial(
        dial, directions=weights[0], gate=weights[1] - torch.linspace(15, 0, 128), control=1.0, backend=backend
    )
    assert torch.equal(steer(hidden), steer(hidden.float()).to(dtype))


def test_an_infinite_control_leaves_gradients_finite(backend):
    tensors = [torch.randn(2, 8), *adapter(8, 2), torch.tensor([math.inf, -math.inf]), torch.tensor(0.5)]
    _, *gradients = with_gradients(partial(dial, backend=backend), tensors, torch.randn(2, 8))
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert not gradients[3].any()


def test_strict_mode_leaves_gradients_alone(cpu_backend):
    tensors, upstream = [80 * torch.randn(4, 32).bfloat16(), *adapter(32, 4, size=3)], torch.randn(4, 32)
    loose, strict = (
        with_gradients(partial(dial, control=9.0, strict=mode, backend=cpu_backend), tensors, upstream)
        for mode in (False, True)
    )
    assert not torch.equal(loose[0], strict[0])
    assert all(map(torch.equal, loose[1:], strict[1:]))
