"""Directions from replies, their judges and their exports, beside plain computations."""

import json
import runpy
from random import Random

import gguf
import numpy as np
import pytest
import torch

import interp
from interp.analyzers.steering.contrast.judges import Question, find_judge
from interp.analyzers.steering.contrast.trials import repetition
from tests.analyzers.probes.cases import WORDS, chat, chat_model, fitted, hidden, sentence
from tests.models import assert_near

pytestmark = pytest.mark.filterwarnings("ignore::interp.errors.InterpWarning")
QUESTIONS = [sentence(Random(seed), False) + "?" for seed in range(16)]
SPLITS = ["train"] * 8 + ["validation"] * 4 + ["test"] * 4
PAIRS = [
    {"question": question, "positive": f"cat {word} cat", "negative": f"{word} the", "split": split}
    for question, word, split in zip(QUESTIONS, WORDS, SPLITS, strict=False)
]
SMALL = {"layers": 1, "strengths": (1, 2), "controls": 2, "max_new_tokens": 6, "background": [" ".join(WORDS)] * 8}


def cats(reply):
    return reply.count("cat")


def fit(rows=PAIRS, **settings):
    return interp.fit(chat_model(), rows, "contrast", **SMALL | settings)


def states(question, reply):
    """Of a reply's tokens at layer 1, from transformers itself."""
    model = chat_model()
    asked, said = model.tokenize([chat(question)])[0].ids, model.vocabulary.encode(reply)
    return hidden(model, [*asked, *said], (1,))[len(asked) :, 0]


def test_the_direction_is_the_difference_of_the_means_over_the_replies():
    means = [
        torch.stack([states(row["question"], row[side]).mean(0) for row in PAIRS[:8]]).mean(0)
        for side in ("positive", "negative")
    ]
    assert_near(fit(pool="reply", chat=True).vector, means[0] - means[1])


def test_unpaired_sets_of_other_sizes_give_the_difference_of_their_means():
    rows = [
        {
            "text": row["question"],
            "reply": row["positive" if index % 4 else "negative"],
            "label": bool(index % 4),
            "split": row["split"],
        }
        for index, row in enumerate(PAIRS)
    ]
    means = [
        torch.stack([states(row["text"], row["reply"]).mean(0) for row in rows[:8] if row["label"] is side]).mean(0)
        for side in (True, False)
    ]
    assert_near(fit(rows, chat=True).vector, means[0] - means[1])
    bare = [{"text": f"{row['text']} {row['reply']}", "label": row["label"]} for row in rows]
    assert fit(bare, judge=cats).metrics["form"] == "labelled"


def test_an_ab_file_is_read_and_scored_at_the_letter(tmp_path):
    model, letters = chat_model(), [("ba", "de") if index % 2 else ("de", "ba") for index in range(16)]
    rows = [
        {
            "question": question,
            "answer_matching_behavior": f" <{a})",
            "answer_not_matching_behavior": f" <{b})",
            "split": split,
        }
        for question, (a, b), split in zip(QUESTIONS, letters, SPLITS, strict=True)
    ]
    (tmp_path / "ab.json").write_text(json.dumps(rows))
    artifact = fit(tmp_path / "ab.json")
    differences = [
        states(q, f"<{a}")[-1] - states(q, f"<{b}")[-1] for q, (a, b) in zip(QUESTIONS[:8], letters, strict=False)
    ]
    assert_near(artifact.vector, torch.stack(differences).mean(0))
    prompts = [
        interp.Prompt(model.tokenize([chat(q, "<")])[0].ids, *(model.vocabulary.encode(one)[0] for one in own))
        for q, own in zip(QUESTIONS[12:], letters[12:], strict=True)
    ]
    with model.edit(artifact):
        steered = [one.logit_diff for one in model.predict(prompts)]
    (arm,) = artifact.found.metrics.of("fitted", artifact.metrics["strength"])
    assert arm.behaviour.value == pytest.approx(
        np.mean(steered) - np.mean([one.logit_diff for one in model.predict(prompts)]), abs=1e-4
    )


def test_the_table_holds_the_judges_scores_of_steered_replies_and_random_ones_have_equal_kl(tmp_path):
    model, artifact = chat_model(), fit(pool="reply", chat=True, judge=len, temperature=0, positive_prompt="cat")
    metrics, questions = artifact.found.metrics, [chat(question) for question in QUESTIONS[12:]]
    plain = model.generate(questions, max_new_tokens=6)
    fed = [one.continued(ids[:-1]) for one, ids in zip(model.tokenize(questions), plain.token_ids, strict=True)]

    def logprobs():
        acts = model.capture(fed, "logits", at=["predicting"])
        return acts["logits"][acts.mask].log_softmax(-1)

    before = logprobs()
    for arm in metrics.of("fitted"):
        with model.edit(artifact.with_strength(arm.strength)):
            assert arm.behaviour.value == np.mean([*map(len, model.generate(questions, max_new_tokens=6).text)])
            assert arm.kl == pytest.approx(float((before.exp() * (before - logprobs())).sum(1).mean()), rel=1e-3)
        assert [one.kl for one in metrics.of("random", arm.strength)] == pytest.approx([arm.kl] * 2, rel=0.05)
    assert metrics.of("prompted")[0].kl > 0
    assert QUESTIONS[12] in artifact.to_html()
    artifact.save(tmp_path)
    assert QUESTIONS[12] not in (tmp_path / "artifact.json").read_text()
    assert interp.open(tmp_path).found.metrics == metrics


def test_replies_are_sampled_under_each_system_prompt_and_read_there():
    model, rows = chat_model(), [{"question": q, "split": s} for q, s in zip(QUESTIONS, SPLITS, strict=True)]
    artifact = fit(rows, positive_prompt="cat cat", negative_prompt="the", temperature=0, samples=1)
    means = []
    for system in ("cat cat", "the"):
        out = model.generate(
            [[{"role": "system", "content": system}, *chat(q)] for q in QUESTIONS[:8]], max_new_tokens=6
        )
        own = [
            (asked, ids[: len(ids) - stop])
            for asked, ids, stop in zip(out.prompt_ids, out.token_ids, out.stopped, strict=True)
        ]
        means.append(torch.stack([hidden(model, [*a, *b], (1,))[len(a) :, 0].mean(0) for a, b in own if b]).mean(0))
    assert_near(artifact.vector, means[0] - means[1])
    with pytest.raises(interp.InterpError, match="does not bring out the trait"):
        fit(rows, positive_prompt="cat", judge=lambda reply: 1)


def test_a_probe_and_a_chat_model_judge(monkeypatch):
    model, probe = chat_model(), fitted(kind="linear")
    questions = [Question(one, 0, {}) for one in model.tokenize([chat("ba?"), chat("de?")])]
    texts = ["ba cat de", "ba fo de"]
    replies = [*map(model.vocabulary.encode, texts)]
    expected = [own[-1] for own in interp.trace(model, texts, probe)["trajectories"]]
    assert find_judge(model, probe, None)(questions, replies) == pytest.approx(expected, abs=1e-5)

    monkeypatch.setattr("interp.analyzers.steering.contrast.judges._ANSWERS", (("ba",), ("de",)))
    with pytest.raises(interp.InterpError, match="cannot judge"):
        find_judge(model, "why?", chat_model(1))(questions, replies)
    monkeypatch.setattr("interp.analyzers.steering.contrast.judges._LEAST_MASS", 0)
    asked = interp.Prompt(
        chat("Question: ba?\n\nReply: ba cat de\n\nwhy? Answer Yes or No."), "ba", "de", verbatim=True
    )
    gap = chat_model(1).predict(asked)[0].logit_diff
    assert find_judge(model, "why?", chat_model(1))(questions, replies)[0] == pytest.approx(
        1 / (1 + np.exp(-gap)), abs=1e-4
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"judge": lambda reply: "good"}, "Return a number"),
        ({"judge": lambda reply: None}, "left out every reply"),
        ({"judge": "cheerful"}, "a question that"),
        ({"judge_model": "gpt2"}, "needs a question"),
        ({"pool": "reply", "factors": "split"}, "pairs of prompts"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(interp.InterpError, match=message):
        fit(chat=True, **settings)


def test_a_loop_counts_as_repetition():
    assert (repetition([1, 2, 3, 4, 5]), repetition([1, 2] * 6), repetition([1])) == (0, pytest.approx(0.8), 0)


def test_without_a_prompt_the_baseline_is_three_examples():
    model = chat_model()
    rows = [{**row, "question": f"{word}?"} for row, word in zip(PAIRS, WORDS, strict=False)]
    rows = [row | {"positive": "cat", "negative": "the"} for row in rows]
    (arm,) = fit(rows, chat=True, pool="reply", max_new_tokens=1).found.metrics.of("prompted")
    shown = [turn for row in rows[:3] for turn in chat(row["question"], "cat")]
    before, after = (
        [
            model.predict(interp.Prompt([*turns, *chat(row["question"])], "cat", "the", verbatim=True))[0].logit_diff
            for row in rows[12:]
        ]
        for turns in ([], shown)
    )
    assert arm.behaviour.value == pytest.approx(np.mean(after) - np.mean(before), abs=1e-4)


def test_the_control_vector_reads_back_at_its_layer(tmp_path):
    artifact = fit(pool="reply", chat=True).with_strength(3)
    reader = gguf.GGUFReader(artifact.save(tmp_path) / "export/control-vector.gguf")
    assert reader.fields["general.architecture"].contents() == "controlvector"
    assert reader.fields["controlvector.model_hint"].contents() == "llama"
    ((name, values),) = [(one.name, np.array(one.data)) for one in reader.tensors]
    assert name == "direction.1"
    np.testing.assert_array_equal(values, 3 * artifact.vector.numpy())
    del reader
    artifact.using(layer=0).save(tmp_path)
    assert not (tmp_path / "export/control-vector.gguf").exists()


def test_capping_a_band_and_ablating_everywhere(tmp_path):
    model, artifact = chat_model(), fit(pool="reply", chat=True)
    units = torch.nn.functional.normalize(artifact["vectors"][0], dim=1)
    fed = model.tokenize([chat(QUESTIONS[0])])[0].continued(model.vocabulary.encode("cat ba cat de the"))

    def along(layer, unit):
        return model.capture(fed, f"resid_post.{layer}", at=["predicting"])[f"resid_post.{layer}"][0] @ unit

    limits = (artifact["means"][0] * units).sum(1)
    assert along(0, units[0]).max() > limits[0] > along(0, units[0]).min()
    expected = along(0, units[0]).clamp(max=limits[0])
    with model.edit(artifact.using(cap=True, layer=[0, 1])):
        assert_near(along(0, units[0]), expected)
        assert along(1, units[1]).max() <= limits[1] + 1e-4
    with model.edit(artifact.using(ablate="everywhere")):
        assert max(along(layer, units[1]).abs().max() for layer in range(model.n_layers)) < 1e-4
    runpy.run_path(str(artifact.using(cap=True).save(tmp_path) / "export/steer.py"))["check"](tmp_path / "export")


@pytest.mark.parametrize("name", ["carry", "dc-sae-steering"])
def test_the_other_added_vectors_are_exported(name, tmp_path):
    from interp.analyzers.conformance import sample_data, sample_model, sample_prompts
    from tests.analyzers.needs import needs

    model, settings = sample_model(), needs(name)
    artifact = interp.fit(model, settings.pop("data", sample_data()), name, **settings).with_strength(5)
    ids, export = torch.tensor([model.tokenize(sample_prompts())[0].ids]), artifact.save(tmp_path) / "export"
    with torch.no_grad():
        with model.edit(artifact):
            expected = model.module(ids).logits
        with runpy.run_path(str(export / "steer.py"))["attached"](model.module, export):
            assert_near(model.module(ids).logits, expected)
        assert not torch.allclose(model.module(ids).logits, expected, atol=1e-3)
