import pytest
import torch
from transformers.pytorch_utils import Conv1D

from interp.engine import OneDNNMatmul, product
from tests.models import assert_near, random_vector


@pytest.mark.parametrize("shape", [(300,), (70, 300), (5, 14, 300)])
def test_products_equal_float64_whatever_the_strides(shape):
    wide, bias = random_vector(600, 400, seed=1), random_vector(400, seed=2)[::2]
    for weight in (wide[:300, :200], wide[::2, ::2], wide.T[:300, :200], wide[:300, :200].contiguous()):
        for x in (random_vector(*shape), random_vector(*shape[:-1], 600)[..., ::2]):
            assert_near(product(x, weight, bias), x.double() @ weight.double() + bias, 1e-5)


@pytest.mark.parametrize("layer", [torch.nn.Linear(300, 200), Conv1D(200, 300)])
def test_layers_give_the_same_outputs_and_keep_their_gradients(layer):
    x = random_vector(4, 20, 300)
    with OneDNNMatmul(torch.device("cpu")):
        assert layer(x).requires_grad
        with torch.no_grad():
            fast = layer(x)
    assert_near(fast, layer(x).detach(), 1e-5)


def test_the_gradient_of_the_input_to_a_frozen_layer_equals_float64():
    x, weight = random_vector(4, 20, 300).requires_grad_(), random_vector(200, 300, seed=1).T
    upstream = random_vector(4, 20, 200, seed=2)
    product(x, weight, random_vector(200)).mul_(upstream).sum().backward()
    assert_near(x.grad, upstream.double() @ weight.double().T, 1e-5)
