import pytest
import torch

import interp
from interp.analyzers.acc import ACC
from interp.analyzers.acc.qk_circuit import decompose
from interp.analyzers.acc.seeds import linear_seeds
from tests.analyzers.acc.dense import DenseACC
from tests.models import (
    FAMILIES,
    IOI,
    LONG_ROW,
    MORE_FAMILIES,
    ROWS,
    assert_near,
    random_vector,
    tiny_model,
    tiny_module,
)
from tests.plain_hooks import plain_sites

MARY = interp.Prompt(IOI, " Mary", " John")


@pytest.fixture(params=FAMILIES)
def tiny(request):
    """With louder norms before attention, so that heads are selective and have a say in the output."""
    module = tiny_module(request.param)
    with torch.no_grad():
        for name, weight in module.named_parameters():
            if name.endswith(("ln_1.weight", "input_layernorm.weight")):
                weight *= 1.6
    return interp.load(module)


def circuit_of(model, prompt, **settings):
    return interp.trace(model, prompt, "acc", **settings)["circuits"][0]


def names(circuit):
    return [(n["layer"], n["kind"] if n["head"] is None else n["head"], n["dest"], n["src"]) for n in circuit["nodes"]]


def seeds_of(circuit):
    return {names(circuit)[e["upstream"]]: e["weight"] for e in circuit["edges"] if e["downstream"] is None}


@pytest.mark.parametrize("ids", [LONG_ROW[:8], LONG_ROW[::-1]], ids=["shorter than a head is wide", "longer"])
def test_seeds_edges_and_signals_equal_the_dense_formulas(tiny, ids):
    assert_equals_dense(tiny, ids)


@pytest.mark.parametrize("family", [family for family in MORE_FAMILIES if family != "gemma3"])
def test_other_norms_caps_windows_and_sinks_equal_the_dense_formulas(family):
    experts = {"experts_implementation": "eager"} if family in ("mixtral", "qwen3_moe", "gpt_oss") else {}
    module = tiny_module(family, attention="eager", **experts)
    with torch.no_grad():  # selective heads and quiet MLPs, so that there are firings to explain
        for name, weight in module.named_parameters():
            weight *= 2.0 if "q_proj" in name or "q_norm" in name else 1.0
            weight *= 0.1 if "down_proj" in name or "fc2" in name else 1.0
            if "post_feedforward" in name and "gemma" in family:
                weight.fill_(-0.9)
    assert_equals_dense(interp.load(module), LONG_ROW if family == "gemma3_text" else LONG_ROW[::-1])


def assert_equals_dense(tiny, ids):
    tiny.module.double()
    circuit, dense = circuit_of(tiny, ids, signals=True, top_k=3, tau=1.0), DenseACC(tiny, ids)
    tokens = dense.sites["logits"][-1].topk(3).indices.tolist()
    assert seeds_of(circuit) == pytest.approx(dense.probability_seeds(tokens, 1.0), abs=1e-5)
    assert circuit["firings"]
    nodes = names(circuit)
    for firing in circuit["firings"]:
        expected = dense.explain(*nodes[firing["node"]])
        ours = {(nodes[e["upstream"]], e["side"]): e for e in circuit["edges"] if e["downstream"] == firing["node"]}
        assert ours.keys() == expected.keys()
        for key, edge in ours.items():
            assert edge["channels"] == expected[key]["channels"]
            assert edge["weight"] == pytest.approx(expected[key]["weight"], abs=1e-5)
            assert edge["signal_norm"] == pytest.approx(expected[key]["signal"].norm().item(), rel=1e-4)
            for vector in ("signal", "partner"):
                assert_near(torch.tensor(edge[vector]), expected[key][vector])


def test_exactly_the_strong_firings_are_expanded_and_their_weights_add_up(gpt2):
    circuit = circuit_of(gpt2, MARY)
    strong = [
        index
        for index, n in enumerate(circuit["nodes"])
        if n["kind"] == "head" and n["layer"] > 0 and n["dest"] > 0 and n["attention"] >= min(1, 2.5 / (n["dest"] + 1))
    ]
    assert sorted(firing["node"] for firing in circuit["firings"]) == strong
    for firing in circuit["firings"]:
        for side in ("dest", "src"):
            weights = [e["weight"] for e in circuit["edges"] if (e["downstream"], e["side"]) == (firing["node"], side)]
            drop = circuit["nodes"][firing["node"]]["attention"] - firing[side]["after"]
            assert sum(weights) + firing[side]["rivals_only"] == pytest.approx(drop)
            assert firing[side]["after"] < firing["threshold"]


def test_removing_the_signals_from_the_real_query_gives_the_recorded_attention(gpt2):
    circuit = circuit_of(gpt2, MARY, signals=True)
    for firing in circuit["firings"][:4]:
        layer, head, dest, src = names(circuit)[firing["node"]]
        edges = [e for e in circuit["edges"] if (e["downstream"], e["side"]) == (firing["node"], "dest")]
        removed = torch.tensor([e["signal"] for e in edges]).sum(0) @ gpt2.weights.attention(layer).query(head).weight
        with gpt2.edit(interp.Add(f"q.{layer}.{head}", -removed, at=dest)):
            row = gpt2.capture(IOI, f"pattern.{layer}.{head}", at=dest)[f"pattern.{layer}.{head}"]
        assert row[0, src].item() == pytest.approx(firing["dest"]["after"], abs=1e-3)


def test_signal_frames_differ_by_the_rotation_and_the_scale(tiny):
    rotated, normalised, raw = (
        circuit_of(tiny, LONG_ROW, signals=True, signal_frame=f, tau=1.0) for f in ("rotated", "normalised", "raw")
    )
    sites, same = plain_sites(tiny.module, LONG_ROW), []
    for a, b, c in zip(rotated["edges"], normalised["edges"], raw["edges"], strict=True):
        if a["downstream"] is not None and (upstream := raw["nodes"][a["upstream"]])["kind"] != "qk_offset":
            stream = sites[f"resid_pre.{raw['nodes'][a['downstream']]['layer']}"][0, upstream["dest"]]
            assert_near(torch.tensor(c["signal"]), torch.tensor(b["signal"]) * tiny.weights.final_norm().scale(stream))
            same.append(a["signal"] == b["signal"])
    assert all(same) == (tiny.module.config.model_type == "gpt2")


def test_a_direction_seeds_a_circuit_below_its_layer(tiny):
    stream = plain_sites(tiny.module, LONG_ROW)["resid_post.1"][0, -1]
    circuit = circuit_of(tiny, LONG_ROW, vector=stream, layer=1)
    assert circuit["seed_total"] == pytest.approx(
        tiny.weights.final_norm().centre(stream).square().sum().item(), rel=1e-4
    )
    assert max(node["layer"] for node in circuit["nodes"]) <= 1


def test_a_wrong_answer_gives_no_circuit_and_says_so(gpt2):
    circuit = circuit_of(gpt2, interp.Prompt(IOI, " John", " Mary"))
    assert circuit["nodes"] == circuit["edges"] == []
    assert "do not favour the answer over the contrast" in circuit["notes"][0]


def test_without_an_answer_the_top_prediction_is_traced(gpt2):
    circuit = circuit_of(gpt2, IOI)
    assert (circuit["seeding"], circuit["prediction"]["answer"]) == ("prob", [" Mary"])
    assert circuit["edges"] == circuit_of(gpt2, interp.Prompt(IOI, " Mary"))["edges"]


def test_a_side_that_hits_the_limit_is_recorded(gpt2):
    circuit = circuit_of(gpt2, MARY, max_removals=3)
    lost = [(f["node"], side) for f in circuit["firings"] for side in ("dest", "src") if f[side]["after"] is None]
    assert "of a firing stayed above the threshold through 2 removals" in circuit["notes"][0]
    assert {
        f[side]["removals"] for f in circuit["firings"] for side in ("dest", "src") if (f["node"], side) in lost
    } == {2}
    assert not {(edge["downstream"], edge["side"]) for edge in circuit["edges"]} & set(lost)


def test_the_threshold_can_be_a_constant_or_a_function(gpt2):
    assert {firing["threshold"] for firing in circuit_of(gpt2, MARY, threshold=0.3)["firings"]} == {0.3}
    by_function = interp.trace(gpt2, MARY, ACC(threshold=lambda dest: min(1, 2.5 / (dest + 1))))
    assert by_function["circuits"] == interp.trace(gpt2, MARY)["circuits"]
    assert "lambda" in by_function.settings["threshold"]


def test_one_and_two_tokens_are_traced(tiny):
    circuits = interp.trace(tiny, [[4], [4, 9]], "acc")["circuits"]
    assert [max(node["dest"] for node in circuit["nodes"]) for circuit in circuits] == [0, 1]


def test_training_the_model_between_traces_leaves_nothing_stale():
    model, fresh = tiny_model("llama"), tiny_model("llama", seed=1)
    circuit_of(model, LONG_ROW, tau=1.0)
    for ours, theirs in zip(model.module.parameters(), fresh.module.parameters(), strict=True):
        ours.data.copy_(theirs.data)
    assert circuit_of(model, LONG_ROW, tau=1.0) == circuit_of(fresh, LONG_ROW, tau=1.0)


def test_active_edits_are_refused(tiny):
    with tiny.edit(interp.Ablate("z.0.0")), pytest.raises(interp.InterpError, match=r"Ablate\('z.0.0'\) active"):
        circuit_of(tiny, ROWS[0])


def test_a_window_that_the_attention_module_hides_is_refused():
    module = tiny_module("mistral", sliding_window=7)
    for block in module.model.layers:
        block.self_attn.sliding_window = None
    windowed = interp.load(module)
    with pytest.raises(interp.InterpError, match="a mask or a bias that its family does not declare"):
        circuit_of(windowed, LONG_ROW * 2, tau=1.0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seeding": "lineer"}, "'linear' or 'prob'"),
        ({"sedding": "prob"}, "Did you mean 'seeding'"),
        ({"tau": 2}, "tau cannot be 2"),
        ({"top_k": 2, "seeding": "linear"}, "need seeding='prob'"),
        ({"vector": torch.ones(3)}, r"shape \[3\]"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(interp.InterpError, match=message):
        circuit_of(tiny_model("gpt2"), ROWS[0], **settings)


def test_channels_are_the_singular_triples_of_the_whole_form():
    w_q, w_k = random_vector(20, 5).double(), random_vector(20, 5, seed=1).double()
    channels = decompose(w_q, w_k, 0.5)
    assert_near(channels.strengths, 0.5 * torch.linalg.svdvals(w_q @ w_k.T)[:5], 1e-12)
    assert_near(channels.query_map @ channels.key_map.T, 0.5 * torch.eye(5), 1e-12)
    with pytest.raises(interp.InterpError, match="full rank"):
        decompose(w_q, w_k[:, [0, 1, 2, 3, 3]], 0.5)


@pytest.mark.parametrize(
    ("contributions", "expected"),
    [([1, 5, -3, 2, 0.5], [1, 3]), ([3, 2, 1], [0, 1, 2]), ([4, 3, -5], [0, 1]), ([1, -2], [])],
)
def test_linear_seeds_on_cases_worked_by_hand(contributions, expected):
    assert list(linear_seeds(torch.tensor(contributions)).weights) == expected
