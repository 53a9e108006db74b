from collections import Counter

import pytest
import torch

import interp
from tests.models import IOI, ROWS, SHORT, assert_near, random_vector, tiny_model


def test_greedy_batches_equal_transformers_one_by_one(real):
    out = real.generate([SHORT, IOI], max_new_tokens=8)
    for row, ids in enumerate(out.prompt_ids):
        expected = real.module.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0, len(ids) :]
        assert out.token_ids[row] == expected.tolist()
        assert out.text[row] == real.tokenizer.decode(expected, skip_special_tokens=True)


def test_steered_activations_equal_a_teacher_forced_rerun(gpt2):
    sites = ["resid_post.5", "pattern.5"]
    with gpt2.edit(interp.Add("resid_post.3", random_vector(768), 2.0)):
        out = gpt2.generate([SHORT, IOI], max_new_tokens=8, capture=sites)
        for row, (prompt, new) in enumerate(zip(out.prompt_ids, out.token_ids, strict=True)):
            forced = gpt2.capture(prompt + new, sites, at=range(-8, 0))
            assert_near(out.activations["resid_post.5"][row], forced["resid_post.5"][0])
            assert_near(out.activations["pattern.5"][row, ..., : len(prompt) + 8], forced["pattern.5"][0])
    assert out.activations["pattern.5"].shape == (2, 12, 8, 22)
    assert out.token_ids != gpt2.generate([SHORT, IOI], max_new_tokens=8).token_ids


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_every_site_can_be_edited_and_captured_while_generating(tiny, attention, use_cache):
    tiny.module.set_attn_implementation(attention)
    for edited in [site for site in tiny.sites if site.endswith((".1", "embed"))]:
        with tiny.edit(interp.Ablate(edited, at=[1, 4])):
            out = tiny.generate(ROWS, max_new_tokens=3, capture=tiny.sites, use_cache=use_cache)
            forced = tiny.capture(
                [a + b for a, b in zip(ROWS, out.token_ids, strict=True)], tiny.sites, at=[-3, -2, -1]
            )
        for site in tiny.sites:
            assert_near(out.activations[site].clamp(min=-99), forced[site].clamp(min=-99))


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("caller", ["interp", "user"])
@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({}, lambda length: range(length + 7)),
        ({"tokens": "prompt"}, lambda length: range(length)),
        ({"tokens": "generated"}, lambda length: range(length, length + 7)),
        ({"at": 7}, lambda length: [7]),
        ({"at": -1}, lambda length: [length - 1]),
    ],
)
def test_an_edit_touches_exactly_the_tokens_it_names(tiny, where, expected, use_cache, caller):
    marked = [set() for _ in ROWS]

    class Spy(interp.Edit):
        def change(self, value, site, feed, chosen):
            for row, column in (value[..., 0] == 123).nonzero().tolist():
                marked[feed.rows[row]].add(int(feed.positions[row, column]))
            return value

    with tiny.edit(interp.Replace("mlp_out.0", 123.0, **where), Spy("mlp_out.0")):
        if caller == "interp":
            tiny.generate(ROWS, max_new_tokens=8, use_cache=use_cache)
        else:
            ids = torch.tensor([[-1] * (7 - len(row)) + row for row in ROWS])
            tiny.module.generate(
                ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=8, use_cache=use_cache
            )
    assert marked == [set(expected(len(row))) for row in ROWS]


def test_rows_stop_on_their_own(tiny):
    free = tiny.generate(ROWS, max_new_tokens=6, capture="resid_post.1", temperature=5.0, seed=0)
    stop = free.token_ids[1][1]
    out = tiny.generate(ROWS, max_new_tokens=6, capture="resid_post.1", temperature=5.0, seed=0, stop_ids=stop)
    assert out.token_ids == [ids[: ids.index(stop) + 1] if stop in ids else ids for ids in free.token_ids]
    assert out.stopped == [stop in ids for ids in free.token_ids]
    mask = out.activations.mask
    assert mask.sum(1).tolist() == [len(ids) for ids in out.token_ids]
    assert_near(out.activations["resid_post.1"], free.activations["resid_post.1"][:, : mask.shape[1]] * mask[..., None])


@pytest.mark.parametrize(("family", "use_cache"), [("gpt2", True), ("gemma2", True), ("llama", False)])
def test_rows_that_have_ended_leave_the_batch_and_the_others_go_on_unchanged(family, use_cache):
    model, sizes = tiny_model(family), []
    options = {"max_new_tokens": 9, "capture": ["z.2", "pattern.1"], "temperature": 5.0, "seed": 0}
    with model.edit(interp.Add("resid_post.0", random_vector(3, 32))):
        free = model.generate(ROWS, **options)
        stops = [free.token_ids[0][1], free.token_ids[1][4]]
        with model.architecture.blocks[0].register_forward_pre_hook(lambda _, args: sizes.append(len(args[0]))):
            out = model.generate(ROWS, stop_ids=stops, use_cache=use_cache, **options)
    assert sizes[0] == 3 > sizes[-1]
    for row, ids in enumerate(free.token_ids):
        count = min([ids.index(stop) + 1 for stop in stops if stop in ids], default=9)
        assert out.token_ids[row] == ids[:count]
        assert_near(out.activations["z.2"][row, :count], free.activations["z.2"][row, :count])
        keys = len(ROWS[row]) + count
        assert_near(*(one.activations["pattern.1"][row, :, :count, :keys] for one in (out, free)))


def test_a_seeded_sample_does_not_depend_on_its_batch(tiny):
    state = torch.get_rng_state()
    batch = tiny.generate([*ROWS, ROWS[0]], temperature=2.0, seed=3).token_ids
    assert torch.equal(torch.get_rng_state(), state)
    assert batch[:3] == [tiny.generate(row, temperature=2.0, seed=3).token_ids[0] for row in ROWS]
    assert batch[3] != batch[0]
    assert batch[:3] != tiny.generate(ROWS, temperature=2.0, seed=4).token_ids
    unseeded = tiny.generate(ROWS, temperature=2.0)
    assert unseeded.token_ids == tiny.generate(ROWS, temperature=2.0, seed=unseeded.seed).token_ids


def test_samples_follow_the_tempered_and_truncated_distribution():
    model = tiny_model("gpt2")
    top = (model.module(torch.tensor(ROWS[1:2])).logits[0, -1].detach() / 0.7).topk(3)
    out = model.generate([ROWS[1]] * 3000, max_new_tokens=1, temperature=0.7, top_k=3, seed=0)
    counts = Counter(ids[0] for ids in out.token_ids)
    assert set(counts) == set(top.indices.tolist())
    assert [counts[token] / 3000 for token in top.indices.tolist()] == pytest.approx(
        top.values.softmax(0).tolist(), abs=0.03
    )


def test_chat_messages_generate_a_turn(smollm2):
    out = smollm2.generate([{"role": "user", "content": "What is the capital of France?"}], max_new_tokens=12)
    assert out.stopped == [True]
    assert "Paris" in out.text[0]
    assert "<|im_end|>" not in out.text[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 60}, "context holds 64"),
        ({"max_new_tokens": 0}, "positive whole number"),
        ({"top_p": 0.9}, "give a `temperature`"),
        ({"temperature": -1}, "positive"),
        ({"temperature": "0.7"}, "positive"),
        ({"stop_ids": "."}, "given as ids"),
    ],
)
def test_impossible_settings_are_refused(tiny, options, message):
    with pytest.raises(interp.InterpError, match=message):
        tiny.generate(ROWS, **options)
