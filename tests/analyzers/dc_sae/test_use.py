import json
import subprocess
import sys
import warnings
from dataclasses import replace

import pandas
import pytest
import torch

import interp
from interp.analyzers.conformance import sample_model
from interp.analyzers.dc_sae.steering.judge import Judge, JudgedText
from tests.analyzers.dc_sae.cases import fit, planted_rows, worded_rows
from tests.models import ROWS, assert_near, tiny_model

TEXT = worded_rows()[3]["text"]


@pytest.fixture(scope="module")
def model():
    return sample_model()


@pytest.fixture(scope="module")
def fitted(model):
    return fit(model, worded_rows(), steps=30, latents=24)


@pytest.fixture(scope="module")
def folder(fitted, tmp_path_factory):
    return fitted.save(tmp_path_factory.mktemp("saved") / "dcsae")


def test_saelens_opens_the_branches_without_us_and_the_whole_after_one_import(fitted, folder):
    code = f"""
import json, sys, torch
from sae_lens import SAE
x, folder = torch.arange(64.0).view(2, 32).sin() * 3, {str(folder)!r}
branches = [SAE.load_from_disk(f"{{folder}}/{{name}}") for name in ("identity", "variation")]
assert "interp" not in sys.modules and {{type(one).__name__ for one in branches}} == {{"TopKSAE"}}
import interp.interop.saes.dual
whole = SAE.load_from_disk(folder)
assert whole.cfg.metadata.hook_name == "blocks.1.hook_resid_post"
parts = torch.cat([one.encode(x) for one in branches], 1), sum(one(x) for one in branches) - whole.b_dec
print(json.dumps([one.tolist() for one in (whole.encode(x), whole(x), *parts)]))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    code = fitted.dictionary.encode(torch.arange(64.0).view(2, 32).sin() * 3)
    for theirs, ours in zip(json.loads(done.stdout), [code.dense(48), fitted.dictionary.decode(code)] * 2, strict=True):
        assert_near(torch.tensor(theirs), ours)


def test_attaching_and_tracing_give_the_same_features(model, fitted, folder):
    values = interp.attach_sae(model, folder).capture(TEXT).values[0]
    assert_near(interp.attach_sae(model, fitted).capture(TEXT).values[0], values)
    for branch, own in zip(("identity", "variation"), values.chunk(2, 1), strict=True):
        for source in (folder, fitted):
            assert_near(interp.attach_sae(model, source, sae_id=branch).capture(TEXT).values[0], own)
    result = interp.trace(model, TEXT, interp.open(folder), top=2)
    identity, variation = values[1:].amax(0).chunk(2)
    expected = [*identity.topk(2).indices.tolist(), *(24 + variation.topk(2).indices).tolist()]
    assert [one["feature"] for one in result["features"][0]] == expected
    for one in result["features"][0]:
        assert one["values"][0] is None
        assert_near(torch.tensor(one["values"][1:]), values[1:, one["feature"]])
    with pytest.raises(interp.InterpError, match="another model"):
        interp.attach_sae(sample_model(seed=1), fitted)


@pytest.mark.parametrize("site", ["z.1", "z.1.2", "q.0", "transformer.h.1.mlp.act"])
def test_heads_and_modules_attach_where_they_were_fitted(site):
    model = tiny_model("gpt2")
    fitted = fit(model, planted_rows()[:48], site=site, steps=2)
    x = model.capture(ROWS[0], site)[site][0].flatten(1)
    assert_near(interp.attach_sae(model, fitted).capture(ROWS[0]).values[0], fitted.dictionary.encode(x).dense(32))
    with model.edit(fitted.steer("p0")):
        moved = model.capture(ROWS[0], site)[site][0].flatten(1)
    assert_near((moved - x).norm(dim=1), torch.full([7], 0.5 * fitted["scale"]))


def test_one_feature_opens_by_itself(model, fitted, tmp_path):
    feature = int(fitted["density"].argmax())
    alone = interp.open(fitted.feature(feature).save(tmp_path / "one.json"))
    assert alone.to_html().count("<h2>Feature") == 1
    assert alone["galleries"] == interp.trace(model, TEXT, fitted, features=feature)["galleries"]
    texts = {row["text"] for row in worded_rows()}
    assert all(any(shown in text for text in texts) for shown in alone.to_frame().text)
    with pytest.raises(interp.InterpError, match="features 0 to 47, not 48"):
        fitted.feature(48)
    with pytest.raises(interp.InterpError, match="width 32, but its site has width 16"):
        interp.trace(tiny_model("gpt2", hidden_size=16), ROWS[0], replace(fitted, check_model=False))


def test_the_judge_knows_performers_and_works():
    passages = [
        JudgedText(f"{word} {work} {word}", work, who, who)
        for work in ("boat", "fig", "lamp", "well", "salt")
        for who, word in (("old", "saith"), ("new", "says"))
    ]
    judge = Judge(passages, passages)
    old, new = judge.performer(["he saith", "he says"], "old")
    assert old > 0.7 > 0.3 > new
    assert judge.work(["a fig", "a fig", "nothing"], ["fig", "boat", "fig"]).tolist() == [1, 0.375, 0.5]


def test_the_scored_steer_is_the_edit_that_it_saves(model, fitted, folder, tmp_path):
    settings = {"passages": 5, "max_new_tokens": 6, "temperature": 0.0, "top": 2, "strength": 2.0}
    with warnings.catch_warnings(action="ignore", category=interp.InterpWarning):
        steer = interp.fit(model, worded_rows(), "dc-sae-steering", sae=folder, toward="Bob", **settings)
    samples = pandas.DataFrame(steer["samples"])
    held = {(one["work"], one["performer"]) for one in fitted["renditions"] if one["held_out"]}
    assert set(zip(samples.work, samples.performer, strict=True)) <= {pair for pair in held if pair[1] != "Bob"}
    assert model.generate(list(samples.prompt), max_new_tokens=6).text == list(samples.unsteered)
    for edit in (interp.open(steer.save(tmp_path)), fitted.steer("Bob", top=2, strength=2.0)):
        with model.edit(edit):
            assert model.generate(list(samples.prompt), max_new_tokens=6).text == list(samples.features)
    assert list(samples.features) not in (list(samples[arm]) for arm in ("unsteered", "random"))
    swept = interp.trace(model, list(samples.prompt), "generate", using=steer.with_strength([0, 2]), max_new_tokens=6)
    assert [run["text"] for run in swept["runs"]] == [*samples.unsteered, *samples.unsteered, *samples.features]

    arms = steer.metrics["arms"]
    lead = arms["features"]["performer"]["value"] - arms["random"]["performer"]["value"]
    assert steer.metrics["against"]["random"]["performer"]["value"] == pytest.approx(lead)
