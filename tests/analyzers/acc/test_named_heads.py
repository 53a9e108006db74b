import pytest

import interp
from tests.models import IOI, LONG_ROW, real_model, tiny_model


def fired(circuit):
    return {circuit.nodes[firing.node].node: firing for firing in circuit.firings}


def test_a_named_head_is_explained_as_in_the_circuit_that_holds_it():
    model = real_model("gpt2")
    whole = interp.trace(model, interp.Prompt(IOI, " Mary", " John"), "acc").found.circuits[0]
    named = interp.trace(model, IOI, "acc", head="9.9").found.circuits[0]
    (seed,) = (named.nodes[edge.upstream].node for edge in named.edges if edge.downstream is None)
    assert seed == (9, "head", 9, 13, 1)
    assert fired(named).keys() < fired(whole).keys()
    assert fired(named)[seed].dest.after == pytest.approx(fired(whole)[seed].dest.after, abs=1e-4)
    assert list(fired(interp.trace(model, IOI, "acc", head="9.9", depth=1).found.circuits[0])) == [seed]
    assert 1 < len(interp.trace(model, IOI, "acc", head="9.9", depth=2).found.circuits[0].firings) < len(named.firings)


def test_weak_attention_is_explained_down_to_half_and_the_model_agrees():
    model = tiny_model("llama")
    row = model.capture(LONG_ROW, "pattern.2.1", at=8)["pattern.2.1"][0, :9]
    source = int(row.argsort()[-3])
    result = interp.trace(model, LONG_ROW, "acc", head=f"2.1@8->{source}", depth=1)
    (firing,) = result.found.circuits[0].firings
    assert firing.threshold == pytest.approx(float(row[source]) / 2, rel=1e-3)
    with model.edit(
        interp.SignalEdit(
            result,
            [
                i
                for i, e in enumerate(result["circuits"][0]["edges"])
                if e["downstream"] is not None and e["side"] == "dest"
            ],
        )
    ):
        after = model.capture(LONG_ROW, "pattern.2.1", at=8)["pattern.2.1"][0, source]
    assert float(after) == pytest.approx(firing.dest.after, abs=1e-4)
    assert after < firing.threshold


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head": 2.1}, "Write it as text"),
        ({"head": "two"}, "is written '9.1'"),
        ({"head": "2.9"}, "has heads 0 to 3"),
        ({"head": "2.1@3->5"}, "source lies after"),
        ({"head": "2.1", "seeding": "prob"}, "takes no seeding"),
    ],
)
def test_a_head_that_cannot_be_meant_is_refused(settings, message):
    with pytest.raises(interp.InterpError, match=message):
        interp.trace(tiny_model("gpt2"), LONG_ROW, "acc", **settings)
