import pytest
import torch

import interp
from interp.analyzers.counterfactual.metrics import log_probabilities
from tests.models import ROWS, SHORT
from tests.plain_hooks import plain_sites


def test_each_layer_equals_the_models_own_norm_and_head(real):
    (lens,) = interp.trace(real, interp.Prompt(SHORT, " Paris", " London"), "lens", last=2)["lenses"]
    sites = plain_sites(real.module, real.tokenizer(SHORT).input_ids)
    trunk = real.module.base_model
    norm = next(getattr(trunk, name) for name in ("ln_f", "final_layer_norm", "norm") if hasattr(trunk, name))
    paris, london = (real.tokenizer(word).input_ids[0] for word in (" Paris", " London"))
    streams = [sites["resid_pre.0"], *(sites[f"resid_post.{layer}"] for layer in range(real.n_layers))]
    for row, top_probs, stream in zip(lens["layers"], lens["top_probs"], streams, strict=True):
        with torch.no_grad():
            logits = real.module.lm_head(norm(stream))[0]
        probs = logits.softmax(-1)
        assert row["top_probs"] == pytest.approx(probs[-1].topk(5).values.tolist(), rel=2e-3, abs=1e-12)
        assert row["logit_diff"] == pytest.approx((logits[-1, paris] - logits[-1, london]).item(), abs=2e-3)
        assert top_probs == pytest.approx(probs[-2:].amax(-1).tolist(), rel=2e-3)
    assert lens["layers"][-1]["answer_prob"] == pytest.approx(sites["logits"][0, -1].softmax(0)[paris].item(), rel=2e-3)


def test_edits_are_honoured_and_recorded(tiny):
    prompt = interp.Prompt(ROWS[0], 3, 4)
    clean = interp.trace(tiny, prompt, "lens").to_frame()["logit_diff"]
    with tiny.edit(interp.Ablate("mlp_out.1"), interp.Add("logits", torch.arange(97.0))):
        result = interp.trace(tiny, prompt, "lens")
        expected = tiny.module(torch.tensor(ROWS[:1])).logits[0, -1]
    edited = result.to_frame()["logit_diff"]
    assert (edited == clean).tolist() == [True, True, False, False]
    assert edited.iloc[-1] == pytest.approx((expected[3] - expected[4]).item(), abs=1e-4)
    assert [(edit["type"], edit["site"]) for edit in result["edits"]] == [("Ablate", "mlp_out.1"), ("Add", "logits")]
    assert result["edits"][1]["vector"]["shape"] == [97]


def test_log_probabilities_keep_the_small_terms_of_a_large_vocabulary():
    logits = torch.randn(2, 262_144, generator=torch.Generator().manual_seed(0))
    logits[:, 0] = 17
    assert log_probabilities(logits)[:, 0].tolist() == pytest.approx(logits.double().log_softmax(1)[:, 0], abs=2e-6)
