from dataclasses import replace

import numpy as np
import pytest
import torch

import interp
from interp import InterpError, InterpWarning
from interp.analyzers.edges import AblateEdges, EdgeGraph
from interp.engine import Budget
from tests.analyzers.edges import reference
from tests.analyzers.edges.cases import PAIRS, logit_diffs, random_pairs
from tests.models import assert_near, footprint, tiny_model


def scores_of(result):
    return torch.tensor(np.nan_to_num(np.array(result["scores"], dtype=float)))


@pytest.mark.parametrize("replacement", ["corrupt", "mean", "zero"])
def test_plain_eap_is_the_gradient_of_the_mask_at_zero(tiny, replacement):
    pairs = random_pairs(tiny, 4, seed=0) + random_pairs(tiny, 4, seed=1, length=3)
    before = footprint(tiny.module)
    result = interp.trace(tiny, pairs, "eap", steps=1, verify=0, replacement=replacement)
    assert footprint(tiny.module) == before
    mask = torch.zeros(EdgeGraph.of(tiny).exists.shape, requires_grad=True)
    with tiny.edit(AblateEdges(mask, pairs, replacement=replacement)):
        logit_diffs(tiny, pairs, grad=True).mean().backward()
    assert_near(scores_of(result), mask.grad)


def test_plain_eap_matches_finite_differences_in_float64(tiny):
    tiny.module.double()
    graph, scores = EdgeGraph.of(tiny), scores_of(interp.trace(tiny, PAIRS, "eap", steps=1, verify=0))
    step, allowed = (1e-2, 1e-3) if tiny.module.config.model_type == "llama" else (1e-5, 1e-6)  # its norm is float32
    for edge in [
        "embed->k.0.1",
        "z.0.2->q.1.3",
        "z.0.1->v.2.1",
        "mlp_out.0->k.2.0",
        "z.1.0->mlp_in.2",
        "z.2.3->logits",
    ]:
        ends = []
        for size in (step, -step):
            with tiny.edit(AblateEdges(graph.mask([edge]).double() * size, PAIRS)):
                ends.append(float(logit_diffs(tiny, PAIRS).mean()))
        assert float(scores[graph.mask([edge])]) == pytest.approx((ends[0] - ends[1]) / (2 * step), abs=allowed)


def test_eap_ig_averages_the_gradient_from_the_corrupt_embedding_towards_the_clean(tiny):
    tiny.module.double()
    prompt, graph = PAIRS[0], EdgeGraph.of(tiny)
    scores = scores_of(interp.trace(tiny, prompt, "eap", steps=3, verify=0))
    clean, corrupt = (reference.run(tiny.module, ids)[1] for ids in (prompt.text, prompt.corrupt))
    for sender, receiver in [("z.0.2", "q.1.3"), ("embed", "v.1.1"), ("mlp_out.0", "mlp_in.2"), ("z.1.0", "logits")]:
        slopes, edge = [], f"{sender}->{receiver}"
        for share in (0, 1 / 3, 2 / 3):
            with tiny.edit(interp.Replace("resid_pre.0", torch.lerp(corrupt["embed"], clean["embed"], share))):
                here = reference.run(tiny.module, prompt.text)[1][sender]
                moved = {sender: here + corrupt[sender] - clean[sender]}
                up, down = (reference.run(tiny.module, prompt.text, {edge: m}, moved)[0][-1] for m in (1e-2, -1e-2))
            slopes.append(float((up - down)[prompt.answer] - (up - down)[prompt.contrast]) / 2e-2)
        assert float(scores[graph.mask([edge])]) == pytest.approx(np.mean(slopes), abs=1e-3)


def test_identical_prompts_score_zero_and_say_so(tiny):
    with pytest.warns(InterpWarning, match="moves the metric by only"):
        result = interp.trace(tiny, [replace(pair, corrupt=pair.text) for pair in PAIRS], "eap", steps=2, verify=2)
    assert not scores_of(result).any()
    assert [row["exact"]["value"] for row in result["control"]] == [0, 0]
    assert "Largest edges" in result.to_html()


def test_the_shortlist_and_random_edges_are_ablated_exactly(tiny):
    result = interp.trace(tiny, PAIRS, "eap", verify=3)
    assert [row["edge"] for row in result["largest"]] == result.top(20)
    assert not {row["edge"] for row in result["control"]} & set(result.top(3))
    for row in (*result["largest"][:3], *result["control"]):
        changes = [reference.logit_diff(tiny.module, p, [row["edge"]]) - float(logit_diffs(tiny, [p])) for p in PAIRS]
        assert row["exact"]["value"] == pytest.approx(np.mean(changes), abs=1e-4)
        assert min(changes) - 1e-4 <= row["exact"]["low"] <= row["exact"]["high"] <= max(changes) + 1e-4


def test_chunking_changes_nothing_and_errors_are_over_prompts(monkeypatch):
    model = tiny_model("llama")
    alone = torch.stack([scores_of(interp.trace(model, pair, "eap", steps=2, verify=0)) for pair in PAIRS])
    monkeypatch.setattr(Budget, "of", lambda device: Budget(40_000, 40_000))
    result = interp.trace(model, PAIRS, "eap", steps=2, verify=0)
    assert_near(scores_of(result), alone.mean(0))
    assert_near(scores_of({"scores": result["standard_errors"]}), alone.std(0) / 3**0.5)


@pytest.mark.parametrize("metric", ["prob", "kl", lambda logits, answers: logits[:, 3]])
def test_the_embeddings_scores_add_up_to_the_gap_for_any_metric(metric):
    """Integrated gradients are complete, and every path leaves the embedding by exactly one edge."""
    model = tiny_model("gpt_neox")
    result = interp.trace(model, random_pairs(model, 1, seed=3, length=2), "eap", steps=60, verify=0, metric=metric)
    assert float(scores_of(result)[0].sum()) == pytest.approx(result["empty"] - result["full"], rel=0.1)


def test_a_result_reopens_draws_and_tabulates(tiny, tmp_path):
    result = interp.trace(tiny, PAIRS, "eap", steps=1, verify=2)
    opened = interp.open(result.save(tmp_path / "eap.json"))
    assert opened.to_html() == result.to_html()
    assert result.top(1)[0] in repr(opened)
    frame = opened.to_frame()
    assert len(frame) == len(EdgeGraph.of(tiny))
    assert frame["score"].abs().is_monotonic_decreasing
    assert frame["exact"].notna().sum() == 4


def test_bad_pairs_are_refused_or_dropped_and_listed():
    model, prompts = tiny_model("gpt2"), [*PAIRS, interp.Prompt([1, 2, 3], 4, 5, [1, 2])]
    with pytest.raises(InterpError, match="Prompt 3: the clean prompt has 3 tokens"):
        interp.trace(model, prompts, "eap")
    with pytest.warns(InterpWarning, match="Dropped 1 of 4"):
        result = interp.trace(model, prompts, "eap", steps=1, verify=0, drop_bad=True)
    assert [row["index"] for row in result["dropped"]] == [3]
    assert len(result.prompts) == 3


def test_what_eap_cannot_answer_is_refused():
    model = tiny_model("gpt2")
    with pytest.raises(InterpError, match="every score would be 0"):
        interp.trace(model, PAIRS, "eap", steps=1, metric="kl")
    with pytest.raises(InterpError, match="needs steps=1"):
        interp.trace(model, PAIRS, "eap", replacement="zero")
    with pytest.raises(InterpError, match="The metric is NaN"):
        interp.trace(model, PAIRS, "eap", metric=lambda logits, answers: logits[:, 0] * torch.nan)
    with pytest.raises(InterpError, match="this metric has none"):
        interp.trace(model, PAIRS, "eap", metric=lambda logits, answers: logits.argmax(-1))
    with model.edit(interp.Ablate("z.0.0")), pytest.raises(InterpError, match="cannot run with Ablate"):
        interp.trace(model, PAIRS, "eap")
