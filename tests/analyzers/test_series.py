"""An analyzer over checkpoints and seeds."""

import weakref
from functools import partial

import numpy as np
import pytest

import interp
from interp.analyzers.conformance import sample_data, sample_model, sample_prompts
from interp.api.sequences import placed
from interp.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:The gap between:interp.errors.InterpWarning")
PROMPTS = sample_prompts()


def test_seeds_give_a_mean_and_a_spread_with_one_model_alive(tmp_path):
    alive = weakref.WeakSet()

    def made(seed):
        assert not alive
        model = sample_model(seed)
        alive.add(model.module)
        return model

    models = {10: [partial(made, 0), partial(made, 1)], 200: partial(made, 2)}
    result = interp.series(models, PROMPTS, "activation-patching", site="mlp_out", curve="value")
    expected = [
        interp.trace(sample_model(i), PROMPTS, "activation-patching", site="mlp_out")["values"] for i in range(3)
    ]
    frame = result.to_frame()
    assert frame.x.tolist() == [10] * 6 + [200] * 3
    assert frame.value.tolist() == pytest.approx(np.ravel(expected))
    first = [own[0] for own in expected[:2]]
    assert f"{np.mean(first):.3g} ± {np.std(first, ddof=1):.2g}" in " ".join(str(result).split())
    again = interp.open(result.save(tmp_path / "series.json"))
    assert [one["values"] for one in again.results] == [one["values"] for one in result.results]
    assert "<img" in again.to_html()


def test_a_curve_is_a_function_or_a_path_of_keys():
    models, settings = [sample_model(0), sample_model(1)], {"length": 6, "draws": 1}
    expected = [interp.trace(one, PROMPTS, "heads", **settings)["scores"]["induction"][1][2] for one in models]
    for curve in ("scores.induction.1.2", lambda result: result["scores"]["induction"][1][2]):
        assert interp.series(models, PROMPTS, "heads", curve=curve, **settings).to_frame().value.tolist() == expected
    with pytest.raises(interp.InterpError, match=r"has no value 'inducton'.*induction"):
        interp.series(models, PROMPTS, "heads", curve="inducton", **settings)


@pytest.mark.filterwarnings("ignore::interp.errors.InterpWarning")
def test_a_fit_is_followed_by_its_main_metric():
    result = interp.series([sample_model(0), sample_model(1)], sample_data(), "probe", kind="linear", permutations=1)
    assert "auroc" in result["curve"]
    assert len(result.to_frame()) == 2


def test_a_later_model_that_fails_loses_nothing(tmp_path):
    with pytest.warns(interp.InterpWarning, match="Left out"):
        result = interp.series([sample_model(), tmp_path / "absent"], PROMPTS, "lens")
    assert len(result["runs"]) == 1


def test_names_give_their_places():
    assert [x for x, _ in placed(["a/m-160m@step8", "a/m-160m@step1000"])] == [8, 1000]
    assert [x for x, _ in placed(["gpt2", "pythia-160m"])] == [0, 1]


def test_the_command_takes_checkpoints(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for step in (5, 50):
        model = sample_model(step)
        model.module.save_pretrained(f"step-{step}"), model.tokenizer.save_pretrained(f"step-{step}")
    with pytest.raises(SystemExit) as ended:
        main(
            [
                "trace",
                " it met",
                "--answer",
                " to",
                "--with",
                "lens",
                "--json",
                "s.json",
                "--checkpoint",
                "step-5",
                "--checkpoint",
                "step-50",
            ]
        )
    assert not ended.value.code, capsys.readouterr().err
    frame = interp.open("s.json").to_frame()
    expected = sample_model(50).predict(interp.Prompt(" it met", " to"))[0].answer_prob
    assert frame.value[frame.x == 50].iloc[-1] == pytest.approx(expected, rel=1e-4)
