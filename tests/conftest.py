import gc
import os
import uuid

os.environ.setdefault("WANDB_MODE", "disabled")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers fill the cores between them
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

from tests.models import FAMILIES, REAL, real_model, tiny_model

# By default the collector keeps scanning the imported libraries for cycles.
gc.set_threshold(100_000, 20, 100)


@pytest.fixture(autouse=True)
def interp_cache(tmp_path_factory, monkeypatch):
    """Where commands keep their work: a folder of the test's own, made only if it is used."""
    folder = tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex
    monkeypatch.setenv("INTERP_CACHE", str(folder))
    return folder


@pytest.fixture(params=FAMILIES)
def tiny(request):
    """A fresh tiny random model of each family."""
    return tiny_model(request.param)


@pytest.fixture(params=REAL)
def real(request):
    """Each pretrained model, shared by all tests."""
    return real_model(request.param)


@pytest.fixture
def gpt2():
    return real_model("gpt2")


@pytest.fixture
def pythia():
    return real_model("pythia")


@pytest.fixture
def smollm2():
    return real_model("smollm2")


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report their objects as leaked at exit


def pytest_collection_modifyitems(items):
    for item in items:
        if {"real", *REAL} & set(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.real)
