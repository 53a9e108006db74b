"""Every built-in analyzer finds the same, wherever the model's layers are and whatever wraps it."""

import copy
from functools import cache

import pytest

import interp
from interp.analyzers.base.registry import _BUILT_IN, find_analyzer
from interp.analyzers.conformance import sample_data, sample_model, sample_prompts
from tests.analyzers.needs import needs
from tests.findings import assert_same_findings
from tests.interop.peers import bridge_of
from tests.pretend_devices import MPS, TWO, PretendDevices, spread

pytestmark = pytest.mark.filterwarnings("ignore::interp.errors.InterpWarning")


def run(name, model):
    settings = dict(needs(name))
    prompts = settings.pop("prompts", sample_prompts())
    settings.pop("model", None)
    if not hasattr(find_analyzer(name), "fit"):
        return interp.trace(model, prompts, name, **settings)
    fitted = interp.fit(model, settings.pop("data", sample_data()), name, **settings)
    if hasattr(fitted, "edits"):
        with model.edit(fitted):
            return interp.trace(model, prompts, "lens")
    return interp.trace(model, prompts, fitted) if hasattr(fitted, "run") else fitted


@cache
def usual(name):
    model = needs(name).get("model") or sample_model()
    return model, run(name, model)


@pytest.mark.parametrize("home", ["two devices", "no float64", "a bridge", "nnsight"])
@pytest.mark.parametrize("name", _BUILT_IN)
def test_an_analyzer_finds_the_same_everywhere(name, home):
    import nnsight

    model, expected = usual(name)
    module = copy.deepcopy(model.module)
    if home in ("a bridge", "nnsight"):
        wrapped = bridge_of(module) if home == "a bridge" else nnsight.NNsight(module)
        found = run(name, interp.load(wrapped, tokenizer=model.tokenizer))
    else:
        with PretendDevices():
            module = spread(module, *(TWO if home == "two devices" else MPS))
            found = run(name, interp.load(module, tokenizer=model.tokenizer))
    assert_same_findings(found, expected)
