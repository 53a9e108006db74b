import pytest
import torch
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import interp
from interp.analyzers.dash_attention import DashAttention, DashRouting
from interp.analyzers.dash_attention.chunks import attend_to, top_k_selection
from interp.analyzers.dash_attention.measuring import routing_map
from interp.analyzers.dash_attention.view import DashRoutingResult
from tests.models import VOCAB, assert_near, random_vector, tiny_model

IDS = torch.randint(VOCAB, (2, 64), generator=torch.Generator().manual_seed(0))
ROWS = IDS.tolist()


def own_loss(model):
    with torch.no_grad():
        return float(cross_entropy(model.module(IDS).logits[:, :-1].mT, IDS[:, 1:]))


def test_losses_are_the_models_own_and_both_methods_skip_the_same_share(tiny):
    result = interp.trace(tiny, ROWS, "dash-attention", sparsities=[0.6, 0])
    nothing, point = result["points"]
    assert result["dense_loss"] == pytest.approx(own_loss(tiny), abs=1e-5)
    assert [nothing[method]["loss"] for method in ("dash", "top_k")] == pytest.approx([own_loss(tiny)] * 2, abs=1e-5)
    with tiny.edit(DashAttention(point["gammas"], layers=result["layers"], chunk_size=result["chunk_size"])):
        assert point["dash"]["loss"] == pytest.approx(own_loss(tiny), abs=1e-5)
    assert point["dash"]["sparsity_by_layer"] == pytest.approx([0.6] * 3, abs=2e-3)
    assert point["top_k"]["sparsity_by_layer"] == pytest.approx(point["dash"]["sparsity_by_layer"], abs=1e-3)
    gap = point["dash_over_top_k"]
    assert gap["low"] < gap["value"] == pytest.approx(point["dash"]["loss"] - point["top_k"]["loss"])


@pytest.mark.parametrize("site", ["resid_post.1", "logits"])
def test_active_edits_are_honoured(site):
    model = tiny_model("llama")
    with model.edit(interp.Apply(site, lambda x: x * 0.5)):
        result = interp.trace(model, ROWS, "dash-attention", sparsities=0.5, layers=-1)
        assert result["dense_loss"] == pytest.approx(own_loss(model), abs=1e-5)
    assert result["layers"] == [2]
    assert len(result.edits) == 1


def test_a_result_reopens_and_draws_itself(tmp_path):
    model = tiny_model("llama")
    folder = DashRouting(chunk_size=4).fit(model, ROWS).save(tmp_path / "queries")
    result = interp.trace(model, ROWS, "dash-attention", sparsities=[0.3, 0.5], summary_queries=str(folder))
    opened = interp.open(result.save(tmp_path / "result.json"))
    assert isinstance(opened, DashRoutingResult)
    assert opened["chunk_size"] == 4
    assert list(opened.to_frame()["method"]) == ["dense", "dash", "top_k", "dash", "top_k"]
    assert opened.to_html().count("<img") == 3
    assert "top-k blocks" in repr(opened)


def test_a_short_prompt_gets_a_caution_or_an_error():
    model = tiny_model("llama")
    with pytest.warns(interp.InterpWarning, match="too short"):
        result = interp.trace(model, ROWS[0][:10], "dash-attention", sparsities=0.75)
    assert result["points"][0]["dash"]["sparsity"] < 0.7
    with pytest.raises(interp.InterpError, match="no token has a chunk to skip"):
        interp.trace(model, ROWS, "dash-attention", chunk_size=32)
    with pytest.raises(interp.InterpError, match="share of chunks"):
        interp.trace(model, ROWS, "dash-attention", sparsities=[75])


def test_top_k_takes_the_best_earlier_chunks_and_the_own():
    """With k = 2, four chunks of one token read 1 + 2 + 3 + 3 of 10."""
    scores = torch.tensor([1.0, -1.0, 2.0]).expand(1, 1, 4, 3)
    assert top_k_selection(scores, 1, 0.1)[0].int().tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [1, 0, 1, 1]]


def test_the_baseline_attends_to_its_selection_alone():
    q, k, v = random_vector(4, 600, 8), random_vector(2, 600, 8, seed=1), random_vector(2, 600, 8, seed=2)
    selected, chunk = top_k_selection(random_vector(2, 2, 600, 37, seed=3), 16, 0.7), torch.arange(600) // 16
    mask = selected[:, :, chunk].tril().repeat_interleave(2, 0)
    expected = scaled_dot_product_attention(q, k.repeat_interleave(2, 0), v.repeat_interleave(2, 0), mask, scale=0.4)
    assert_near(attend_to(q, k, v, selected, 0.4, 16), expected, 1e-5)


def test_a_routing_map_holds_the_share_of_tokens_that_read_each_chunk():
    selected = torch.tensor([[1, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 1, 1]]).bool()[None]
    assert routing_map(selected, 2) == [[1.0], [0.5, 1.0], [0.0, 1.0, 1.0]]
    dense = (torch.arange(130) <= torch.arange(130)[:, None])[None]
    assert routing_map(dense, 1) == [[1.0] * (row + 1) for row in range(44)]
