"""Answers of several tokens in the analyzers that use gradients or direct effects."""

import numpy as np
import pytest
import torch

import interp
from interp import Prompt
from tests.interop.peers import raw
from tests.plain_hooks import hooked_logits

PROMPTS = [
    Prompt(" a b c", "d e", "xy", " a x c", score="sequence", verbatim=True),
    Prompt(" it b", "q", " z w", " it c", score="sequence", verbatim=True),
]


def log_probability(model, text, answer):
    start, ids = (list(model.tokenize(own)[0].ids) for own in (text, text + answer))
    log_probs = hooked_logits(model.module, ids, {}).log_softmax(-1)
    return sum(float(log_probs[at - 1, ids[at]]) for at in range(len(start), len(ids)))


def margins(model, side="text"):
    return [
        np.subtract(*(log_probability(model, getattr(p, side), a) for a in (p.answer, p.contrast))) for p in PROMPTS
    ]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_parts_add_up_to_the_log_probabilities(family):
    model = raw(family)
    result = interp.trace(model, PROMPTS, "attribution")
    assert np.sum(result["values"], 1) == pytest.approx(margins(model), abs=1e-3)
    alone = interp.trace(model, Prompt(" a b c", "d e", score="sequence", verbatim=True), "attribution")
    assert np.sum(alone["values"]) == pytest.approx(log_probability(model, " a b c", "d e"), abs=1e-3)


@pytest.mark.filterwarnings("ignore:The whole model:interp.errors.InterpWarning")
def test_edges_are_scored_by_the_log_probabilities():
    model = raw("llama")
    result = interp.trace(model, PROMPTS, "eap", steps=300, verify=2)
    full, empty = np.mean(margins(model)), np.mean(margins(model, "corrupt"))
    assert (result["full"], result["empty"]) == pytest.approx((full, empty), abs=1e-4)
    # Integrated gradients are complete: the edges that leave the embedding carry the whole change.
    assert np.nansum(np.array(result["scores"][0], dtype=float)) == pytest.approx(empty - full, rel=0.05)
    kept = interp.trace(model, PROMPTS, "faithfulness", circuit=["0.1", "mlp_out.0"], controls=2)
    assert (kept["full"], len(kept.prompts)) == (pytest.approx(full, abs=1e-4), 2)


def test_attribution_patching_is_the_slope_of_the_log_probabilities():
    model = raw("llama")
    result = interp.trace(model, PROMPTS, "attribution-patching", site="mlp_out.1", replacement="zero", verify=1)
    slopes = []
    for factor in (0.99, 1.01):
        with model.edit(interp.Apply("mlp_out.1", lambda x, factor=factor: torch.mul(x, factor))):
            slopes.append(np.mean([one.logit_diff for one in model.predict(PROMPTS)]))
    assert result["clean"] == pytest.approx(np.mean(margins(model)), abs=1e-4)
    assert result["scores"][0] == pytest.approx((slopes[0] - slopes[1]) / 0.02, rel=0.02)
