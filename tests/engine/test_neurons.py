"""A neuron as a site, and the weight views in the field's words."""

import pytest
import torch

import interp
from tests.interop.peers import bridge, raw
from tests.models import ROWS, assert_near, tiny_model
from tests.plain_hooks import hooked_logits, plain_sites


@pytest.mark.parametrize("kind", ["mlp_pre", "mlp_post"])
def test_a_neuron_is_one_column_of_its_layer(tiny, kind):
    acts, last = tiny.capture(ROWS, [f"{kind}.1.5", f"{kind}.2"]), tiny.capture(ROWS, f"{kind}.*.5", at=-1)
    pooled = tiny.capture(ROWS, f"{kind}.1.5", pool="mean")
    for row, ids in enumerate(ROWS):
        plain = plain_sites(tiny.module, ids)
        assert_near(acts[f"{kind}.1.5"][row, : len(ids)], plain[f"{kind}.1"][0, :, 5])
        assert_near(acts[f"{kind}.2.7"][row, : len(ids)], plain[f"{kind}.2"][0, :, 7])
        assert_near(last[f"{kind}.2.5"][row], plain[f"{kind}.2"][0, -1, 5], 1e-3)
        assert_near(pooled[f"{kind}.1.5"][row], plain[f"{kind}.1"][0, :, 5].mean(), 1e-3)


@pytest.mark.parametrize(
    ("edit", "change"),
    [
        (interp.Ablate("mlp_post.1.5"), lambda x: x[:, 5].zero_()),
        (interp.Ablate("mlp_post.1", heads=[5, 9], at=-1), lambda x: x[-1].index_fill_(0, torch.tensor([5, 9]), 0)),
        (interp.Add("mlp_post.1.5", torch.tensor(3.0), at=1), lambda x: x[1, 5].add_(3)),
        (interp.Replace("mlp_post.1.5", 4.0), lambda x: x[:, 5].fill_(4)),
        (interp.Apply("mlp_post.1.5", lambda x: 9 * x), lambda x: x[:, 5].mul_(9)),
    ],
)
def test_an_edit_of_a_neuron_equals_a_plain_hook(tiny, edit, change):
    with tiny.edit(edit):
        logits = tiny.capture(ROWS, "logits", at=-1)["logits"]
    expected = torch.stack([hooked_logits(tiny.module, ids, {"mlp_post.1": change})[-1] for ids in ROWS])
    assert_near(logits, expected, 1e-5)
    assert (expected - tiny.capture(ROWS, "logits", at=-1)["logits"]).abs().max() > 1e-4


def test_a_neuron_is_read_while_generating_and_into_a_store(tmp_path):
    model = tiny_model("llama")
    out = model.generate([ROWS[0]], max_new_tokens=3, capture="mlp_post.1.5", stop_ids=[])
    plain = plain_sites(model.module, ROWS[0] + out.token_ids[0])["mlp_post.1"][0, :, 5]
    assert_near(out.activations["mlp_post.1.5"][0], plain[-3:])
    interp.capture(model, [{"input_ids": ROWS[0]}], "mlp_post.1.5", out=tmp_path / "store")
    stored = torch.cat(list(interp.open(tmp_path / "store").token_batches("mlp_post.1.5", 99)))
    assert_near(stored.flatten().sort().values, plain[:-3].sort().values)


def test_a_neuron_that_does_not_exist_is_refused():
    with pytest.raises(interp.InterpError, match="has neurons 0 to"):
        tiny_model("gpt2").capture(ROWS, "mlp_post.1.9999")


def test_w_e_and_the_ov_and_qk_circuits_equal_transformerlens():
    model, theirs = raw("gpt2"), bridge("gpt2", compatible=True)
    assert_near(model.embeddings([3, 9]), model.module.transformer.wte.weight[[3, 9]].detach())
    assert_near(model.weights.attention(1).ov(2), theirs.OV[1, 2].AB.detach())
    assert_near(model.weights.attention(1).qk(2), theirs.QK[1, 2].AB.detach())


@pytest.mark.parametrize(
    ("text", "substring", "found"),
    [("The Eiffel Tower is", "Eiffel Tower", (4, 16)), ("Anna met Ann", "Ann", (9, 12)), ("東京の塔", "京", (1, 2))],
)
def test_a_span_is_found_by_its_substring(text, substring, found):
    assert interp.Prompt(text, spans={"s": substring}).spans == {"s": found}
    assert interp.Prompt([{"role": "user", "content": text}], spans={"s": substring}).spans == {"s": found}


@pytest.mark.parametrize(("substring", "message"), [("John", r"2 times.*\(0, 4\) or \(9, 13\)"), ("Mary", "is not in")])
def test_a_substring_must_be_there_once(substring, message):
    with pytest.raises(interp.InterpError, match=message):
        interp.Prompt("John met John", spans={"s": substring})


def test_a_file_names_spans_in_columns(tmp_path):
    (path := tmp_path / "facts.csv").write_text(
        "text,corrupt,span:Subject,corrupt_span:Subject\nIn 1999 it,In May it,1999,May\nOn Mars,On Io,Mars,\n"
    )
    first, second = interp.prompts(path)
    assert (first.spans, first.corrupt_spans) == ({"Subject": (3, 7)}, {"Subject": (3, 6)})
    assert (second.spans, second.corrupt_spans) == ({"Subject": (3, 7)}, {})
