import pytest
import torch

import interp
from tests.models import ROWS, assert_near, tiny_model

LEFT = torch.tensor([[-1] * (7 - len(row)) + row for row in ROWS])
BATCH = {"input_ids": LEFT.clamp(min=0), "attention_mask": (LEFT >= 0).long()}
SITES = ["resid_post.1", "rot_k.1", "pattern.2", "z.0.1"]


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
def test_watching_generate_equals_a_capture_of_what_was_fed(tiny, options):
    with tiny.watch(SITES) as seen:
        output = tiny.module.generate(**BATCH, max_new_tokens=4, **options)
    fed = [row + new[7:-1].tolist() for row, new in zip(ROWS, output, strict=True)]
    expected = tiny.capture(fed, SITES)
    assert seen.token_ids == fed
    assert torch.equal(seen.mask, expected.mask)
    assert seen.generated.sum(1).tolist() == [3, 3, 3]
    for site in SITES:
        assert_near(seen[site], expected[site])


def test_padding_fed_after_a_row_has_ended_is_not_recorded(tiny):
    stop = int(tiny.module.generate(**BATCH, max_new_tokens=1)[1, -1])
    with tiny.watch("resid_post.0") as seen:
        tiny.module.generate(**BATCH, max_new_tokens=5, eos_token_id=stop, pad_token_id=0)
    assert seen.token_ids[1] == [*ROWS[1], stop]


def test_separate_calls_add_rows_and_a_cache_continues_its_own(tiny):
    with tiny.watch("resid_post.1") as seen, tiny.edit(interp.Ablate("mlp_out.0", tokens="generated")):
        first = tiny.module(torch.tensor([ROWS[0][:4]]))
        tiny.module(torch.tensor([ROWS[1]]))
        tiny.module(torch.tensor([ROWS[0][4:]]), past_key_values=first.past_key_values)
    assert seen.token_ids == ROWS[:2]
    with tiny.edit(interp.Ablate("mlp_out.0", at=[4, 5, 6])):
        assert_near(seen["resid_post.1"][:1], tiny.capture(ROWS[0], "resid_post.1")["resid_post.1"])


def test_logits_that_were_never_computed_are_nan(tiny):
    with tiny.watch("logits") as seen:
        tiny.module.generate(torch.tensor(ROWS[1:2]), max_new_tokens=2)
    assert seen["logits"][0, :2].isnan().all()
    assert_near(seen["logits"][:, 2:], tiny.capture(seen.token_ids, "logits", at=[2, 3])["logits"])


def test_left_padding_that_shifts_learned_positions_is_refused():
    model = tiny_model("gpt2")
    with model.watch("resid_post.0"), pytest.raises(interp.InterpError, match="position_ids"):
        model.module(**BATCH)


def test_an_empty_watch_says_why(tiny):
    with tiny.watch(["resid_post.0", "pattern.0"]) as seen:
        tiny.capture(ROWS, "logits")
    with pytest.raises(interp.InterpError, match="your own calls"):
        seen["resid_post.0"]


def test_only_what_keeps_state_refuses_beam_search(tiny):
    class Remembering(interp.Ablate):
        keeps_state = True

    ids = torch.tensor(ROWS[:1])
    for block in (tiny.watch("z.0"), tiny.edit(Remembering("z.0"))):
        with block, pytest.raises(interp.InterpError, match="beam search"):
            tiny.module.generate(ids, num_beams=2, max_new_tokens=2)
    with tiny.architecture.blocks[0].mlp.register_forward_hook(lambda _, args, output: output * 0):
        expected = tiny.module.generate(ids, num_beams=2, max_new_tokens=5)
    with tiny.edit(interp.Ablate("mlp_out.0")):
        assert torch.equal(tiny.module.generate(ids, num_beams=2, max_new_tokens=5), expected)
