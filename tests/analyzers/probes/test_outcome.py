from functools import cache
from random import Random

import numpy as np
import pytest
import torch
from scipy.special import logit
from sklearn.metrics import roc_auc_score

import interp
from interp.analyzers.probes import replies
from interp.analyzers.probes.data.logprobs import reply_logprobs
from interp.analyzers.probes.data.partition import Partition
from interp.analyzers.probes.evaluation.cross_validation import CrossValidation
from interp.analyzers.probes.outcome.analyzer import Outcome
from interp.analyzers.probes.outcome.classifiers import apply_arrays, as_arrays, fit_classifier
from interp.analyzers.probes.outcome.study import TrajectoryStudy
from tests.analyzers.probes.cases import SITES, WORDS, chat, chat_model, planted

QUICK = {"trees": 20, "permutations": 1, "cuts": (2, 10, 99), "percentages": ()}


@cache
def probe():
    """High at the word `cat` and nowhere else, since it reads the embedding of the latest token."""
    rows = [row | {"text": f"{row['text']} {'cat' if row['label'] else row['text'][:2]}"} for row in planted(300)]
    return interp.fit(chat_model(), rows, "probe", kind="linear", sites="resid_pre.0", permutations=1)


def reasoned(count=100):
    """All the reasoning has one `cat`: early if positive, late if not. Only its time tells the label."""
    random, rows = Random(0), []
    for index in range(count):
        words = random.choices(WORDS, k=8)
        words[1 if index % 2 else 6] = "cat"
        response = f"<think>{' '.join(words)}</think>{'ba' if index % 2 else 'de'}"
        rows.append({"text": f"why {index // 2}?", "response": response, "label": index % 2, "solver": index % 2})
    return rows


@cache
def study():
    settings = QUICK | {"permutations": 5}  # the classes are two tight clusters, which one refit may rank well by luck
    return interp.fit(
        chat_model(), reasoned(), "outcome", probe=probe(), chat=True, baseline_columns="solver", **settings
    )


def test_a_signal_in_time_alone_is_found_by_the_trajectory_and_by_no_control():
    controls = {name: control["auroc"]["value"] for name, control in study()["controls"].items()}
    assert study()["auroc"]["value"] > 0.95
    assert controls.pop("columns") == 1
    del controls["untrained"]  # any reading of the embedding marks where the word is
    assert set(controls) == {"static", "length", "prompt", "tfidf", "logprob", "shuffled_time", "permuted"}
    assert max(controls.values()) < 0.8
    static = roc_auc_score(study()["test.labels"], study()["test.static"])
    gain = study()["controls"]["static"]["gain"]
    assert gain["value"] == pytest.approx(study()["auroc"]["value"] - static)
    assert gain["low"] > 0


def test_early_warning_sees_nothing_past_its_cut():
    before, after = study()["early_warning"]
    assert (before["tokens"], after["tokens"]) == (2, 10)
    assert before["trajectory"]["value"] < 0.75 < 0.95 < after["trajectory"]["value"]


def test_a_reopened_classifier_gives_new_text_its_held_out_scores(tmp_path):
    opened, rows = interp.open(study().save(tmp_path / "outcome")), reasoned()
    chats = [chat(rows[index]["text"], rows[index]["response"]) for index in study()["test.rows"]]
    result = interp.trace(chat_model(), [*chats, chat("ba", "de")], opened)
    assert result["outcomes"][-1] is None
    assert result["outcomes"][:-1] == pytest.approx(study()["test.scores"].tolist(), abs=0.051)  # one tree's vote


def test_a_store_gives_the_same_study_and_says_which_control_it_lacks(tmp_path):
    rows = replies(chat_model(), reasoned(), chat=True)
    store = interp.capture(chat_model(), rows, ["resid_pre.0", *SITES], out=tmp_path)
    with pytest.warns(interp.InterpWarning, match="no control on log-probabilities"):
        stored = interp.fit(None, store, "outcome", probe=probe(), **QUICK)
    assert stored["test.scores"].tolist() == pytest.approx(study()["test.scores"].tolist())


def test_folds_score_every_example_once_and_subsets_try_every_set():
    settings = {"classifier": "logistic", "folds": 3, "features": ("thirds", "boundary"), "feature_subsets": True}
    found = interp.fit(chat_model(), reasoned(60), "outcome", probe=probe(), chat=True, **QUICK | settings)
    assert sorted(found["test.rows"].tolist()) == list(range(60))
    by_groups = {tuple(entry["groups"]): entry["auroc"]["value"] for entry in found["feature_subsets"]}
    assert list(by_groups) == [("thirds",), ("boundary",), ("thirds", "boundary")]
    assert by_groups["thirds", "boundary"] == found["auroc"]["value"]


@pytest.mark.parametrize(
    ("rows", "fitted", "message"),
    [
        (planted(20, seed=1), probe, "No example has any reasoning"),
        (reasoned(), study, "The probe was fitted on 50 of these 100 texts"),
    ],
)
def test_no_reasoning_and_texts_that_were_fitted_on_are_refused(rows, fitted, message):
    with pytest.raises(interp.InterpError, match=message):
        interp.fit(chat_model(), rows, "outcome", probe=fitted(), chat=True)


@pytest.mark.parametrize("kind", ["forest", "logistic", "boosted"])
def test_a_classifier_kept_as_arrays_predicts_as_scikit_learn_does(kind):
    features = np.random.default_rng(0).normal(size=(120, 4)) * [1, 10, 0.1, 1]
    fitted = fit_classifier(kind, features[:80], features[:80, 0] + features[:80, 3] ** 2 > 1, trees=10, seed=0)
    found = apply_arrays(kind, as_arrays(kind, fitted), features[80:])
    assert found == pytest.approx(fitted.predict_proba(features[80:])[:, 1])


def test_log_probabilities_are_the_models_own():
    model, new = chat_model(), [[30, 31, 32], [40]]
    prompts = [prompt.continued(ids) for prompt, ids in zip(model.tokenize(["ba de", "fo gu ki"]), new, strict=True)]
    for prompt, ids, found in zip(prompts, new, reply_logprobs(model, prompts), strict=True):
        logprobs = model.module(torch.tensor([prompt.ids])).logits[0, -len(ids) - 1 : -1].log_softmax(-1)
        assert found == pytest.approx(logprobs[range(len(ids)), ids].tolist(), abs=1e-4)


def test_a_control_is_turned_by_each_folds_training_examples_alone():
    labels, first, second = np.array([False, True] * 4), np.arange(4), np.arange(4, 8)
    trial = CrossValidation(Partition([], labels, np.arange(8), []), [(second, first), (first, second)], 0)
    # It ranks the first half forwards and the second backwards, so each half is turned the wrong way for itself.
    scores = TrajectoryStudy(trial, None, None).oriented([0.1, 0.9, 0.2, 0.8, 0.7, 0.3, 0.6, 0.4])
    assert scores == pytest.approx([0.9, 0.1, 0.8, 0.2, 0.7, 0.3, 0.6, 0.4])


def test_a_group_that_the_probe_was_fitted_on_is_refused():
    model, rows = chat_model(), [row | {"group": index % 20} for index, row in enumerate(planted(60))]
    grouped = interp.fit(model, rows, "probe", kind="linear", layers=0, penalty=1, permutations=1)
    with pytest.raises(interp.InterpError, match="fitted on 16 of these groups"):
        interp.fit(
            model, [r | {"group": i // 2} for i, r in enumerate(reasoned(40))], "outcome", probe=grouped, chat=True
        )


def test_an_untrained_probes_logits_have_the_mean_and_spread_of_the_trained_ones():
    model, outcome = chat_model(), Outcome(probe=probe(), chat=True, permutations=2)
    examples, _ = outcome.examples(model, reasoned(8))
    trained, *untrained = outcome._followed(model, probe().scorer, examples)
    whole = interp.trace(model, [example.ids for example in examples], probe()).series()
    assert np.concatenate(trained[3]) == pytest.approx(np.concatenate(whole[3]), abs=1e-6)
    ours, *theirs = (logit(np.concatenate([np.r_[pair] for pair in own])) for own in (trained, *untrained))
    for other in theirs:  # but for the tag between prompt and reasoning, which is in neither series
        assert other.std() == pytest.approx(ours.std(), rel=0.25)
        assert other.mean() == pytest.approx(ours.mean(), abs=0.25 * ours.std())
