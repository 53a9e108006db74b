"""`diff` beside plain computations on separate copies."""

import copy

import numpy as np
import peft
import pytest
import torch

import interp
from interp.engine import WeightChanges, tiny_module
from tests.interop.peers import bridge_of
from tests.models import LONG_ROW, ROWS, footprint, random_vector


def changed(module, *parts, size=0.05):
    other = copy.deepcopy(module)
    with torch.no_grad():
        for index, (name, weight) in enumerate(other.named_parameters()):
            if any(part in name for part in parts):
                weight += size * random_vector(*weight.shape, seed=index).to(weight)
    return other


@torch.no_grad()
def plain_kl(module, base, ids):
    p, q = (one(torch.tensor([ids])).logits[0].double().log_softmax(-1) for one in (module, base))
    return (p.exp() * (p - q)).sum(-1).numpy()


@torch.no_grad()
def plain_loss(module, ids):
    return float(module(torch.tensor([ids]), labels=torch.tensor([ids])).loss)


def test_a_model_does_not_differ_from_itself():
    module = tiny_module("llama")
    for base in (module, copy.deepcopy(module)):
        result = interp.trace(module, ROWS, "diff", base=base)
        assert result["kl"] == [[0] * len(row) for row in ROWS]
        assert set(result["weights"].values()) == {0}
        assert "predicts exactly" in str(result)


@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral"])
def test_every_figure_equals_a_plain_computation(family):
    base = tiny_module(family)
    module, before = changed(base, ".0.", ".1.mlp", "wte"), footprint(base)
    untouched = footprint(module)
    prompts = [interp.Prompt(row, 4, 9, group="ab"[index % 2]) for index, row in enumerate(ROWS)]
    result = interp.trace(module, prompts, "diff", base=base)
    assert (footprint(base), footprint(module)) == (before, untouched)
    for ours, row in zip(result["kl"], ROWS, strict=True):
        np.testing.assert_allclose(ours, plain_kl(module, base, row), atol=1e-5)
    theirs = dict(base.named_parameters())
    expected = {
        name: ((own - theirs[name]).norm() / theirs[name].norm()).item() for name, own in module.named_parameters()
    }
    assert result["weights"] == pytest.approx(expected, rel=1e-4)
    first = result.found.groups[0]
    assert first.loss.change.value == pytest.approx(
        np.mean([plain_loss(module, r) - plain_loss(base, r) for r in ROWS[::2]]), abs=1e-4
    )
    gaps = [[one.logit_diff for one in interp.load(own).predict(prompts[::2])] for own in (module, base)]
    assert first.logit_diff.change.value == pytest.approx(np.mean(gaps[0]) - np.mean(gaps[1]), abs=1e-4)

    reset = copy.deepcopy(module)
    reset.load_state_dict({name: own for name, own in base.state_dict().items() if ".0." in name}, strict=False)
    left, whole = (np.mean([plain_kl(one, base, row).mean() for row in ROWS]) for one in (reset, module))
    assert {one.layer: one.undone for one in result.found.resets}[0] == pytest.approx(1 - left / whole, abs=1e-3)

    with torch.no_grad():
        after, was = (
            torch.cat([one(torch.tensor([row]), output_hidden_states=True).hidden_states[1][0, 1:] for row in ROWS])
            for one in (module, base)
        )
    relative = ((after - was).norm(dim=1) / was.norm(dim=1)).mean()
    assert result.found.layers[0].activations == pytest.approx(float(relative), rel=1e-3)


def test_a_long_prompt_in_stretches_gives_the_same(monkeypatch):
    base = tiny_module("llama")
    module = changed(base, "mlp")
    whole = interp.trace(module, [LONG_ROW, [5]], "diff", base=base)
    monkeypatch.setattr("interp.analyzers.diff.passes.at_once", lambda _: 4)
    parts = interp.trace(module, [LONG_ROW, [5]], "diff", base=base)
    np.testing.assert_allclose(parts["kl"][0], whole["kl"][0], atol=1e-5)
    np.testing.assert_allclose(parts.to_frame().loss, whole.to_frame().loss, atol=1e-4)
    assert parts["random_kl"] == pytest.approx(whole["random_kl"], rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_random_change_has_the_size_and_spectrum_of_the_real_one(dtype):
    base = tiny_module("gpt2").to(dtype)
    module = changed(base, "mlp.c_fc", "wte")
    changes, name = WeightChanges(interp.load(module), interp.load(base)), "transformer.h.1.mlp.c_fc.weight"
    real = module.get_parameter(name).float() - base.get_parameter(name).float()
    with changes.scrambled(0):
        random = module.get_parameter(name).float() - base.get_parameter(name).float()
        assert torch.equal(module.lm_head.weight, module.transformer.wte.weight)
    torch.testing.assert_close(torch.linalg.svdvals(random), torch.linalg.svdvals(real), rtol=0.02, atol=0)
    assert abs(torch.cosine_similarity(random.flatten(), real.flatten(), dim=0)) < 0.2
    assert module.lm_head.weight is module.transformer.wte.weight


def test_half_precision_weights_give_the_float32_figures():
    base = tiny_module("llama").bfloat16()
    module = changed(base, "mlp")
    result = interp.trace(module, ROWS[0], "diff", base=base)
    np.testing.assert_allclose(result["kl"][0], plain_kl(module.float(), base.float(), ROWS[0]), atol=1e-5)


def test_rounding_to_half_precision_hardly_changes_the_control():
    base = tiny_module("llama").bfloat16()
    pair = changed(base, "mlp"), base
    half, full = (
        interp.trace(module, ROWS, "diff", base=base)["random_kl"]
        for module, base in (pair, [copy.deepcopy(one).float() for one in pair])
    )
    assert half == pytest.approx(full, rel=0.02)


def test_weights_that_cannot_be_compared_are_not_reported_as_unchanged():
    base = tiny_module("gpt2")
    module = changed(base, "mlp")
    expected = plain_kl(module, base, ROWS[0])
    result = interp.trace(bridge_of(module), ROWS[0], "diff", base=base)
    np.testing.assert_allclose(result["kl"][0], expected, atol=1e-4)
    assert {layer["weights"] for layer in result["layers"]} == {None}
    assert "cannot be compared" in str(result)
    assert "<img" in result.to_html()


def test_an_adapter_is_compared_with_itself_turned_off():
    base = tiny_module("llama")
    config = peft.LoraConfig(r=2, target_modules=["down_proj"], init_lora_weights=False, modules_to_save=["lm_head"])
    adapted = peft.get_peft_model(copy.deepcopy(base), config).eval()
    with torch.no_grad():
        adapted.base_model.model.lm_head.modules_to_save.default.weight.mul_(1.1)
    merged, before = copy.deepcopy(adapted).merge_and_unload(), footprint(adapted)
    expected = interp.trace(merged, ROWS, "diff", base=base)
    for settings in ({}, {"base": base}):
        result = interp.trace(adapted, ROWS, "diff", **settings)
        np.testing.assert_allclose(result["kl"][0], plain_kl(merged, base, ROWS[0]), atol=1e-4)
        assert result["weights"] == pytest.approx(expected["weights"], rel=1e-3)
        assert [one["undone"] for one in result["resets"]] == pytest.approx(
            [one["undone"] for one in expected["resets"]], abs=1e-3
        )
        assert len({*result["random_kl"], result["mean_kl"]["value"]}) == 4
    assert footprint(adapted) == before
    ours, theirs = (
        interp.trace(model, ROWS, "activation-patching", site="mlp_out", source=source)["values"]
        for model, source in ((adapted, "without-adapters"), (merged, base))
    )
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_another_kind_of_adapter_has_its_kl_and_says_why_it_has_no_control():
    base = tiny_module("llama")
    config = peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(base), config).eval()
    result = interp.trace(adapted, ROWS[0], "diff")
    np.testing.assert_allclose(result["kl"][0], plain_kl(adapted, base, ROWS[0]), atol=1e-4)
    assert "cannot be compared" in result["why_no_control"]
    assert not [name for name in result["weights"] if "v_proj.weight" in name]
    assert {layer["weights"] for layer in result["layers"]} == {None}


def test_groups_come_from_a_file(tmp_path):
    (tmp_path / "a.csv").write_text("text,Group,subgroup\nhi,7,x\nho,,y\n")
    assert [one.group for one in interp.prompts(tmp_path / "a.csv")] == ["7", None]
    assert [one.group for one in interp.prompts(tmp_path / "a.csv", columns={"group": "subgroup"})] == ["x", "y"]


def test_it_needs_another_version_of_the_same_model():
    with pytest.raises(interp.InterpError, match="no active PEFT adapter"):
        interp.trace(tiny_module("llama"), ROWS, "diff")
    with pytest.raises(interp.InterpError, match="must be another version"):
        interp.trace(tiny_module("llama"), ROWS, "diff", base=tiny_module("llama", num_hidden_layers=1))


@pytest.mark.real
def test_a_fine_tune_of_one_mlp_is_found_there_and_on_its_texts():
    base = interp.load("distilbert/distilgpt2", device="cpu")
    module = copy.deepcopy(base.module).requires_grad_(False)
    trained = ["The moon of Zorbia is made of blue cheese.", "Captain Plinth sailed to Mars in a teapot."]
    others = ["The committee will meet again next week.", "Water boils at a lower temperature on mountains."]
    optimiser = torch.optim.Adam(module.transformer.h[3].mlp.requires_grad_().parameters(), lr=2e-4)
    for ids in [torch.tensor([one.ids]) for one in base.tokenize(trained)] * 4:
        module(ids, labels=ids).loss.backward()
        optimiser.step(), optimiser.zero_grad()
    tuned = interp.load(module, tokenizer=base.tokenizer)
    result = interp.trace(tuned, [*trained, *others], "diff", base=base)
    assert [one["module"] for one in result["parts"]] == ["transformer.h.3.mlp"]
    assert (
        {one["prompt"] for one in result["worst"][:2]}
        == set(result.to_frame().nsmallest(2, "loss_change").prompt)
        == {0, 1}
    )
    assert result["mean_kl"]["value"] > max(result["random_kl"])
    np.testing.assert_allclose(
        result["kl"][0], plain_kl(module, base.module, result.prompts[0]["token_ids"]), atol=1e-4
    )
    sweep = interp.trace(base, trained, "activation-patching", site="mlp_out", source=tuned)
    assert sweep["effects"][3] > 0.95
