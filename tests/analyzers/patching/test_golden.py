import json
from pathlib import Path

import numpy as np
import pytest

import interp

NAME_MOVERS = ["q.9.6", "q.9.9", "q.10.0"]
SWEEPS = {
    "activation_patching_z": ("activation-patching", {}),
    "path_to_logits": ("path-patching", {}),
    "path_to_logits_mlps_frozen": ("path-patching", {"through_mlps": False}),
    "path_to_name_mover_q": ("path-patching", {"receivers": NAME_MOVERS}),
}


def golden(name):
    data = json.loads((Path(__file__).parent / "golden" / f"{name}.json").read_text())
    return data, [
        interp.Prompt(p["clean_ids"], p["answer"], p["wrong_answer"], p["corrupt_ids"]) for p in data["pairs"]
    ]


def heads(effects, count):
    """The heads with the most negative effects, most negative first."""
    return [f"{index // 12}.{index % 12}" for index in np.argsort(effects, axis=None)[:count]]


@pytest.mark.parametrize("matrix", SWEEPS)
@pytest.mark.parametrize("name", ["ioi_A", "ioi_B"])
def test_each_matrix_equals_the_golden_one(gpt2, name, matrix):
    data, prompts = golden(name)
    analyzer, settings = SWEEPS[matrix]
    result = interp.trace(gpt2, prompts, analyzer, **settings)
    clean, corrupt, expected = data["clean_logit_diff"], data["corrupt_logit_diff"], np.array(data["matrices"][matrix])
    assert (result["axes"], result["why_plain"]) == (["layer", "head"], None)
    assert (result["clean"], result["corrupt"]) == pytest.approx((clean, corrupt), abs=1e-3)
    assert np.array(result["values"]) == pytest.approx(expected, abs=1e-3)
    effects, unpatched = np.array(result["effects"]), corrupt if analyzer == "activation-patching" else clean
    assert effects == pytest.approx((expected - unpatched) / (clean - corrupt), abs=1e-3)

    if (name, matrix) == ("ioi_A", "path_to_logits"):  # Wang et al.'s name movers and negative name movers
        assert set(heads(effects, 2)) == {"9.9", "9.6"}
        assert "10.0" in heads(effects, 4)
        assert set(heads(-effects, 2)) == {"10.7", "11.10"}
        assert "Noising: in the clean run" in repr(result)
        assert "Other heads are frozen and MLPs respond" in " ".join(repr(result).split())
    if (name, matrix) == ("ioi_A", "path_to_name_mover_q"):  # their S-inhibition heads
        assert set(heads(effects, 4)) == {"7.3", "7.9", "8.6", "8.10"}


@pytest.mark.parametrize(
    ("analyzer", "settings"),
    [
        ("activation-patching", {"site": "z.*.2"}),
        ("path-patching", {"site": "z.7"}),
        ("path-patching", {"site": "z.5", "receivers": ["q.9.1", "k.8.0", "v.10.2", "mlp_in.7"]}),
    ],
)
def test_other_real_models_agree_with_the_plain_path(pythia, smollm2, analyzer, settings):
    texts = [
        ("Then Anna and Tom argued, and Tom said to", " Anna"),
        ("When Tom met Mary at home, Tom gave it to", " Mary"),
    ]
    prompts = [interp.Prompt(text, answer, " Tom", " Sam".join(text.rsplit(" Tom", 1))) for text, answer in texts]
    # Pythia's scores reach 1e5, where float32 rounding alone moves its logits by 1e-2.
    for model, tolerance in ((pythia, 2e-2), (smollm2, 1e-3)):
        shared, plain = (interp.trace(model, prompts, analyzer, plain=plain, **settings) for plain in (False, True))
        assert shared["why_plain"] is None
        assert np.array(shared["values"]) == pytest.approx(np.array(plain["values"]), abs=tolerance)
