import numpy as np
import pytest
import torch
from scipy.stats import ortho_group

import interp
from tests.analyzers.alignment.cases import align, command, views
from tests.models import assert_near


@pytest.fixture(scope="module")
def planted():
    """Three models with four factors in common and four of their own. Only the first one's own hold the label."""
    random = np.random.default_rng(0)
    shared, private = random.normal(size=(1500, 4)), random.normal(size=(3, 1500, 4))
    mixings = [random.normal(size=(8, width)) for width in (8, 12, 16)]
    models = [np.hstack([shared, own]) @ mixing + 2 for own, mixing in zip(private, mixings, strict=True)]
    data = {"x": models[0], "label": (private[0, :, 0] > 0).astype(int)}
    return interp.fit(None, data, "joint-alignment", targets=models[1:], part=4), mixings


def test_the_joint_rotation_finds_the_planted_parts_and_what_each_holds(planted):
    joint, _ = planted
    assert joint["shared"] > 0.98
    assert abs(joint["private"]) < 0.07
    assert abs(joint["shuffled"]) < 0.2
    first, second, _ = ({part: found["value"] for part, found in own.items()} for own in joint["probes"]["models"])
    assert first["private"] > 0.95
    assert max(first["shared"], second["all"]) < 0.58
    for found in joint["dependence"][0].values():
        assert found["value"] == pytest.approx(found["permuted"], abs=0.02)


def test_vectors_are_divided_and_carried_in_each_models_own_space(planted):
    joint, mixings = planted
    shared, private = (torch.tensor(mixings[1][rows].sum(0)) for rows in (slice(4), slice(4, 8)))
    parts = joint.parts(shared + private, 1)
    assert_near(parts.shared + parts.private, shared + private)
    assert_near(parts.shared, shared, 0.15)
    assert_near(joint.carry(shared, 1, 2), torch.tensor(mixings[2][:4].sum(0)), 0.15)
    assert_near(joint.carry(torch.full([12], 2.0), 1, 2, point=True), torch.full([16], 2.0), 0.25)
    with pytest.raises(interp.InterpError, match="numbered 0 to 2"):
        joint.carry(shared, 1, 3)


def test_two_models_jointly_equal_their_pair_and_rotations_agree_wholly(tmp_path, monkeypatch, capsys):
    x, y, _ = views(300)
    assert interp.fit(None, x, "joint-alignment", targets=[y])["displacement"] == pytest.approx(
        align(x, y)["displacement"]
    )
    monkeypatch.chdir(tmp_path)
    for seed in range(3):
        np.save(f"{seed}.npy", x @ ortho_group.rvs(20, random_state=seed))
    assert command(capsys, "fit joint-alignment --data 0.npy --set targets=1.npy,2.npy --out joint")[0] == 0
    np.testing.assert_allclose(interp.open("joint")["pairs"], 1)
    with pytest.raises(interp.InterpError, match="do not fit in rank 8"):
        interp.fit(None, x, "joint-alignment", targets=[y], part=5)


def family(**changes):
    """Four parents on axes of their own, and three children each, which add one more axis of twice the length."""
    eye, parents = np.eye(16), np.repeat(np.arange(4), 3)
    names = np.array([*"ABCD", *"abcdefghijkl"])
    tree = {"x": np.vstack([eye[:4], eye[parents] + 2 * eye[4:]]), "label": names}
    return tree | {"parent": np.array([""] * 4 + list(names[parents]))} | changes


def test_the_hierarchy_of_a_worked_example():
    found = interp.fit(None, family(), "hierarchy")["models"][0]["raw"]
    values = {kind: [one["value"] for one in own.values()] for kind, own in found.items()}
    assert values["own"] == pytest.approx([1 / 5**0.5, 1 / 5, 0, 0])
    assert values["unrelated"] == pytest.approx([0, 0, -1 / 6**0.5, 2 / 6])


@pytest.mark.parametrize(
    ("parents", "message"),
    [
        ("    AAABBBCCCZZZ", "'Z' has no row of its own"),
        ("a   AAABBBCCCDDD", "own ancestor"),
        ("    AAAAAABBBBBB", "Too few"),
    ],
)
def test_a_tree_that_cannot_be_checked_is_refused(parents, message):
    with pytest.raises(interp.InterpError, match=message):
        interp.fit(None, family(parent=np.array(list(parents))), "hierarchy")
