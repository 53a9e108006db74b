import json

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import interp
from interp.analyzers.conformance import sample_model
from interp.analyzers.probes import replies
from interp.analyzers.probes.data.labelling import Labelling
from interp.analyzers.probes.probe.fitted import FittedProbe
from tests.analyzers.probes.cases import SITES, SMALL, chat, chat_model, fitted, hidden, planted

LINEAR = {"kind": "linear", "layers": 0, "permutations": 1, "penalty": 0.1}


def fit(rows, **settings):
    return interp.fit(chat_model(), rows, "probe", **LINEAR | settings)


def with_split(rows):
    return [row | {"split": "test" if i >= 120 else "validation" if i >= 90 else "train"} for i, row in enumerate(rows)]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return interp.capture(chat_model(), planted(), SITES, out=tmp_path_factory.mktemp("store"), shard_tokens=300)


def test_a_planted_word_is_found_on_held_out_groups_and_each_control_sees_what_it_should():
    probe, rows = fitted(layers=None, sites="resid_pre.0"), planted()
    held = [rows[index] for index in probe["test.rows"]]
    traced = interp.trace(chat_model(), [row["text"] for row in held], probe)["trajectories"]
    assert [one[-1] for one in traced] == pytest.approx(probe["test.scores"].sigmoid().tolist(), abs=1e-4)
    assert probe["auroc"]["value"] == pytest.approx(roc_auc_score([r["label"] for r in held], probe["test.scores"]))
    assert len(held) == 2 * len({row["group"] for row in held}) == 40
    controls = {name: control["auroc"]["value"] for name, control in probe["controls"].items()}
    assert min(probe["auroc"]["value"], controls["tfidf"]) > 0.9
    assert max(controls["length"], controls["permuted"]) < 0.8
    assert probe["epoch"] == 1 + np.argmin(probe["validation_loss"])


def test_a_label_that_is_only_length_is_given_away_by_its_control():
    probe = fit([row | {"label": len(row["text"].split()) > 5} for row in planted(80)])
    assert probe["controls"]["length"]["auroc"]["value"] == 1
    assert "is not shown to beat: length alone" in probe.to_html()


def test_the_test_sets_labels_play_no_part_in_the_fit():
    rows = with_split(planted())
    flipped = [row | {"label": 1 - row["label"]} if row["split"] == "test" else row for row in rows]
    for settings in (SMALL, {"kind": "linear", "permutations": 1}):
        first, second = (interp.fit(chat_model(), data, "probe", **settings) for data in (rows, flipped))
        assert torch.equal(first["test.scores"], second["test.scores"])


def test_a_linear_probe_is_scikit_learns_on_the_models_own_states():
    model, rows = chat_model(), with_split(planted())
    states = np.stack([hidden(model, model.vocabulary.encode(row["text"]))[1:, 0].mean(0) for row in rows])
    peer = make_pipeline(StandardScaler(), LogisticRegression(C=1 / (0.1 * 90), tol=1e-9))
    peer.fit(states[:90], [row["label"] for row in rows[:90]])
    probe = fit(rows, pool="mean")
    assert probe["test.scores"].numpy() == pytest.approx(peer.decision_function(states[120:]), abs=5e-3)
    assert probe.direction.numpy() == pytest.approx(peer[1].coef_[0] / peer[0].scale_, abs=2e-2)


def test_a_sweep_keeps_the_site_with_the_lowest_validation_loss():
    probe = fit(planted(), layers=None, pool="mean", penalty=None)
    assert [point["site"] for point in probe["sweep"]] == [f"resid_post.{n}" for n in range(chat_model().n_layers)]
    assert probe["reads"]["sites"] == [min(probe["sweep"], key=lambda point: point["validation_loss"])["site"]]


@pytest.mark.parametrize("settings", [SMALL | {"pool": "mean"}, LINEAR])
def test_a_store_gives_the_probe_that_the_model_gives(store, settings):
    ours, theirs = (
        interp.fit(None, store, "probe", **settings),
        interp.fit(chat_model(), planted(), "probe", **settings),
    )
    assert ours["test.scores"].numpy() == pytest.approx(theirs["test.scores"].numpy(), abs=2e-2)
    assert ours["controls"]["tfidf"]["auroc"] == theirs["controls"]["tfidf"]["auroc"]
    assert len(interp.trace(chat_model(), "ba cat", ours)["trajectories"][0]) == 3
    for attempt in (lambda m: interp.trace(m, "ba cat", ours), lambda m: interp.fit(m, store, "probe")):
        with pytest.raises(interp.InterpError, match="is another model"):
            attempt(chat_model(seed=1))


def test_a_store_of_last_states_serves_a_linear_probe_only(tmp_path):
    store = interp.capture(chat_model(), planted(), SITES, out=tmp_path, at=-1)
    found = interp.fit(None, store, "probe", **LINEAR)["test.scores"]
    assert found.numpy() == pytest.approx(fit(planted())["test.scores"].numpy(), abs=1e-3)
    for settings in ({}, LINEAR | {"pool": "mean"}):
        with pytest.raises(interp.InterpError, match="This store holds"):
            interp.fit(None, store, "probe", **settings)


def test_a_store_of_chats_is_not_read_past_the_answer_for_want_of_a_model(tmp_path):
    rows = [row | {"text": chat(f"ba {i}", row["text"])} for i, row in enumerate(planted())]
    store = interp.capture(chat_model(), rows, SITES, out=tmp_path)
    assert interp.fit(None, store, "probe", **LINEAR)["controls"]["tfidf"]["auroc"]["value"] > 0.9
    with pytest.raises(interp.InterpError, match="would cut nothing"):
        interp.fit(None, store, "probe", **LINEAR, until_answer=True)


def test_until_answer_hides_the_answer_from_the_probe_and_its_controls():
    rows = [
        {"text": row["text"], "response": f"<think>ba de</think>{'fo' if i % 3 else 'gu'}", "label": i % 3 > 0}
        for i, row in enumerate(planted())
    ]
    whole, cut = (fit(rows, chat=True, until_answer=until) for until in (False, True))
    assert min(whole["auroc"]["value"], whole["controls"]["tfidf"]["auroc"]["value"]) > 0.95
    assert max(cut["auroc"]["value"], cut["controls"]["tfidf"]["auroc"]["value"]) < 0.75


def test_a_template_makes_a_users_turn_from_the_columns():
    rows = [{"text": "ba", "solution": solution, "label": solution == "de"} for solution in ("de", "fo")]
    examples, _ = Labelling(template="{text}={solution}?", chat=True).examples(chat_model(), rows)
    assert chat_model().vocabulary.decode(examples[1].ids) == "<s>user\nba=fo?</s><s>assistant\n"


def test_the_models_own_replies_are_labelled_by_a_function_and_survive_a_file(tmp_path):
    model, rows = chat_model(), [{"text": row["text"]} for row in planted()]
    (tmp_path / "grade.py").write_text("def odd(reply):\n    return len(reply.text) % 2 if reply.text else None\n")
    settings = {"chat": True, "max_new_tokens": 3, "temperature": 2.0, "label": f"{tmp_path / 'grade.py'}:odd"}
    out = model.generate([chat(row["text"]) for row in rows], max_new_tokens=3, temperature=2.0, seed=0)
    kept = replies(model, rows, **settings)
    expected = [(text, bool(len(text) % 2)) for text in out.text if text]
    assert [(row["reply_text"], row["label"]) for row in kept] == expected
    (tmp_path / "kept.jsonl").write_text("\n".join(map(json.dumps, kept)))
    direct = fit(rows, **settings)
    assert direct["left_out"] == out.text.count("")
    assert torch.equal(fit(tmp_path / "kept.jsonl")["test.scores"], direct["test.scores"])


def test_replies_are_refused_under_another_tokenizer():
    rows = replies(chat_model(), [row | {"response": " ba"} for row in planted(20)])
    with pytest.raises(interp.InterpError, match="with another tokenizer"):
        interp.fit(sample_model(), rows, "probe", **LINEAR)


def test_a_store_of_windows_keeps_the_users_groups_whole(tmp_path):
    rows = [{"text": [20 + i, 7, 8, 20 + i, 9, 10], "label": i % 2, "group_id": i // 6} for i in range(48)]
    store = interp.capture(chat_model(), rows, SITES[0], out=tmp_path, max_tokens=3, too_long="windows")
    probe = interp.fit(None, store, "probe", **LINEAR, skip=0)
    tested = store.rows.index.isin(probe["test.rows"].tolist())
    assert len(store) > len(rows)
    assert not set(store.rows.group_id[tested]) & set(store.rows.group_id[~tested])
    assert sum(part["groups"] for part in probe["balance"].values()) == 8


def test_prompts_outside_the_template_are_refused():
    probe = fit(planted(40), template="why {text}?")
    assert not interp.trace(chat_model(), "why ba de?", probe).cautions
    with pytest.raises(interp.InterpError, match="do not follow"):
        interp.trace(chat_model(), "ba de", probe)
    with pytest.raises(interp.InterpError, match="do not follow"):
        interp.trace(chat_model(), "ba de", "generate", using=[probe], max_new_tokens=1)
    assert len(interp.trace(chat_model(), "ba de", probe, check_form=False)["trajectories"]) == 1


def test_a_saved_probe_reopens_as_itself(tmp_path):
    probe = fitted(pool="max")
    opened = interp.open(probe.save(tmp_path / "probe"))
    assert isinstance(opened, FittedProbe)
    assert (opened.metrics, opened.describe()) == (probe.metrics, probe.describe())


def test_copies_of_a_text_stay_on_one_side():
    rows = [{"text": row["text"], "label": row["label"]} for row in planted(60)]
    with pytest.warns(interp.InterpWarning, match="The same text appears more than once"):
        held = fit([*rows, *rows])["test.rows"].tolist()
    assert {index % 60 for index in held} == {index for index in held if index < 60}
    assert len(held) == 2 * len({index % 60 for index in held})


@pytest.mark.parametrize("label", ["NA", "n/a", "null", "?", "None", "<NA>", "-", "unknown"])
def test_a_label_that_marks_a_missing_value_is_not_trained_on(label):
    with pytest.raises(interp.InterpError, match=r"row 0: the label .* marks a missing value, in 1 of 40"):
        fit(changed(0, label=label)(planted(40)), positive=1)


def test_a_small_test_set_is_pointed_out():
    probe = fit([row | {"label": "+" if row["label"] else "-"} for row in planted(40)], positive="+")
    assert "intervals are not to be trusted" in repr(probe)


def changed(index, **columns):
    return lambda rows: [row | columns if i == index else row for i, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda rows: rows[::2], {}, "one class only"),
        (lambda rows: rows[:8], {}, "Too few examples: 4 of the 8"),
        (lambda rows: [row | {"group": row["label"]} for row in rows], {}, "Too few groups"),
        (lambda rows: [{"text": row["text"]} for row in rows], {}, "no column 'label'"),
        (changed(5, label=None), {}, "the label is missing, as it is in 1 of 160"),
        (changed(5, label="maybe"), {}, "'maybe' is not true or false"),
        (changed(5, group=None), {}, "has no 'group', though other rows do"),
        (changed(5, text="ba"), {}, "no token to read"),
        (lambda rows: changed(150, text=rows[0]["text"])(with_split(rows)), {}, "same text is on both sides"),
        (lambda rows: changed(150, group=rows[0]["group"])(with_split(rows)), {}, "same group is on both sides"),
        (lambda rows: changed(3, split="tset")(with_split(rows)), {}, "'split' is train, validation or test"),
        (lambda rows: changed(2, label="Cat")(changed(1, label="cat")(rows)), {"positive": "cat"}, "only in case"),
        (list, {"positive": "dog"}, "No label is 'dog'"),
        (list, {"label": lambda reply: True, "max_new_tokens": 1}, "True 160 times, so there is one class only"),
        (list, {"label": lambda reply: reply.text + "?", "max_new_tokens": 1}, "Return True, False, or None"),
        (list, {"label": lambda reply: 1 / 0, "max_new_tokens": 1}, "`label` raised ZeroDivisionError"),
        (list, {"template": "{txet}"}, "is not among this row's filled columns"),
        (list, {"template": "{text} {label}"}, "read the answer off the page"),
        (list, {"until_answer": True}, "would cut nothing"),
        (list, {"degree": 2}, "does nothing for a linear probe"),
        (list, {"kind": "stable", "pool": "max"}, "depends on the coordinates"),
        (list, {"layers": None, "sites": "pattern.0"}, "has a key axis"),
    ],
)
def test_what_cannot_be_fitted_is_refused_with_its_cause(change, settings, message):
    with pytest.raises(interp.InterpError, match=message):
        fit(change(planted()), **settings)
