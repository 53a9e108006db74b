"""SAEs with the metadata that SAELens's own loaders write. Only their downloads are replaced."""

import json

import pytest
import torch
from sae_lens import SAE
from sae_lens.loading import pretrained_sae_loaders as loaders
from safetensors.torch import save_file

import interp
from tests.interop.peers import TEXTS, module, random_sae, raw, tokenizer
from tests.models import assert_near, random_vector


def gemma_scope_2(folder, width, monkeypatch):
    def download(*_, **__):
        raise loaders.EntryNotFoundError("config.json")

    monkeypatch.setattr(loaders, "hf_hub_download", download)
    monkeypatch.setattr(loaders, "get_safetensors_tensor_shapes", lambda *_: {"w_enc": [width, 64], "w_dec": [64, 32]})
    config = loaders.get_gemma_3_config_from_hf("google/gemma-scope-2-1b-pt", f"{folder}/layer_1_width_16k", "cpu")
    sae = SAE.from_dict(loaders.handle_config_defaulting(config))
    with torch.no_grad():
        for seed, weight in enumerate(sae.parameters()):
            weight.copy_(0.2 * random_vector(*weight.shape, seed=seed))
    return sae


def seen_by_hook(model, part, ids, end="output"):
    seen = []

    def record(_, args, output):
        seen.append(args[0] if end == "input" else output)

    with torch.no_grad(), model.architecture.blocks[1].get_submodule(part).register_forward_hook(record):
        model.module(torch.tensor([ids]))
    return seen[0]


@pytest.mark.parametrize("family", ["gemma3", "gemma3_text"])
@pytest.mark.parametrize(
    ("folder", "part", "end"),
    [
        ("transcoder", "pre_feedforward_layernorm", "output"),
        ("resid_post", "", "output"),
        ("attn_out", "self_attn.o_proj", "input"),
        ("mlp_out", "post_feedforward_layernorm", "output"),
    ],
)
def test_gemma_scope_2_reads_the_module_that_it_names(family, folder, part, end, monkeypatch):
    model = raw(family)
    ids = [*model.vocabulary.lead, 5, 9, 44]
    x = seen_by_hook(model, part, ids, end)
    sae = gemma_scope_2(folder, x.shape[-1], monkeypatch)
    attached = interp.attach_sae(model, sae, check_model=False)
    assert_near(attached.capture(ids).values, sae.encode(x).detach())

    written = ("post_feedforward_layernorm", ids) if folder == "transcoder" else (part, ids, end)
    before = seen_by_hook(model, *written)
    with model.edit(attached.splice(error=False)):
        after = model.capture(ids, attached.output.site)[attached.output.site].flatten(2)
    assert torch.equal(after[:, 0], before[:, 0])  # the BOS
    assert_near(after[:, 1:], sae(x)[:, 1:].detach())


@pytest.mark.parametrize(
    ("family", "part", "end"),
    [
        ("qwen3_moe", "post_attention_layernorm", "output"),
        ("gemma2", "mlp", "output"),
        ("gemma2", "mlp", "input"),
        ("olmo2", "mlp", "input"),
        ("gpt2", "ln_2", "output"),
        ("llama", "post_attention_layernorm", "input"),
    ],
)
def test_a_modules_name_wins_over_the_nearest_hook(family, part, end):
    model, sae = raw(family), random_sae(hf_hook_name=f"model.layers.1.{part}.{end}")
    ids = model.tokenize(TEXTS[0])[0].ids
    expected = sae.encode(seen_by_hook(model, part, ids, end)).detach()
    assert_near(interp.attach_sae(model, sae).capture(ids).values, expected)


@pytest.mark.parametrize(
    ("bos", "excluded", "kept"), [(True, None, 1), (True, False, 0), (False, None, 0), (False, True, 0)]
)
def test_a_splice_spares_only_a_bos_that_may_not_have_been_trained_on(bos, excluded, kept):
    sae = random_sae(prepend_bos=True, exclude_special_tokens=excluded)
    assert interp.attach_sae(raw(bos=bos), sae).splice(error=False).start == kept


@pytest.mark.parametrize(
    ("family", "hook", "depends"),
    [
        ("gpt2", "hook_resid_pre", True),
        ("gpt2", "attn.hook_z", True),
        ("gpt2", "mlp.hook_in", True),
        ("gpt2", "ln2.hook_normalized", False),
        ("llama", "hook_resid_pre", False),
        ("mistral", "attn.hook_z", False),
    ],
)
def test_an_old_file_needs_centre_wherever_processing_would_change_its_input(family, hook, depends):
    width = raw(family).capture([1], "z.1")["z.1"].numel() if "_z" in hook else 32
    sae = random_sae(hook=f"blocks.1.{hook}", d_in=width)
    sae.cfg.metadata.sae_lens_training_version = None
    if depends:
        with pytest.raises(interp.InterpError, match="centre=True or centre=False"):
            interp.attach_sae(raw(family), sae)
    one, other = (
        interp.attach_sae(raw(family), sae, centre=c).capture(TEXTS).values for c in (True, False if depends else None)
    )
    assert torch.allclose(one, other) != depends


def test_llama_scope_r1_distill_belongs_to_the_distilled_model(tmp_path, monkeypatch):
    config = {"d_model": 32, "expansion_factor": 2, "hook_point_in": "blocks.1.hook_resid_post"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shapes = {"encoder.weight": (64, 32), "decoder.weight": (32, 64), "encoder.bias": (64,), "decoder.bias": (32,)}
    weights = {name: random_vector(*shape) for name, shape in (shapes | {"log_jumprelu_threshold": (64,)}).items()}
    save_file(weights, tmp_path / "sae_weights.safetensors")
    monkeypatch.setattr(loaders, "hf_hub_download", lambda repo_id, filename, **_: tmp_path / filename.split("/")[-1])

    def named(name):
        built = module("llama")
        built.name_or_path = name
        return interp.load(built, tokenizer=tokenizer(), bos=True)

    model, release = named("deepseek-ai/DeepSeek-R1-Distill-Llama-8B"), "llama_scope_r1_distill"
    sae, ids = SAE.from_pretrained(release, "l1r_800m_slimpajama"), [1, 2, 3]
    expected = sae.encode(seen_by_hook(model, "", ids)).detach()
    for attached in (interp.attach_sae(model, release, sae_id="l1r_800m_slimpajama"), interp.attach_sae(model, sae)):
        assert not attached.overrides
        assert_near(attached.capture(ids).values, expected)
    with pytest.raises(interp.InterpError, match="trained on 'deepseek-ai"):
        interp.attach_sae(named("meta-llama/Llama-3.1-8B"), sae)


def test_a_cross_layer_transcoder_with_summed_decoders_is_not_edited():
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    known = get_pretrained_saes_directory()["mntss-gemma-2-2b-2.5m-clt-as-per-layer"].neuronpedia_id["layer_1"]
    sae = random_sae("transcoder", hook_name_out="blocks.1.hook_mlp_out", neuronpedia_id=known)
    with pytest.raises(interp.InterpError, match="read but not edited"):
        interp.attach_sae(raw(), sae).ablate(3)
