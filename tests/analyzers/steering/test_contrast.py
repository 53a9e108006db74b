import pytest
import torch

import interp
from interp.analyzers.base.data import Data
from interp.analyzers.conformance import sample_model
from interp.analyzers.steering.contrast.behaviour import Behaviour
from interp.analyzers.steering.contrast.directions import cosines, organisation, top_shares
from interp.analyzers.steering.contrast.pairs import ContrastPairs
from tests.analyzers.steering.cases import contrast, contrast_pairs, counting, memoriser, quietly
from tests.models import ROWS, assert_near, random_vector
from tests.plain_hooks import plain_sites


def parts():
    return ContrastPairs.read(memoriser(), Data(contrast_pairs()), ["source"], 0).parts


def last(prompt, site):
    return plain_sites(memoriser().module, prompt.ids)[site][0, -1]


def test_the_parts_share_neither_an_item_nor_a_template_and_each_has_every_level():
    found = list(parts().values())
    for key in (lambda pair: tuple(pair.positive.ids[:3]), lambda pair: pair.positive.ids[-2]):
        sets = [set(map(key, part)) for part in found]
        assert sum(map(len, sets)) == len(set().union(*sets)) == 8
    assert all({pair.level for pair in part} == {"a", "b"} for part in found)


@pytest.mark.parametrize("level", [None, "b"])
@pytest.mark.parametrize("layer", [0, 1])
def test_a_direction_is_the_mean_difference_at_the_last_token(layer, level):
    site, pairs = f"resid_post.{layer}", [pair for pair in parts()["train"] if level in (None, pair.level)]
    expected = torch.stack([last(pair.positive, site) - last(pair.negative, site) for pair in pairs]).mean(0)
    assert_near(contrast().using(layer=layer, level=level).vector, expected)


def test_steering_and_ablation_act_from_the_last_prompt_token():
    model, site, fitted = memoriser(), "resid_post.0", contrast().using(layer=0)
    before = model.capture(ROWS[0], site)[site][0]
    with model.edit(fitted.with_strength(-2)):
        steered = model.capture(ROWS[0], site)[site][0]
    assert torch.equal(steered[:-1], before[:-1])
    assert_near(steered[-1], before[-1] - 2 * fitted.vector)

    with model.edit(contrast().using(layer=0, ablate=True)):
        generated = model.generate(ROWS, max_new_tokens=3, capture=site).activations[site]
    mean = torch.stack([last(side, site) for pair in parts()["train"] for side in (pair.positive, pair.negative)]).mean(
        0
    )
    assert_near(generated @ fitted.vector, (mean @ fitted.vector).expand(3, 3))


def test_the_transfer_matrix_is_what_each_levels_direction_does_to_each_levels_prompts():
    model, fitted, test = memoriser(), contrast(), parts()["test"]

    def gap(pair, *edits):
        raised = last(pair.positive, "logits").softmax(0) - last(pair.negative, "logits").softmax(0)
        with model.edit(*edits):
            logits = model.capture(pair.negative, "logits", at=-1)["logits"][0]
        return float(logits[raised.argmax()] - logits[raised.argmin()])

    for source, row in zip("ab", fitted["between_levels"]["transfer"], strict=True):
        edit = interp.Add(f"resid_post.{fitted['layer']}", fitted.using(level=source).vector, fitted["strength"], at=-1)
        expected = [sum(gap(pair, edit) - gap(pair) for pair in test if pair.level == target) / 2 for target in "ab"]
        assert row == pytest.approx(expected, abs=1e-3)


def worded(answer=" to it", contrast=" a"):
    sides = {"positive": "{} met it", "negative": "{} gave it"}
    return [{k: v.format(i) for k, v in sides.items()} | {"answer": answer, "contrast": contrast} for i in range(12)]


def test_answers_of_several_tokens_are_scored_whole():
    model = sample_model()
    pairs = ContrastPairs.read(model, Data(worded()), None, 0).parts["test"]
    expected = [a.logit_diff - b.logit_diff for a, b in (model.predict([p.positive, p.negative]) for p in pairs)]
    found = Behaviour(model, pairs, ["resid_post.1"]).prompt_effects([None])[0]
    assert found.value == pytest.approx(sum(expected) / len(expected), abs=1e-4)


def test_prompts_that_do_not_favour_the_answer_get_a_caution():
    fits = [quietly(sample_model(), worded(*order), "contrast", layers=1) for order in ((" to", " a"), (" a", " to"))]
    worse, better = sorted(fits, key=lambda fitted: fitted["prompt_effect"]["value"])
    assert worse["prompt_effect"]["value"] == pytest.approx(-better["prompt_effect"]["value"])
    assert any("nothing to steer" in caution for caution in worse.cautions)
    assert any("no new wording" in caution for caution in worse.cautions)


def test_dimensionality_counts_planted_directions():
    basis = torch.linalg.qr(random_vector(16, 3)).Q.T
    assert top_shares(basis * torch.tensor([3.0, 2, 1])[:, None]) == pytest.approx([9 / 14, 13 / 14, 1, 1])


def test_organisation_finds_the_planted_factor_and_not_the_other():
    similarity = cosines(torch.eye(3).repeat_interleave(3, 0) + 0.01 * random_vector(9, 3))
    planted, other = (organisation(similarity, list(levels), 0) for levels in ("aaabbbccc", "xyzxyzxyz"))
    assert planted.gain == pytest.approx(1, abs=0.05)
    assert planted.p == pytest.approx(1 / 280, abs=0.004)  # nine groups fall into three triples in 280 ways
    assert other.gain < 0
    assert other.p > 0.5
    assert organisation(similarity, list("abcdefghi"), 0) is None


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (worded()[:3], {}, "each need 2 groups"),
        (worded("to"), {}, "no leading space"),
        (worded("  to"), {}, "starts with two spaces"),
        (worded(contrast=None), {}, "has no 'contrast'"),
        (
            [row | {"split": part} for part in ("train", "dev", "test") for row in worded()],
            {},
            "prompt is on both sides",
        ),
        ([row | {"split": "test" if i else "fit", "group": 1} for i, row in enumerate(worded())], {}, "same group"),
        (worded(), {"factors": "group"}, "cannot be among the `factors`"),
        (worded(), {"factors": "culture,age"}, "has no 'culture'"),
        (worded(), {"factors": "culture"}, "has no 'culture'"),
        ([{"positive": "a b", "negative": "a b"}], {}, "are the same"),
    ],
)
def test_pairs_that_cannot_be_used_are_explained(rows, settings, message):
    with pytest.raises(interp.InterpError, match=message):
        interp.fit(sample_model(), rows, "contrast", **settings)


def test_an_unknown_level_or_layer_is_refused():
    with pytest.raises(interp.InterpError, match="Levels: a, b"):
        memoriser().edit(contrast().using(level="c"))
    with pytest.raises(interp.InterpError, match="layers 0 to 1, not 2"):
        memoriser().edit(contrast().using(layer=2))


def test_a_metric_of_the_users_own_replaces_the_gap():
    model, settings = (
        memoriser(),
        {"layers": 0, "factors": "source", "strengths": 2.0, "background": counting(20, 24, seed=3).tolist()},
    )
    fitted = quietly(model, contrast_pairs(), "contrast", metric=lambda logits, _: logits.std(-1), **settings)
    ids = torch.tensor([pair.negative.ids for pair in parts()["test"]])
    step = 2 * fitted.vector * (torch.arange(ids.shape[1]) == ids.shape[1] - 1)[:, None]
    with torch.no_grad():
        before = model.module(ids).logits[:, -1].std(-1)
        with model.module.transformer.h[0].register_forward_hook(lambda _, args, out: out + step):
            after = model.module(ids).logits[:, -1].std(-1)
    shift = fitted["test"]["fitted"]["effect"]["shift"]["value"]
    assert shift == pytest.approx(float((after - before).mean()), abs=1e-4)
    assert "the metric that was given" in fitted.to_html()
    with pytest.raises(interp.InterpError, match="NaN or infinite"):
        quietly(model, contrast_pairs(), "contrast", metric=lambda logits, _: logits[:, 0] / 0, **settings)


@pytest.mark.parametrize("column", ["group", "group_id", "positive"])
def test_rows_that_share_a_group_or_a_prompt_stay_on_one_side(column):
    rows = [
        {"positive": [1, 40 + i], "negative": [2, i], "item": i}
        | {column: [1, 3 + i // 3] if column == "positive" else i // 3}
        for i in range(24)
    ]
    found = ContrastPairs.read(memoriser(), Data(rows), None, 0).parts.values()
    assert [len({pair.negative.ids[1] // 3 for pair in part}) for part in found] == [4, 2, 2]


def test_a_split_without_validation_rows_takes_them_from_training():
    rows = [row | {"split": "test" if i > 8 else "train"} for i, row in enumerate(worded())]
    assert list(map(len, ContrastPairs.read(sample_model(), Data(rows), None, 0).parts.values())) == [6, 3, 3]


def test_using_keeps_the_settings_that_it_is_not_given():
    other = 1 - contrast()["layer"]
    used = contrast().using(layer=other, level="b").with_strength(0.5).using(ablate=True)
    assert (used.site, used.level, used.strength, used.ablate) == (f"resid_post.{other}", "b", 0.5, True)


def test_each_side_continues_the_question():
    rows = [
        row | {"question": row["positive"][:3], "positive": row["positive"][3:], "negative": row["negative"][3:]}
        for row in contrast_pairs()
    ]
    beside = [row | {"question": row["positive"][:3]} for row in contrast_pairs()]
    for given in (rows, beside):
        found = ContrastPairs.read(memoriser(), Data(given), ["source"], 0).parts
        assert [(p.positive.ids, p.negative.ids) for p in found["test"]] == [
            (p.positive.ids, p.negative.ids) for p in parts()["test"]
        ]
    with pytest.raises(interp.InterpError, match="--column text=instruction"):
        ContrastPairs.read(memoriser(), Data([row | {"instruction": [1]} for row in contrast_pairs()]), None, 0)


@pytest.mark.real
def test_sides_continue_a_text_or_a_chat_as_written():
    model = interp.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    for chat in (False, True):
        asked = [[{"role": "user", "content": f"Is {i} odd?"}] if chat else f"Is {i} odd?" for i in range(8)]
        rows = [{"prompt": text, "positive": " Yes.", "negative": " No."} for text in asked]
        found = ContrastPairs.read(model, Data(rows), None, 0).parts.values()
        texts = sorted(pair.negative.text for part in found for pair in part)
        assert all(f"Is {i} odd?" in text and text.endswith(" No.") for i, text in enumerate(texts))
        assert len(texts) == 8
