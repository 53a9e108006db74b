import pytest
import torch
from interp_kernels import SummaryCache, dash_attention

import interp
from interp.analyzers.dash_attention import DashAttention
from interp.analyzers.dash_attention.chunks import chunk_mass, chunk_scores
from interp.analyzers.dash_attention.fitting import AttentionSample, fit_layer, fit_summary_queries
from interp.analyzers.dash_attention.summary_queries import SummaryQueries
from tests.models import VOCAB, assert_near, random_vector, tiny_model, tiny_module

ROWS = torch.randint(VOCAB, (4, 60), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(scope="module")
def fitted():
    return fit_summary_queries(tiny_model("llama"), ROWS, layers=[2, 0], chunk_size=4, steps=10)


def test_the_scores_that_are_fitted_are_those_that_the_kernel_routes_by():
    q, k, u, cache = (
        random_vector(6, 30, 8),
        random_vector(2, 30, 8, seed=1),
        random_vector(2, 8, seed=2),
        SummaryCache(),
    )
    dash_attention(q[None], k[None], k[None], u, 4, scale=0.3, cache=cache, append=True)
    assert_near(chunk_scores(q, k, u, 0.3, 4), 0.3 * q.view(2, 3, 30, 8) @ cache.summaries[0, :, None].mT, 1e-5)


def test_the_target_is_the_dense_models_attention_on_earlier_chunks():
    model = tiny_model("llama")
    q, k, pattern = (value[0] for value in model.capture(ROWS[0], ["rot_q.1", "rot_k.1", "pattern.1"]).values())
    mass = chunk_mass(q[[22]].transpose(0, 1), torch.tensor([22]), k.transpose(0, 1), 8**-0.5, 4).flatten(0, 2)
    assert_near(mass[:, :5], pattern[:, 22, :20].view(4, 5, 4).sum(-1))
    assert not mass[:, 5:].any()


def test_fitting_finds_the_direction_that_marks_the_one_key_of_a_chunk_that_matters():
    def example(seed):
        key, query = random_vector(1, 256, 16, seed=seed), random_vector(2, 64, 16, seed=seed + 10)
        key[..., 0], key[:, 3::8, 0], query[..., 0] = 0, 4, 10
        positions = torch.arange(192, 256)
        return AttentionSample(query, positions, key, chunk_mass(query, positions, key, 0.25, 8), 0.25)

    vector, loss, loss_of_mean_keys = fit_layer([example(0), example(1)], [example(2)], 8, 30, torch.device("cpu"))
    assert vector[0, 0] > 0.9 * vector.norm()
    assert loss < loss_of_mean_keys - 0.2


def test_prompts_of_any_length_hold_out_the_last():
    model, rows = tiny_model("llama"), [ROWS[0][:40], ROWS[1][:30]]
    first, second = (
        fit_summary_queries(model, [*rows, last[:20]], layers=[0], chunk_size=4, steps=5) for last in ROWS[2:]
    )
    assert torch.equal(first.vectors[0], second.vectors[0])
    assert first.metrics["held_out_loss"] != second.metrics["held_out_loss"]


def test_fitted_queries_change_the_routing(fitted):
    model, outputs = tiny_model("llama"), []
    for queries in (None, fitted):
        with model.edit(DashAttention(4.0, layers=[0, 2], chunk_size=4, summary_queries=queries)):
            outputs.append(model.capture(ROWS[0], "logits")["logits"])
    assert not torch.allclose(*outputs, atol=1e-2)


def test_they_are_fitted_by_name_and_reopen_whole(fitted, tmp_path):
    named = interp.fit(tiny_model("llama"), ROWS, "dash-attention", layers=[2, 0], chunk_size=4, steps=10)
    opened = interp.open(named.save(tmp_path))
    assert isinstance(opened, SummaryQueries)
    torch.testing.assert_close(opened.vectors, fitted.vectors, rtol=0, atol=0)
    assert (opened.metrics, opened.chunk_size, list(opened.vectors)) == (fitted.metrics, 4, [0, 2])
    assert f"{fitted.metrics['held_out_loss_of_mean_keys']:.3f} for mean keys" in opened.to_html()


def test_they_know_their_model_in_bfloat16_and_under_edits_but_not_a_fine_tune(fitted):
    dash = DashAttention(layers=[0], chunk_size=4, summary_queries=fitted)
    assert len(dash.edits(interp.load(tiny_module("llama").bfloat16()))) == 1
    model = tiny_model("llama")
    with model.edit(interp.Ablate("z.0")):
        assert len(dash.edits(model)) == 1
    with torch.no_grad():
        model.module.model.layers[1].mlp.down_proj.weight.mul_(1.1)
    for other in (model, tiny_model("gpt2")):
        with pytest.raises(interp.InterpError, match="is another model"):
            dash.edits(other)
    assert DashAttention(layers=[0], chunk_size=4, summary_queries=fitted, check_model=False).edits(model)


def test_what_does_not_match_the_fit_is_refused(fitted):
    with pytest.raises(interp.InterpError, match="fitted for chunk_size=4"):
        DashAttention(summary_queries=fitted)
    with pytest.raises(interp.InterpError, match="no summary query for layer 1"):
        DashAttention(chunk_size=4, summary_queries=fitted).edits(tiny_model("llama"))
    with pytest.raises(interp.InterpError, match="two prompts of more than 128 tokens"):
        fit_summary_queries(tiny_model("llama"), ROWS)
