"""Causal tracing, windows, lists of sites, knockout, and patching from another model, beside plain hooks."""

import copy

import numpy as np
import pytest
import torch

import interp
from interp import Prompt
from tests.analyzers.edges.cases import PAIRS
from tests.models import ROWS, tiny_model
from tests.plain_hooks import blocks_of, hooked_logits, plain_sites

pytestmark = pytest.mark.filterwarnings("ignore:(The gap between|The noise takes):interp.errors.InterpWarning")
FACT = Prompt(ROWS[0], 11, spans={"subject": (1, 3)})


def probability(logits, token=11):
    return float(logits[-1].softmax(-1)[token])


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(("kind", "window"), [("resid_post", 1), ("mlp_out", 3), ("mlp_out", 2)])
def test_causal_tracing_equals_a_loop_of_hooks(tiny, kind, window, plain):
    settings = {"site": kind, "window": window, "draws": 2, "seed": 4, "plain": plain}
    result = interp.trace(tiny, FACT, "activation-patching", replacement="noise", **settings)
    module, ids, count = tiny.module, ROWS[0], tiny.n_layers
    clean, std = plain_sites(module, ids), 3 * float(module.get_input_embeddings().weight.detach().std())
    expected, corrupt = np.zeros((count, len(ids))), 0
    for draw in range(2):
        noise = torch.tensor(np.random.default_rng([4, 0, draw]).normal(0, std, (2, tiny.d_model))).float()
        noisy = {"embed": lambda x, noise=noise: x[1:3].add_(noise)}
        corrupt += probability(hooked_logits(module, ids, noisy)) / 2
        for layer, at in np.ndindex(expected.shape):
            near = [f"{kind}.{i}" for i in range(count) if -(window // 2) <= i - layer < window - window // 2]
            restored = {site: lambda x, site=site, at=at: x[at].copy_(clean[site][0, at]) for site in near}
            expected[layer, at] += probability(hooked_logits(module, ids, noisy | restored)) / 2
    assert (result["axes"], result["why_plain"] is not None) == (["layer", "position"], plain)
    assert (result["clean"], result["corrupt"]) == pytest.approx((probability(clean["logits"][0]), corrupt), rel=1e-3)
    assert np.array(result["values"]) == pytest.approx(expected, rel=1e-3)
    assert np.ptp(expected) > 0.02 * expected.mean()


def test_noise_without_a_subject_is_refused_and_facts_of_any_length_share_their_roles():
    model = tiny_model("gpt2")
    with pytest.raises(interp.InterpError, match="span:subject"):
        interp.trace(model, ROWS[0], "activation-patching", replacement="noise")
    facts = [FACT, Prompt(ROWS[2], 11, spans={"subject": (0, 3)})]
    both, one = (interp.trace(model, own, "activation-patching", replacement="noise") for own in (facts, FACT))
    assert np.array(both["per_prompt"]["values"][0]) == pytest.approx(np.array(one["values"])[:, [1, 2, -1]], rel=1e-3)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("window", [1, 3])
def test_knockout_equals_a_changed_attention_mask(tiny, window, plain):
    prompts = [Prompt(ids, 11, spans={"subject": (1, 2)}) for ids in ROWS]
    result = interp.trace(tiny, prompts, "attention-knockout", keys="subject", window=window, plain=plain)
    expected = np.zeros((len(ROWS), tiny.n_layers))
    for row, layer in np.ndindex(expected.shape):
        mask = torch.full((len(ROWS[row]),) * 2, -1e30).triu(1)
        mask[-1, 1] = -1e30
        handles = [
            part.register_forward_pre_hook(
                lambda _, args, kwargs, mask=mask: (args, kwargs | {"attention_mask": mask[None, None]}),
                with_kwargs=True,
            )
            for block in blocks_of(tiny.module)[max(layer - window // 2, 0) : layer + window // 2 + 1]
            for part in block.children()
            if "Attention" in type(part).__name__
        ]
        expected[row, layer] = probability(hooked_logits(tiny.module, ROWS[row], {}))
        for handle in handles:
            handle.remove()
    assert (result["why_plain"] is not None) == plain
    assert np.array(result["per_prompt"]["values"]) == pytest.approx(expected, rel=1e-4)
    assert np.abs(result["changes"]).max() > 1e-3 * result["clean"]


@pytest.mark.parametrize(
    ("settings", "message"), [({"keys": 0, "at": 0}, "nothing to attend"), ({"keys": 3, "at": 1}, "after")]
)
def test_a_knockout_that_means_nothing_is_refused(settings, message):
    with pytest.raises(interp.InterpError, match=message):
        interp.trace(tiny_model("gpt2"), FACT, "attention-knockout", **settings)


def test_a_list_of_sites_is_swept_and_the_top_prediction_is_explained(tiny):
    ids, sites = ROWS[0], ["mlp_post.1.5", "mlp_out.0", "mlp_post.2.3"]
    result = interp.trace(tiny, ids, "activation-patching", site=sites, replacement="zero")
    top = int(hooked_logits(tiny.module, ids, {})[-1].argmax())
    changes = [
        {"mlp_post.1": lambda x: x[:, 5].zero_()},
        {"mlp_out.0": torch.zero_},
        {"mlp_post.2": lambda x: x[:, 3].zero_()},
    ]
    expected = [probability(hooked_logits(tiny.module, ids, one), top) for one in changes]
    assert dict(result.to_frame()[["site", "value"]].values) == pytest.approx(
        dict(zip(sites, expected, strict=True)), rel=1e-4
    )
    assert "top prediction" in " ".join(repr(result).split())


def test_a_sweep_over_a_layers_neurons_equals_the_plain_one():
    model = tiny_model("llama")
    fast, plain = (
        interp.trace(model, PAIRS, "activation-patching", site="mlp_post.1.*", plain=p) for p in (False, True)
    )
    assert (fast["axes"], fast["why_plain"]) == (["layer", "neuron"], None)
    assert np.array(fast["values"]) == pytest.approx(np.array(plain["values"]), abs=1e-5)


def test_patching_from_another_model_finds_the_one_mlp_that_differs(tiny):
    other = copy.deepcopy(tiny.module)
    with torch.no_grad():
        next(blocks_of(other)[1].mlp.parameters()).mul_(2)
    result = interp.trace(tiny, ROWS, "activation-patching", site="mlp_out", source=other)
    assert result["effects"][:2] == pytest.approx([0, 1], abs=1e-3)


def test_noise_that_leaves_the_answer_is_cautioned():
    prompt = interp.Prompt([1, 5, 7, 9], 3, spans={"subject": (1, 2)})
    with pytest.warns(interp.InterpWarning, match="little to restore"):
        interp.trace(tiny_model("gpt2"), prompt, "activation-patching", replacement="noise", noise_scale=0.05)
