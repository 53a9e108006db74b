import json

import pytest

import interp
from interp.analyzers.conformance import sample_data, sample_model
from interp.cli import main
from tests.analyzers.steering import conforming
from tests.analyzers.steering.cases import quietly

PROMPT = " today a and then"


@pytest.fixture(scope="module")
def model():
    return sample_model()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    for name, analyzer, more in (("gss", "gss", {}), ("one", "dial", {}), ("two", "dial", {"seed": 1})):
        settings = conforming.steering(analyzer) | more
        quietly(model, settings.pop("data"), analyzer, **settings).save(folder / name)
    quietly(model, sample_data(), "probe", kind="linear", layers=2).save(folder / "probe")
    return folder


@pytest.fixture
def generate(model, folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("interp.cli.options.load_model", lambda *_, **__: model)

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["generate", "-n", "6", *map(str, arguments)])
        return ended.value.code, *capsys.readouterr()

    return run


def runs(outcome):
    assert outcome[0] == 0, outcome[2]
    return json.loads(outcome[1])["results"][0]["runs"]


def test_steered_text_stands_beside_unsteered_and_a_probe_follows_both(generate, model):
    plain, steered = runs(
        generate(PROMPT, "--with", "./gss", "--with", "./probe", "--set", "strength=9", "--json", "-")
    )
    assert (plain["run"], plain["text"]) == ("unsteered", model.generate(PROMPT, max_new_tokens=6).text[0])
    steer, whole = interp.open("gss").with_strength(9), [*model.tokenize(PROMPT)[0].ids, *steered["token_ids"]]
    with model.edit(steer):
        assert steered["text"] == model.generate(PROMPT, max_new_tokens=6).text[0] != plain["text"]
        (expected,) = interp.trace(model, [whole], interp.open("probe"))["trajectories"]
    assert steered["trajectories"][0] == pytest.approx(expected, abs=1e-4)
    assert steered["changes"][0]["steps"] == pytest.approx(
        interp.trace(model, [whole], steer)["steps"][0][:-1], abs=1e-3
    )


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "seed": 3}])
def test_a_list_of_controls_is_a_sweep_with_shared_draws(generate, model, tmp_path, sampling):
    (tmp_path / "prompts.txt").write_text(f"{PROMPT}\n it met\n")
    flags = [item for key, value in sampling.items() for item in (f"--{key}", value)]
    found = runs(
        generate(
            "--prompts", tmp_path / "prompts.txt", "--with", "./one", "--set", "control=-2,0,inf", "--json", "-", *flags
        )
    )
    assert [run["run"] for run in found[::2]] == ["unsteered", "control -2", "control 0", "control inf"]
    for index, control in enumerate((0, -2, 0, float("inf"))):
        with model.edit(interp.open("one").with_control(control)):
            expected = model.generate([PROMPT, " it met"], max_new_tokens=6, **sampling).text
        assert [run["text"] for run in found[2 * index : 2 * index + 2]] == expected
    assert all(0 < run["changes"][0]["largest"] <= run["changes"][0]["bound"] for run in found[-2:])


def test_two_adapters_take_their_own_controls_under_one_ceiling(generate, tmp_path):
    both = ["--with", "./one", "--with", "./two", "--set", "one.control=9", "--set", "two.control=-9"]
    code, out, _ = generate(
        PROMPT, *both, "--ceiling", "0.25", "--json", tmp_path / "out.json", "--html", tmp_path / "out.html"
    )
    result = interp.open(tmp_path / "out.json")
    (change,) = result["runs"][1]["changes"]
    assert (code, change["bound"], [one["control"] for one in result.settings["using"]]) == (0, 0.25, [9, -9])
    assert 0 < change["largest"] <= 0.25
    assert "unsteered" in out
    assert "Where the steer acted" in (tmp_path / "out.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give one prompt"),
        (["prompts.csv"], "use --prompts"),
        ([PROMPT, "--with", "dial"], "must be fitted first"),
        ([PROMPT, "--with", "lens"], "Use it with `interp trace`"),
        ([PROMPT, "--with", "./gss", "--set", "control=2"], "no setting 'control'"),
        ([PROMPT, "--with", "./one", "--set", "control=nan"], "The control is a number"),
        ([PROMPT, "--with", "./probe", "--set", "temperature=1"], "Use --temperature"),
        ([PROMPT, "--with", "./gss", "--ceiling", "1"], "Only DIAL adapters"),
        ([PROMPT, "--with", "./one", "--with", "./two", "--set", "control=1,2"], "Only one steer can be swept"),
        ([PROMPT, "--top-k", "5"], "give a `temperature`"),
        ([PROMPT, "--chat"], "chat template"),
    ],
)
def test_a_mistake_exits_with_its_remedy(generate, arguments, message):
    code, out, error = generate(*arguments)
    assert (code, out) == (2, "")
    assert message in error


def test_a_steer_from_another_model_is_refused(generate, monkeypatch):
    monkeypatch.setattr("interp.cli.options.load_model", lambda *_, **__: sample_model(seed=1))
    code, _, error = generate(PROMPT, "--with", "./gss")
    assert code == 2
    assert "is another model" in error
