"""Prompts that repeat or begin one another share a pass, and generate what each would alone."""

import pytest
import torch

import interp
from interp.engine.generation.caches import longest_versions
from tests.models import FAMILIES, LONG_ROW, MORE_FAMILIES, ROWS, random_vector, tiny_model

PROMPTS = [LONG_ROW[:4], LONG_ROW, ROWS[1], LONG_ROW[:9], ROWS[1], LONG_ROW[:1], ROWS[1][:2], LONG_ROW[:9]]


def greedy(module, ids, count):
    with torch.no_grad():
        for _ in range(count):
            ids = [*ids, int(module(torch.tensor([ids])).logits[0, -1].argmax())]
    return ids[-count:]


def test_each_prompt_is_found_in_a_longest_one():
    assert [PROMPTS[parent] for parent in longest_versions(PROMPTS)] == [
        ROWS[1] if prompt[0] == ROWS[1][0] else LONG_ROW for prompt in PROMPTS
    ]
    assert longest_versions(ROWS) is None


@pytest.mark.parametrize("family", [*FAMILIES, *MORE_FAMILIES])
def test_the_tokens_are_those_of_whole_passes(family):
    model, limits = tiny_model(family), [3, 1, 4, 2, 4, 3, 5, 2]
    out = model.generate(PROMPTS, max_new_tokens=limits, stop_ids=[], batch_size=8)
    assert out.token_ids == [greedy(model.module, *case) for case in zip(PROMPTS, limits, strict=True)]


def test_a_prefix_is_fed_once_and_a_finished_row_leaves(monkeypatch):
    model, fed = tiny_model("llama"), []
    run = type(model.hook_set).run

    def counted(self, feed, *arguments, **options):
        fed.append(tuple(feed.positions.shape))
        return run(self, feed, *arguments, **options)

    monkeypatch.setattr(type(model.hook_set), "run", counted)
    model.generate([LONG_ROW, LONG_ROW[:5]] * 2, max_new_tokens=[1, 3, 3, 1], stop_ids=[])
    assert fed == [(1, len(LONG_ROW) - 1), (4, 1), (2, 1), (2, 1)]


def test_an_edit_or_a_hook_still_sees_each_whole_prompt():
    model, vector = tiny_model("gpt2"), 9 * random_vector(32)

    def at_the_end(_, __, output):
        output[:, -1] += vector

    for block in (
        lambda: model.edit(interp.Add("resid_post.0", vector, at=1)),
        lambda: model.module.transformer.h[0].register_forward_hook(at_the_end),
    ):
        with block():
            assert model.generate([LONG_ROW] * 4).token_ids == model.generate(LONG_ROW).token_ids * 4


def test_limits_are_one_for_each_prompt():
    with pytest.raises(interp.InterpError, match="one for each prompt"):
        tiny_model("gpt2").generate(ROWS, max_new_tokens=[2, 2])
