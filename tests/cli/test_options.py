from dataclasses import dataclass
from typing import Annotated, Any

import pytest
from pydantic import BeforeValidator

import interp
from interp.analyzers.base.settings import configure
from interp.api.tracing import check_traces
from interp.cli.choosing import chosen_with


@dataclass(frozen=True, kw_only=True)
class Knobs(interp.Artifact):
    gain: int = 0
    shift: int = 0

    def run(self, model, prompts):
        return interp.Result.of(self, model, prompts, gain=self.gain)


@dataclass(frozen=True)
class Fitter:
    name = "knobs"
    artifact_type = Knobs


@pytest.fixture(autouse=True)
def saved(monkeypatch, tmp_path):
    monkeypatch.setattr("interp.analyzers.base.artifact.find_analyzer", lambda _: Fitter)
    monkeypatch.chdir(tmp_path)
    for folder in ("a", "b", "c"):
        Knobs.of(Fitter(), None).save(folder)
    interp.Result("lens", {}, {}).save("result.json")


def test_the_most_exact_setting_wins_among_artifacts_of_one_analyzer():
    typed = {"a.gain": "3", "./b.shift": "5", "knobs.gain": "2", "gain": "1", "shift": "4"}
    chosen = chosen_with(["./a", "./b", "c/", "lens"], typed, check_traces)
    assert [name for name, _ in chosen] == ["knobs", "knobs", "knobs", "lens"]
    assert [(found.gain, found.shift) for _, found in chosen[:3]] == [(3, 4), (2, 5), (2, 4)]


@pytest.mark.parametrize(
    ("given", "typed", "message"),
    [
        (["a"], {}, "write --with ./a"),
        (["./result.json"], {}, "is a saved result"),
        (["./a"], {"b.gain": "1"}, "for 'b', which is not being run"),
        (["./a"], {"gian": "1"}, "Did you mean 'gain'"),
        (["./a"], {"settings": "1"}, "no setting 'settings'"),
        ([], {"gain": "1"}, "Add --with NAME"),
    ],
)
def test_a_wrong_choice_or_setting_is_named(given, typed, message):
    with pytest.raises(interp.InterpError, match=message):
        chosen_with(given, typed, check_traces)


@dataclass(frozen=True)
class Kinds:
    several: str | tuple[str, ...] = ""
    places: int | str | list[int | str] = 0
    lower: Annotated[str, BeforeValidator(str.lower)] = ""
    word: str = ""
    anything: Any = None


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("several", "S2, END", ("S2", "END")),
        ("several", "END", "END"),
        ("several", '"yes, sir"', "yes, sir"),
        ("several", "a,1", ("a", "1")),
        ("places", "S2,-1", ["S2", -1]),
        ("lower", "Yes, Sir", "yes, sir"),
        ("word", "yes, sir", "yes, sir"),
        ("anything", "runs/a,b.json", "runs/a,b.json"),
    ],
)
def test_commas_make_a_list_only_where_the_setting_asks_for_one(key, text, expected):
    assert getattr(configure(Kinds, "kinds", {key: text}, typed=True), key) == expected
