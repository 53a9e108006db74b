import numpy as np
import pytest
import torch

import interp
from tests.models import IOI, ROWS, VOCAB, assert_near, random_vector, tiny_model
from tests.plain_hooks import plain_sites

MARY = interp.Prompt(IOI, " Mary", " John")


@pytest.mark.parametrize("folded", [False, True])
def test_the_parts_and_the_bias_sum_to_the_real_logit_difference(real, folded):
    result = interp.trace(real, MARY, "attribution", fold_value_biases=folded)
    logits = plain_sites(real.module, real.tokenizer(IOI).input_ids)["logits"][0, -1]
    mary, john = (real.tokenizer(name).input_ids[0] for name in (" Mary", " John"))
    assert result["components"][-1]["kind"] == "unembed_bias"
    assert sum(result["values"][0]) == pytest.approx((logits[mary] - logits[john]).item(), abs=1e-3)


def test_a_heads_part_equals_the_formula(gpt2):
    trunk = gpt2.module.transformer
    values = interp.trace(gpt2, MARY, "attribution", fold_value_biases=False).to_frame().set_index("component")["value"]
    sites = plain_sites(gpt2.module, gpt2.tokenizer(IOI).input_ids)
    written = sites["z.9"][0, -1, 9] @ trunk.h[9].attn.c_proj.weight[9 * 64 : 10 * 64]
    scale = (sites["resid_post.11"][0, -1].var(correction=0) + 1e-5).sqrt()
    direction = trunk.ln_f.weight * (trunk.wte.weight[5335] - trunk.wte.weight[1757])
    assert values["head 9.9"] == pytest.approx(((written - written.mean()) / scale @ direction).item(), abs=1e-4)


def test_the_name_movers_lead_and_beat_their_control(gpt2):
    """Wang et al.'s ranking is of the mean over IOI prompts; a single prompt need not follow it."""
    result = interp.trace(gpt2, interp.task(gpt2, "ioi", n=16), "attribution")
    values = result.to_frame().groupby("component", sort=False)["value"].mean()
    assert set(values.filter(like="head").nlargest(3).index) == {"head 9.6", "head 9.9", "head 10.0"}
    assert values["head 9.9"] > result["control"]["high"][values.index.get_loc("head 9.9")] > 0


def test_without_a_contrast_the_logit_is_taken_against_the_mean(tiny):
    result = interp.trace(tiny, [interp.Prompt(row, [3, 8]) for row in ROWS], "attribution")
    for row, values in zip(ROWS, result["values"], strict=True):
        logits = tiny.module(torch.tensor([row])).logits[0, -1]
        assert sum(values) == pytest.approx((logits[[3, 8]].mean() - logits.mean()).item(), abs=1e-4)
    assert all(low <= mean + 1e-9 for low, mean in zip(result["mean_interval"]["low"], result["mean"], strict=True))


def test_edits_get_a_part_of_their_own(tiny):
    with tiny.edit(
        interp.Ablate("z.1.2"), interp.Add("resid_post.0", random_vector(32)), interp.Add("final_norm", 1.0)
    ):
        values = (
            interp.trace(tiny, interp.Prompt(ROWS[0], 3, 4), "attribution", fold_value_biases=False)
            .to_frame()
            .set_index("component")["value"]
        )
        logits = tiny.module(torch.tensor(ROWS[:1])).logits[0, -1]
    assert values["head 1.2"] == 0
    assert values["edits"] != 0
    assert values.sum() == pytest.approx((logits[3] - logits[4]).item(), abs=1e-4)


@pytest.mark.parametrize("contrast", [4, None])
def test_repeating_a_prompt_does_not_narrow_the_control(contrast):
    model, prompt = tiny_model("gpt2"), interp.Prompt(ROWS[0], 3, contrast)
    once, often = (interp.trace(model, [prompt] * count, "attribution")["control"] for count in (1, 32))
    for end in ("low", "high"):
        assert often[end] == pytest.approx(once[end], abs=1e-4)


def test_without_a_contrast_the_control_spans_the_parts_of_the_other_tokens():
    model = tiny_model("gpt2")
    parts = np.array(
        interp.trace(model, [interp.Prompt(ROWS[0], token) for token in range(VOCAB)], "attribution")["values"]
    )
    control = interp.trace(model, interp.Prompt(ROWS[0], 3), "attribution")["control"]
    varying = parts.std(0) > 1e-6
    inside = (parts >= np.array(control["low"]) - 1e-6) & (parts <= np.array(control["high"]) + 1e-6)
    assert inside[:, varying].mean() == pytest.approx(0.95, abs=0.02)


def test_logits_are_not_averaged_with_logit_differences():
    with pytest.raises(interp.InterpError, match="1 of 2 prompts have no contrast, the first being prompt 1"):
        interp.trace(tiny_model("gpt2"), [interp.Prompt(ROWS[0], 3, 4), interp.Prompt(ROWS[1], 3)], "attribution")


def test_without_a_contrast_the_parts_sum_to_the_logit_over_a_whole_vocabulary(gpt2):
    text = "Pick one.\n (A) tea now\n (B) cake later"
    logits = plain_sites(gpt2.module, gpt2.tokenizer(text).input_ids)["logits"][0, -1].double()
    assert sum(interp.trace(gpt2, text, "attribution")["values"][0]) == pytest.approx(15.7308, abs=3e-4)
    assert float(logits.max() - logits.mean()) == pytest.approx(15.7308, abs=3e-4)


def test_the_direction_of_any_combination_of_logits_is_that_of_float64(gpt2):
    weights = -(2 * random_vector(50257)).double().softmax(0)
    weights[5] += 1
    expected = gpt2.module.transformer.ln_f.weight.double() * (weights @ gpt2.module.lm_head.weight.double())
    assert_near(gpt2.weights.unembedding().direction(weights).double(), expected - expected.mean(), 1e-6)


def test_the_control_has_the_scale_of_the_pair_that_is_explained():
    """Moving the contrast's column towards the answer's shrinks every part, and must shrink the control alike."""
    model, prompt = tiny_model("gpt_neox"), interp.Prompt(ROWS[0], 3, 4)
    far = interp.trace(model, prompt, "attribution")
    with torch.no_grad():
        columns = model.module.get_output_embeddings().weight
        columns[4] = columns[4].lerp(columns[3], 0.9)
    near = interp.trace(model, prompt, "attribution")
    assert near["mean"] == pytest.approx(np.array(far["mean"]) / 10, abs=1e-5)
    widths = [np.sum(one["control"]["high"]) - np.sum(one["control"]["low"]) for one in (near, far)]
    assert widths[0] == pytest.approx(widths[1] / 10, rel=0.05)


def test_heads_that_tell_two_weekdays_apart_beat_their_control(gpt2):
    result = interp.trace(gpt2, interp.Prompt("Today is Monday. Tomorrow is", " Tuesday", " Friday"), "attribution")
    head = int(result.to_frame().query("kind == 'head'")["value"].idxmax())
    assert result["mean"][head] > result["control"]["high"][head]
