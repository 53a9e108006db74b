"""A test that takes `backend` runs on every fast path.

Triton must be told to interpret before anything imports it, so without a GPU its share of those tests runs in a
process of its own, which test_triton.py starts.
"""

import os

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
BACKENDS = ["torch", "cpp"] + ["triton"] * (INTERPRETED or torch.cuda.is_available())


@pytest.fixture(params=BACKENDS)
def backend(request):
    on_gpu = request.param == "triton" and not INTERPRETED
    with torch.device("cuda" if on_gpu else "cpu"):
        torch.manual_seed(0)
        yield request.param


@pytest.fixture(params=["reference", "torch", "cpp"])
def cpu_backend(request):
    """The paths that take float64."""
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def threads():
    """Sets torch's thread count for the length of a test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
