import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import interp
from interp.analyzers.edges import Circuit, EdgeGraph
from tests.analyzers.patching.test_golden import golden
from tests.models import IOI, assert_near

ABC = "When Tom and Alice went to the store, Paul gave a drink to"


def test_eap_on_gpt2_finds_wang_et_als_name_movers_and_agrees_with_exact_ablation(gpt2):
    result = interp.trace(gpt2, interp.task(gpt2, "ioi", n=4, seed=0, templates=1), "eap", steps=1, verify=4)
    frame = result.to_frame()
    assert len(frame) == 32491
    direct = list(frame[frame["receiver"] == "logits"].sort_values("score")["sender"])
    assert (set(direct[:3]), direct[-1]) == ({"z.9.9", "z.9.6", "z.10.0"}, "z.10.7")
    for row in result["largest"][:4]:  # edges into the logits pass only the final norm, so they are nearly linear
        assert row["score"]["value"] == pytest.approx(row["exact"]["value"], rel=0.05)


def test_ablating_every_edge_of_gpt2_gives_the_corrupt_logits(gpt2):
    with gpt2.edit(Circuit([], ABC)):
        ablated = gpt2.capture(IOI, "logits")["logits"]
    assert len(EdgeGraph.of(gpt2)) == 32491
    assert_near(ablated, gpt2.capture(ABC, "logits")["logits"], 1e-5)


@pytest.mark.parametrize(("key", "steps"), [("eap", 1), ("eap_ig_5_steps", 5)])
def test_eap_equals_the_published_implementations(gpt2, key, steps):
    with safe_open(Path(__file__).parent / "golden" / "ioi_A.safetensors", "np") as file:
        expected, names = file.get_tensor(key), file.metadata()
    result, graph = interp.trace(gpt2, golden("ioi_A")[1], "eap", steps=steps, verify=0), EdgeGraph.of(gpt2)
    assert [list(graph.senders), list(graph.receivers)] == [
        json.loads(names[side]) for side in ("senders", "receivers")
    ]
    np.testing.assert_allclose(np.array(result["scores"], dtype=float), expected, atol=1e-4)
