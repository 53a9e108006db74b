import io

import pytest
import torch
from torch.nn.functional import gelu
from transformers import DynamicCache

import interp
from tests.analyzers.probes.cases import chat, chat_model, fitted, hidden

TEXTS = ["ba de cat fo", "gu ki", "lo ma ne bi du cat ka"]
KINDS = [
    {"pool": "max"},
    {"pool": "mean"},
    {"pool": "last"},
    {"kind": "linear", "pool": "max"},
    {"kind": "stable", "pool": "mean", "degree": 2, "rank": 2, "penalty": 0.1},
]


def by_the_formula(probe, ids):
    """Each prefix by itself, in float64, with nothing running."""
    weights = {name.removeprefix("readout."): tensor.double() for name, tensor in probe.tensors.items()}
    reads = probe["reads"]
    states = hidden(chat_model(), ids, [int(site.rpartition(".")[2]) for site in reads["sites"]])
    pool = {"max": lambda x: x.max(0).values, "mean": lambda x: x.mean(0), "last": lambda x: x[-1]}[reads["pool"]]
    found = [reads["prior"]]
    for end in range(2, len(ids) + 1):
        logit = weights["offset"]
        for site in range(states.shape[1]):
            x = states[1:end, site]
            if "mean" in weights:
                x = (x - weights["mean"][site]) / weights["scale"][site]
                for depth in range(2):
                    x = gelu(x @ weights[f"mlp.{depth}.weight"][site] + weights[f"mlp.{depth}.bias"][site])
            score = pool(x) @ weights["weight"][site] + weights["bias"][site]
            if "left" in weights:
                left, right = (pool(x) @ weights[s][site] + weights[f"{s}_bias"][site] for s in ("left", "right"))
                score = score + left @ right
            logit = logit + weights["mix"][site] * score
        found.append(float(logit.sigmoid()))
    return found


def assert_same(ours, theirs):
    assert list(map(len, ours)) == list(map(len, theirs))
    for one, other in zip(ours, theirs, strict=True):
        assert one == pytest.approx(other, abs=1e-4)


@pytest.mark.parametrize("settings", KINDS)
def test_a_batch_gives_each_prompt_the_static_probe_on_every_prefix(settings):
    probe = fitted(**settings)
    result = interp.trace(chat_model(), TEXTS, probe)
    assert_same(result["trajectories"], [by_the_formula(probe, prompt["token_ids"]) for prompt in result.prompts])
    assert_same(result["trajectories"], [interp.trace(chat_model(), text, probe)["trajectories"][0] for text in TEXTS])


@pytest.mark.parametrize("settings", KINDS)
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"batch_size": 2}])
def test_the_live_trajectory_is_the_teacher_forced_one(settings, options):
    model, probe = chat_model(), fitted(**settings)
    monitor = probe.monitor(model)
    out = model.generate(TEXTS, max_new_tokens=6, monitor=monitor, **options)
    assert out.token_ids == model.generate(TEXTS, max_new_tokens=6).token_ids
    assert monitor.token_ids == [[*prompt, *new] for prompt, new in zip(out.prompt_ids, out.token_ids, strict=True)]
    assert_same(monitor.trajectories, [by_the_formula(probe, ids) for ids in monitor.token_ids])


@pytest.mark.parametrize("use_cache", [True, False])
def test_watching_the_users_own_padded_generate_ends_each_row_at_its_stop_token(use_cache):
    model, probe = chat_model(), fitted(pool="max")
    free = model.generate(TEXTS, max_new_tokens=6)
    stop = free.token_ids[1][2]
    rows = model.generate(TEXTS, max_new_tokens=6, stop_ids=stop)
    width = max(map(len, free.prompt_ids))
    mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in free.prompt_ids])
    ids = torch.tensor([[0] * (width - len(ids)) + ids for ids in free.prompt_ids])
    with model.watch(probe) as seen:
        model.module.generate(
            ids, attention_mask=mask, max_new_tokens=6, eos_token_id=stop, pad_token_id=0, use_cache=use_cache
        )
    # transformers never feeds the last token of the longest reply.
    expected = [[*prompt, *new[:5]] for prompt, new in zip(rows.prompt_ids, rows.token_ids, strict=True)]
    assert len(rows.token_ids[1]) <= 3
    assert seen.token_ids == expected
    assert_same(seen.result()["trajectories"], [by_the_formula(probe, row) for row in expected])


def test_a_callback_sees_each_generated_token_and_stops_only_its_row():
    model, probe, readings = chat_model(), fitted(pool="last"), []
    free = model.generate(TEXTS, max_new_tokens=6, stop_ids=[])

    def on_token(reading):
        readings.append(reading)
        return reading.row == 1 and reading.position == len(free.prompt_ids[1]) + 1

    monitor = probe.monitor(model, on_token)
    out = model.generate(TEXTS, max_new_tokens=6, stop_ids=[], monitor=monitor)
    assert out.token_ids == [free.token_ids[0], free.token_ids[1][:2], free.token_ids[2]]
    assert out.halted == [False, True, False]
    for row, prompt in enumerate(free.prompt_ids):
        assert [r.token_id for r in readings if r.row == row] == out.token_ids[row]
        assert [r.probability for r in readings if r.row == row] == monitor.trajectories[row][len(prompt) :]
    logging = probe.monitor(model, lambda reading: io.StringIO().write("x"))
    assert not any(model.generate(TEXTS, max_new_tokens=3, monitor=logging).halted)


def test_a_threshold_stops_a_row_at_its_first_token_above_it_in_our_call_and_the_users():
    model, probe = chat_model(), fitted(pool="last")
    free = interp.trace(model, TEXTS[2], probe, max_new_tokens=12)
    start, values = free["spans"][0]["prompt"][1], free["trajectories"][0]
    first = max(range(start, len(values) - 3), key=values.__getitem__)
    threshold = values[first] - 1e-4
    stopped = interp.trace(model, TEXTS[2], probe, max_new_tokens=12, stop_above=threshold)
    assert stopped["stopped_at"] == [first]
    assert_same(stopped["trajectories"], [values[: first + 1]])
    with model.watch(probe.monitor(model, stop_above=threshold)) as seen:
        ids = torch.tensor([free.prompts[0]["token_ids"][:start]])
        out = model.module.generate(ids, max_new_tokens=12, stopping_criteria=[seen.stopping_criterion], pad_token_id=0)
    assert (seen.stopped_at, out.shape[1]) == ([first], first + 2)


def test_each_cached_step_gives_the_probe_one_token_however_long_the_text(monkeypatch):
    model, probe, widths = chat_model(), fitted(pool="mean"), []
    readout = type(probe.scorer.readout)
    encode = readout.encode
    monkeypatch.setattr(readout, "encode", lambda self, states: widths.append(states.shape[1]) or encode(self, states))
    model.generate(TEXTS[0], max_new_tokens=30, stop_ids=[], monitor=probe)
    assert widths == [7] + [1] * 30


def test_a_second_call_adds_rows():
    model, probe = chat_model(), fitted(pool="max")
    monitor = probe.monitor(model)
    for texts in (TEXTS, TEXTS[:2], TEXTS):
        model.generate(texts, max_new_tokens=2, monitor=monitor, batch_size=1)
    assert_same(monitor.trajectories, [monitor.trajectories[row] for row in (0, 1, 2, 0, 1, 0, 1, 2)])


def test_a_cache_that_the_probe_did_not_see_filled_is_refused():
    model, cache = chat_model(), DynamicCache()
    with torch.no_grad():
        model.module(torch.tensor([[20, 21, 22]]), past_key_values=cache)
        with pytest.raises(interp.InterpError, match="starts at position 3"), model.watch(fitted(pool="max")):
            model.module(torch.tensor([[23]]), past_key_values=cache)


def test_a_probe_of_replies_leaves_the_prompt_unread_live_and_teacher_forced():
    model = chat_model()
    rows = [{"text": f"ba {i}", "response": "de cat" if i % 2 else "de fo", "label": i % 2} for i in range(40)]
    probe = interp.fit(model, rows, "probe", kind="linear", chat=True, skip_prompt=True, permutations=1)
    live = interp.trace(model, [chat("gu ki")], probe, max_new_tokens=4)
    length = live["spans"][0]["prompt"][1]
    assert live["trajectories"][0][:length] == [0.5] * length
    assert_same(live["trajectories"], interp.trace(model, live.prompts[0]["token_ids"], probe)["trajectories"])
    with pytest.raises(interp.InterpError, match="read no token"):
        interp.trace(model, [chat("gu ki")], probe)
    with pytest.raises(interp.InterpError, match="fitted on chats"):
        interp.trace(model, "gu ki", probe, max_new_tokens=2)
    with model.watch(probe) as seen:  # in a plain forward pass, nothing counts as generated
        model.module(torch.tensor([live.prompts[0]["token_ids"]]))
    with pytest.raises(interp.InterpError, match="read no token"):
        seen.result()


def test_a_probe_refuses_a_model_that_it_was_not_fitted_on():
    probe, other = fitted(pool="max"), chat_model(seed=1)
    for attempt in (
        lambda: interp.trace(other, TEXTS, probe),
        lambda: other.generate(TEXTS, monitor=probe),
        lambda: other.watch(probe).__enter__(),
    ):
        with pytest.raises(interp.InterpError, match="is another model"):
            attempt()
    assert interp.trace(other, TEXTS, probe, check_model=False).settings["check_model"] is False


def test_a_result_reopens_and_keeps_text_as_text(tmp_path):
    result = interp.trace(
        chat_model(), [chat("ba de", "<think>fo cat</think>gu")], interp.open(fitted(pool="max").save(tmp_path / "p"))
    )
    opened = interp.open(result.save(tmp_path / "result.json"))
    frame = opened.to_frame()
    assert "".join(frame[frame["span"] == "reasoning"]["token"]) == "fo cat"
    assert opened.series()[0][1].tolist() == frame[frame["span"] == "reasoning"]["probability"].tolist()
    page = opened.to_html()
    assert "&lt;think&gt;" in page
    assert "<think>" not in page
    assert all(control in page for control in ("length alone", "TF-IDF", "permuted labels"))
