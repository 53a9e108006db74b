from functools import cache

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score

import interp
from interp.analyzers.acc import ACC
from interp.analyzers.acc.circuit import CircuitEdge, CircuitGraph, CircuitNode
from interp.analyzers.acc.families.clusters import adjusted_rand, grow_tree, separation
from interp.analyzers.acc.families.grains import GRAINS, as_set
from interp.analyzers.acc.families.labels import labels_of
from interp.analyzers.acc.families.merging import merge, roles_of
from interp.stats import against_shuffles, with_shuffles
from interp.store import to_plain
from tests.analyzers.acc.cases import WIDE, random_rows, selective

LABELS = ["a", "b"] * 4


def circuit(nodes, edges):
    return CircuitGraph(nodes=[CircuitNode(*node) for node in nodes], edges=[CircuitEdge(*edge) for edge in edges])


FIRST = circuit(
    [(0, "embed", None, 2, 2, None), (0, "mlp", None, 1, 1, None), (2, "head", 3, 2, 1, 0.8)],
    [(2, None, "dest", 2.0, []), (1, 2, "src", 0.4, [5, 7]), (0, 2, "dest", 0.1, [1])],
)
SECOND = circuit(
    [(0, "mlp", None, 0, 0, None), (2, "head", 3, 3, 0, 0.6)], [(1, None, "dest", 1.0, []), (0, 1, "src", 0.2, [5])]
)


@cache
def studied():
    model, rows = selective("gpt2")[0], random_rows(8, 10)
    traced = interp.trace(model, rows, signals=True, **WIDE)
    settings = {"circuit": traced, "labels": LABELS, "clusters": 2, "members": 1, "permutations": 20}
    return traced.found.circuits, interp.trace(model, rows, "circuit-families", **settings)


def test_the_three_grains_of_a_circuit_worked_by_hand():
    assert [as_set(FIRST, grain) for grain in GRAINS] == [
        {"MLP 0", "2.3"},
        {"MLP 0 > 2.3", "2.3 > output"},
        {"MLP 0 > 2.3 # 5", "MLP 0 > 2.3 # 7", "2.3 > output"},
    ]


def test_merging_goes_by_role_and_drops_what_is_rare():
    roles = [["first", "IO", "END"], ["IO", "other", "other", "END"]]
    merged = to_plain(merge([FIRST, SECOND], roles, 0.6))
    io, end = (merged["roles"].index(role) for role in ("IO", "END"))
    assert [tuple(node.values()) for node in merged["nodes"]] == [
        (0, "mlp", None, io, io, None, 1.0),
        (2, "head", 3, end, io, pytest.approx(0.7), 1.0),
    ]
    assert [tuple(edge.values()) for edge in merged["edges"]] == [
        (1, None, "dest", 1.5, [], 1.0),
        (0, 1, "src", pytest.approx(0.3), [5, 7], 1.0),
    ]
    assert [(e.weight, e.share) for e in merge([FIRST, SECOND], roles, 0.5).edges][-1] == (0.05, 0.5)


@pytest.mark.parametrize("grain", GRAINS)
def test_distances_and_their_means_by_label_are_those_of_python_sets(grain):
    circuits, result = studied()
    sets = [as_set(one, grain) for one in circuits]
    expected = np.array([[1 - len(a & b) / len(a | b) for b in sets] for a in sets])
    assert result.distances(grain) == pytest.approx(expected)
    within, between = expected[::2, ::2].sum() / 12, expected[::2, 1::2].mean()
    assert result["grains"][grain]["label_distances"][0] == pytest.approx([within, between])
    gap = between - (within + expected[1::2, 1::2].sum() / 12) / 2
    assert result["grains"][grain]["tests"]["separation"]["value"] == pytest.approx(gap)


def test_clusters_medoids_and_the_index_agree_with_scikit_learn():
    circuits, result = studied()
    distances, frame = result.distances(), result.to_frame()
    theirs = AgglomerativeClustering(2, metric="precomputed", linkage="average").fit_predict(distances)
    assert adjusted_rand_score(theirs, frame["cluster"]) == 1
    assert result["grains"]["channels"]["tests"]["ari"]["value"] == pytest.approx(adjusted_rand_score(theirs, LABELS))
    cuts = (
        AgglomerativeClustering(k, metric="precomputed", linkage="average").fit_predict(distances) for k in range(2, 9)
    )
    best = max(adjusted_rand_score(cut, LABELS) for cut in cuts)
    assert result["grains"]["channels"]["tests"]["best_ari"]["value"] == pytest.approx(best)
    for index, cluster in enumerate(result["clusters"]):
        totals = distances[:, frame["cluster"] == index].sum(1)
        assert totals[cluster["medoid"]] == pytest.approx(totals[frame["cluster"] == index].min())
        assert result.medoid(index).edges == to_plain(circuits[cluster["medoid"]].edges)


def test_cosines_are_those_of_the_signals_that_the_trace_recorded():
    circuits, result = studied()

    def drive(one, node, side):
        edges = [e for e in one["edges"] if (e["downstream"], e["side"]) == (node, side)]
        kept = [e["signal"] for e in edges if one["nodes"][e["upstream"]]["kind"] in ("head", "mlp")]
        return torch.tensor(kept).sum(0)

    ours, theirs = (to_plain(circuits[cluster["medoid"]]) for cluster in result["clusters"][:2])
    compared = 0
    for side, table in result["similarity"]["medoids"].items():
        for row, values in zip(table["rows"], table["cosines"], strict=True):
            for column, value in zip(table["columns"], values, strict=True):
                expected = torch.cosine_similarity(drive(ours, row, side), drive(theirs, column, side), dim=0)
                assert value == pytest.approx(expected.item(), abs=1e-4)
                compared += 1
    assert compared


def test_a_stray_does_not_take_the_place_of_a_cluster_and_unrelated_labels_are_not_found():
    random = np.random.default_rng(0)
    labels = np.arange(41) % 2
    points = np.r_[labels[:40] + 0.05 * random.normal(size=40), 9.0][:, None]
    distances = cdist(points, points)
    tree = grow_tree(distances, 2)
    assert (tree.main, np.bincount(tree.clusters).tolist()) == (2, [20, 20, 1])
    three = np.r_[np.arange(30) % 3 + 0.05 * random.normal(size=30), 9.0][:, None]
    assert [grow_tree(cdist(three, three), count).main for count in (None, 2, 5)] == [3, 2, 5]
    draws = with_shuffles(labels, 199, 0)
    figures = adjusted_rand(tree.clusters, draws)
    assert figures[:20] == pytest.approx([adjusted_rand_score(tree.clusters, row) for row in draws[:20]])
    assert against_shuffles(figures).p == against_shuffles(separation(distances, draws)).p == 1 / 200
    chance = [against_shuffles(adjusted_rand(tree.clusters, with_shuffles(row, 99, 1))).p for row in draws[1:]]
    assert np.mean(np.array(chance) <= 0.05) < 0.1


@pytest.mark.parametrize("traced_before", [False, True])
def test_only_correct_answers_count_and_the_report_says_how_many(traced_before):
    model, rows = selective("gpt2")[0], random_rows(6, 10)
    best = model.module(torch.tensor(rows)).logits[:, -1].topk(2).indices.tolist()
    prompts = [interp.Prompt(row, ids[wrong]) for row, ids, wrong in zip(rows, best, [0, 1, 0, 0, 1, 1], strict=True)]
    given = interp.trace(model, prompts, tau=1.0) if traced_before else ACC(tau=1.0)
    result = interp.trace(model, prompts, "circuit-families", circuit=given, labels=list("aaabbb"), members=1)
    assert result["counted"] == [0, 2, 3]
    assert [tuple(row.values()) for row in result["counts"]] == [("a", 3, 2, 2), ("b", 3, 1, 1)]
    assert "3 of 6 prompts count" in repr(result)
    with pytest.raises(interp.InterpError, match="answers 1 correctly"):
        interp.trace(model, prompts[3:], "circuit-families", circuit=given)


def test_labels_and_roles_of_the_built_in_prompts(gpt2, tmp_path):
    prompts = gpt2.tokenize(interp.task(gpt2, "ioi-languages", n=24))
    assert labels_of(prompts, "language") == ["English", "French", "Spanish", "German"] * 6
    assert len(set(labels_of(gpt2.tokenize(interp.task(gpt2, "ioi", n=120)), "template"))) == 18
    for prompt, order, roles in zip(prompts, labels_of(prompts, "order"), roles_of(prompts), strict=True):
        answer, contrast = prompt.prompt.answer, prompt.prompt.contrast
        assert (order == "ABBA") == (prompt.ids.index(*gpt2.vocabulary.encode(answer)) < roles.index("S1"))
        assert [gpt2.vocabulary.decode([prompt.ids[roles.index(role)]]) for role in ("IO", "S2")] == [answer, contrast]

    file = tmp_path / "labels.csv"
    file.write_text("text,label\nsecond,y\nfirst,x\n")
    assert labels_of(gpt2.tokenize(["first", "second"]), file) == ["x", "y"]
    for labels, message in [
        (file, "no label for"),
        ("langauge", "Did you mean"),
        ([1, 2], "2 labels"),
        ("language", "none of them"),
    ]:
        with pytest.raises(interp.InterpError, match=message):
            labels_of(gpt2.tokenize("third"), labels)
