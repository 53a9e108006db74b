import math
from dataclasses import replace

import pytest
import torch

import interp
from interp.analyzers.base.data import Data
from interp.analyzers.conformance import sample_model
from interp.analyzers.steering.dial import compose
from interp.analyzers.steering.dial.fitted import DialSteer
from interp.analyzers.steering.dial.pairs import PreferencePair, read_pairs
from interp.analyzers.steering.dial.training import TrainingBatch, objective
from interp.analyzers.steering.passages import Passage
from tests.analyzers.steering.cases import DIAL_PAIRS, dial, memoriser
from tests.models import ROWS, assert_near, random_vector, tiny_model

CONTROLS = [0.0, 1e-3, -0.5, 2.0, -1e4, 1e30, math.inf, -math.inf]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def with_random_weights(seed):
    """From gentle to saturated, and from a bound of 0.1 to one of 30."""
    tensors = {
        "directions": random_vector(32, 4, seed=seed) * 10 ** (seed % 3 - 1),
        "gate": 2 * random_vector(32, seed=seed + 99),
    }
    metrics = {**dial().metrics, "site": "resid_post.0", "scale": (0.1, 1.0, 32.0)[seed // 3 % 3]}
    return replace(dial(), tensors=tensors, metrics=metrics)


def change(edit, hidden):
    return edit.apply(hidden).double() - hidden.double()


def hidden_states(seed, dtype):
    return (random_vector(4, 6, 32, seed=seed) * torch.tensor([0.01, 1, 30, 300])[:, None, None]).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_change_never_exceeds_the_bound_for_any_control(dtype):
    for seed in range(27):
        adapter, hidden = with_random_weights(seed), hidden_states(seed, dtype)
        assert adapter.bound == pytest.approx(adapter["scale"] / (1 + math.exp(-adapter["gate"].max())), rel=1e-6)
        for control in [*CONTROLS, *(random_vector(3, seed=seed) * 5).exp().tolist()]:
            assert change(adapter.with_control(control).unchecked_edit(), hidden).abs().max() <= adapter.bound


def test_dial_saturates_where_film_grows_linearly():
    hidden, controls = random_vector(2, 5, 32), (1e1, 1e2, 1e4)
    dials, films = (
        [float(change(one.with_control(c).unchecked_edit(), hidden).abs().max()) for c in controls]
        for one in (dial(), dial().film)
    )
    assert dials == pytest.approx([dials[0]] * 3)
    assert films == pytest.approx([films[0] * control / 10 for control in controls], rel=1e-4)
    assert films[-1] > 1000 * dial().bound
    assert dial().film.bound == math.inf


def test_the_objective_and_its_gradient_are_those_of_a_plain_hook():
    model = tiny_model("gpt2")
    directions, gate = random_vector(32, 3).requires_grad_(), random_vector(32, seed=1).requires_grad_()
    pair, neutral = PreferencePair(Passage((5, 9, 2, 44), 2), Passage((5, 9, 17), 2)), Passage((3, 8, 61, 7), 1)
    adapter = DialSteer("resid_post.1", directions=directions, gate=gate, temperature=2.0, scale=3.0)
    found = objective(model, adapter, TrainingBatch(0.5, [pair], neutral), 2.0, 0.1)

    def logprobs(passage, control):
        def hook(_, args, h):
            phi = h / (h.square().mean(-1, keepdim=True) + 1e-6).sqrt()
            return h + 3 * gate.sigmoid() * math.tanh(control / 2) * (phi @ directions @ directions.T).tanh()

        with model.module.transformer.h[1].register_forward_hook(hook):
            return model.module(torch.tensor([passage.ids])).logits[0, passage.start - 1 : -1].log_softmax(-1)

    expected = 0
    for control in (1.0, -1.0):
        up, down = (
            torch.nn.functional.nll_loss(logprobs(p, control), torch.tensor(p.targets)) for p in vars(pair).values()
        )
        kl = torch.nn.functional.kl_div(
            logprobs(neutral, control), logprobs(neutral, 0), reduction="batchmean", log_target=True
        )
        weight = (1 + math.tanh(control / 2)) / 2
        expected = expected + (weight * up + (1 - weight) * down + 0.1 * kl) / 2
    assert_near(found, expected)
    for ours, theirs in zip(
        *(torch.autograd.grad(loss, [directions, gate]) for loss in (found, expected)), strict=True
    ):
        assert_near(ours, theirs)


def test_training_learns_a_monotone_dial_whose_reported_gap_is_real():
    model, fitted = memoriser(), dial()
    response = fitted["test"]["fitted"]
    assert response["spearman"] == pytest.approx(1)
    assert response["swing"]["low"] > max(fitted["test"][f"random_{i}"]["swing"]["value"] for i in (1, 2, 3))
    assert fitted["test"]["film"]["swing"]["low"] > 0

    def logprob(passage):
        found = model.module(torch.tensor([passage.ids])).logits[0, 1:-1].log_softmax(-1)
        return float(found[range(4), passage.targets].sum())

    test = read_pairs(model, Data(DIAL_PAIRS), 12, 0).test
    with model.edit(fitted.with_control(2)), torch.no_grad():
        gaps = [logprob(pair.positive) - logprob(pair.negative) for pair in test]
    assert next(p["gap"] for p in response["points"] if p["control"] == 2) == pytest.approx(sum(gaps) / 12, abs=1e-4)


def test_a_sweep_in_one_batch_equals_one_run_for_each_control():
    model, controls = memoriser(), [-2, 0, math.inf]
    with model.edit(dial().with_control(controls)):
        together = model.capture(ROWS, "logits", at=-1, batch_size=2)["logits"]
        with pytest.raises(interp.InterpError, match="3 values, one for each prompt, but this call has 1"):
            model.generate(ROWS[0])
    for prompt, control, logits in zip(ROWS, controls, together, strict=True):
        with model.edit(dial().with_control(control)):
            assert_near(logits, model.capture(prompt, "logits", at=-1)["logits"][0])


@pytest.mark.parametrize("control", [math.nan, "2", [], [1, None]])
def test_a_control_that_is_no_number_is_refused(control):
    with pytest.raises(interp.InterpError, match="The control is a number"):
        dial().with_control(control)


@pytest.mark.parametrize("dtype", DTYPES)
def test_composed_adapters_stay_under_their_ceiling_whatever_the_controls(dtype):
    for seed in range(18):
        adapters = [replace(with_random_weights(seed + k), check_model=False) for k in range(3)]
        controls = [CONTROLS[(seed + k * (seed // 6)) % len(CONTROLS)] for k in range(3)]
        for ceiling in (None, 0.05, 2.0):
            both = compose(*map(type(dial()).with_control, adapters, controls), ceiling=ceiling)
            assert both.bound <= min(sum(one.bound for one in adapters) * (1 + 1e-6), ceiling or math.inf)
            assert change(both.edits(memoriser())[0], hidden_states(seed, dtype)).abs().max() <= both.bound


def test_composition_is_the_scaled_sum_of_changes_to_the_same_state():
    first, second = with_random_weights(4).with_control(1), with_random_weights(5).with_control(-2)
    hidden, reach = random_vector(2, 5, 32), float((first["gate"].sigmoid() + second["gate"].sigmoid()).max())
    total = change(first.unchecked_edit(), hidden) + change(second.unchecked_edit(), hidden)
    assert_near(change(compose(second, first, ceiling=9).edits(memoriser())[0], hidden), total)
    assert_near(change(compose(first, second, ceiling=0.5).edits(memoriser())[0], hidden), total * 0.5 / reach)
    with pytest.raises(interp.InterpError, match="at one site only"):
        compose(first, replace(second, metrics={**second.metrics, "site": "resid_post.1"}))
    with pytest.raises(interp.InterpError, match="Only DIAL adapters have a bound"):
        compose(first, dial().film)


def test_pairs_without_a_prompt_follow_the_start_token_and_repeats_stay_on_one_side():
    rows = [{"positive": f"p{index % 8}", "negative": f"n{index}"} for index in range(16)]
    training, test, _ = read_pairs(sample_model(), Data(rows), 40, 0)
    assert {pair.positive.ids[: pair.positive.start] for pair in training} == {(0,)}
    assert (len(training), len(test)) == (12, 4)
    assert not {pair.positive for pair in training} & {pair.positive for pair in test}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "He said", "positive": "yea", "negative": " yes"}], r"'He saidyea'\. Start it with a space"),
        ([{"text": "He said", "positive": " yea"}], "has no 'negative'"),
        ([{"positive": "a", "negative": "b", "split": part} for part in ("fit", "test")], "is on both sides"),
        (
            [{"positive": part, "negative": part * 2, "split": part, "group": 1} for part in ("dev", "test")],
            "same group",
        ),
        ([{"positive": "yea", "negative": "yes"}], "at least 2 pairs to train on"),
        ([{"positive": "y" * 300, "negative": "yes"}], "context holds 256"),
    ],
)
def test_pairs_that_cannot_be_trained_on_are_explained(rows, message):
    with pytest.raises(interp.InterpError, match=message):
        interp.fit(sample_model(), rows, "dial")


def continued(prompts):
    return [{"text": [1, i % prompts], "positive": [i], "negative": [40 + i]} for i in range(40)]


def test_a_prompt_stays_on_one_side_unless_it_carries_every_pair():
    training, test, cautions = read_pairs(memoriser(), Data(continued(5)), 40, 0)
    assert not {pair.positive.ids[1] for pair in training} & {pair.positive.ids[1] for pair in test}
    assert (len(training) + len(test), cautions) == (40, [])
    assert "10 of the 10 test pairs" in read_pairs(memoriser(), Data(continued(1)), 40, 0).cautions[0]


def test_validation_rows_are_trained_on():
    rows = [row | {"split": ("train", "dev", "val", "test")[i % 4]} for i, row in enumerate(continued(40))]
    assert list(map(len, read_pairs(memoriser(), Data(rows), 40, 0))) == [30, 10, 0]
