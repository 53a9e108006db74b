"""Edges against the patching sweeps and ACC++, which share no code with them."""

import numpy as np
import pytest

import interp
from interp.analyzers.edges import AblateEdges, Circuit
from tests.analyzers.edges.cases import logit_diffs, random_pairs
from tests.models import tiny_model


@pytest.mark.parametrize("receiver", ["q.2.3", "k.1.1", "v.2.0", "mlp_in.2", "logits"])
def test_one_edge_equals_strictly_direct_path_patching(tiny, receiver):
    pairs = random_pairs(tiny, 4, seed=0)
    heads, mlps = (
        interp.trace(tiny, pairs, "path-patching", site=site, receivers=receiver, through_mlps=False)["values"]
        for site in ("z", "mlp_out")
    )
    for sender, expected in (("z.0.2", heads[0][2]), ("mlp_out.0", mlps[0])):
        with tiny.edit(AblateEdges([f"{sender}->{receiver}"], pairs)):
            assert float(logit_diffs(tiny, pairs).mean()) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("sweep", ["activation-patching", "path-patching"])
def test_a_sweep_over_heads_is_scored_as_a_ranking(sweep):
    model = tiny_model("llama")
    found, held_out = interp.trace(model, random_pairs(model, 6, seed=0), sweep), random_pairs(model, 6, seed=1)
    result = interp.trace(model, held_out, "faithfulness", circuit=found, controls=2)
    effects = np.array(found["effects"]).ravel() * (1 if sweep == "activation-patching" else -1)
    best = [divmod(int(index), 4) for index in np.argsort(-effects)[:6]]
    listed = interp.trace(model, held_out, "faithfulness", circuit=best, controls=2)
    assert result["curves"]["importance"][-2]["faithfulness"] == pytest.approx(listed["faithfulness"])


def test_the_heads_of_an_acc_result_are_a_circuit():
    model = tiny_model("llama")
    found = interp.trace(model, random_pairs(model, 3, seed=0), "acc")
    result = interp.trace(model, random_pairs(model, 6, seed=1), "faithfulness", circuit=found, controls=2)
    nodes = [node for circuit in found["circuits"] for node in circuit["nodes"] if node["kind"] == "head"]
    assert set(result["members"]) == {f"{node['layer']}.{node['head']}" for node in nodes}


def test_a_result_of_acc_and_one_of_its_circuits_are_kept_like_the_list_of_their_heads():
    model = tiny_model("llama")
    pairs = random_pairs(model, 3, seed=0)
    found = interp.trace(model, pairs[0], "acc", seeding="prob", tau=1.0)
    heads = {(node["layer"], node["head"]) for node in found["circuits"][0]["nodes"] if node["kind"] == "head"}
    kept = []
    for circuit in (heads, found, found.circuit(0)):
        with model.edit(Circuit(circuit, pairs)):
            kept.append(float(logit_diffs(model, pairs).mean()))
    assert kept == [kept[0]] * 3
    with pytest.warns(interp.InterpWarning, match="found on 1 of these 3|within the noise"):
        scored = interp.trace(model, pairs, "faithfulness", circuit=found.circuit(0), controls=2)
    assert (scored["value"], scored["overlap"]) == (pytest.approx(kept[0], abs=1e-4), 1)
    with pytest.raises(interp.InterpError, match=r"ranks every edge.*top\(300\)"):
        model.edit(Circuit(interp.trace(model, pairs, "eap", steps=1, verify=0), pairs))
