"""Positions in the user's own loops and `generate` calls, with every kind of cache."""

import copy
from dataclasses import dataclass

import pytest
import torch

import interp
from tests.models import LONG_ROW, ROWS, assert_near, random_vector, tiny_model, tiny_module

IDS = torch.tensor(ROWS[:1])
LEFT = torch.tensor([[-1] * (7 - len(row)) + row for row in ROWS])
BATCH = {"input_ids": LEFT.clamp(min=0), "attention_mask": (LEFT >= 0).long()}
VECTOR = 6 * random_vector(32)
STEER = interp.Add("resid_post.1", VECTOR, tokens="generated")
LONGROPE = {
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1.0] * 2,
        "long_factor": [5.0, 9.0],
        "rope_theta": 10,
    },
    "original_max_position_embeddings": 9,
    "sliding_window": None,
}
RECURRENT = {
    "mamba": {"state_size": 4},
    "rwkv": {"attention_hidden_size": 32, "context_length": 64},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3},
}


def decode(module, ids, steps, choose=lambda logits: logits.argmax(-1)):
    with torch.no_grad():
        for _ in range(steps):
            ids = torch.cat([ids, choose(module(ids).logits[:, -1])[:, None]], dim=1)
    return ids


def steered_by_a_hook(model, row, steps, start=None):
    """Greedy decoding without a cache, with the vector added from position `start` on."""

    def add(_, args, output):
        stream = output[0] if isinstance(output, tuple) else output
        stream[:, len(row) if start is None else start :] += VECTOR

    with model.architecture.blocks[1].register_forward_hook(add):
        return decode(model.module, torch.tensor([row]), steps)[0].tolist()


@dataclass(frozen=True, eq=False, repr=False)
class FromTheLastPromptToken(interp.Edit):
    def change(self, value, site, feed, chosen):
        return value + VECTOR * (feed.positions >= feed.prompt_lengths[:, None] - 1)[..., None]


@pytest.mark.parametrize(("edit", "start"), [(STEER, 7), (FromTheLastPromptToken("resid_post.1"), 6)])
def test_a_loop_without_a_cache_is_steered_once_it_states_its_prompt(tiny, edit, start):
    expected = steered_by_a_hook(tiny, ROWS[0], 6, start)
    assert expected != decode(tiny.module, IDS, 6)[0].tolist()
    with tiny.edit(edit, prompt=IDS):
        assert decode(tiny.module, IDS, 6)[0].tolist() == expected
        ids = IDS
        for _ in range(6):
            ids = tiny.module.generate(ids, max_new_tokens=1)
        assert ids[0].tolist() == expected
        with pytest.raises(interp.InterpError, match="starts with none of the prompts"):
            tiny.module(torch.tensor(ROWS[1:2]))


def _by_embeddings(module):
    embed = module.get_input_embeddings()
    module(inputs_embeds=embed(IDS[:, :-1])), module(inputs_embeds=embed(IDS))


LOOPS = {
    "greedy": lambda module: decode(module, IDS, 2),
    "sampled": lambda module: decode(module, IDS, 3, lambda logits: logits.argmin(-1)),
    "by generate": lambda module: module.generate(module.generate(IDS, max_new_tokens=2), max_new_tokens=2),
    "scoring its reply": lambda module: module(module.generate(IDS, max_new_tokens=3)),
    "in lockstep": lambda module: [module(ids) for ids in [decode(module, torch.tensor([row]), 1) for row in ROWS]],
    "by embeddings": _by_embeddings,
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("edit", [STEER, interp.Ablate("z.0", at=-1), FromTheLastPromptToken("resid_post.1")])
def test_a_loop_that_does_not_state_its_prompt_is_refused(edit, loop):
    model = tiny_model("llama")
    with model.edit(edit), pytest.raises(interp.InterpError, match="prompt=prompt"):
        LOOPS[loop](model.module)


def test_a_block_for_each_step_of_a_loop_is_refused_only_for_generated_tokens(tiny):
    def loop(edit):
        ids = IDS
        for _ in range(3):
            with tiny.edit(edit):
                ids = decode(tiny.module, ids, 1)

    loop(interp.Add("resid_post.1", VECTOR, at=-1))
    with pytest.raises(interp.InterpError, match="prompt=prompt"):
        loop(STEER)


def test_a_stated_prompt_holds_in_our_own_calls_too(tiny):
    whole = steered_by_a_hook(tiny, ROWS[0], 6)
    with tiny.edit(STEER, prompt=IDS):
        assert tiny.predict([whole[:10], ROWS[1]])[0].top_ids[0] == whole[10]
        assert tiny.generate(whole[:9], max_new_tokens=4).token_ids == [whole[9:]]
        assert_near(tiny.capture(whole, "logits")["logits"], tiny.module(torch.tensor([whole])).logits.detach())


def test_a_position_that_was_cached_before_the_block_is_refused_unless_the_prompt_is_stated(tiny):
    last = interp.Add("resid_post.1", VECTOR, at=-1)

    def rest(**stated):
        cache = tiny.module(IDS[:, :3]).past_key_values
        with tiny.edit(last, **stated):
            return tiny.module(IDS[:, 3:], past_key_values=cache).logits[:, -1].detach()

    with tiny.edit(last):
        expected = tiny.capture(IDS, "logits", at=-1)["logits"]
    assert_near(rest(prompt=IDS), expected)
    with pytest.raises(interp.InterpError, match="in the cache already"):
        rest()


def test_the_last_position_of_rows_padded_without_a_mask_is_refused():
    model, ids = tiny_model("llama", pad_token_id=0), torch.tensor([row + [0] * (7 - len(row)) for row in ROWS])
    with model.edit(interp.Ablate("z.0", at=-1)):
        model.module(ids, attention_mask=ids > 0)
        with pytest.raises(interp.InterpError, match="look padded on the right"):
            model.module(ids)


def test_calls_are_not_refused_where_the_prompt_is_plain_or_does_not_matter(tiny):
    with tiny.edit(interp.Add("resid_post.1", VECTOR)):
        ours = decode(tiny.module, IDS, 4)[0].tolist()
    assert ours == steered_by_a_hook(tiny, ROWS[0], 4, start=0)
    with tiny.edit(interp.Add("resid_post.1", VECTOR, at=-1)):
        unlikely = tiny.module(IDS).logits[:, -1:].argmin(-1)
        longer = torch.cat([IDS, unlikely], dim=1)
        assert_near(tiny.module(longer).logits.detach(), tiny.capture(longer, "logits")["logits"])


def test_a_prompt_that_differs_from_a_generated_text_in_its_last_token_is_its_own(tiny):
    with tiny.edit(STEER):
        other = tiny.module.generate(IDS, max_new_tokens=1)
        other[0, -1] = (other[0, -1] + 1) % 97
        ours = tiny.module.generate(other, max_new_tokens=4)[0].tolist()
    assert ours == steered_by_a_hook(tiny, other[0].tolist(), 4)


def test_a_callback_of_generate_may_suspend_the_edits(tiny):
    def look(ids, scores):
        with tiny.unedited():
            tiny.predict(ids)
        return scores

    with tiny.edit(STEER):
        first = tiny.module.generate(IDS, max_new_tokens=4, use_cache=False, logits_processor=[look])
        second = tiny.module.generate(torch.tensor(ROWS[1:2]), max_new_tokens=4, use_cache=False)
    assert [first[0].tolist(), second[0].tolist()] == [steered_by_a_hook(tiny, row, 4) for row in ROWS[:2]]


def test_a_watch_that_knows_the_prompt_makes_one_row_of_a_loop(tiny):
    with tiny.watch("resid_post.1", prompt=ROWS[0]) as seen:
        fed = decode(tiny.module, IDS, 4)[:, :-1]
    assert (seen.token_ids, seen.generated.sum().item()) == (fed.tolist(), 3)
    assert_near(seen["resid_post.1"], tiny.capture(fed, "resid_post.1")["resid_post.1"])


def test_generation_across_longropes_switch_gives_transformers_tokens():
    model = tiny_model("phi3", **LONGROPE)
    expected = model.module.generate(IDS, max_new_tokens=12)[0].tolist()
    out = model.generate(ROWS, max_new_tokens=12, capture="resid_post.1")
    assert out.token_ids[0] == expected[7:]
    with model.watch("resid_post.1") as seen, model.edit(STEER):
        steered = model.module.generate(IDS, max_new_tokens=12)[0].tolist()
    assert steered == steered_by_a_hook(model, ROWS[0], 12)
    assert (seen.token_ids, seen.generated.sum().item()) == ([steered[:-1]], 11)
    with model.watch("resid_post.1") as seen:
        model.module.generate(IDS, max_new_tokens=12)
    assert_near(out.activations["resid_post.1"][0, :11], seen["resid_post.1"][0, 7:])


@pytest.mark.parametrize("family", RECURRENT)
def test_recurrent_caches_are_counted(family):
    model = tiny_model(family, **RECURRENT[family])
    with model.edit(STEER), model.watch("resid_post.1") as seen:
        ours = model.module.generate(IDS, max_new_tokens=6)[0].tolist()
    assert ours == steered_by_a_hook(model, ROWS[0], 6) != decode(model.module, IDS, 6)[0].tolist()
    assert (seen.token_ids, seen.generated.sum().item()) == ([ours[:-1]], 5)


def test_a_recurrent_cache_of_unknown_length_is_refused_where_positions_matter():
    model = tiny_model("mamba", **RECURRENT["mamba"])
    with torch.no_grad():
        cache = model.module(IDS, use_cache=True).cache_params
        with model.edit(interp.Add("resid_post.1", VECTOR)):
            model.module(IDS[:, :1], cache_params=copy.deepcopy(cache))
        with model.edit(STEER), pytest.raises(interp.InterpError, match="counts no tokens"):
            model.module(IDS[:, :1], cache_params=cache)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize(
    "options",
    [{"cache_implementation": "static"}, {"prefill_chunk_size": 3}, {"use_cache": False}, {"use_cache": True}],
    ids=str,
)
def test_a_padded_batch_is_steered_alike_under_every_cache(family, options):
    model = tiny_model(family)
    with model.edit(STEER, interp.Add("resid_post.1", VECTOR, at=-1)):
        ours = model.module.generate(**BATCH, max_new_tokens=6, **options)[:, 7:].tolist()
    assert ours == [steered_by_a_hook(model, row, 6, len(row) - 1)[len(row) :] for row in ROWS]


@pytest.mark.parametrize("only_the_new_tokens", [False, True])
def test_a_second_turn_on_the_first_ones_cache_is_a_prompt(only_the_new_tokens):
    model, last = tiny_model("llama"), interp.Add("resid_post.1", VECTOR, at=-1)
    with model.edit(STEER, last):
        with model.unedited():
            cache = model.module(torch.tensor([LONG_ROW[:2]])).past_key_values
        ids = torch.tensor([LONG_ROW[2 * only_the_new_tokens :]])
        ours = model.module.generate(ids, attention_mask=torch.ones(1, 13), past_key_values=cache, max_new_tokens=5)
    assert ours[0, -5:].tolist() == steered_by_a_hook(model, LONG_ROW, 5, 12)[13:]
    with model.watch("resid_post.1") as seen:
        first = model.module.generate(IDS, max_new_tokens=3, return_dict_in_generate=True)
        both = torch.cat([first.sequences, IDS], dim=1)
        model.module.generate(both, past_key_values=first.past_key_values, max_new_tokens=4)
    assert seen.generated.sum(1).tolist() == [2, 3]


def test_guidance_runs_a_prompt_of_its_own():
    model = tiny_model("llama")
    with model.watch("resid_post.1") as seen:
        model.module.generate(IDS, max_new_tokens=4, guidance_scale=2.0, negative_prompt_ids=torch.tensor([ROWS[1]]))
    assert [ids[:3] for ids in seen.token_ids] == [ROWS[0][:3], ROWS[1]]
    assert seen.generated.sum(1).tolist() == [3, 3]


@pytest.mark.parametrize("drafts", ["prompt_lookup_num_tokens", "assistant_model"])
def test_draft_tokens_are_steered_as_generated_ones(drafts):
    model, row = tiny_model("llama"), ROWS[1] * 3
    option = {drafts: tiny_module("llama", seed=1) if drafts == "assistant_model" else 3}
    with model.edit(STEER):
        ours = model.module.generate(torch.tensor([row]), max_new_tokens=8, **option)
    assert ours[0].tolist() == steered_by_a_hook(model, row, 8)


def test_packed_sequences_are_refused_where_positions_matter():
    model, packed = tiny_model("llama"), {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]]), "use_cache": False}
    with model.edit(interp.Ablate("z.0")):
        model.module(IDS, **packed)
    for block in (model.edit(interp.Ablate("z.0", at=-1)), model.watch("z.0")):
        with block, pytest.raises(interp.InterpError, match="packed sequences"):
            model.module(IDS, **packed)
