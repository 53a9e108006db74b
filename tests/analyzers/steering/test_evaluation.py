import math
from contextlib import nullcontext

import pytest
import torch

import interp
from interp.analyzers.fitting.steer import random_steers
from interp.analyzers.steering.background import BackgroundUse, read_background
from interp.analyzers.steering.evaluation import Cost, SteerEvaluation, SteerScores, budget_cautions
from interp.analyzers.steering.gss.edit import gated_steer
from interp.analyzers.steering.passages import Passage
from interp.analyzers.steering.scoring import PassageScorer
from interp.engine import Budget
from interp.stats.estimates import Estimate
from tests.analyzers.steering.cases import random_ids
from tests.models import LONG_ROW, ROWS, assert_near, random_vector, tiny_model

PASSAGES = [Passage(tuple(ids), 2) for ids in (*ROWS, LONG_ROW, [*LONG_ROW[:-1], 1])]


def steer_at(site):
    parts = {"probes": random_vector(32, 1) / 8, "steers": random_vector(32, 1, seed=1), "thresholds": torch.ones(1)}
    return gated_steer(site, 1, strength=0.7, **parts)


def predictions(model, passage, *edits):
    with model.edit(*edits), torch.no_grad():
        return model.module(torch.tensor([passage.ids])).logits[0, passage.start - 1 : -1].log_softmax(-1)


@pytest.mark.parametrize(
    ("site", "edited", "chunk"), [("resid_post.1", False, 1e9), ("mlp_out.0", False, 1), ("resid_post.2", True, 1e9)]
)
def test_shared_work_scores_as_whole_passes_do(tiny, site, edited, chunk, monkeypatch):
    monkeypatch.setattr(Budget, "of", lambda device: Budget(chunk, chunk))
    steer = steer_at(site)
    with tiny.edit(interp.Ablate("z.0.1")) if edited else nullcontext():
        plain, steered = PassageScorer(tiny, PASSAGES, [site], kl=True).score([None, steer])
        for index, passage in enumerate(PASSAGES):
            before, after, own = predictions(tiny, passage), predictions(tiny, passage, steer), steered.mask[index]
            for scores, logprobs in ((plain, before), (steered, after)):
                assert_near(scores.logprob[index, own], logprobs[range(len(logprobs)), passage.targets])
                assert (
                    scores.correct[index, own].tolist()
                    == (logprobs.argmax(-1) == torch.tensor(passage.targets)).tolist()
                )
            torch.testing.assert_close(
                steered.kl[index, own], (before.exp() * (before - after)).sum(-1), atol=1e-4, rtol=1e-3
            )
    assert steered.kl.max() > 0.01
    assert not plain.moved.any()


def test_the_cost_is_perplexity_as_transformers_computes_it():
    model, ids, steer = tiny_model("llama"), torch.tensor(random_ids(4, 9)), steer_at("resid_post.1")
    windows = {"prose": [Passage(tuple(row), 1) for row in ids.tolist()]}
    outcomes = SteerEvaluation(model, lambda steers: [{}] * len(steers), windows, [steer.site]).beside_controls(
        steer, 2, 0
    )
    with torch.no_grad():
        before = math.exp(model.module(ids, labels=ids).loss)
        with model.edit(steer):
            after = math.exp(model.module(ids, labels=ids).loss)
    assert list(outcomes) == ["unsteered", "fitted", "random_1", "random_2"]
    assert [outcomes[name].cost["prose"].perplexity for name in ("unsteered", "fitted")] == pytest.approx(
        [before, after], 1e-4
    )
    assert outcomes["fitted"].rise == pytest.approx(after / before - 1, abs=1e-4)


def test_a_budget_that_fails_in_any_genre_on_validation_or_test_gets_a_caution():
    def outcome(*rises):
        return SteerScores({}, {str(rise): Cost(9.0, *[Estimate(rise, None, None)] * 2, 0.1) for rise in rises})

    assert budget_cautions(outcome(0.01), outcome(0.0, 0.03), 0.03) == []
    assert "the gentlest, at 4.0%" in budget_cautions(outcome(0.0, 0.04), outcome(0.01), 0.03)[0]
    assert "by 12.0% on test text" in budget_cautions(outcome(0.01), outcome(0.12, 0.0), 0.03)[0]


def test_a_random_steer_moves_the_same_tokens_as_far_in_another_direction():
    steer, hidden = steer_at("resid_post.1"), random_vector(3, 20, 32)
    own, first, second = (one.apply(hidden) - hidden for one in (steer, *random_steers(steer, 2, 0)))
    assert_near(first.norm(dim=-1), own.norm(dim=-1))
    assert torch.equal(first.any(-1), own.any(-1))
    assert torch.linalg.matrix_rank(first.flatten(0, 1), rtol=1e-4) == 1
    assert max(torch.cosine_similarity(first, other, -1).abs().max() for other in (own, second)) < 0.6


def test_background_windows_serve_one_use_each_and_follow_their_columns():
    needs = {
        "moment": BackgroundUse("train", 4, 2),
        "gate": BackgroundUse("train", 2, 1),
        "test": BackgroundUse("test", 2, 1),
    }

    def firsts(rows):
        parts = read_background(tiny_model("gpt2"), rows, 4, needs)
        return [{genre: [window.ids[0] for window in own] for genre, own in part.items()} for part in parts.values()]

    assert firsts([list(range(7)), list(range(7, 90))]) == [
        {"neutral": [0, 4, 8, 12]},
        {"neutral": [16, 20]},
        {"neutral": [24, 28]},
    ]
    rows = [
        {"text": list(range(12)), "genre": "law", "split": "Train"},
        {"text": list(range(50, 90)), "genre": "news", "split": "test"},
    ]
    assert firsts(rows) == [{"law": [0, 4]}, {"law": [8]}, {"news": [50, 54]}]
    with pytest.raises(interp.InterpError, match="0 tokens whose split is 'test'"):
        firsts(rows[:1])
    with pytest.raises(interp.InterpError, match="no 'split', though other rows do"):
        firsts([*rows, {"text": [1, 2]}])
