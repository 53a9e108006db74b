from random import Random

import numpy as np
import pytest
import torch

import interp
from interp.analyzers.recall.blocks import Route, route_effects
from interp.analyzers.recall.localisation import largest_ratio
from interp.analyzers.recall.localisation_view import LocalisationResult
from interp.analyzers.recall.strata import Case, answer_weights, choose_donors, halves, known, read_cases
from interp.inputs.fact_files import Fact
from tests.models import FAMILIES, tiny_module

LANGUAGES = {
    "France": "French",
    "Germany": "German",
    "Italy": "Italian",
    "Spain": "Spanish",
    "Russia": "Russian",
    "Poland": "Polish",
    "Greece": "Greek",
    "Sweden": "Swedish",
    "Japan": "Japanese",
    "South Korea": "Korean",
}


def fact(subject, answer, template="People in {} speak", **labels):
    start = template.index("{}")
    return Fact(template.format(subject), f" {answer}", spans={"subject": (start, start + len(subject))}, **labels)


def case(index, answer, relation="r"):
    return Case(index, None, [answer], "", f"s{index}", "", relation, None)


@pytest.mark.parametrize("family", [*FAMILIES, "mistral"])
@torch.no_grad()
def test_effects_match_plain_hooks_with_subjects_of_other_lengths(family, gpt2):
    module = tiny_module(family, vocab_size=50257)
    model = interp.load(module, tokenizer=gpt2.tokenizer)
    cases, _ = read_cases(model, [fact(s, LANGUAGES[s]) for s in ("France", "South Korea", "Italy")], False)
    donors = {cases[0]: cases[1:], cases[1]: cases[2:]}
    ours = route_effects(model, donors, [Route(0), Route(2), Route(0, 2), Route(1, 2)], 0, lambda _: None)
    blocks = model.architecture.blocks

    def run(text, answer, block=0, change=0):
        """The answer's probability and the last residuals, with `change` added after `block`."""
        seen = []

        def add(_, __, out):
            out[:, -1] += change

        hooks = [blocks[block].register_forward_hook(add)]
        hooks.append(blocks[0].register_forward_pre_hook(lambda _, args: seen.append(args[0][0, -1].clone())))
        hooks += [each.register_forward_hook(lambda _, __, out: seen.append(out[0, -1].clone())) for each in blocks]
        logits = module(**gpt2.tokenizer(text, return_tensors="pt")).logits[0, -1]
        for hook in hooks:
            hook.remove()
        return 100 * logits.softmax(0)[answer].item(), torch.stack(seen)

    for row, (own, others) in enumerate(donors.items()):
        expected = []
        for donor in others:
            text, answer = f"People in {donor.subject} speak", own.answer[0]
            (_, clean), (base, corrupt) = run(own.prompt.text, answer), run(text, answer)
            gap = clean - corrupt
            changes = [(0, gap[1]), (2, gap[3]), (1, gap[1] - gap[0]), (1, gap[2] - gap[1])]
            expected.append([run(text, answer, *change)[0] - base for change in changes])
        np.testing.assert_allclose(ours[row], np.mean(expected, 0), rtol=0, atol=2e-3 * np.abs(expected).max())


def test_known_means_that_generate_gives_the_whole_answer(gpt2):
    text = "The Statue of Liberty stands in"
    ids = gpt2.tokenizer(text, return_tensors="pt")
    words = gpt2.tokenizer.decode(gpt2.module.generate(**ids, max_new_tokens=2, do_sample=False)[0, -2:]).split()
    for answer, expected in [(" ".join(words), 1), (f"{words[0]} table", 0)]:
        cases, _ = read_cases(gpt2, [fact("Liberty", answer, "The Statue of {} stands in")], False)
        assert (len(cases[0].answer), len(known(gpt2, cases))) == (2, expected)


def test_facts_donors_and_halves_are_balanced_by_answer():
    cases = [case(i, answer) for i, answer in enumerate([0] * 50 + [1] * 4 + [2] * 4)] + [case(58, 3, "alone")]
    donors = choose_donors(cases, facts=12, donors=4, random=Random(0))
    assert sorted(own.answer[0] for own in donors) == [0] * 4 + [1] * 4 + [2] * 4
    for own, others in donors.items():
        assert sorted(other.answer[0] for other in others) == sorted([*({0, 1, 2} - {own.answer[0]})] * 2)
    first, second = halves(cases[:58], Random(0))
    assert sorted(first + second) == list(range(58))
    assert np.bincount([cases[i].answer[0] for i in first]).tolist() == [25, 2, 2]
    assert np.bincount([c.answer[0] for c in cases], answer_weights(cases)) == pytest.approx([1, 1, 1, 1])


def test_a_module_effect_below_one_point_is_not_divided_by():
    edges, weights = [Route(0, 2), Route(1, 2)], np.ones(1)
    assert largest_ratio(np.array([[0.5, 10]]), np.array([[0.9, 4]]), edges, weights) == (1, 0.4)
    assert largest_ratio(np.array([[0.5, -10]]), np.array([[0.9, 4]]), edges, weights) is None


def test_gpt2_is_measured_where_it_knows_enough_and_counted_where_not(gpt2, tmp_path):
    template = "He moved to {} and learned to speak"
    prompts = [fact(s, a, template, relation="speaks", stratum="rich") for s, a in LANGUAGES.items()]
    prompts = [*(fact(s, "zebra", relation="other", stratum="thin") for s in ("Peru", "Chile")), *prompts]
    prompts += [fact("Mali", "French", relation="other"), prompts[2]]
    with pytest.warns(interp.InterpWarning, match="too thin|repeated"):
        result = interp.trace(gpt2, prompts, "localisation", min_facts=4, donors=2)
    rich, thin = result["strata"]
    assert (thin["facts"], thin["known"], thin["localisation"], result["left_out"]) == (2, 0, None, 1)
    assert any(caution.startswith("thin: too thin") for caution in result.cautions)
    assert rich["known"] == sum(prediction.answer_rank == 1 for prediction in gpt2.predict(prompts[2:12])) >= 6
    assert rich["known_without_subject"] <= 1
    assert (rich["guessed_without_subject"], thin["guessed_without_subject"]) == (
        1,
        2,
    )  # one answer each, and one for all
    assert len(rich["held_out"]) == len(rich["used"]) // 2
    assert rich["localisation"]["low"] > rich["control"]["high"]
    # The last residual is the whole clean output, and no donor gives the answer much probability.
    assert sorted(rich["used"]) == list(range(len(result.prompts)))
    used = [interp.Prompt(result.prompts[i]["text"], result.prompts[i]["answer"]) for i in rich["used"]]
    clean = np.mean([p.answer_prob for p in gpt2.predict(used)])
    assert rich["modules"][-1]["value"] == pytest.approx(100 * clean, abs=3)
    reopened = interp.open(result.save(tmp_path / "out.json"))
    assert isinstance(reopened, LocalisationResult)
    assert reopened.to_html() == result.to_html()
    assert list(reopened.to_frame()["known"]) == [rich["known"], 0]


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        (interp.Prompt("People in Peru speak", " Spanish"), {}, "not a fact"),
        (fact("Peru", "Spanish", relation="P103"), {"relations": ["P10"]}, "Did you mean 'P103'"),
        (fact("Peru", "Spanish"), {"min_facts": 2}, "4 <= min_facts"),
    ],
)
def test_a_mistake_is_named(gpt2, prompt, settings, message):
    with pytest.raises(interp.InterpError, match=message):
        interp.trace(gpt2, prompt, "localisation", **settings)
