from dataclasses import replace

import numpy as np
import pytest
import torch

import interp
from interp.analyzers.acc.recomputed_signals import signals_of
from tests.analyzers.acc.cases import WIDE, edges_into, selective
from tests.analyzers.acc.dense import DenseACC
from tests.models import IOI, assert_near, footprint, tiny_model
from tests.plain_hooks import plain_sites


def traced(family):
    model, ids = selective(family)
    result = interp.trace(model, ids, **WIDE)
    return model, ids, result, result["circuits"][0]


def attention(model, ids, node):
    site = f"pattern.{node['layer']}.{node['head']}"
    return model.capture(ids, site, at=node["dest"])[site][0, node["src"]].item()


def first_edge(circuit, side, kinds=("head", "mlp", "embed")):
    return next(
        (index, circuit["nodes"][edge["upstream"]], circuit["nodes"][edge["downstream"]])
        for index, edge in enumerate(circuit["edges"])
        if edge["channels"] and edge["side"] == side and circuit["nodes"][edge["upstream"]]["kind"] in kinds
    )


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "gptj", "opt", "qwen3", "gemma2", "olmo2", "gpt_oss"])
def test_ablating_a_side_gives_the_attention_that_the_dense_formulas_predict(family):
    model, ids, result, circuit = traced(family)
    dense, sides = DenseACC(model, ids), set()
    for firing in circuit["firings"][:3]:
        node = circuit["nodes"][firing["node"]]
        expected = dense.explain(node["layer"], node["head"], node["dest"], node["src"])
        for side in ("dest", "src"):
            if firing[side]["rivals_only"] == 0:
                drop = sum(edge["weight"] for (_, of), edge in expected.items() if of == side)
                with model.edit(interp.SignalEdit(result, edges_into(circuit, firing["node"], side))):
                    assert attention(model, ids, node) == pytest.approx(node["attention"] - drop, abs=1e-4)
                sides.add(side)
    assert sides == {"dest", "src"}


def test_under_rope_and_grouped_keys_a_real_model_loses_the_recorded_attention(smollm2):
    result = interp.trace(smollm2, interp.Prompt(IOI, " Mary", " John"))
    circuit = result["circuits"][0]
    firing = next(f for f in circuit["firings"] if f["src"]["rivals_only"] == 0)
    for side in ("dest", "src"):
        with smollm2.edit(interp.SignalEdit(result, edges_into(circuit, firing["node"], side))):
            after = attention(smollm2, IOI, circuit["nodes"][firing["node"]])
        assert after == pytest.approx(firing[side]["after"], abs=1e-3)


@pytest.mark.parametrize("side", ["dest", "src"])
def test_a_local_edit_reaches_no_other_head_of_the_layer_even_where_keys_are_shared(side):
    model, ids, result, circuit = traced("llama")
    assert model.n_kv_heads < model.n_heads
    index, _, node = first_edge(circuit, side)
    site, before = f"z.{node['layer']}", footprint(model.module)
    clean = model.capture(ids, site)[site][0]
    with model.edit(interp.SignalEdit(result, index)):
        moved = (model.capture(ids, site)[site][0] - clean).abs().amax((0, 2)) > 1e-6
    assert moved.nonzero().flatten().tolist() == [node["head"]]
    assert footprint(model.module) == before


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama"])
@pytest.mark.parametrize("side", ["dest", "src"])
def test_what_a_global_edit_writes_becomes_the_traced_signal_after_the_models_own_rotation(family, side):
    model, ids, result, circuit = traced(family)
    index, writer, node = first_edge(circuit, side)
    site = {"head": "attn_out", "mlp": "mlp_out", "embed": "resid_pre"}[writer["kind"]] + f".{writer['layer']}"
    with model.edit(interp.SignalEdit(result, index, scope="global", scale=1.0, keys="src")):
        edited = model.capture(ids, site)[site][0]
    added, at = edited - plain_sites(model.module, ids)[site][0], node[side]
    assert (added.abs().amax(1) > 1e-6).nonzero().flatten().tolist() == [at]

    dense, weights = DenseACC(model, ids), model.weights.attention(node["layer"])
    reader = (weights.query(node["head"]) if side == "dest" else weights.key(node["head"] // weights.group)).weight
    upstream = (
        writer["layer"],
        writer["kind"] if writer["head"] is None else writer["head"],
        writer["dest"],
        writer["src"],
    )
    signal = dense.explain(node["layer"], node["head"], node["dest"], node["src"])[upstream, side]["signal"]
    scale = weights.norm.scale(dense.sites[f"resid_pre.{node['layer']}"][at])
    assert_near(added[at] / scale @ reader @ dense.rotations[at], signal @ reader)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_edit_acts_alike_in_the_users_own_call_in_a_padded_batch_and_with_a_cache(family):
    model, ids, result, circuit = traced(family)
    edit = interp.SignalEdit(result, [first_edge(circuit, side)[0] for side in ("src", "dest")], scale=-3.0)
    clean = model.capture([*ids, 5], "logits")["logits"][0]
    with model.edit(edit):
        ours = model.capture([[*ids, 5], [*ids, 5, 6, 7]], "logits")["logits"][0, : len(ids) + 1]
        assert_near(model.module(torch.tensor([[*ids, 5]])).logits[0].detach(), ours, 1e-6)
        own = model.module.generate(torch.tensor([ids]), max_new_tokens=2, do_sample=False, pad_token_id=0)
        out = model.generate(ids, max_new_tokens=2, capture="logits", stop_ids=[])
        assert own[0, len(ids) :].tolist() == out.token_ids[0]
        assert_near(out.activations["logits"][0], model.capture(ids + out.token_ids[0], "logits")["logits"][0, -2:])
    assert (ours - clean).abs().max() > 1e-3


def test_a_boost_undoes_an_ablation_also_from_inside_its_block():
    model, ids, result, circuit = traced("gpt_neox")
    index, _, node = first_edge(circuit, "dest")
    with model.edit(interp.SignalEdit(result, index)):
        assert attention(model, ids, node) != pytest.approx(node["attention"], abs=1e-3)
        with model.edit(interp.SignalEdit(result.circuit(), index, scale=1)):
            assert attention(model, ids, node) == pytest.approx(node["attention"], abs=1e-6)


@pytest.mark.parametrize("in_stream", [False, True])
def test_a_random_signal_has_other_channels_and_the_same_length_everywhere(in_stream):
    model, _, result, circuit = traced("llama")
    (signal,) = signals_of(model, result.found.circuits[0], [first_edge(circuit, "src")[0]]).values()
    drawn = signal.at_random(np.random.default_rng(0), in_stream)
    assert not (drawn.coordinates * signal.coordinates).any()
    inverse = torch.linalg.pinv(signal.qk_circuit.w_k)
    assert_near(*((s.written() if in_stream else s.attended() @ inverse).norm(dim=1) for s in (drawn, signal)))


@pytest.mark.parametrize(("scope", "scale"), [("local", -1.0), ("global", 2.0)])
def test_the_analyzer_reports_what_the_edit_does(scope, scale, tmp_path):
    model, ids = selective("llama")
    prompt = interp.Prompt(ids, model.predict(ids)[0].top_ids[:3], 4)
    saved = interp.trace(model, prompt, seeding="prob", tau=1.0).save(tmp_path / "circuit.json")
    result = interp.trace(model, prompt, "signal-edits", circuit=saved, top=3, scope=scope, scale=scale, controls=2)
    assert len(result["trials"]) == len(result.to_frame()) == 3
    wins = 0
    for trial in result["trials"]:
        node, seen = result["circuits"][0]["nodes"][trial["node"]], trial["attention"]
        assert seen["before"] == pytest.approx(node["attention"], abs=1e-6)
        assert trial["answer"]["before"] == pytest.approx(model.predict(prompt)[0].logit_diff, abs=1e-6)
        with model.edit(interp.SignalEdit(saved, trial["edges"], scope=scope, scale=scale)):
            assert seen["after"] == pytest.approx(attention(model, ids, node), abs=1e-6)
            assert trial["answer"]["after"] == pytest.approx(model.predict(prompt)[0].logit_diff, abs=1e-6)
        assert seen["after"] not in seen["control"]
        wins += scale * (seen["after"] - np.mean(seen["control"])) > 0
    assert result["summary"]["beats_mean"]["value"] == wins / 3


def test_ablating_gpt2s_main_firings_beats_random_signals(gpt2):
    result = interp.trace(gpt2, interp.Prompt(IOI, " Mary", " John"), "signal-edits", unit="firing", top=2, controls=2)
    assert result["summary"]["beats_all"]["value"] == 1


def test_another_prompt_another_model_and_a_seed_are_refused():
    model, ids, result, circuit = traced("gpt2")
    index = first_edge(circuit, "dest")[0]
    with model.edit(interp.SignalEdit(result, index)), pytest.raises(interp.InterpError, match="other tokens"):
        model.capture(ids[::-1], "logits")
    with model.edit(interp.SignalEdit(result, index, check_prompt=False)):
        model.capture(ids[::-1], "logits")
        model.module(torch.tensor([ids[::-1]]))
    with pytest.raises(interp.InterpError, match="another model"):
        tiny_model("gpt2", seed=1).edit(interp.SignalEdit(result, index))
    for edges, message in [(0, "is a seed"), (10**6, "no edge 1000000"), ([], "no edge"), ("9.9", "no edge '9.9'")]:
        with pytest.raises(interp.InterpError, match=message):
            model.edit(interp.SignalEdit(result, edges))
    with pytest.raises(interp.InterpError, match="none for the prompt"):
        interp.trace(model, ids[:5], "signal-edits", circuit=result)
    with pytest.raises(interp.InterpError, match="a result of lens"):
        interp.trace(model, ids, "signal-edits", circuit=interp.trace(model, ids, "lens"))


def test_a_shared_keys_edit_refuses_a_later_change_of_its_query():
    model, ids, result, circuit = traced("llama")
    index, _, node = first_edge(circuit, "src")
    edits = [interp.SignalEdit(result, index), interp.Ablate(f"rot_q.{node['layer']}", at=-1)]
    with model.edit(edits), pytest.raises(interp.InterpError, match="Give that edit first"):
        model.capture(ids, "logits")
    with model.edit(edits[::-1]):
        model.capture(ids, "logits")


def test_one_circuit_is_studied_like_its_result_and_its_edits_are_recorded_by_their_public_name():
    model, ids, result, circuit = traced("llama")
    whole, one = (
        interp.trace(model, ids, "signal-edits", circuit=given, top=1, controls=1)
        for given in (result, result.circuit())
    )
    assert one["trials"] == whole["trials"]
    assert one.settings["circuit"].keys() == {"type", "title", "sha256"}
    with model.edit(interp.SignalEdit(result, [first_edge(circuit, side)[0] for side in ("src", "dest")])):
        assert {edit["type"] for edit in interp.trace(model, ids, "lens").edits} == {"SignalEdit"}


def test_a_circuit_of_another_model_is_refused():
    model, ids, result, _ = traced("gpt2")
    renamed = replace(result, model=result.model | {"name": "a copy"})
    with pytest.raises(interp.InterpError, match="found on the model 'a copy'"):
        interp.trace(model, ids, "signal-edits", circuit=renamed, top=1, controls=1)


@pytest.mark.parametrize("side", ["src", "dest"])
def test_the_users_own_call_is_refused_unless_its_tokens_are_seen_to_be_the_traced_ones(side):
    model, ids, result, circuit = traced("gpt2")
    fed, edge = torch.tensor([ids]), first_edge(circuit, side)[0]
    other, cache = torch.tensor([ids, [ids[0] + 1, *ids[1:]]]), model.module(fed[:, :1], use_cache=True).past_key_values
    calls = [
        ({"input_ids": other}, "other tokens"),
        ({"inputs_embeds": model.module.get_input_embeddings()(fed)}, "cannot be seen"),
        ({"input_ids": fed[:, 1:], "past_key_values": cache}, "cannot be seen"),
    ]
    for call, message in calls:
        with model.edit(interp.SignalEdit(result, edge)), pytest.raises(interp.InterpError, match=message):
            model.module(**call)
    with model.edit(interp.SignalEdit(result, edge, check_prompt=False)):
        model.module(other)
