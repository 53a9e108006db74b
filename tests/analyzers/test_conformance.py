import time
from dataclasses import dataclass, field
from typing import ClassVar

import pytest
import torch
from rich.text import Text

import interp
from interp.analyzers.base.registry import _BUILT_IN
from interp.analyzers.conformance import sample_model
from interp.report import Note
from tests.analyzers.needs import needs


@pytest.mark.parametrize("name", _BUILT_IN)
def test_every_built_in_analyzer_conforms(name):
    passed = interp.check_analyzer(name, **needs(name))
    assert {"run edits", "fit edits"} & set(passed)


@dataclass(frozen=True)
class Sound:
    """The length of the last residual."""

    layer: int = 1

    def run(self, model, prompts):
        return interp.Result.of(self, model, prompts, norms=self.norms(model, prompts))

    def norms(self, model, prompts):
        return model.capture(prompts, f"resid_post.{self.layer}", at=-1)[f"resid_post.{self.layer}"].norm(dim=-1)


def faulty(**members):
    return dataclass(frozen=True)(type("Faulty", (Sound,), {"__doc__": "Has one fault.", **members}))


def after(action):
    def norms(self, model, prompts):
        found = Sound.norms(self, model, prompts)
        return found if (changed := action(self, model, found)) is None else changed

    return faulty(norms=norms)


def leaks_when_interrupted(self, model, prompts):
    model.tokenize(prompts)
    handle = model.module.register_forward_hook(lambda *_: None)
    found = Sound.norms(self, model, prompts)
    handle.remove()
    return found


def ignores_edits(self, model, prompts):
    with model.hook_set.suspended():
        return Sound.norms(self, model, prompts)


class Loud(Note):
    def terminal(self):
        return Text(self.text)


class Escaping(interp.Result):
    def findings(self):
        return [Loud("".join(self.prompts[0]["tokens"]))]


class Injecting(interp.Result):
    def _repr_html_(self):
        return f"<p>{self.prompts[0]['tokens']}</p>"


def returning(kind, declared=True):
    def run(self, model, prompts):
        return kind.of(self, model, prompts, norms=self.norms(model, prompts))

    return faulty(run=run, **({"result_type": kind} if declared else {}))


@dataclass
class Thawed:
    """Not frozen."""

    run, norms, layer = Sound.run, Sound.norms, 1


@dataclass(frozen=True)
class Hoarding(Sound):
    """Keeps state."""

    seen: list = field(default_factory=list)

    def norms(self, model, prompts):
        self.seen.append(1)
        return Sound.norms(self, model, prompts)


class Steer(interp.Artifact):
    def edits(self, model):
        self.check(model)
        return [interp.Add("resid_post.1", self["mean"])]


class Careless(interp.Artifact):
    def edits(self, model):
        return [interp.Add("resid_post.1", self["mean"])]


@dataclass(frozen=True)
class Mean:
    """The mean residual."""

    artifact_type: ClassVar[type] = Steer

    def fit(self, model, data):
        mean = model.capture(data.inputs(), "resid_post.1", at=-1)["resid_post.1"].mean(0)
        return self.artifact_type.of(self, model, tensors={"mean": mean})


@dataclass(frozen=True)
class CarelessMean(Mean):
    """Its artifact takes any model."""

    artifact_type: ClassVar[type] = Careless


class Reader(Steer):
    """Reads the mean."""

    def run(self, model, prompts):
        self.check(model)
        return type("Own", (interp.Result,), {}).of(self, model, prompts, norm=self["mean"].norm())


@dataclass(frozen=True)
class ForgetfulMean(Mean):
    """It does not name the class of its artifact's results."""

    artifact_type: ClassVar[type] = Reader


FAULTS = [
    ("run settings", Thawed),
    ("run settings", Hoarding),
    ("run determinism", after(lambda self, model, found: found + torch.rand(()))),
    ("run determinism", after(lambda self, model, found: time.perf_counter())),
    ("run model_untouched", after(lambda self, model, found: model.module.requires_grad_(False) and None)),
    ("run model_untouched", after(lambda self, model, found: model.module.train() and None)),
    ("run model_untouched", faulty(norms=leaks_when_interrupted)),
    ("run provenance", faulty(run=lambda self, m, p: interp.Result.of(self, m, [], norms=self.norms(m, p)))),
    ("run round_trip", after(lambda self, model, found: [found, torch.nn.ReLU()])),
    ("run round_trip", returning(type("Own", (interp.Result,), {}), declared=False)),
    ("run text_stays_text", returning(Escaping)),
    ("run text_stays_text", returning(Injecting)),
    ("run clear_errors", after(lambda self, model, found: found[1])),
    ("run edits", faulty(norms=ignores_edits)),
    ("run works", faulty(run=lambda self, model, prompts: {})),
    ("fit artifact_knows_its_model", CarelessMean),
    ("artifact.run round_trip", ForgetfulMean),
]


@pytest.mark.parametrize(("check", "analyzer"), FAULTS, ids=[check for check, _ in FAULTS])
def test_each_fault_fails_its_own_check_alone(check, analyzer):
    with pytest.raises(interp.InterpError, match=f"fails 1 of its checks:\n  {check}: "):
        interp.check_analyzer(analyzer)


def test_sound_analyzers_pass():
    assert len(interp.check_analyzer(Sound, layer=2)) == 9
    assert "fit artifact_knows_its_model" in interp.check_analyzer(Mean(), model=sample_model(seed=1))
