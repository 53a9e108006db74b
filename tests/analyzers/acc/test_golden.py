import json
from pathlib import Path

import pytest

import interp
from tests.models import REAL, real_model

pytestmark = pytest.mark.real
GOLDEN = {path.stem: json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("golden/*.json"))}


def trace_golden(golden):
    model = real_model({name: key for key, name in REAL.items()}[golden["model"]])
    prompt = interp.Prompt(golden["token_ids"], golden["answer"]["tokens"], golden["contrast"]["tokens"] or None)
    return interp.trace(model, prompt, "acc")


def compare(circuit, golden):
    """Our circuit against the authors', with edges keyed by (upstream, downstream, side)."""
    nodes = [(n["layer"], n["kind"] if n["head"] is None else n["head"], n["dest"], n["src"]) for n in circuit["nodes"]]
    ours = {
        (nodes[e["upstream"]], None if e["downstream"] is None else nodes[e["downstream"]], e["side"][0]): (
            e["weight"], e["channels"], e["signal_norm"]
        )
        for e in circuit["edges"]
    }  # fmt: skip
    named = [tuple(node[:4]) for node in golden["nodes"]]
    theirs = {(named[up], named[down], side): rest for up, down, side, *rest in golden["edges"]}
    theirs |= {(named[node], None, "d"): (weight, [], None) for node, weight in golden["seeds"]}

    def jaccard(a, b):
        return len(a & b) / len(a | b)

    channels = [{(key, channel) for key, edge in edges.items() for channel in edge[1]} for edges in (ours, theirs)]
    shared = ours.keys() & theirs.keys()
    return {
        "same_seeds": {key for key in ours if key[1] is None} == {key for key in theirs if key[1] is None},
        "edges": jaccard(ours.keys(), theirs.keys()),
        "channels": jaccard(*channels),
        "weight": max(abs(ours[key][0] - theirs[key][0]) for key in shared),
        "norm": max(
            abs(ours[key][2] / theirs[key][2] - 1) for key in shared if key[1] and ours[key][1] == theirs[key][1]
        ),
    }


@pytest.mark.parametrize("name", [name for name, golden in GOLDEN.items() if golden["seeds"]])
def test_the_circuit_is_the_authors(name):
    golden = GOLDEN[name]
    (circuit,) = trace_golden(golden)["circuits"]
    assert circuit["token_ids"] == golden["token_ids"]
    assert circuit["seeding"] == golden["settings"]["seeding"]
    assert circuit["prediction"]["answer_prob"] == pytest.approx(golden["prediction"]["answer_prob"], abs=2e-3)
    agreement = compare(circuit, golden)
    assert agreement["same_seeds"]
    assert agreement["edges"] >= 0.99
    assert agreement["channels"] >= 0.98
    assert agreement["weight"] <= (1e-3 if name.startswith("gpt2") else 2e-2)
    assert agreement["norm"] <= 2e-2
    assert circuit["control"]["after"] < circuit["control"]["control"]["low"]


def test_seeds_that_are_all_mlps_are_shown_with_the_reason():
    result = trace_golden(GOLDEN["gpt2_greater_than"])
    (circuit,) = result["circuits"]
    assert [node["kind"] for node in circuit["nodes"]] == ["mlp"] * 4
    assert [edge["downstream"] for edge in circuit["edges"]] == [None] * 4
    assert "only MLPs write" in repr(result)
