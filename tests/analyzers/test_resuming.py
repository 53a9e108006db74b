"""Each analyzer, interrupted at steps all through its work, gives exactly what it gives without saved work."""

import time
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import interp
from interp.analyzers import depends_on, resumable, resumable_call, resumable_loop
from interp.analyzers.base.registry import find_analyzer
from interp.analyzers.base.resuming import Resumable, resuming
from interp.analyzers.conformance import sample_data, sample_model, sample_prompts
from interp.errors import warn
from interp.store.packing import PackingError, pack, unpack
from interp.store.saved_work import SavedWork
from tests.analyzers.needs import needs

LONG = {
    "acc": {"batch_size": 1},
    "lens": {},
    "generate": {"temperature": 1.0},
    "attribution": {},
    "activation-patching": {},
    "path-patching": {"receivers": "q.2.0"},
    "eap": {"steps": 2},
    "faithfulness": {},
    "second-opinion": {},
    "signal-edits": {},
    "signals": {},
    "localisation": {},
    "commitment": {},
    "sae-features": {},
    "gss": {},
    "contrast": {},
    "outcome": {},
    "dc-sae-steering": {},
    "scrubbing": {},
    "probe": {"epochs": 3},
    "probe:linear": {"kind": "linear", "widths": (128, 64), "epochs": None},
    "attention-profile": {},
    "dial": {"steps": 3, "film_rate": 0.05},
    "dc-sae": {},
    "cast": {},
    "alignment": {},
    "dash-attention": {},
}


class Interrupting(SavedWork):
    """Counts the steps that finish, and is interrupted after `last` of them."""

    def __init__(self, last=None):
        super().__init__("command", {}, "interp", time.time_ns())
        self.last, self.finished = last, 0

    def put(self, key, content):
        super().put(key, content)
        self.finished += 1
        if self.finished == self.last:
            self.flush()
            raise KeyboardInterrupt

    def run(self, function):
        with suppress(KeyboardInterrupt), resuming(self):
            return function()


@pytest.fixture(autouse=True)
def every_step_is_saved(monkeypatch):
    monkeypatch.setattr("interp.analyzers.base.resuming._WORK_PER_SNAPSHOT", 0)


@pytest.mark.filterwarnings("ignore::interp.errors.InterpWarning")
@pytest.mark.parametrize("case", LONG)
def test_a_resumed_analyzer_does_only_the_rest_and_finds_the_same(case):
    name = case.partition(":")[0]
    settings, model = needs(name) | LONG[case], sample_model()
    data, prompts = settings.pop("data", sample_data()), settings.pop("prompts", sample_prompts())

    def analyze():
        traces = hasattr(find_analyzer(name), "run")
        return interp.trace(model, prompts, name, **settings) if traces else interp.fit(model, data, name, **settings)

    expected, whole = analyze(), Interrupting()
    whole.run(analyze)
    whole.remove()
    each = -(-whole.finished // 3)
    attempts = []
    while (found := (work := Interrupting(each)).run(analyze)) is None:
        attempts.append(work.finished)
        assert len(attempts) <= 3
    assert attempts
    assert sum(attempts) + work.finished == whole.finished
    assert found.to_dict() == expected.to_dict()
    if isinstance(expected, interp.Artifact):
        torch.testing.assert_close(found.tensors, expected.tensors, rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore::interp.errors.InterpWarning")
@pytest.mark.parametrize("name", ["generate", "probe"])
def test_generating_in_batches_gives_each_prompt_the_tokens_of_one_call(name):
    model, prompts = sample_model(), [row["text"] for row in sample_data()[:40] + sample_data()[:2]]
    analyzer = name if name == "generate" else interp.fit(model, sample_data(), name, **needs(name))
    sampling = {"max_new_tokens": 3, "temperature": 1.0, "seed": 0}
    assert Interrupting(1).run(lambda: interp.trace(model, prompts, analyzer, **sampling)) is None
    work = Interrupting()
    found = work.run(lambda: interp.trace(model, prompts, analyzer, **sampling))
    rows = found["runs"] if name == "generate" else found.prompts
    expected = model.generate(prompts, **sampling).token_ids
    assert [row["token_ids"][-len(ids) :] for row, ids in zip(rows, expected, strict=True)] == expected
    assert work.finished == 1


@dataclass(frozen=True)
class Finding:
    values: torch.Tensor
    notes: dict


def test_a_value_comes_back_with_its_types_and_its_order_in_memory():
    matrix = torch.arange(6.0).view(2, 3).bfloat16().T
    plain = {(1, "a"): [float("inf"), 0.1, True, None, "\ud800"], 2: (range(3), slice(1, None))}
    finding, array, number = unpack(pack([Finding(matrix, plain), np.eye(2, 3, dtype=bool).T, np.float32(0.1)]))
    assert (type(finding), finding.notes, finding.values.stride()) == (Finding, plain, (1, 3))
    torch.testing.assert_close(finding.values, matrix, rtol=0, atol=0)
    assert (array.dtype, array.flags.f_contiguous, array.tolist()) == (bool, True, np.eye(3, 2).tolist())
    assert (type(number), number) == (np.float32, np.float32(0.1))


@pytest.mark.parametrize("value", [print, {1}, np.array(["a"]), torch.ones(1, requires_grad=True)], ids=range(4))
def test_what_cannot_be_packed_is_computed_again(value):
    with pytest.raises(PackingError):
        pack(value)
    assert Interrupting(1).run(lambda: resumable_call(lambda: value)) is value


def test_a_saved_step_gives_its_warnings_again():
    def step(item):
        warn(f"About {item}.")

    with pytest.warns(interp.InterpWarning):
        Interrupting(1).run(lambda: list(resumable(step, "ab")))
    with pytest.warns(interp.InterpWarning) as caught:
        Interrupting().run(lambda: list(resumable(step, "ab")))
    assert [str(one.message) for one in caught] == ["About a.", "About b."]


def test_a_step_is_not_taken_for_that_of_another_item_or_dependency():
    def analyze(items, factor):
        depends_on(factor)
        return list(resumable(lambda item: item * factor, items))

    Interrupting(2).run(lambda: analyze([1, 2, 3], 10))
    assert Interrupting().run(lambda: analyze([1, 5, 3], 10)) == [10, 50, 30]
    assert Interrupting().run(lambda: analyze([1, 2, 3], 7)) == [7, 14, 21]


def test_workers_are_given_only_the_steps_that_remain():
    given = []

    def workers(function, items):
        for item in items:
            given.append(item)
            yield function(item)

    def analyze():
        return list(Resumable(workers)(abs, [-1, -2, -3]))

    Interrupting(2).run(analyze)
    assert (Interrupting().run(analyze), given) == ([1, 2, 3], [-1, -2, -3])


def test_a_loop_goes_on_with_its_generator_as_it_was():
    def analyze():
        random, drawn = np.random.default_rng(0), []
        resumable_loop(lambda _: drawn.append(random.random()), range(5), [random, drawn])
        return drawn

    Interrupting(3).run(analyze)
    work = Interrupting()
    assert work.run(analyze) == np.random.default_rng(0).random(5).tolist()
    assert work.finished == 2


@pytest.mark.parametrize("damage", [lambda content: content[:-9], lambda content: content.replace(b"1234", b"4321")])
def test_damaged_work_is_done_again(damage):
    def analyze():
        return resumable_call(lambda: 1234)

    (work := Interrupting(1)).run(analyze)
    (path,) = work.folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    work = Interrupting()
    assert work.run(analyze) == 1234
    assert work.finished == 1
