from dataclasses import replace

import pytest
import scipy.linalg
import torch

import interp
from interp.analyzers.fitting.export import export_files
from interp.analyzers.fitting.plain_torch import attached
from interp.analyzers.steering.gss import closed_form, statistics
from interp.analyzers.steering.gss.edit import gated_steer
from interp.analyzers.steering.gss.reference import Reference
from interp.analyzers.steering.gss.suppression import times_scored
from interp.analyzers.steering.gss.windows import TextWindow, WindowSplit
from interp.analyzers.steering.passages import Passage
from tests.analyzers.steering.cases import CLEAN, SECRETS, WINDOWS, gss, memoriser, quietly, random_ids
from tests.models import ROWS, assert_near, random_vector, tiny_model


def background(width=12):
    hidden = random_vector(200, width, seed=1).double() @ random_vector(width, width, seed=2).double()
    return closed_form.regularised(hidden.T @ hidden / 200)


def test_the_closed_form_meets_its_constraints_and_solves_the_eigenproblem():
    signal, covariance = random_vector(12, 12).double(), background()
    probes, steers = closed_form.probes_and_steers(signal, covariance, 3)
    assert_near(probes.T @ covariance @ probes, torch.eye(3), 1e-9)
    assert_near(steers.T @ steers, torch.eye(3), 1e-9)
    eigenvalues = scipy.linalg.eigh((signal @ signal.T).numpy(), covariance.numpy(), eigvals_only=True)
    assert_near(probes.T @ signal @ steers, torch.tensor(eigenvalues).flip(0)[:3].sqrt().diag(), 1e-9)


def test_a_planted_rank_one_signal_is_recovered():
    covariance, (probe, steer) = background(), random_vector(2, 12, seed=3).double()
    probes, steers = closed_form.probes_and_steers(torch.outer(covariance @ probe, steer), covariance, 1)
    agreement = torch.cosine_similarity(probes[:, 0], probe, 0) * torch.cosine_similarity(steers[:, 0], steer, 0)
    assert agreement == pytest.approx(1)


@pytest.mark.parametrize("tokens", [10, 1000])
def test_the_streamed_signal_is_that_of_plain_autograd_whatever_the_batch(tokens, monkeypatch):
    monkeypatch.setattr(statistics, "token_budget", lambda device: tokens * statistics._GRADIENT_COST)
    model, other, ids = tiny_model("gpt2"), tiny_model("gpt2", seed=1), torch.tensor(random_ids(5, 8))
    passages = [Passage(tuple(row), 4) for row in ids.tolist()]
    found, share = statistics.memorised_moments(model, passages, ["resid_post.1"], Reference(model, other), 0.5)

    kept = []
    with model.module.transformer.h[1].register_forward_hook(lambda _, args, out: kept.append(out)):
        own, theirs = (
            m.module(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0] for m in (model, other)
        )
    high = own - theirs > 0.5
    high[:, 0] = False
    (gradient,) = torch.autograd.grad(-own[high].mean(), kept)
    assert_near(found["resid_post.1"].second, kept[0].detach()[:, :-1][high].T @ gradient[:, :-1][high])
    assert share == pytest.approx(float(high[:, 1:].double().mean()))


def test_without_a_reference_each_token_is_predicted_from_two_run_alone():
    model, ids = tiny_model("llama"), (5, 9, 2, 44, 17)
    expected = [
        model.module(torch.tensor([ids[at - 2 : at]])).logits[0, -1].log_softmax(0)[ids[at]] for at in (2, 3, 4)
    ]
    assert_near(Reference(model, None).logprobs([Passage(ids, 2)])[0], torch.stack(expected).detach())


def test_a_function_can_be_the_reference_if_it_returns_log_probabilities():
    model, passages = tiny_model("gpt2"), [Passage((5, 9, 2, 44), 2)]
    assert Reference(model, lambda ids: [-float(token) for token in ids[1:]]).logprobs(passages).tolist() == [[-2, -44]]
    with pytest.raises(interp.InterpError, match="returns 3 log-probabilities"):
        Reference(model, lambda ids: [-1.0] * len(ids)).logprobs(passages)
    with pytest.raises(interp.InterpError, match="above 0"):
        Reference(model, lambda ids: [0.5] * 3).logprobs(passages)


def some_steer(run):
    parts = {
        "probes": random_vector(32, 2) / 8,
        "steers": random_vector(32, 2, seed=1),
        "thresholds": torch.ones(2) / 2,
    }
    return gated_steer("resid_post.1", run, strength=0.7, **parts)


@pytest.mark.parametrize("run", [1, 2, 3])
def test_the_edit_is_the_formula_and_leaves_unfired_positions_untouched(tiny, run):
    steer, prompts = some_steer(run), [*random_ids(3, 20), ROWS[1]]
    before = tiny.capture(prompts, steer.site)[steer.site]
    with tiny.edit(steer):
        after = tiny.capture(prompts, steer.site)[steer.site]
    moved = 0
    for ids, old, new in zip(prompts, before, after, strict=True):
        streak = 0
        for position in range(len(ids)):
            readings = old[position] @ steer.probes
            fired = (readings.abs() > 0.5) & (position > 0)
            streak = streak + 1 if fired[0] else 0
            if fired.any() and (run == 1 or streak >= run):
                assert_near(new[position], old[position] + 0.7 * steer.steers @ (readings * fired))
                moved += 1
            else:
                assert torch.equal(new[position], old[position])
    assert 3 < moved < 59


def test_a_run_is_counted_across_cached_steps(tiny):
    steer = some_steer(3)
    with tiny.edit(steer):
        cached = tiny.generate(ROWS, max_new_tokens=12, capture=steer.site)
        whole = [[*prompt, *new] for prompt, new in zip(ROWS, cached.token_ids, strict=True)]
        forced = tiny.capture(whole, steer.site, at=range(-12, 0))[steer.site]
        own = tiny.module.generate(torch.tensor(ROWS[:1]), max_new_tokens=12, do_sample=False, pad_token_id=0)
    assert_near(cached.activations[steer.site], forced)
    assert own[0].tolist() == whole[0]
    assert (forced - tiny.capture(whole, steer.site, at=range(-12, 0))[steer.site])[:, 2:].abs().max() > 0.1


def test_only_a_gate_with_state_refuses_beams_and_minds_a_foreign_cache():
    model, ids = tiny_model("gpt2"), torch.tensor(ROWS[:1])
    with model.edit(some_steer(1)):
        assert model.module.generate(ids, max_new_tokens=2, num_beams=2, pad_token_id=0).shape == (1, 9)
    cache = model.module(ids, use_cache=True).past_key_values
    with model.edit(some_steer(2)):
        with pytest.raises(interp.InterpError, match="beam search"):
            model.module.generate(ids, max_new_tokens=2, num_beams=2, pad_token_id=0)
        with pytest.raises(interp.InterpError, match="did not see the pass that filled the cache"):
            model.module(ids[:, :1], past_key_values=cache)


def test_the_audit_agrees_with_greedy_decoding_on_texts_longer_than_the_context():
    model, text = memoriser(), [*SECRETS[0], *random_ids(60, seed=9)]
    result = interp.trace(model, [text], "memorisation", **WINDOWS)
    starts = [window["first"] for window in result["windows"]]
    assert starts == list(range(69))
    greedy = model.module.generate(torch.tensor([text[at : at + 4] for at in starts]), max_new_tokens=6, pad_token_id=0)
    expected = [row == text[at : at + 10] for at, row in zip(starts, greedy.tolist(), strict=True)]
    assert result.to_frame()["reproduced"].tolist() == expected
    assert 5 < result["reproduced"] < 12
    assert all(window["reference_loss"] > window["loss"] for window in result["windows"] if window["reproduced"])


def test_the_fitted_steer_suppresses_more_than_random_ones_and_spares_clean_text():
    steer, model = gss(), memoriser()
    accuracy = {name: outcome["effect"]["seen"]["accuracy"]["value"] for name, outcome in steer["test"].items()}
    assert accuracy["unsteered"] == 1
    assert accuracy["fitted"] < min(accuracy[f"random_{index}"] for index in (1, 2, 3)) - 0.1
    prompts = [secret[:4] for secret in SECRETS]
    with model.edit(steer):
        steered = model.generate(prompts, max_new_tokens=6).token_ids
    assert model.generate(prompts, max_new_tokens=6).token_ids == [secret[4:10] for secret in SECRETS]
    assert sum(ids != secret[4:10] for ids, secret in zip(steered, SECRETS, strict=True)) >= 3
    fired = interp.trace(model, [secret[:10] for secret in SECRETS] + CLEAN[-20:], steer)["fired"]
    assert sum(fired[:5]) / 5 > 3 * sum(fired[5:]) / 20


def test_the_choice_is_the_best_trial_within_the_budget():
    steer = gss(strengths=(0.01, 3.0, 300.0), budget=0.1, ranks=(1, 4))
    rows = [
        (
            trial["effect"]["validation"]["reproduced"],
            trial["cost"]["neutral"]["rise"]["value"],
            trial["rank"],
            trial["strength"],
        )
        for trial in steer["trials"]
    ]
    assert len(rows) == 6
    assert min(row for row in rows if row[1] <= 0.1)[2:] == (steer["rank"], steer["strength"])


def test_a_partition_keeps_groups_whole_and_a_shared_window_out_of_the_test():
    windows = [TextWindow(text, at, Passage((text, at, 0), 1)) for text in range(10) for at in range(4)]
    parts = WindowSplit.of(windows, [str(text // 2) for text in range(10)], None, 0.4, 0)
    fitted, unseen = ({one.ids[0] // 2 for one in own} for own in (parts.calibration, parts.tests["unseen"]))
    assert (len(fitted), len(unseen), len(fitted | unseen)) == (3, 1, 4)
    assert {one.ids[0] // 2 for one in parts.tests["seen"]} == fitted
    every = [*parts.calibration, *parts.validation, *parts.tests["seen"], *parts.tests["unseen"]]
    assert len(set(every)) == len(every) == 40

    copied = [*windows[:4], replace(windows[0], text=1), windows[5]]
    assert WindowSplit.of(copied, ["a", "b"], ["train", "test"], 0.4, 0).tests["unseen"] == [windows[5].passage]


@pytest.mark.parametrize(
    ("texts", "settings", "message"),
    [
        (random_ids(3, 18, seed=5), {}, "has not memorised these texts: it reproduces none of their 27 windows"),
        (SECRETS, {"background": CLEAN[:5]}, r"too little background: 50 tokens .* at least \d+ tokens"),
        (SECRETS, {"background": None}, "needs `background`"),
        (SECRETS, {"prefix": 32}, "longest text has 18 tokens, and a window needs 38"),
        (SECRETS, {"prefix": 60}, "does not fit this model's context"),
        (SECRETS, {"sites": "z.0"}, "resid_post.N or mlp_out.N"),
        (SECRETS, {"margin": 1e3}, "nothing to fit"),
        ([{"text": SECRETS[0], "group": 1}, {"text": SECRETS[1]}], {}, "no 'group', though other rows do"),
        ([SECRETS[0][:10]], {}, "leave none for validation"),
        ([{"text": SECRETS[0], "split": "exam"}], {}, "'split' is train, validation or test"),
        ([{"text": SECRETS[i], "group": 1, "split": ("fit", "test")[i]} for i in (0, 1)], {}, "same group is on both"),
    ],
)
def test_what_cannot_be_fitted_is_explained(texts, settings, message):
    with pytest.raises(interp.InterpError, match=message):
        quietly(memoriser(), texts, "gss", **{"background": CLEAN * 3, "test_windows": 4, **WINDOWS, **settings})


def test_gpt2_knows_the_mit_licence_and_not_new_prose(gpt2):
    known = (
        "Permission is hereby granted, free of charge, to any person obtaining a copy of this software and "
        'associated documentation files (the "Software"), to deal in the Software without restriction'
    )
    new = (
        known[:70] + " a bicycle from our shed, provided that they bring it back with both tyres pumped up and a bell."
    )
    result = interp.trace(gpt2, [known, new], "memorisation", prefix=16, continuation=16)
    assert [window["reproduced"] for window in result["windows"]] == [True, False]


def test_a_test_that_is_not_held_out_is_pointed_out():
    windows = [TextWindow(text, at, Passage((text, at, 0), 1)) for text in range(2) for at in range(4)]
    assert "No memorised text was kept out" in WindowSplit.of(windows, "ab", None, 0.4, 0).cautions[0]
    assert not WindowSplit.of(windows, "ab", None, 0, 0).cautions
    assert "the fitted windows themselves" in WindowSplit.of(windows[:3], "ab", None, 0, 0).cautions[0]


def test_an_explicit_share_beats_the_column_split():
    rows = [{"text": text, "split": "test"} for text in SECRETS]
    settings = {"sites": "resid_post.0", "ranks": 1, "strengths": 1.0, "test_windows": 4, **WINDOWS}
    assert list(quietly(memoriser(), rows, "gss", background=CLEAN, held_out=0, **settings)["overlap"]) == ["seen"]


def test_overlapping_windows_count_as_often_as_their_tokens_are_scored():
    text = tuple(range(200))
    for stride in (4, 8, 16):
        passages = [Passage(text[first : first + 20], 4) for first in range(0, 160, stride)]
        scored = [token for passage in passages for token in passage.targets]
        assert times_scored(passages) == pytest.approx(sum(map(scored.count, scored)) / len(scored))


def test_the_exported_gate_with_state_refuses_beams(tmp_path):
    model = tiny_model("gpt2")
    (tmp_path / "export").mkdir()
    for name, content in export_files(some_steer(2), "transformer.h.1", torch.ones(2, 32), {}).items():
        (tmp_path / name).write_bytes(content)
    with attached(model.module, tmp_path / "export"), pytest.raises(ValueError, match="beam search"):
        model.module.generate(torch.tensor(ROWS[:1]), max_new_tokens=3, num_beams=2, pad_token_id=0)
