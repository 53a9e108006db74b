"""The Jacobian lens against TransformerLens's, the tuned lens against the logit lens, and Patchscopes against hooks."""

from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from transformer_lens.tools.analysis import JacobianLens

import interp
from tests.interop.peers import bridge, raw
from tests.models import ROWS, assert_near, tiny_model
from tests.plain_hooks import hooked_logits, plain_sites

TEXTS = [" it met a bird today and then", " to it a cat came by"]
PROSE = [" ".join(text.split())[:2000] for text in topics.values()]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_jacobian_lens_is_fitted_opened_and_read_as_in_transformerlens(family, tmp_path):
    model, peer = raw(family), bridge(family)
    theirs = JacobianLens.fit(peer, TEXTS, corpus="ours", skip_first_positions=2, show_progress=False)
    ours = interp.fit(model, TEXTS, "jacobian-lens", skip=2, test_windows=0)
    assert_near(ours.tensors["matrices"], torch.stack([theirs.jacobians[layer] for layer in (0, 1)]))

    theirs.save(str(tmp_path / "lens.pt"), dtype=torch.float32)
    ours.save(tmp_path / "lens")
    read = theirs.readout(peer, TEXTS[1], positions=[-1], return_full_logits=True)
    expected = [float(read.lens_logits[layer][0].softmax(-1).max()) for layer in (0, 1)]
    for path in ("lens.pt", "lens"):
        rows = interp.trace(model, TEXTS[1], interp.open(tmp_path / path))["lenses"][0]["layers"]
        assert [row["top_probs"][0] for row in rows[:2]] == pytest.approx(expected, rel=1e-3)


def test_steering_by_the_jacobian_lens_raises_the_token():
    model = raw("llama")
    lens, prompt = interp.fit(model, TEXTS, "jacobian-lens", skip=2, test_windows=0), interp.Prompt(TEXTS[1], 40)
    with model.edit(lens.steer(model, 40, layers=[0, 1])):
        steered = model.predict(prompt)[0]
    assert steered.answer_rank == 1 < model.predict(prompt)[0].answer_rank


@pytest.mark.parametrize(
    ("saved", "message"),
    [({"J": {0: torch.eye(3)[:2]}, "d_model": 3}, "not a Jacobian lens"), ({"J": Exception()}, "Cannot read")],
)
def test_a_file_that_is_no_lens_is_refused(saved, message, tmp_path):
    torch.save(saved, tmp_path / "x.pt")
    with pytest.raises(interp.InterpError, match=message):
        interp.open(tmp_path / "x.pt")


def test_a_published_lens_of_another_width_is_refused(tmp_path):
    torch.save({"J": {0: torch.eye(3)}, "d_model": 3, "n_prompts": 1, "source_layers": [0]}, tmp_path / "x.pt")
    with pytest.raises(interp.InterpError, match="width of 3"):
        interp.trace(raw(), TEXTS[0], interp.open(tmp_path / "x.pt"))


def test_the_tuned_lens_beats_the_logit_lens_on_other_text(gpt2):
    lens = interp.fit(gpt2, PROSE, "tuned-lens", layers=[2, 10], steps=12, test_windows=4)
    assert all(layer["gain"]["low"] > 0 for layer in lens["held_out"])
    ids = gpt2.tokenize("The committee met on Tuesday to discuss the plans for a new bridge over the river")[0].ids
    plain, module = plain_sites(gpt2.module, list(ids)), gpt2.module

    def kl(state):
        read = module.lm_head(module.transformer.ln_f(state[1:])).log_softmax(-1).detach()
        return torch.nn.functional.kl_div(read, plain["logits"][0, 1:].softmax(-1), reduction="batchmean")

    state = plain["resid_post.2"][0]
    assert kl(state @ lens.tensors["matrices"][0].T + lens.tensors["biases"][0]) < 0.8 * kl(state)


@pytest.mark.parametrize("layer", [None, 0])
def test_patchscopes_equals_a_hook_on_the_target(tiny, layer):
    result = interp.trace(tiny, interp.Prompt(ROWS[0], 11), "patchscopes", target=ROWS[2], placeholder=2, layer=layer)
    source, expected = plain_sites(tiny.module, ROWS[0]), []
    for own in range(tiny.n_layers - 1):
        state = source[f"resid_post.{own}"][0, -1]
        change = {f"resid_post.{own if layer is None else layer}": lambda x, state=state: x[2].copy_(state)}
        expected.append(float(hooked_logits(tiny.module, ROWS[2], change)[-1].softmax(-1)[11]))
    assert [row["answer_prob"] for row in result["lenses"][0]["layers"][:-1]] == pytest.approx(expected, rel=1e-3)


def test_patchscopes_continues_from_its_own_top_token():
    result = interp.trace(tiny_model("llama"), ROWS[0], "patchscopes", target=ROWS[2])
    assert np.isfinite(result.to_frame()["top_prob"]).all()
    result = interp.trace(raw("llama"), TEXTS[0], "patchscopes", target=" a a it", max_new_tokens=1)
    tops = [row["top_ids"][:1] for row in result["lenses"][0]["layers"][:-1]]
    assert result["continuations"][0] == raw("llama").tokenizer.batch_decode(tops, skip_special_tokens=True)
