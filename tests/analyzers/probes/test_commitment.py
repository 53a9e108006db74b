import numpy as np
import pytest
import torch
from scipy.stats import binom

import interp
from interp.analyzers.probes.commitment.analyzer import _states_answer, undecided
from interp.analyzers.probes.data.examples import Reply
from tests.analyzers.probes.cases import chat, chat_model

CHATS = [chat("ba de", "<think>fo gu ki cat lo</think>ma"), chat("ne", "<think>fo gu ki du lo</think>ma")]


def test_a_fair_coin_scores_seven_eighths_or_one_when_unbiased():
    heads = np.arange(9)
    found = [binom.pmf(heads, 8, 0.5) @ undecided(heads, np.full(9, 8), unbiased) for unbiased in (False, True)]
    assert found == pytest.approx([0.875, 1])


def test_each_cut_keeps_its_share_of_the_reasoning_and_an_outcome_inside_it_is_locked():
    seen = []

    def outcome(reply):
        seen.append(reply.text)
        return reply.text.startswith("<think>fo gu ki cat")

    settings = {"percentages": (0, 40, 80), "samples": 4, "first_samples": 6, "max_new_tokens": 12}
    result = interp.trace(chat_model(), CHATS, "commitment", label=outcome, **settings)
    assert (result["judged"], result["positive"]) == ([[6, 4, 4]] * 2, [[0, 0, 4], [0, 0, 0]])
    assert not any(text.startswith("<think>fo") for text in seen[2:14])
    assert all(text.startswith("<think>fo gu") for text in seen[14:22])  # 40% of nine tokens is three
    assert len(set(seen[14:18])) > 1
    last = result["points"][-1]
    assert (last["undecided"]["value"], last["locked"], last["coin"]) == (0, 1, 0.75)
    # Four of the eight outcomes, dealt four to a prompt: k of them with the hypergeometric 1, 16, 36, 16, 1 in 70.
    assert last["shuffled"] == pytest.approx((16 * 0.75 + 36 + 16 * 0.75) / 70)


def test_the_share_at_the_start_is_the_models_own_probability():
    model = chat_model()
    with torch.no_grad():
        logits = model.module(torch.tensor([model.vocabulary.encode("ba de")])).logits[0, -1]
    chance, token = (logits / 0.5).softmax(-1)[1:].max(-1)
    (word,) = model.vocabulary.tokens([int(token) + 1])
    settings = {"percentages": (0,), "first_samples": 400, "max_new_tokens": 1, "temperature": 0.5}
    result = interp.trace(model, "ba de", "commitment", label=lambda reply: reply.text == word, **settings)
    low, high = binom.interval(0.999, 400, float(chance))
    assert 0 < low <= result["positive"][0][0] <= high < 400


@pytest.mark.parametrize(
    ("text", "finished", "stated"),
    [("So 17.", True, True), ("117", True, False), ("17.5 or 0.17", True, False), ("So 1", False, None)],
)
def test_by_default_the_outcome_is_whether_the_answer_is_stated(text, finished, stated):
    assert _states_answer(Reply("", text, text, finished, {"answer": " 17"})) is stated


def test_it_needs_an_outcome_and_continuations_to_judge():
    for prompt in (interp.Prompt("ba de"), interp.Prompt("ba de", answer=20)):
        with pytest.raises(interp.InterpError, match="needs an outcome"):
            interp.trace(chat_model(), prompt, "commitment")
    with pytest.raises(interp.InterpError, match="left out nearly every continuation"):
        interp.trace(chat_model(), "ba", "commitment", label=lambda reply: None, max_new_tokens=2, percentages=(0,))
