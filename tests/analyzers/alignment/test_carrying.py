import numpy as np
import pytest
import torch

import interp
from interp.analyzers.conformance import sample_data, sample_model, sample_prompts
from tests.analyzers.alignment.cases import QUICK, align, command
from tests.analyzers.alignment.conforming import other_model, shadow
from tests.analyzers.needs import needs
from tests.models import assert_near, random_vector

pytestmark = pytest.mark.filterwarnings("ignore::interp.errors.InterpWarning")
PROMPTS = [{"text": p.text, "answer": p.answer, "contrast": p.contrast} for p in sample_prompts()]


def test_a_direction_goes_through_the_linear_map_and_only_a_point_gets_the_mean(tmp_path):
    x, mixing, shift = random_vector(300, 6) + 5, random_vector(6, 9, seed=1), random_vector(9, seed=2)
    fitted = interp.open(align(x, x @ mixing + shift).save(tmp_path / "map"))
    v = random_vector(2, 3, 6, seed=3)
    assert_near(fitted.carry(v), v @ mixing)
    assert_near(fitted.carry(v, point=True), v @ mixing + shift)
    assert_near(fitted.carry((v @ mixing).numpy(), reverse=True), v)
    assert not fitted.carry(torch.zeros(6)).any()
    outside = torch.linalg.svd(mixing).Vh[-1]
    inside = mixing[0] / mixing[0].norm()
    assert fitted.kept(torch.stack([outside, inside + outside]), reverse=True).tolist() == pytest.approx(
        [0, 0.5], abs=1e-5
    )
    with pytest.raises(interp.InterpError, match=r"have 6 entries.*\[9\]"):
        fitted.carry(shift)


@pytest.fixture(scope="module")
def carried():
    source, target = other_model(), sample_model()
    sites = {"site": "resid_post.0", "target_site": "resid_post.1", "layers": False, "untrained": False}
    alignment = interp.fit(source, sample_data(), "alignment", target=target, **sites, **QUICK)
    settings = {"alignment": alignment, "vector": random_vector(32), "strength": 3, "controls": 4}
    return target, alignment, interp.fit(target, PROMPTS, "carry", **settings)


def test_the_carried_direction_is_tried_as_a_plain_hook_would_add_it(carried):
    target, alignment, steer = carried
    vector, shifts = 3 * alignment.carry(random_vector(32)), []

    def add(module, args, output):
        return torch.cat([output[:, :-1], output[:, -1:] + vector], 1)

    for prompt in target.tokenize(sample_prompts()):
        ids, answers = torch.tensor([prompt.ids]), target.answers(prompt)
        with target.module.transformer.h[1].register_forward_hook(add):
            hooked = target.module(ids).logits
        with target.edit(steer):
            assert_near(target.capture(prompt, "logits")["logits"], hooked.detach())
        change = (hooked - target.module(ids).logits)[0, -1]
        shifts.append((change[answers.answer_ids[0]] - change[answers.contrast_ids[0]]).item())
    assert steer["carried"]["shift"]["value"] == pytest.approx(np.mean(shifts), abs=1e-4)
    assert steer["random"]["p"] == (1 + sum(s >= np.mean(shifts) for s in steer["random"]["shifts"])) / 5


def test_a_contrast_is_carried_from_the_layer_and_the_model_that_the_map_starts_in(carried):
    target, alignment, _ = carried
    settings = dict(needs("contrast"))
    contrast = interp.fit(other_model(), settings.pop("data"), "contrast", **settings)
    assert_near(alignment.carry(contrast), alignment.carry(contrast.tensors["vectors"][0, 0]))
    with pytest.raises(interp.InterpError, match=r"at 'resid_post\.2', and the map starts at 'resid_post\.0'"):
        alignment.carry(contrast.using(layer=2))
    with pytest.raises(interp.InterpError, match="starts in another model"):
        alignment.carry(contrast, reverse=True)
    with pytest.raises(interp.InterpError, match="leads to"):
        interp.fit(other_model(), PROMPTS, "carry", alignment=alignment, vector=contrast)
    with pytest.raises(interp.InterpError, match="needs an 'answer'"):
        interp.fit(target, sample_data(), "carry", alignment=alignment, vector=contrast)
    assert alignment.using(check_model=False).carry(contrast, reverse=True).shape == (32,)


def test_the_commands_carry_a_saved_vector_and_generate_with_it(carried, tmp_path, monkeypatch, capsys):
    import json

    target, alignment, steer = carried
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("interp.cli.options.load_model", lambda *_, **__: target)
    alignment.save("map")
    np.save("v.npy", random_vector(32))
    (tmp_path / "p.json").write_text(json.dumps(PROMPTS))
    line = "fit carry --data p.json --set alignment=map --set vector=v.npy --set controls=1 --out steer"
    assert command(capsys, line)[0] == 0
    code, out, _ = command(capsys, "generate Hello -n 4 --with ./steer --set strength=40 --json -")
    plain, steered = (run["token_ids"] for run in json.loads(out)["results"][0]["runs"])
    with target.edit(steer.with_strength(40)):
        assert (code, steered) == (0, target.generate("Hello", max_new_tokens=4).token_ids[0])
    assert plain != steered


def test_a_sweep_gives_each_prompt_what_its_strength_gives_alone(carried):
    target, _, steer = carried
    swept = interp.trace(
        target, ["Hello", "Bye now"], "generate", using=steer.with_strength([-40, 40]), max_new_tokens=4
    )
    expected = []
    for strength in (0, -40, 40):
        with target.edit(steer.with_strength(strength)):
            expected += target.generate(["Hello", "Bye now"], max_new_tokens=4).token_ids
    assert [run["token_ids"] for run in swept["runs"]] == expected
    assert expected[2:4] != expected[4:]


def test_another_target_is_tried_on_request(carried):
    settings = {"alignment": carried[1], "vector": random_vector(32), "controls": 1, "check_model": False}
    assert interp.fit(other_model(), PROMPTS, "carry", **settings).settings["alignment"]["check_model"] is False


def test_what_is_fitted_from_a_shadow_still_knows_its_model(carried):
    target, own = carried[0], shadow()
    alignment = interp.fit(None, own, "alignment", target=own, **QUICK)
    cast = interp.fit(None, own, "cast", shadow=own, steps=1)
    assert alignment.model == cast.model == other_model().describe()
    assert cast.embed(other_model(), ["Hello"]).isfinite().all()
    for use in (alignment.check, lambda model: cast.embed(model, ["Hello"])):
        with pytest.raises(interp.InterpError, match="is another model"):
            use(target)
