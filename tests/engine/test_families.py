from dataclasses import replace

import pytest
import torch
import transformers

import interp
from interp.engine.architecture import families
from tests import oracles
from tests.models import LONG_ROW, MORE_FAMILIES, ROWS, assert_near, footprint, random_vector, tiny_model, tiny_module
from tests.plain_families import PATHS, family_sites

TEXT = (*MORE_FAMILIES, "bert", "roberta", "distilbert")
CODES = torch.tensor([LONG_ROW[:7], LONG_ROW[3:10]])
TENSORS = {
    "vit": {"pixel_values": random_vector(1, 3, 16, 16)},
    "dinov2": {"pixel_values": random_vector(1, 3, 16, 16)},
    "whisper": {"input_features": random_vector(1, 80, 100)},
    "musicgen_decoder": {"input_ids": CODES, "encoder_hidden_states": random_vector(1, 3, 32)},
    "musicgen": {"input_ids": torch.tensor([[1, 2, 3]]), "decoder_input_ids": CODES},
}


def test_every_written_family_has_an_independent_table():
    assert set(families.BUILT_IN) <= set(PATHS) == {*TEXT, *TENSORS}


@pytest.mark.parametrize("family", TEXT)
def test_a_batch_of_text_equals_plain_hooks_on_each_prompt(family):
    model, eager = tiny_model(family), tiny_module(family, attention="eager")
    before = footprint(model.module)
    assert all(check.passed for check in model.check())
    acts = model.capture([*ROWS, LONG_ROW], model.sites)
    for row, ids in enumerate([*ROWS, LONG_ROW]):
        sites = family_sites(eager, lambda module, ids=ids: module(torch.tensor([ids])))
        sites["logits"] = sites.pop("output")
        for site, value in sites.items():
            ours = acts[site][row]
            assert_near(ours[:, : len(ids), : len(ids)] if "pattern" in site else ours[: len(ids)], value[0])
    assert footprint(model.module) == before


@pytest.mark.parametrize("family", TENSORS)
def test_images_sounds_and_codes_equal_plain_hooks(family):
    model, given = tiny_model(family), TENSORS[family]
    assert [check.passed for check in model.check()] == [True, True, True]
    acts = model.capture(given, [*model.sites, "output"])
    run = lambda module: (module.encoder if family == "whisper" else module)(**given)  # noqa: E731
    for site, value in family_sites(tiny_module(family, attention="eager"), run).items():
        assert_near(acts[site], value)
    assert_near(model.capture(given, "pattern.1.2", at=-1)["pattern.1.2"], acts["pattern.1"][:, 2, -1])


@pytest.mark.parametrize("family", [*TEXT, *TENSORS])
def test_an_edit_of_any_site_moves_the_output_and_a_neutral_one_does_not(family):
    model, given = tiny_model(family), TENSORS.get(family, LONG_ROW)
    usual = model.capture(given, "output")["output"]
    for site in (site for site in model.sites if site.endswith(".1") or "." not in site):
        with model.edit(interp.Apply(site, lambda x: x * 1.0)):
            assert_near(model.capture(given, "output")["output"], usual)
        with model.edit(interp.Ablate(site)):
            assert (model.capture(given, "output")["output"] - usual).abs().max() > 1e-3, site


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_generation_with_edits_equals_teacher_forcing_and_the_users_own_generate(family):
    model, sites = tiny_model(family), ["resid_mid.1" if family != "gptj" else "z.1", "mlp_out.2", "pattern.2"]
    with model.edit(interp.Add("mlp_out.0", random_vector(32), at=[1, 7]), interp.Ablate("pattern.0.1")):
        out = model.generate(ROWS, max_new_tokens=6, capture=sites, stop_ids=[])
        own = model.module.generate(torch.tensor(ROWS[:1]), max_new_tokens=6, pad_token_id=0, eos_token_id=None)
        assert own[0, len(ROWS[0]) :].tolist() == out.token_ids[0]
        for row, (prompt, new) in enumerate(zip(ROWS, out.token_ids, strict=True)):
            forced = model.capture(prompt + new, sites, at=range(len(prompt), len(prompt) + 6))
            for site in sites:
                assert_near(out.activations[site][row, ..., : forced[site].shape[-1]], forced[site][0])


@pytest.mark.parametrize("family", MORE_FAMILIES)
@pytest.mark.parametrize("folded", [False, True])
def test_the_decomposition_adds_up_to_the_models_own_stream(family, folded):
    model = tiny_model(family)
    parts = model.decompose(LONG_ROW, at=None, folded=folded)
    sites = family_sites(tiny_module(family, attention="eager"), lambda module: module(torch.tensor([LONG_ROW])))
    stream = sites["resid_post.2"]
    assert_near(parts.vectors.sum(-2), stream - stream.mean(-1, keepdim=True) * (folded and family in ("opt", "gptj")))


def test_positions_follow_the_cache_in_musicgens_own_calls():
    model, vector = tiny_model("musicgen_decoder"), random_vector(32)
    with model.edit(interp.Add("resid_post.0", vector, at=5)), torch.no_grad():
        whole = model.capture({"input_ids": CODES}, "resid_post.2")["resid_post.2"]
        with model.watch("resid_post.2") as seen:
            cache = model.module(CODES[:, :4], use_cache=True).past_key_values
            for step in range(4, 7):
                model.module(CODES[:, step, None], past_key_values=cache)
    assert_near(seen["resid_post.2"], whole)


def test_a_rotation_that_depends_on_length_is_not_mixed_in_a_batch():
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [5.0, 9.0], "rope_theta": 10.0}
    model = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=8)
    together = model.capture([ROWS[0], LONG_ROW], "logits", at=-1)["logits"]
    assert_near(together[0], model.module(torch.tensor(ROWS[:1])).logits[0, -1].detach())


@pytest.mark.parametrize("family", ["bert", "vit", "musicgen_decoder"])
@pytest.mark.parametrize("analyzer", ["acc", "lens", "attribution", "path-patching", "eap"])
def test_analyses_of_the_next_token_refuse_other_models(family, analyzer):
    with pytest.raises(interp.InterpError, match=r"causal language model|not a Hugging Face text model"):
        interp.trace(tiny_model(family), interp.Prompt([3, 4], 5, 6, [3, 7]), analyzer)


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(families, "_registered", {})


def test_a_family_can_be_registered_from_outside(registry):
    module, prompt = tiny_module("smollm3", no_rope_layers=[1] * 4), interp.Prompt(LONG_ROW, 5, 6, LONG_ROW[::-1])
    assert interp.load(module).architecture.inferred
    interp.register_family(replace(interp.family("llama"), name="smollm3"))
    model = interp.load(module)
    assert not model.architecture.inferred
    fast, plain = (interp.trace(model, prompt, "activation-patching", plain=plain) for plain in (False, True))
    assert fast["why_plain"] is None
    assert_near(torch.tensor(fast["values"]), torch.tensor(plain["values"]))
    with pytest.raises(interp.InterpError, match="built in"):
        interp.register_family(replace(interp.family("llama"), name="bert"))


@pytest.mark.parametrize(
    ("family", "options", "record", "failed", "refused"),
    [
        ("smollm3", {}, "llama", "q, k and v reproduce", ["acc"]),
        ("granite", {"logits_scaling": 1.0}, "llama", "add up to the residual", ["acc", "attribution", "eap"]),
        ("qwen3", {}, "llama", "q, k and v reproduce", ["acc"]),
        ("granite", {"residual_multiplier": 1.0}, "llama", "folded weights reproduce", ["lens", "attribution", "eap"]),
        ("opt", {"do_layer_norm_before": False}, None, "not its input plus", ["acc", "attribution", "eap"]),
    ],
)
def test_a_record_that_does_not_fit_loses_only_what_rests_on_the_failed_check(family, options, record, failed, refused):
    module, prompt = tiny_module(family, **options), interp.Prompt(LONG_ROW, 5, 6, LONG_ROW[::-1])
    model = interp.load(module, family=record)
    for analyzer in refused:
        with pytest.raises(interp.InterpError, match=failed):
            interp.trace(model, prompt, analyzer)
    for oracle in (oracles.lens, oracles.attribution):
        if oracle.__name__ not in refused:
            oracle(model, module)
    result = interp.trace(model, prompt, "activation-patching", site="resid_post")
    assert result["values"][-1] == pytest.approx(result["clean"], abs=1e-5)


def test_an_encoder_decoder_is_its_encoder():
    config = transformers.T5Config(d_model=16, d_kv=4, d_ff=8, num_layers=2, num_heads=2, vocab_size=97)
    module = transformers.T5ForConditionalGeneration(config).eval()
    model = interp.load(module)
    assert_near(model.capture(ROWS, "output")["output"][1, :3], module.encoder(torch.tensor([ROWS[1]]))[0][0].detach())
    assert model.capture(ROWS, ["resid_post.1", "encoder.block.0"])["encoder.block.0"].shape == (3, 7, 16)
    with pytest.raises(interp.InterpError, match="lies outside T5Stack"):
        model.capture(ROWS, "decoder.block.0")
