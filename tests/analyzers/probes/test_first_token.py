from random import Random

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import interp
from interp.analyzers.probes.first_token.analyzer import best_threshold, separability
from tests.analyzers.probes.cases import WORDS, chat, chat_model, planted


def thinking(count=120):
    """The first thinking token is one of two words for each class, and all that follows is noise."""
    random = Random(0)
    return [
        {
            "text": row["text"].replace("cat", "the") + random.choice([" the", " of"]),
            "response": f"<think>{random.choice(WORDS[2 * (i % 3 == 0) :][:2])} {random.choice(WORDS)}</think>fo",
            "label": i % 3 == 0,
            "kind": "first" if i < 60 else "second" if i % 3 else "third",
        }
        for i, row in enumerate(planted(count))
    ]


def test_it_is_the_papers_pipeline_on_the_last_layer_at_the_first_thinking_token(tmp_path):
    model, states = chat_model(), []
    rows = [row | {"split": "train" if i < 80 else "test"} for i, row in enumerate(thinking())]
    chats = [chat(row["text"], row["response"]) for row in rows]
    with model.module.model.layers[-1].register_forward_hook(lambda *call: states.append(call[2][0].detach())):
        for prompt in model.tokenize(chats):
            ids = prompt.ids[: prompt.ids.index(model.vocabulary.encode("<think>")[0]) + 2]
            model.module(torch.tensor([ids]))
    first = np.stack([one[-1].double() for one in states])
    peer = make_pipeline(StandardScaler(), PCA(8), LogisticRegression(C=0.03, class_weight="balanced"))
    peer.fit(first[:80], [row["label"] for row in rows[:80]])
    fitted = interp.fit(model, rows, "first-token", chat=True, components=8, permutations=1)
    assert fitted["test.scores"].numpy() == pytest.approx(peer.decision_function(first[80:]), abs=1e-3)
    result = interp.trace(model, chats[80:], interp.open(fitted.save(tmp_path / "first")))
    assert result["probabilities"] == pytest.approx(peer.predict_proba(first[80:])[:, 1], abs=1e-3)


def test_its_control_gives_away_a_first_token_that_spells_the_outcome():
    fitted = interp.fit(chat_model(), thinking(), "first-token", chat=True, within="kind", permutations=1)
    assert sorted(fitted["test.rows"].tolist()) == list(range(120))
    assert fitted["controls"]["first_token"]["auroc"]["value"] == 1
    assert fitted["controls"]["permuted"]["auroc"]["value"] < 0.8 < fitted["auroc"]["value"]
    assert [(kind["examples"], kind["auroc"] is None) for kind in fitted["within"]] == [
        (60, False), (40, True), (20, True)
    ]  # fmt: skip
    along = fitted["separability"]
    assert along["J"][0] > 3 * max(along["J"][-1], along["permuted"][0])


def test_separability_and_the_threshold_by_hand():
    states, labels = np.array([[0.0, 5, 1], [2, 5, -1], [4, 5, 1], [6, 5, -1]]), np.array([False, False, True, True])
    # The first coordinate has variance 5, a gap of 4 and variance 1 in each class; the third only variance 1.
    assert separability(states, labels) == pytest.approx((16 / 5) / (2 / 5 + 2))
    assert best_threshold(np.array([1.0, 2, 3, 4, 5, 6]), np.array([0, 1, 0, 0, 1, 1], bool)) == 5


def test_texts_without_replies_are_refused():
    with pytest.raises(interp.InterpError, match="has no reply"):
        interp.fit(chat_model(), planted(), "first-token")


def test_explicit_folds_beat_a_split_and_plain_texts_get_a_caution():
    rows = [row | {"split": "fit" if i < 12 else "dev" if i < 18 else "test"} for i, row in enumerate(thinking(30))]
    given, folded = (
        interp.fit(chat_model(), rows, "first-token", chat=True, permutations=1, folds=folds) for folds in (None, 2)
    )
    assert (given["sizes"], given["test.rows"].tolist()) == ({"train": 18, "test": 12}, list(range(18, 30)))
    assert sorted(folded["test.rows"].tolist()) == list(range(30))
    with pytest.raises(interp.InterpError, match="fitted on chats"):
        interp.trace(chat_model(), "ba <think>de</think>fo", given)
