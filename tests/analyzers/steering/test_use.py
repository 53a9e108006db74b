"""What all steers promise: as edits, on disk, and without interp."""

import copy
import runpy
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import interp
from interp.analyzers.fitting.export import export_files
from interp.analyzers.steering.fitted import module_paths
from interp.analyzers.steering.gss.edit import gated_steer
from tests.analyzers.steering.cases import SECRETS, contrast, dial, gss, memoriser
from tests.models import FAMILIES, ROWS, assert_near, random_vector, tiny_model

STEERS = {
    "gss": gss,
    "gss with a run": lambda: gss(run_length=2, quantile=0.8, strengths=3.0),
    "dial": lambda: dial().with_control(-2),
    "film": lambda: dial().film.with_control(6),
    "contrast": contrast,
    "ablation": lambda: contrast().using(layer=0, ablate=True),
}
PROMPTS = [SECRETS[0][:5], SECRETS[1][:3], SECRETS[2][:4]]
IDS = torch.tensor([[0] * (5 - len(ids)) + ids for ids in PROMPTS])
MASK = torch.tensor([[0] * (5 - len(ids)) + [1] * len(ids) for ids in PROMPTS])


@pytest.fixture(params=STEERS)
def steer(request):
    return STEERS[request.param]()


def own_generate(module, **options):
    options |= {"max_new_tokens": 6, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(module.generate(IDS, attention_mask=MASK, **options).logits, dim=1)


def test_strength_zero_leaves_the_logits_bit_identical(steer):
    model = memoriser()
    plain = own_generate(model.module)
    for zero in (0, [0, 0, 0]):
        with model.edit(steer.with_strength(zero)):
            assert torch.equal(own_generate(model.module), plain)


def test_cached_uncached_and_the_users_own_generation_agree(steer):
    model = memoriser()
    with model.edit(steer):
        cached, uncached = (own_generate(model.module, use_cache=use) for use in (True, False))
        ours = [model.generate(PROMPTS, max_new_tokens=6, use_cache=use).token_ids for use in (True, False)]
    assert_near(cached, uncached)
    assert ours == [cached.argmax(-1).tolist()] * 2
    assert (cached - own_generate(model.module)).abs().max() > 0.1


@pytest.mark.parametrize("fitted", [gss, dial, contrast])
def test_a_reopened_steer_is_the_same_steer(fitted, tmp_path):
    reopened, hidden = interp.open(fitted().save(tmp_path)), 5 * random_vector(2, 9, 32)
    assert type(reopened) is type(fitted())
    assert torch.equal(reopened.unchecked_edit().apply(hidden), fitted().unchecked_edit().apply(hidden))


def test_another_model_is_refused(steer):
    with pytest.raises(interp.InterpError, match=r"is another model: its activations at 'resid_post.\d' differ"):
        tiny_model("gpt2", num_hidden_layers=2).edit(steer)
    wider = tiny_model("gpt2", hidden_size=48)
    with pytest.raises(interp.InterpError, match="vectors of width 32"), wider.edit(replace(steer, check_model=False)):
        wider.generate(ROWS)


def test_an_unchecked_model_is_recorded_with_the_edit(steer):
    for use, expected in ((steer, None), (steer.using(check_model=False), False)):
        with memoriser().edit(use):
            (edit,) = interp.trace(memoriser(), ROWS[0], "generate", max_new_tokens=1).edits
        assert (edit.get("check_model"), edit["site"]) == (expected, steer.unchecked_edit().site)


def test_a_model_that_differs_only_above_the_site_is_refused():
    module = copy.deepcopy(memoriser().module)
    module.transformer.h[1].mlp.c_proj.weight.data *= 1.5
    with pytest.raises(interp.InterpError, match=r"at 'resid_post\.1' differ"):
        interp.load(module).edit(gss())


def test_the_export_steers_as_interp_does(steer, tmp_path):
    folder, model = steer.save(tmp_path) / "export", memoriser()
    exported = runpy.run_path(str(folder / "steer.py"))
    exported["check"](folder)
    with model.edit(steer):
        expected = own_generate(model.module)
    with exported["attached"](model.module, folder):
        own_generate(model.module)  # whose state must not reach the next call
        assert_near(own_generate(model.module), expected)


def test_the_exported_check_runs_without_interp_and_notices_a_wrong_formula(tmp_path):
    script = dial().save(tmp_path) / "export" / "steer.py"
    code = "import runpy, sys; sys.modules['interp'] = None; runpy.run_path(sys.argv[1], None, '__main__')"
    assert (
        "matches"
        in subprocess.run([sys.executable, "-c", code, script], capture_output=True, text=True, check=True).stdout
    )
    script.write_text(script.read_text().replace(".sigmoid()", ".tanh()"))
    with pytest.raises(AssertionError):
        runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("family", [*FAMILIES, "gemma2", "mixtral"])
@pytest.mark.parametrize("site", ["resid_post.1", "mlp_out.1"])
def test_the_exported_module_path_is_the_site(family, site, tmp_path):
    model, ids = tiny_model(family), torch.tensor(ROWS[:1])
    steer = gated_steer(
        site, 1, probes=random_vector(32, 1), steers=random_vector(32, 1, seed=1), thresholds=torch.ones(1)
    )
    (tmp_path / "export").mkdir()
    for name, content in export_files(steer, module_paths(model, [site])[site], random_vector(2, 32), {}).items():
        (tmp_path / name).write_bytes(content)
    with model.edit(steer):
        expected = model.module(ids).logits
    with runpy.run_path(str(tmp_path / "export/steer.py"))["attached"](model.module, tmp_path / "export"):
        assert_near(model.module(ids).logits, expected)
