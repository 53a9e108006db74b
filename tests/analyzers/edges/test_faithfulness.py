from dataclasses import replace

import numpy as np
import pytest
import torch

import interp
from interp import InterpError, InterpWarning
from interp.analyzers.acc.circuit import CircuitNode
from interp.analyzers.base.settings import configure
from interp.analyzers.edges import Circuit, EdgeGraph, Faithfulness, scores
from interp.analyzers.edges.candidates import read_candidate
from interp.analyzers.edges.units import Unit
from interp.store import to_plain
from tests.analyzers.edges import reference
from tests.analyzers.edges.cases import logit_diffs, random_pairs
from tests.models import tiny_model


@pytest.fixture(scope="module")
def model():
    return tiny_model("gpt2")


@pytest.fixture(scope="module")
def found(model):
    return interp.trace(model, random_pairs(model, 8, seed=1), "eap", steps=2, verify=0)


@pytest.fixture(scope="module")
def sweep(model):
    return interp.trace(model, random_pairs(model, 2, seed=1), "path-patching").to_dict()


def score(model, prompts, circuit, **settings):
    return interp.trace(model, prompts, "faithfulness", circuit=circuit, **{"controls": 2, **settings})


def mean_under(model, prompts, *edits):
    with model.edit(*edits):
        return float(logit_diffs(model, prompts).mean())


def test_the_areas_of_known_curves():
    only_whole = np.array([0.0] * 9 + [1.0])  # the published random ranking: 0.25 and 0.75
    assert (scores.cpr(only_whole), scores.cmd(only_whole)) == pytest.approx((0.25, 0.749))
    assert (scores.cpr(np.full(10, 2.0)), scores.cmd(np.full(10, 2.0))) == pytest.approx((1.998, 0.999))
    assert scores.sizes(32491) == [32, 64, 162, 324, 649, 1624, 3249, 6498, 16245, 32491]


def test_a_list_of_edges_is_scored_as_brute_force_scores_it(tiny):
    graph, pairs = EdgeGraph.of(tiny), random_pairs(tiny, 2, seed=0)
    pairs[0] = replace(pairs[0], corrupt=pairs[0].text[:2] + pairs[0].corrupt[2:])
    edges = graph.names(graph.exists)
    kept = [edge for edge in edges[::3] if not edge.startswith("z.1.")]
    result = score(tiny, pairs, kept)
    value, full, empty = (
        np.mean([reference.logit_diff(tiny.module, pair, ablated) for pair in pairs])
        for ablated in (set(edges) - set(kept), [], edges)
    )
    assert (result["value"], result["full"], result["empty"]) == pytest.approx((value, full, empty), abs=1e-4)
    assert result["faithfulness"]["value"] == pytest.approx((value - empty) / (full - empty), abs=1e-3)
    assert result["ratio"]["value"] == pytest.approx(value / full, abs=1e-3)


def test_a_knockout_of_edges_is_scored_as_brute_force_scores_it(model):
    pairs, cut = random_pairs(model, 2, seed=0), ["z.0.1->mlp_in.1", "mlp_out.1->logits", "embed->v.2.3"]
    expected = np.mean([reference.logit_diff(model.module, pair, cut) for pair in pairs])
    assert score(model, pairs, cut, knockout=True)["value"] == pytest.approx(expected, abs=1e-4)


def test_a_knockout_ablates_just_those_heads_at_their_places_and_keeps_the_same_scale(model, found):
    pairs, heads = random_pairs(model, 4, seed=0), ["0.1", "2.3@-1"]
    result, kept = (score(model, pairs, heads, replacement="zero", knockout=knockout) for knockout in (True, False))
    expected = mean_under(model, pairs, interp.Ablate("z.0.1"), interp.Ablate("z.2.3", at=-1))
    assert result["value"] == pytest.approx(expected, abs=1e-4)
    assert (result["full"], result["empty"], result["size"], result["kept"]) == (kept["full"], kept["empty"], 2, 10)
    assert "without the circuit" in repr(result)
    with pytest.raises(InterpError, match="needs a `size`"):
        score(model, pairs, found, knockout=True)
    assert result.to_frame()["knockout"].all()


def test_a_knockout_of_a_ranking_leaves_the_heads_that_oppose_the_behaviour(model, sweep):
    values = np.full((3, 4), 2.0)
    values[0, 1], values[2, 3] = 1.5, 3.0  # noising the first harms the metric, and the second helps it more
    sweep = sweep | {"clean": 2.0, "corrupt": 0.0, "values": values.tolist()}
    chosen = [
        score(model, random_pairs(model, 4, seed=0), sweep, size=1, knockout=one)["members"] for one in (True, False)
    ]
    assert chosen == [["0.1"], ["2.3"]]


def test_heads_outside_take_the_mean_of_their_template_and_mlps_are_left_alone(tiny):
    pairs = [replace(pair, spans={"S": (2 + i % 2, 3 + i % 2)}) for i, pair in enumerate(random_pairs(tiny, 8, seed=0))]
    result = score(tiny, pairs, ["0.1@S", "2.3@-1", (1, 0)], replacement="mean")

    def patch(means, kept):
        def function(z):
            patched = means.expand_as(z).clone()
            patched[:, kept[0], kept[1]] = z[:, kept[0], kept[1]]
            return patched

        return function

    values = []
    for template in (0, 1):
        group = pairs[template::2]
        means = tiny.capture([pair.corrupt for pair in group], "z.*").stack("z").mean(1)
        kept = [(2 + template, 1), (slice(None), 0), (-1, 3)]
        values.append(mean_under(tiny, group, [interp.Apply(f"z.{i}", patch(means[i], kept[i])) for i in range(3)]))
    assert result["ratio"]["value"] == pytest.approx(np.mean(values) / mean_under(tiny, pairs), abs=1e-4)
    assert (result["mean_over"], result["templates"]) == (["corrupt"], [4, 4])
    assert result["members"] == ["0.1@S", "2.3@-1", "1.0"]


def test_curves_keep_the_top_edges_and_give_the_areas(model, found):
    pairs = random_pairs(model, 8, seed=2)
    result, frame = score(model, pairs, found), found.to_frame()
    full, empty = mean_under(model, pairs), mean_under(model, pairs, Circuit([], pairs))
    curves = {}
    for order, edges in (("magnitude", frame["edge"]), ("importance", frame.sort_values("score")["edge"])):
        values = [mean_under(model, pairs, Circuit(list(edges[:n]), pairs)) for n in scores.sizes(len(frame))]
        curves[order] = (np.array(values) - empty) / (full - empty)
        assert [point["faithfulness"]["value"] for point in result["curves"][order]] == pytest.approx(
            curves[order], abs=1e-4
        )
    shares = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1]
    assert result["cpr"]["value"] == pytest.approx(np.trapezoid(curves["importance"], shares), abs=1e-4)
    assert result["cmd"]["value"] == pytest.approx(np.trapezoid(abs(1 - curves["magnitude"]), shares), abs=1e-4)
    assert result["cmd"]["low"] < result["cmd"]["value"] < result["cmd"]["high"]
    assert result["cmd"]["value"] < result["cmd"]["control"]["low"]
    assert result["overlap"] == 0
    assert len(result.to_frame()) == 30


def test_random_circuits_have_the_circuits_size_and_positions(model):
    pairs, heads = random_pairs(model, 6, seed=2), [f"{layer}.{head}@-1" for layer in range(3) for head in range(4)]
    whole = score(model, pairs, heads)  # the only circuit of 12 heads at the last position
    assert whole["control"]["values"] == pytest.approx([whole["value"]] * 2)
    singles = [mean_under(model, pairs, Circuit([head], pairs)) for head in heads]
    control = score(model, pairs, heads[:1], controls=6)["control"]
    assert all(min(abs(value - single) for single in singles) < 1e-4 for value in control["values"])
    assert control["faithfulness"]["low"] < control["faithfulness"]["value"] < control["faithfulness"]["high"]


def test_a_saved_result_is_read_and_overlap_is_noticed(model, found, tmp_path):
    pairs = random_pairs(model, 8, seed=1)[:3] + random_pairs(model, 3, seed=2)
    for circuit in (str(found.save(tmp_path / "eap.json")), found.to_dict()):
        with pytest.warns(InterpWarning, match="found on 3 of these 6 prompts"):
            result = score(model, pairs, circuit, size=40)
        assert result["members"] == found.top(40)
        assert "scores" not in str(result.settings)
    assert interp.open(result.save(tmp_path / "out.json")).to_html() == result.to_html()
    assert list(result.to_frame()["circuit"]) == ["given", "control"]


@pytest.mark.parametrize(
    ("settings", "clean", "corrupt", "values"),
    [
        ({"direction": "denoising"}, 3, 1, [[1.5, 0.0]]),
        ({"direction": "noising"}, 3, 1, [[2.5, 4.0]]),
        ({"direction": "denoising", "metric": "kl"}, 0, 2, [[1.5, 3.0]]),
        ({"direction": "denoising", "metric": "<a.loss>"}, 1, 3, [[2.5, 4.0]]),
        ({"direction": "noising", "metric": "logit_diff"}, -3, -1, [[-2.5, -4.0]]),
    ],
)
def test_a_sweep_ranks_heads_that_help_above_heads_that_oppose(sweep, settings, clean, corrupt, values):
    changed = {"settings": sweep["settings"] | settings, "clean": clean, "corrupt": corrupt, "values": values}
    assert read_candidate(sweep | changed).importance.tolist() == [[0.5, -1.0]]


def test_the_heads_of_acc_circuits_are_ordered_by_how_often_they_appear(model):
    traced = interp.trace(model, random_pairs(model, 1, seed=0), "acc").to_dict()

    def circuit(*heads):
        nodes = [CircuitNode(1, "head" if head else "mlp", head, 0, 0, None) for head in heads]
        return traced["circuits"][0] | {"nodes": to_plain(nodes), "edges": []}

    result = traced | {"circuits": [circuit(2, 2, 2, 3, None), circuit(3)]}
    assert read_candidate(result).units == [Unit(1, 3), Unit(1, 2)]


@pytest.mark.parametrize(
    ("text", "heads"),
    [
        ("10.10", [Unit(10, 10)]),
        ("9.9, 10.10,10.1", [Unit(9, 9), Unit(10, 10), Unit(10, 1)]),
        ("[9.9, 10.10]", [Unit(9, 9), Unit(10, 10)]),
        ("[[10, 10]]", [Unit(10, 10)]),
        ("2.2@S1+1,2.2@-1,5.5@S2[-1]", [Unit(2, 2, ("S1+1", -1)), Unit(5, 5, ("S2[-1]",))]),
        ('{"10.10": ["END"]}', [Unit(10, 10, ("END",))]),
    ],
)
def test_command_line_heads_never_become_floats(text, heads):
    assert read_candidate(configure(Faithfulness, "faithfulness", {"circuit": text}, typed=True).circuit).units == heads


def test_a_gap_near_zero_is_reported_and_not_divided_by(model, found):
    pairs = [replace(pair, corrupt=pair.text) for pair in random_pairs(model, 3, seed=2)]
    with pytest.warns(InterpWarning, match="too near zero to divide by"):
        single, ranking = score(model, pairs, ["0.1"]), score(model, pairs, found)
    assert single["faithfulness"] is single["control"]["faithfulness"] is ranking["cpr"] is ranking["cmd"] is None
    assert "Logit difference at each size" in ranking.to_html()


def test_means_over_single_prompts_are_pointed_out(model):
    pairs = [pair for length in (3, 4, 5) for pair in random_pairs(model, 1, seed=2, length=length)]
    with pytest.warns(InterpWarning, match="mean here is over 1 prompt"):
        score(model, pairs, ["0.1"], replacement="mean")


def test_prompts_without_a_heads_span_are_refused_or_dropped(model):
    pairs = random_pairs(model, 6, seed=2)
    pairs[1:] = [replace(pair, spans={"S": (1, 2)}) for pair in pairs[1:]]
    with pytest.raises(InterpError, match="Prompt 0: There is no span 'S'"):
        score(model, pairs, ["0.1@S"])
    with pytest.warns(InterpWarning, match=r"Dropped 1 of 6 prompts \(0\)"):
        assert score(model, pairs, ["0.1@S"], drop_bad=True)["value"] == score(model, pairs[1:], ["0.1@S"])["value"]


@pytest.mark.parametrize(
    ("circuit", "settings", "message"),
    [
        ([9.9, 10.10], {}, "cannot tell 10.1 from 10.10"),
        ("name movers", {}, "is not a head"),
        ([], {}, "circuit is empty"),
        (["9.9"], {}, "has no head 9.9"),
        (["0.1"], {"size": 1}, "size picks from a result"),
        ("missing.json", {}, "Cannot open missing.json"),
        (torch.ones(3, 4), {}, "Tensor is not a circuit"),
        ({"analyzer": "path-patching"}, {}, "not a whole result: it has no 'settings'"),
    ],
)
def test_what_is_not_a_circuit_is_refused(model, circuit, settings, message):
    with pytest.raises(InterpError, match=message):
        score(model, random_pairs(model, 2, seed=0), circuit, **settings)


def test_a_sweep_over_positions_is_not_a_circuit(sweep):
    with pytest.raises(InterpError, match="over layer, position holds no circuit"):
        read_candidate(sweep | {"axes": ["layer", "position"]})


def test_a_ranking_from_a_model_of_another_shape_is_refused(found):
    other = tiny_model("gpt_neox")
    with pytest.raises(InterpError, match="a model of another shape"):
        score(other, random_pairs(other, 2, seed=0), found)


@pytest.mark.parametrize(("finder", "settings"), [("eap", {"steps": 1, "verify": 0}), ("activation-patching", {})])
def test_a_metric_and_its_negative_give_the_same_areas(model, finder, settings):
    ranked_on, tested_on = (steered(model, seed) for seed in (1, 2))
    areas = []
    for sign in (1, -1):

        def metric(logits, answers, sign=sign):
            return sign * logits[:, 3]

        found = interp.trace(model, ranked_on, finder, metric=metric, **settings)
        result = score(model, tested_on, found, metric=metric)
        areas.append([result["cpr"]["value"], result["cmd"]["value"]])
    assert areas[0] == pytest.approx(areas[1], abs=1e-6)


def steered(model, seed):
    """Pairs whose clean prompt gives token 3 the higher logit."""
    pairs = random_pairs(model, 6, seed=seed)
    clean, corrupt = (
        model.capture([getattr(p, side) for p in pairs], "logits", at=-1)["logits"][:, 3]
        for side in ("text", "corrupt")
    )
    return [
        p if ahead else replace(p, text=p.corrupt, corrupt=p.text)
        for p, ahead in zip(pairs, clean > corrupt, strict=True)
    ]


def test_a_function_without_a_gap_must_be_told_its_sign(model):
    ranked_on = [replace(pair, corrupt=None) for pair in random_pairs(model, 2, seed=1)]
    found = interp.trace(model, ranked_on, "activation-patching", replacement="zero", metric=lambda x, _: x[:, 3])
    with pytest.raises(InterpError, match="which way its metric is better"):
        score(model, random_pairs(model, 6, seed=2), found)
    lost = found["clean"] - np.array(found["values"])
    for higher, head in ((True, lost.argmax()), (False, lost.argmin())):
        result = score(model, random_pairs(model, 6, seed=2), found, size=1, knockout=True, higher_is_better=higher)
        assert result["members"] == ["{}.{}".format(*divmod(head, 4))]


def test_a_circuit_of_another_model_is_scored_only_on_request(model):
    found = interp.trace(model, random_pairs(model, 2, seed=1), "eap", steps=1, verify=0)
    other, pairs = replace(found, model=found.model | {"name": "another"}), random_pairs(model, 6, seed=2)
    with pytest.raises(InterpError, match=r"found on the model 'another'.*check_model=False"):
        score(model, pairs, other, size=50)
    assert (
        score(model, pairs, other, size=50, check_model=False)["value"] == score(model, pairs, found, size=50)["value"]
    )


@pytest.mark.filterwarnings("ignore:The whole model scores")
def test_a_prompt_that_would_be_its_own_mean_is_refused_or_dropped(model):
    alike = [replace(pair, corrupt=None) for pair in random_pairs(model, 4, seed=2)]
    alone = [replace(random_pairs(model, 1, seed=2, length=length)[0], corrupt=None) for length in (3, 4, 4)]
    with pytest.raises(InterpError, match=r"(?s)Prompt 0: .* its own mean.*3 prompt.*drop_bad"):
        score(model, alone + alike, ["0.1"], replacement="mean")
    with pytest.warns(InterpWarning, match=r"Dropped 3 of 7 prompts \(0, 1, 2\)"):
        result = score(model, alone + alike, ["0.1"], replacement="mean", drop_bad=True)
    with model.edit(Circuit(["0.1"], alike, replacement="mean")):
        assert result["value"] == pytest.approx(float(logit_diffs(model, alike).mean()), abs=1e-4)
