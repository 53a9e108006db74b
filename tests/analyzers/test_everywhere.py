"""Every built-in analyzer finds the same, wherever the model's layers are and whatever wraps it."""

import copy
from functools import cache

import pytest

import interp
from interp.analyzers.base.registry import _BUILT_IN
from interp.analyzers.conformance import sample_model
from tests.analyzers.needs import run_small
from tests.findings import assert_same_findings
from tests.interop.peers import bridge_of
from tests.pretend_devices import MPS, TWO, PretendDevices, spread

pytestmark = pytest.mark.filterwarnings("ignore::interp.errors.InterpWarning")


@cache
def usual(name):
    model = sample_model()
    return model, run_small(name, model)


@pytest.mark.parametrize("home", ["two devices", "no float64", "a bridge", "nnsight"])
@pytest.mark.parametrize("name", _BUILT_IN)
def test_an_analyzer_finds_the_same_everywhere(name, home):
    import nnsight

    if (name, home) == ("diff", "a bridge"):
        pytest.skip("A bridge's weights cannot be compared with a plain model's, which test_diff.py covers.")
    model, expected = usual(name)
    module = copy.deepcopy(model.module)
    if home in ("a bridge", "nnsight"):
        wrapped = bridge_of(module) if home == "a bridge" else nnsight.NNsight(module)
        found = run_small(name, interp.load(wrapped, tokenizer=model.tokenizer))
    else:
        with PretendDevices():
            module = spread(module, *(TWO if home == "two devices" else MPS))
            found = run_small(name, interp.load(module, tokenizer=model.tokenizer))
    assert_same_findings(found, expected)
