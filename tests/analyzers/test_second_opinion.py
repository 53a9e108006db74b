from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np
import pytest
import torch

import interp
from interp.analyzers.conformance import sample_model, sample_prompts
from interp.analyzers.second_opinion.opinions import Opinion, overlap, pooled

pytestmark = pytest.mark.filterwarnings("ignore::interp.errors.InterpWarning")
model = cache(sample_model)


@cache
def opinion():
    return interp.trace(model(), sample_prompts(), "second-opinion", size=4, controls=3, steps=2)


def part(name):
    return [sample_prompts()[index] for index in opinion()[name]]


def gap_with_corrupt_heads(prompt, heads):
    """Plain hooks on the raw module."""
    module, (tokens,) = model().module, model().tokenize([prompt])
    projections, kept = [block.attn.c_proj for block in module.transformer.h], {}

    def run(ids, hook):
        handles = [one.register_forward_pre_hook(lambda _, z, i=i: hook(i, z[0])) for i, one in enumerate(projections)]
        with torch.no_grad():
            logits = module(torch.tensor([ids])).logits[0, -1]
        for handle in handles:
            handle.remove()
        return logits

    def patch(layer, z):
        mask = torch.tensor([f"{layer}.{head}" in heads for head in range(4)]).repeat_interleave(8)
        return torch.where(mask, kept[layer], z)

    run(model().tokenizer(prompt.corrupt).input_ids, kept.__setitem__)
    logits = run(tokens.ids, patch)
    answer, contrast = (model().tokenizer(text).input_ids[0] for text in (prompt.answer, prompt.contrast))
    return float(logits[answer] - logits[contrast])


def mean_gap(prompts, heads):
    return np.mean([gap_with_corrupt_heads(prompt, heads) for prompt in prompts])


def test_faithfulness_is_that_of_plain_hooks_on_prompts_that_no_method_saw():
    assert sorted(opinion()["ranked_on"] + opinion()["tested_on"]) == [0, 1, 2, 3]
    assert [one["text"] for one in opinion().result("acc").prompts] == [one.text for one in part("ranked_on")]
    every, tested = {f"{layer}.{head}" for layer in range(3) for head in range(4)}, part("tested_on")
    full, empty = mean_gap(tested, set()), mean_gap(tested, every)
    assert len(opinion()["faithfulness"]) >= 4
    for method, found in opinion()["faithfulness"].items():
        kept = mean_gap(tested, every - set(opinion()["heads"][method]))
        assert found["value"] == pytest.approx((kept - empty) / (full - empty), abs=1e-3)


def test_all_sets_of_one_size_get_the_full_number_of_random_ones():
    heads = opinion()["heads"]["eap"]
    alone = interp.trace(model(), part("tested_on"), "faithfulness", circuit=heads, controls=3)
    assert opinion()["faithfulness"]["eap"]["control"] == pytest.approx(alone["control"]["faithfulness"])


def test_in_the_last_layer_path_patching_is_the_loss_under_plain_hooks():
    prompts = part("ranked_on")
    lost = [mean_gap(prompts, set()) - mean_gap(prompts, {f"2.{head}"}) for head in range(4)]
    assert opinion()["scores"]["path-patching"][2] == pytest.approx(lost, abs=1e-4)


def test_a_head_s_edges_add_up_to_the_gradient_estimate_of_its_whole_effect():
    prompt = sample_prompts()[0]
    found = interp.trace(model(), prompt, "second-opinion", steps=1, controls=2)
    acts, other = model().capture(prompt, ["z.*", "logits"], grad=True), model().capture(prompt.corrupt, "z.*")
    answer, contrast = (model().tokenizer(text).input_ids[0] for text in (prompt.answer, prompt.contrast))
    sites = [f"z.{layer}" for layer in range(3)]
    gap = acts["logits"][0, -1, answer] - acts["logits"][0, -1, contrast]
    gradients = torch.autograd.grad(gap, [acts[site] for site in sites])
    lost = [((acts[site] - other[site]) * g).sum((0, 1, 3)).tolist() for site, g in zip(sites, gradients, strict=True)]
    assert np.array(found["scores"]["eap"]) == pytest.approx(np.array(lost), abs=1e-3)
    assert any("flatters" in caution for caution in found.cautions)


def test_ranks_go_by_size_then_by_tie_break_and_skip_zeros():
    first = Opinion(np.array([[0.5, -2.0], [0.5, 0.0]]), np.array([[1.0, 0.0], [3.0, 9.0]]))
    assert first.heads(4) == ["0.1", "1.0", "0.0"]
    assert first.heads(1) == ["0.1"]
    second = Opinion(np.array([[0.0, 0.0], [2.0, 1.0]]))
    assert pooled([first, second]).heads(4) == ["1.0", "0.1", "1.1", "0.0"]


def test_the_chance_of_an_overlap_is_that_of_all_possible_sets():
    shared = [len({*other} & {*"abc"}) for other in combinations("abcdefg", 4)]
    found = overlap({"one": "abc", "other": "bcde"}, 7)
    assert (found.shared, found.chance, found.p) == pytest.approx((2, np.mean(shared), np.mean(np.array(shared) >= 2)))


def test_a_repeated_prompt_is_never_on_both_sides():
    prompts = [*sample_prompts(), *sample_prompts(), replace(sample_prompts()[0], corrupt=[1])]
    found = interp.trace(model(), prompts, "second-opinion", steps=1, controls=2, drop_bad=True)
    assert not {index % 4 for index in found["ranked_on"]} & {index % 4 for index in found["tested_on"]}
    assert [row["index"] for row in found["dropped"]] == [8]


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"corrupt": None}, {}, "has no `corrupt`"),
        ({}, {"size": 12}, "only 12 heads"),
        ({}, {"held_out": 1}, "held_out"),
    ],
)
def test_what_cannot_be_compared_is_explained(change, settings, message):
    with pytest.raises(interp.InterpError, match=message):
        interp.trace(model(), replace(sample_prompts()[0], **change), "second-opinion", **settings)


@pytest.mark.real
def test_on_gpt2_all_four_name_the_name_movers_and_the_direct_methods_miss_the_induction_head(gpt2):
    """Wang et al. 2022: 9.9 and 9.6 write the answer, and 5.5 acts only through other heads."""
    found = interp.trace(gpt2, interp.task(gpt2, "ioi", n=4), "second-opinion", controls=2, steps=2, held_out=0.25)
    naming = {head: {method for method, own in found["heads"].items() if head in own} for head in ("9.9", "5.5")}
    assert naming["9.9"] == {"acc", "attribution", "path-patching", "eap", "pooled"}
    assert "eap" in naming["5.5"]
    assert not naming["5.5"] & {"attribution", "path-patching"}
