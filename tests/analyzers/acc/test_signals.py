import re
from dataclasses import replace
from math import comb

import pytest
import torch

import interp
from interp.analyzers.acc.autointerp.explainers import as_writer, marked
from interp.analyzers.acc.autointerp.pairs import Sample, TokenPair
from interp.analyzers.acc.autointerp.rules import DescriptionScore, learn_rule, score_calls, significant
from tests.analyzers.acc.cases import WIDE, random_rows, selective
from tests.analyzers.acc.dense import DenseACC
from tests.models import IOI

ROWS = random_rows(24, 8)
CORPUS = [{"text": row} for row in ROWS]


def studied(family="gpt2", **settings):
    model, ids = selective(family)
    circuit = interp.trace(model, ids, signals=True, **WIDE)
    settings = {"corpus": CORPUS, "examples": 4, "top": 4} | settings
    return model, interp.trace(model, ids, "signals", circuit=circuit, **settings)


def example(text, dest, src):
    return TokenPair([f" {word}" for word in text.split()], dest, src, 0.0, 0, 0)


@pytest.mark.parametrize(("family", "sink"), [("gpt2", False), ("gpt2", True), ("llama", False)])
def test_top_pairs_are_the_best_of_the_dense_formula(family, sink):
    model, result = studied(family, sink=sink)
    circuit, passes = result["circuits"][0], [DenseACC(model, row) for row in ROWS]
    for found in result["signals"]:
        edge = circuit["edges"][found["edge"]]
        node, weights = (node := circuit["nodes"][edge["downstream"]]), model.weights.attention(node["layer"])
        vectors = [torch.tensor(edge[key]).double() for key in ("signal", "partner")][
            :: 1 if edge["side"] == "dest" else -1
        ]
        best, first = [], int(not sink and node["src"] > 0)
        for dense in passes:
            inputs = weights.norm.normalise(dense.sites[f"resid_pre.{node['layer']}"])
            dest, src = (
                torch.einsum("ja,jab->jb", inputs @ p.weight + p.bias, dense.rotations)
                @ p.weight.pinverse()
                @ (v / v.norm())
                for p, v in zip(
                    (weights.query(node["head"]), weights.key(node["head"] // weights.group)), vectors, strict=True
                )
            )
            best.append(max((float(dest[i] * src[j]), i, j) for i in range(1, 8) for j in range(first, i + 1)))
        tops = found["shown"]["top"] + found["held_out"]["top"]
        for top in tops:
            assert (top["score"], top["dest"], top["src"]) == pytest.approx(best[top["row"]], abs=1e-4)
        assert {best.index(one) for one in sorted(best)[-4:]} <= {top["row"] for top in tops}


def test_the_projection_is_that_of_the_raw_unembedding():
    model, result = studied(corpus=None)
    unembed, gain = model.module.lm_head.weight.detach(), model.module.transformer.ln_f.weight.detach()
    for found in result["signals"]:
        for key in ("signal", "partner"):
            logits = unembed @ (gain * torch.tensor(result["circuits"][0]["edges"][found["edge"]][key]))
            assert found["vocabulary"][key]["token_ids"] == logits.topk(8).indices.tolist()
            assert found["vocabulary"][key]["deviations"][0] == pytest.approx(
                ((logits.max() - logits.mean()) / logits.std()).item(), abs=1e-4
            )


def test_an_explainer_never_sees_the_rows_that_it_is_scored_on():
    requests, questions = [], []

    def explainer(text):
        requests.append(text)
        return "anything"

    def judge(text):
        questions.append(text)
        return "Yes, it does."

    _, result = studied(explainer=explainer, judge=judge)
    shown, held_out = (
        {e["row"] for signal in result["signals"] for kind in ("top", "random") for e in signal[half][kind]}
        for half in ("shown", "held_out")
    )
    assert not shown & held_out
    seen = {line for request in requests for line in re.findall(r"^\d+\. (.*)", request, re.MULTILINE)}
    asked = {re.search(r"Text: (.*)", question)[1] for question in questions}
    assert seen == {marked(TokenPair(**e)) for signal in result["signals"] for e in signal["shown"]["top"]}
    assert not seen & asked
    assert {(s["score"]["accuracy"], s["score"]["recall"], s["score"]["p"]) for s in result["signals"]} == {(0.5, 1, 1)}


def test_a_judge_that_knows_the_top_pairs_scores_perfectly_despite_the_shuffle():
    tops = {marked(TokenPair(**e)) for e in studied(top=1)[1]["signals"][0]["held_out"]["top"]}
    _, result = studied(
        top=1, judge=lambda text: "yes" if re.search(r"Text: (.*)", text)[1] in tops else "No.", explainer=str.upper
    )
    assert result["signals"][0]["score"] == pytest.approx(
        {"accuracy": 1, "precision": 1, "recall": 1, "p": 1 / comb(8, 4), "unread": 0, "significant": True}
    )


def test_an_explainer_may_abstain_ramble_or_fail_without_losing_the_examples():
    assert {s["description"] for s in studied(explainer=lambda text: " None. ")[1]["signals"]} == {None}
    with pytest.warns(interp.InterpWarning, match="neither yes nor no"):
        studied(explainer=lambda text: "Nobody knows")
    with pytest.warns(interp.InterpWarning, match="stopped early.*division by zero"):
        _, result = studied(explainer=lambda text: 1 / 0)
    assert len(result["signals"][0]["shown"]["top"]) == 4
    assert "0 got a description" in repr(result)


def test_a_rule_finds_a_planted_pattern_and_abstains_from_none():
    top = [example(f"so {name} met {other} and", 4, 1) for name, other in zip("ABCDEF", "ghijkl", strict=True)]
    decoys = [example("so Z met y or", 4, 1), example("so z met y and", 4, 1)] * 3
    rule = learn_rule(Sample(top, decoys))
    assert str(rule) == 'the destination is " and", and the source is a capitalised word'
    assert [rule(e) for e in (example("Q and", 1, 0), *decoys[:2])] == [True, False, False]
    assert learn_rule(Sample(decoys, decoys)) is None


def test_scores_and_the_false_discovery_rate_on_cases_worked_by_hand():
    score = score_calls([True, True, True, False], [True, False, False, False])
    assert score == DescriptionScore(accuracy=0.75, precision=0.75, recall=0.75, p=pytest.approx(17 / 70), unread=0)
    three = [replace(score, p=p) for p in (0.01, 0.03, 0.04)]
    assert significant(three) == [True] * 3
    assert significant([*three, None]) == [True, False, False, False]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"corpus": [CORPUS[0]] * 30}, "1 different windows"),
        ({"explainer": 3}, "a function from text to text"),
        ({"corpus": None, "explainer": str}, "need a corpus"),
        ({"edges": [0]}, "is a seed"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(interp.InterpError, match=message):
        studied(**settings)


def test_gpt2s_previous_token_head_is_described_as_one(gpt2):
    prompt = interp.Prompt(IOI, " Mary", " John")
    circuit = interp.trace(gpt2, prompt)
    drawn = circuit.circuit()
    # A bias is the same whatever the token, so its signal is the one that is about position alone.
    edge = next(
        i for i in drawn.main_edges() if re.match("layer .* output bias.*query of head 4.11", drawn.edge_name(i))
    )
    corpus = [p.text for name in ("ioi", "facts") for p in interp.task(gpt2, name, n=16)]
    (signal,) = interp.trace(gpt2, prompt, "signals", circuit=circuit, edges=edge, corpus=corpus, examples=8)["signals"]
    assert signal["description"] == "the source is the token before the destination"
    assert signal["score"]["significant"]


def test_a_local_chat_model_describes_and_judges(smollm2, gpt2):
    examples = [example("the cat sat", 2, 1), example("a dog ran", 2, 0)]
    writer = as_writer(smollm2, "explainer")
    assert len(writer.describe(examples)) > 10
    assert sorted(writer.judge("a noun", examples)) == [False, True]
    with pytest.raises(interp.InterpError, match="no chat template"):
        as_writer(gpt2, "explainer")


def test_unreadable_replies_are_left_out_and_not_counted_as_no():
    score = score_calls([True, True, None, False], [None, None, True, False])
    assert (score.accuracy, score.recall, score.unread) == pytest.approx(((2 / 3 + 1 / 2) / 2, 2 / 3, 3))
    assert score_calls([True] * 4, [None] * 4) is None
