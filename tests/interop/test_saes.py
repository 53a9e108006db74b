"""Expected values come from SAELens's own `SAETransformerBridge`, one unpadded prompt at a time."""

import json

import pytest
import torch
from sae_lens import BatchTopKTrainingSAE, BatchTopKTrainingSAEConfig
from sae_lens.registry import SAE_CLASS_REGISTRY

import interp
from tests.interop.peers import NAME, TEXTS, bridge, module, random_sae, raw, tokenizer
from tests.models import assert_near, footprint

TRANSCODER = {"hook": "blocks.1.ln2.hook_normalized", "hook_name_out": "blocks.1.hook_mlp_out"}
ALL_PROCESSING = {"fold_ln": True, "center_writing_weights": True, "fold_value_biases": True}


def of_architecture(architecture, **options):
    return random_sae(architecture, **(TRANSCODER if "transcoder" in architecture else {}), **options)


def theirs(peer, sae, ids, error, change=None):
    """SAELens's features and log-probabilities."""
    seen = []

    def hook(features, hook):
        seen.append(features[0].clone())
        return features if change is None else change(features.clone())

    with torch.no_grad(), peer.saes(saes=[sae], use_error_term=error):
        logits = peer.run_with_hooks(torch.tensor([ids]), fwd_hooks=[(peer.get_sae_hook_name(sae), hook)])
    return seen[0], logits[0].log_softmax(-1)


def assert_like_saelens(model, peer, sae):
    attached = interp.attach_sae(model, sae)
    found = attached.capture(TEXTS)
    feature = int(found.values.count_nonzero((0, 1)).argmax())
    column = torch.tensor([feature])
    cases = [
        (attached.splice(error=False), False, None),
        (attached.splice(), True, None),
        (attached.ablate(feature), True, lambda f: f.index_fill(-1, column, 0)),
        (attached.set(feature, 3.0), True, lambda f: f.index_fill(-1, column, 3)),
        (attached.steer(feature, 3.0), True, lambda f: f + 3 * (torch.arange(64) == feature)),
    ]
    for edit, error, change in cases:
        with model.edit(edit):
            acts = model.capture(TEXTS, "logits")
        for row, ids in enumerate(acts.token_ids[:2]):
            features, expected = theirs(peer, sae, ids, error, change)
            assert features.any()
            assert_near(found.values[row, : len(ids)], features)
            assert not found.values[row, len(ids) :].any()
            assert_near(acts["logits"][row, : len(ids)].log_softmax(-1), expected)


@pytest.mark.parametrize("architecture", sorted(SAE_CLASS_REGISTRY))
def test_every_architecture_reads_and_edits_as_in_saelens(architecture):
    assert_like_saelens(raw(), bridge(), of_architecture(architecture))


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("standard", {"normalize_activations": "constant_norm_rescale"}),
        ("standard", {"normalize_activations": "layer_norm"}),
        ("standard", {"apply_b_dec_to_input": False}),
        ("topk", {"rescale_acts_by_decoder_norm": True}),
        ("temporal", {"normalize_activations": "constant_scalar_rescale", "activation_normalization_factor": 0.3}),
        ("transcoder", {"normalize_activations": "layer_norm"}),
    ],
)
def test_every_normalisation_is_honoured(architecture, config):
    assert_like_saelens(raw(), bridge(), of_architecture(architecture, config=config))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("hook", ["hook_embed", "blocks.1.hook_resid_post", "blocks.1.hook_attn_out"])
def test_an_sae_for_centred_weights_works_on_the_raw_model(family, hook):
    processing = {"center_writing_weights": True}
    sae = random_sae(hook=hook, model_from_pretrained_kwargs=processing)
    assert_like_saelens(raw(family), bridge(family, **processing), sae)


def test_centring_matters_and_turning_it_off_is_recorded():
    sae = random_sae(model_from_pretrained_kwargs={"center_writing_weights": True})
    centred, plain = interp.attach_sae(raw(), sae), interp.attach_sae(raw(), sae, centre=False)
    assert (centred.capture(TEXTS).values - plain.capture(TEXTS).values).abs().max() > 0.1
    assert centred.describe()["overrides"] == []
    assert plain.describe()["overrides"] == ["centre=False was given, against the metadata"]


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama"])
@pytest.mark.parametrize("processing", [{}, ALL_PROCESSING], ids=["raw", "processed"])
def test_heads_and_norm_outputs_equal_transformer_lenss(family, processing):
    model, peer = raw(family), bridge(family, **processing)
    ids = model.tokenize(TEXTS[0])[0].ids
    with torch.no_grad():
        _, cache = peer.run_with_cache(torch.tensor([ids]))
    z = "blocks.1.attn.hook_z"
    cases = [
        (cache[z], {"hook": z, "config": {"reshape_activations": "hook_z"}}),
        (cache[z].flatten(2), {"hook": z}),
        (cache[z][:, :, 3], {"hook": z, "hook_head_index": 3, "d_in": 8}),
        (cache["v", 1][:, :, 1], {"hook": "blocks.1.attn.hook_v", "hook_head_index": 1, "d_in": 8}),
        (cache["blocks.1.mlp.hook_in"], {"hook": "blocks.1.mlp.hook_in"}),
        (cache["blocks.1.ln1.hook_normalized"], {"hook": "blocks.1.ln1.hook_normalized"}),
    ]
    for activation, options in cases:
        sae = random_sae(**options, model_from_pretrained_kwargs=processing)
        assert_near(interp.attach_sae(model, sae).capture(ids).values, sae.encode(activation).detach())


def test_a_hook_z_sae_edits_as_in_saelens():
    sae = random_sae(hook="blocks.1.attn.hook_z", config={"reshape_activations": "hook_z"})
    assert_like_saelens(raw(), bridge(), sae)


def test_an_sae_of_one_head_changes_that_head_alone():
    sae = random_sae(hook="blocks.1.attn.hook_z", hook_head_index=2, d_in=8)
    before = raw().capture(TEXTS[0], "z.1")["z.1"]
    with raw().edit(interp.attach_sae(raw(), sae).splice(error=False)):
        after = raw().capture(TEXTS[0], "z.1")["z.1"]
    before[:, :, 2] = sae(before[:, :, 2]).detach()
    assert_near(after, before)


def test_an_sae_named_by_module_path_reads_that_module():
    model, sae = raw(), random_sae(hook="transformer.h.1", model_class_name="AutoModelForCausalLM")
    ids = torch.tensor([model.tokenize(TEXTS[0])[0].ids])
    hidden = module("gpt2")(ids, output_hidden_states=True).hidden_states[2]
    assert_near(interp.attach_sae(model, sae).capture(TEXTS[0]).values, sae.encode(hidden).detach())


@pytest.mark.parametrize("architecture", ["standard", "topk", "jumprelu"])
@pytest.mark.filterwarnings("ignore:Setting use_error_term")
def test_with_the_error_kept_a_splice_changes_nothing_and_an_ablation_one_row(architecture):
    model, sae = raw(), random_sae(architecture)
    sae.use_error_term = True  # SAELens's own switch must not add it twice
    attached, sites = interp.attach_sae(model, sae), ["resid_pre.1", "logits"]
    plain, values = model.capture(TEXTS, sites), attached.capture(TEXTS).values
    feature = int(values.sum((0, 1)).argmax())
    with model.edit(attached.splice()):
        assert torch.equal(model.capture(TEXTS, sites)["logits"], plain["logits"])
    with model.edit(attached.splice(), attached.ablate(feature)):
        moved = plain["resid_pre.1"] - model.capture(TEXTS, sites)["resid_pre.1"]
    assert moved.abs().max() > 0.1
    assert_near(moved, values[..., feature, None] * sae.W_dec[feature].detach())
    assert sae.use_error_term


def test_gradients_pass_through_the_features_of_a_splice_as_in_saelens():
    model, peer, sae = raw(), bridge(), random_sae()
    ids = model.tokenize(TEXTS[0])[0].ids
    with model.edit(interp.attach_sae(model, sae).splice()):
        acts = model.capture(ids, ["resid_post.0", "logits"], grad=True)
    acts["logits"][0, -1, 5].backward()
    assert sae.W_dec.grad is None
    kept = []
    with peer.saes(saes=[sae], use_error_term=True):
        hooks = [("blocks.0.hook_out", lambda x, hook: kept.append(x))]
        logits = peer.run_with_hooks(torch.tensor([ids]), fwd_hooks=hooks)
    assert_near(acts["resid_post.0"].grad, torch.autograd.grad(logits[0, -1, 5], kept)[0])


@pytest.mark.parametrize("architecture", ["topk", "temporal", "skip_transcoder"])
def test_positions_and_chosen_features_are_slices_of_the_whole(architecture):
    attached = interp.attach_sae(raw(), of_architecture(architecture))
    whole = attached.capture(TEXTS)
    last = whole.values[torch.arange(3), whole.mask.sum(1) - 1]
    assert_near(attached.capture(TEXTS, at=-1).values, last)
    some = attached.capture(TEXTS, at=[1, -1], features=list(range(63, 0, -2)))
    assert_near(some.values, torch.stack([whole.values[:, 1], last], 1).flip(-1)[..., ::2])
    assert torch.equal(some.active[:, 1], last.count_nonzero(-1))


def test_explained_variance_leaves_out_padding_and_first_tokens():
    from sklearn.metrics import r2_score

    sae = random_sae()
    x = torch.cat([raw().capture(text, "resid_pre.1")["resid_pre.1"][0, 1:] for text in TEXTS])
    found = interp.attach_sae(raw(), sae).capture(TEXTS)
    expected = r2_score(x, sae(x).detach(), multioutput="variance_weighted")
    assert found.explained_variance == pytest.approx(expected, rel=1e-4)
    assert f"explained variance {expected:.3f}" in repr(found)


@pytest.mark.parametrize("architecture", ["topk", "jumprelu_skip_transcoder"])
def test_edits_follow_generation_with_and_without_a_cache(architecture):
    model = raw()
    attached = interp.attach_sae(model, of_architecture(architecture))
    with model.edit(attached.set([3, 9], [20.0, -5.0], tokens="generated"), attached.splice(error=False, at=-1)):
        cached, plain = (model.generate(TEXTS, max_new_tokens=4, capture="logits", use_cache=c) for c in (True, False))
    assert_near(cached.activations["logits"], plain.activations["logits"])
    assert cached.token_ids != model.generate(TEXTS, max_new_tokens=4).token_ids


def test_a_temporal_sae_refuses_a_cache():
    edit = interp.attach_sae(raw(), random_sae("temporal")).ablate(3)
    with pytest.raises(interp.InterpError, match="use_cache=False"), raw().edit(edit):
        raw().generate(TEXTS, max_new_tokens=2)


def test_a_splice_spares_the_bos_that_training_excluded():
    attached = interp.attach_sae(raw(), random_sae(exclude_special_tokens=True, prepend_bos=True))
    plain = raw().capture(TEXTS[0], "resid_pre.1")["resid_pre.1"][0]
    for options, unchanged in (({}, 1), ({"start": 0}, 0), ({"start": 2}, 2)):
        with raw().edit(attached.splice(error=False, **options)):
            same = (raw().capture(TEXTS[0], "resid_pre.1")["resid_pre.1"][0] == plain).all(-1)
        assert same.tolist() == [position < unchanged for position in range(len(plain))]


def test_another_model_is_refused_unless_overridden_and_results_record_that():
    sae = random_sae(model_name="gpt2-small")
    with pytest.raises(interp.InterpError, match=r"trained on 'gpt2-small'.*check_model=False"):
        interp.attach_sae(raw(), sae)
    with raw().edit(interp.attach_sae(raw(), sae, check_model=False).ablate(3)):
        (edit,) = json.loads(json.dumps(interp.trace(raw(), TEXTS[0], "lens").edits))
    assert edit["features"] == [3]
    assert edit["sae"]["overrides"] == [f"This SAE was trained on 'gpt2-small', but the model is '{NAME}'"]


@pytest.mark.parametrize(
    ("trained", "given", "same"),
    [
        ("gpt2-small", "openai-community/gpt2", True),
        ("gpt2-small", "gpt2", True),
        ("pythia-70m-deduped", "EleutherAI/pythia-70m-deduped", True),
        ("gemma-2-2b", "/models/gemma-2-2b", True),
        ("gemma-2-2b", "/hub/models--google--gemma-2-2b/snapshots/abc", True),
        ("gemma-2-2b", "google/gemma-2-2b-it", False),
        ("gpt2-small", "someone/gpt2", False),
        ("pythia-70m-deduped", "EleutherAI/pythia-70m", False),
    ],
)
def test_a_model_is_known_under_its_aliases(trained, given, same):
    renamed = module("gpt2")
    renamed.name_or_path = given
    model = interp.load(renamed, tokenizer=tokenizer())
    assert bool(interp.attach_sae(model, random_sae(model_name=trained), check_model=False).overrides) != same


def test_another_site_is_refused_unless_overridden():
    sae = random_sae()
    assert interp.attach_sae(raw(), sae, site="resid_pre.1").overrides == []
    with pytest.raises(interp.InterpError, match="check_site=False"):
        interp.attach_sae(raw(), sae, site="resid_pre.2")
    moved = interp.attach_sae(raw(), sae, site="resid_pre.2", check_site=False)
    assert moved.overrides == ["This SAE was trained on 'blocks.1.hook_resid_pre', not on 'resid_pre.2'"]
    assert_near(moved.capture(TEXTS[0]).values, sae.encode(raw().capture(TEXTS[0], "resid_pre.2")["resid_pre.2"]))


def test_a_missing_bos_is_refused_unless_chosen():
    sae = random_sae(prepend_bos=True)
    with pytest.raises(interp.InterpError, match=r"bos=True \(--bos\)"):
        interp.attach_sae(raw(bos=None), sae)
    assert "with a BOS" in interp.attach_sae(raw(bos=False), sae).overrides[0]


def processed(**flags):
    return {"model_from_pretrained_kwargs": flags}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hook": "blocks.1.hook_resid_pree"}, "Did you mean 'blocks.1.hook_resid_pre'"),
        ({"hook": "blocks.7.hook_resid_pre"}, "layers 0 to 2"),
        ({"hook": None}, "no `hook_name`"),
        ({"hook": "blocks.1.attn.hook_pattern"}, "width changes"),
        ({"d_in": 48}, "width 48, but 'resid_pre.1' has width 32"),
        ({"architecture": "transcoder"}, "no `hook_name_out`"),
        ({"hook": "blocks.1.hook_mlp_in", "hf_hook_name": "transformer.h.1.mlp.act.input"}, "is not a site"),
        ({"config": {"normalize_activations": "expected_average_only_in"}}, "fold_activation_norm_scaling_factor"),
        ({"config": {"normalize_activations": "covariance_whitening"}}, "fold_activation_whitening"),
        ({"hook": "ln_final.hook_out", **processed(fold_ln=True)}, "fold_ln"),
        ({"hook": "blocks.1.attn.hook_z", **processed(fold_value_biases=True)}, "but not fold_ln"),
        ({"hook": "blocks.1.attn.hook_z", **processed(refactor_factored_attn_matrices=True)}, "refactor"),
        ({"hook": "transformer.h.1", **processed(center_writing_weights=True)}, "center_writing_weights"),
        (processed(checkpoint_value=1000), "checkpoint_value=1000"),
    ],
)
def test_what_would_give_wrong_features_is_refused(options, message):
    with pytest.raises(interp.InterpError, match=message):
        interp.attach_sae(raw(), random_sae(**options))


def test_a_batch_topk_sae_in_training_is_refused():
    sae = BatchTopKTrainingSAE(BatchTopKTrainingSAEConfig(d_in=32, d_sae=64, k=4))
    with pytest.raises(interp.InterpError, match="save_inference_model"):
        interp.attach_sae(raw(), sae, site="resid_pre.1", check_model=False)


def test_a_processed_bridge_takes_only_saes_that_expect_it():
    sae, peer = random_sae(**processed(center_writing_weights=True)), bridge(compatible=True)
    ids = raw().tokenize(TEXTS[0])[0].ids
    on_bridge = interp.attach_sae(peer, sae, check_model=False)
    assert_near(on_bridge.capture(ids).values, interp.attach_sae(raw(), sae).capture(ids).values)
    with pytest.raises(interp.InterpError, match="compatibility mode"):
        interp.attach_sae(peer, random_sae(), check_model=False)


@pytest.mark.parametrize("features", [64, -1, [], [1, 1], 1.5, True, "3"])
def test_a_wrong_feature_is_refused(features):
    with pytest.raises(interp.InterpError, match="feature"):
        interp.attach_sae(raw(), random_sae()).ablate(features)


def test_a_folder_opens_and_a_wrong_source_says_why(tmp_path):
    sae = random_sae("jumprelu", **processed(center_writing_weights=True))
    sae.save_model(tmp_path / "layer1")
    expected = interp.attach_sae(raw(), sae).capture(TEXTS).values
    assert torch.equal(interp.attach_sae(raw(), tmp_path, sae_id="layer1").capture(TEXTS).values, expected)
    (tmp_path / "layer1" / "sae_weights.safetensors").write_bytes(b"cut")
    for source, sae_id, message in [
        (tmp_path, None, "sae_id='layer1'"),
        (tmp_path / "layer1", None, "cannot open"),
        ("gpt2-small-res-jbb", None, "Did you mean 'gpt2-small-res-jb'"),
        ("gpt2-small-res-jb", "blocks.8.hook_resid_pree", "Did you mean 'blocks.8.hook_resid_pre'"),
        (torch.nn.Linear(2, 2), None, "not a Linear"),
    ]:
        with pytest.raises(interp.InterpError, match=message):
            interp.attach_sae(raw(), source, sae_id=sae_id)


def test_a_listed_repository_gets_its_releases_centring(tmp_path, monkeypatch):
    """The download is replaced by a folder in the old format, which says nothing of centring."""
    from sae_lens.loading import pretrained_sae_loaders

    random_sae().save_model(tmp_path)
    old = {"d_in": 32, "d_sae": 64, "dtype": "float32", "model_name": NAME, "hook_point": "blocks.1.hook_resid_pre"}
    (tmp_path / "cfg.json").write_text(json.dumps(old))

    def download(repo_id, filename, **_):
        if not (path := tmp_path / filename.rpartition("/")[2]).exists():
            raise pretrained_sae_loaders.EntryNotFoundError(filename)
        return str(path)

    monkeypatch.setattr(pretrained_sae_loaders, "hf_hub_download", download)
    for source in ("gpt2-small-res-jb", "jbloom/GPT2-Small-SAEs-Reformatted"):
        assert interp.attach_sae(raw(), source, sae_id="blocks.1.hook_resid_pre").input.conversion == "centred"
    with pytest.raises(interp.InterpError, match="centre=True or centre=False"):
        interp.attach_sae(raw(), tmp_path)
    assert interp.attach_sae(raw(), tmp_path, centre=True).input.conversion == "centred"


def test_a_prompt_longer_than_the_training_context_warns():
    with pytest.warns(interp.InterpWarning, match="trained on 4 positions"):
        interp.attach_sae(raw(), random_sae(context_size=4)).capture(TEXTS)


def test_an_exception_leaves_nothing_on_the_model_or_the_sae():
    model, sae = raw(), of_architecture("transcoder")
    before = footprint(model.module), footprint(sae)
    splice = interp.attach_sae(model, sae).splice(error=False)
    with pytest.raises(ZeroDivisionError), model.edit(splice, interp.Apply("resid_post.1", lambda x: 1 / 0)):
        model.capture(TEXTS, "logits")
    assert (footprint(model.module), footprint(sae)) == before
