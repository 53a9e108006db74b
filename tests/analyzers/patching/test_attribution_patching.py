"""Estimates against finite differences through plain hooks, and SAE features against SAELens's own arithmetic."""

import numpy as np
import pytest
import torch

import interp
from tests.analyzers.edges.cases import PAIRS, logit_diffs, random_pairs
from tests.analyzers.patching.test_golden import golden
from tests.interop.peers import random_sae
from tests.models import ROWS, assert_near, tiny_model, tiny_module
from tests.plain_hooks import hooked_logits, plain_sites

pytestmark = pytest.mark.filterwarnings("ignore:The (gap|whole model|circuit was found):interp.errors.InterpWarning")
STEP = 1e-4


def double(family):
    return interp.load(tiny_module(family).double())


def diff(module, pair, ids, changes):
    logits = hooked_logits(module, ids, changes)[-1]
    return float(logits[pair.answer] - logits[pair.contrast])


def moved(module, site, delta_of, denoising, share=1.0):
    """The mean change when a share of `delta_of(donor, own)` is added to a site."""
    found = []
    for pair in PAIRS:
        ids, donor = (pair.corrupt, pair.text) if denoising else (pair.text, pair.corrupt)
        delta = share * delta_of(*(plain_sites(module, list(one))[site][0] for one in (donor, ids)))
        found.append(
            diff(module, pair, ids, {site: lambda x, delta=delta: x.add_(delta)}) - diff(module, pair, ids, {})
        )
    return np.mean(found) / share


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(
    ("direction", "replacement"), [("denoising", "corrupt"), ("noising", "corrupt"), ("noising", "zero")]
)
def test_a_neurons_estimate_is_the_derivative_and_its_check_is_exact(family, direction, replacement):
    model, settings = double(family), {"direction": direction, "replacement": replacement}
    result = interp.trace(model, PAIRS, "attribution-patching", site="mlp_post", verify=3, **settings)
    scores = np.array(result["scores"])
    assert abs(result["largest"][0]["score"]["value"]) == pytest.approx(np.abs(scores).max())
    for one in (*result["largest"], *result["control"]):
        site, _, number = one["site"].rpartition(".")

        def delta(donor, own, number=number):
            return ((replacement == "corrupt") * donor - own) * (torch.arange(own.shape[1]) == int(number))

        slope, exact = (moved(model.module, site, delta, direction == "denoising", share) for share in (1e-2, 1))
        assert one["score"]["value"] == pytest.approx(slope, rel=0.02, abs=3e-5)
        assert one["exact"]["value"] == pytest.approx(exact, abs=1e-5)


def test_positions_add_up_and_heads_follow_the_exact_sweep():
    model, pairs = tiny_model("llama"), random_pairs(tiny_model("llama"), 6, 0)
    whole, apart = (interp.trace(model, pairs, "attribution-patching", verify=0, by=by) for by in (None, "position"))
    assert np.array(apart["scores"]).sum(-1) == pytest.approx(np.array(whole["scores"]), abs=1e-5)
    exact = np.array(interp.trace(model, pairs, "activation-patching")["changes"])
    assert np.corrcoef(exact[-1], whole["scores"][-1])[0, 1] > 0.9


def test_on_gpt2_it_follows_exact_patching_and_the_check_catches_mlp_0(gpt2):
    data, prompts = golden("ioi_A")
    heads = interp.trace(gpt2, prompts, "attribution-patching", verify=0)
    exact = np.array(data["matrices"]["activation_patching_z"])
    assert np.corrcoef(exact.flat, np.array(heads["scores"]).flat)[0, 1] > 0.99
    mlps = interp.trace(gpt2, prompts, "attribution-patching", site="mlp_out", verify=1)
    (first,) = [one for one in mlps["largest"] if one["site"] == "mlp_out.0"]
    assert (first["score"]["value"], first["exact"]["value"]) == pytest.approx((-0.53, 3.67), abs=0.02)


@pytest.fixture(params=["standard", "topk"])
def sae(request):
    return random_sae(request.param, "blocks.1.hook_resid_post", model_name=None, model_from_pretrained_kwargs={})


def feature_delta(sae, numbers):
    def delta(donor, own):
        with torch.no_grad():
            return ((sae.encode(donor.float()) - sae.encode(own.float()))[:, numbers] @ sae.W_dec[numbers]).to(own)

    return delta


def test_features_are_ranked_and_swept_as_plain_hooks_would(sae):
    model = tiny_model("gpt2")
    attached = interp.attach_sae(model, sae, check_model=False)
    result = interp.trace(model, PAIRS, "attribution-patching", sae=attached, verify=3)
    sweep = dict(interp.trace(model, PAIRS, "activation-patching", sae=attached).to_frame()[["site", "change"]].values)
    module = double("gpt2").module
    for one in result["largest"]:
        delta = feature_delta(sae, [int(one["site"].removeprefix("feature."))])
        slope, exact = (moved(module, "resid_post.1", delta, True, share) for share in (STEP, 1))
        assert one["score"]["value"] == pytest.approx(slope, rel=0.01)
        assert [one["exact"]["value"], sweep[one["site"]]] == pytest.approx([exact] * 2, abs=1e-4)


def test_gradients_reach_an_saes_features(sae):
    model = tiny_model("gpt2")
    found = interp.attach_sae(model, sae, check_model=False).capture(ROWS, sites=["logits", "resid_post.1"], grad=True)
    found.activations["logits"][0, -1, 11].backward()
    assert_near(found.values.grad, found.activations["resid_post.1"].grad @ sae.W_dec.detach().T)
    assert found.values.grad[0].abs().max() > 0


def test_a_circuit_of_features_replaces_the_other_features(sae):
    model = tiny_model("gpt2")
    attached = interp.attach_sae(model, sae, check_model=False)
    result = interp.trace(model, PAIRS, "faithfulness", circuit=["feature.3", "feature.9"], sae=attached, controls=2)
    others = feature_delta(sae, [i for i in range(64) if i not in (3, 9)])
    expected = float(logit_diffs(model, PAIRS).mean()) + moved(model.module, "resid_post.1", others, False)
    with model.edit(interp.Circuit(["feature.3", "feature.9"], PAIRS, sae=attached)):
        assert float(logit_diffs(model, PAIRS).mean()) == pytest.approx(expected, abs=1e-4)
    assert result["ratio"]["value"] * result["full"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("circuit", [["mlp_out.1"], ["mlp_post.1.5", "mlp_post.2.3"], ["mlp_out.0", "mlp_post.1.5"]])
def test_a_circuit_of_mlps_or_neurons_replaces_the_others(tiny, circuit):
    kind, expected = circuit[-1].partition(".")[0], []
    for pair in PAIRS:
        corrupt, changes = plain_sites(tiny.module, list(pair.corrupt)), {}
        for site in (f"{kind}.{layer}" for layer in range(tiny.n_layers) if f"mlp_out.{layer}" not in circuit):
            kept = torch.tensor([f"{site}.{i}" in circuit for i in range(corrupt[site].shape[-1])])
            changes[site] = lambda x, kept=kept, donor=corrupt[site][0]: x.copy_(x.where(kept, donor))
        expected.append(diff(tiny.module, pair, pair.text, changes))
    with tiny.edit(interp.Circuit(circuit, PAIRS)):
        assert logit_diffs(tiny, PAIRS).tolist() == pytest.approx(expected, abs=1e-4)
    result = interp.trace(tiny, PAIRS, "faithfulness", circuit=circuit, controls=2)
    assert result["ratio"]["value"] * result["full"] == pytest.approx(np.mean(expected), abs=1e-4)


def test_knocking_out_a_rankings_top_neurons_does_more_than_random_ones():
    model = tiny_model("gpt2")
    pairs = random_pairs(model, 8, 0)
    ranked = interp.trace(model, pairs, "attribution-patching", site="mlp_post", verify=0)
    by_size, by_name = (
        interp.trace(model, pairs, "faithfulness", controls=3, knockout=True, **given)
        for given in ({"circuit": ranked, "size": 20}, {"circuit": ranked.top(20)})
    )
    assert by_size["faithfulness"]["value"] == pytest.approx(by_name["faithfulness"]["value"], abs=1e-5)
    assert by_size["faithfulness"]["value"] < by_size["control"]["faithfulness"]["low"]
