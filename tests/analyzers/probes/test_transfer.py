import copy
from functools import cache

import pytest
import torch
from sklearn.linear_model import Ridge as PeerRidge

import interp
from interp.analyzers.probes.transfer.quotient import Ridge, through, visible_basis
from tests.analyzers.probes.cases import chat, chat_model, fitted, planted, tokenizer
from tests.analyzers.probes.test_polynomials import normal


@cache
def probe(word="cat"):
    rows = [row | {"label": word in row["text"]} for row in planted()]
    return interp.fit(chat_model(), rows, "probe", kind="linear", layers=0, pool="mean", permutations=1)


@cache
def reordered():
    """The same function, with the coordinates of its residual stream in another order."""
    module = copy.deepcopy(chat_model().module)
    order = torch.randperm(module.config.hidden_size, generator=torch.Generator().manual_seed(0))
    for name, weight in module.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            weight.data = weight.data[order]
        elif not name.endswith("bias"):
            weight.data = weight.data[..., order]
    return interp.load(module, tokenizer=tokenizer())


def test_inside_the_bank_the_quotient_gives_full_state_ridge_transfer():
    target, bank = normal(80, 7) + 2, normal(3, 10, seed=1)
    source = target @ normal(7, 10, seed=2) + normal(80, 10, seed=3)
    basis, weight = visible_basis(torch.cat([bank, bank[:1] - bank[1:2]])), bank[0] + 2 * bank[2]
    on_quotient, coverage = through(basis, weight, 0.7, source)
    moved = Ridge(target).fit(source @ basis.T, 0.05).then(on_quotient)
    centred, new = target - target.mean(0), normal(5, 7, seed=4)
    peer = PeerRidge(alpha=0.05 * float(torch.linalg.eigvalsh(centred.T @ centred).mean())).fit(target, source)
    assert (len(basis), coverage) == (3, pytest.approx(1))
    assert on_quotient.matrix[:, 0].numpy() == pytest.approx((basis @ weight).numpy())
    assert moved(new)[:, 0].numpy() == pytest.approx(peer.predict(new) @ weight.numpy() + 0.7, abs=1e-9)


def test_coverage_is_the_share_in_whitened_coordinates_whatever_the_basis():
    white = torch.linalg.qr((raw := normal(50, 3)) - raw.mean(0)).Q
    bank, weight, mixing = torch.eye(3, dtype=torch.float64)[:1], white.new_tensor([3, 4, 0]), normal(3, 3, seed=1)
    back = torch.linalg.inv(mixing)
    assert through(visible_basis(bank), weight, 0, white)[1] == pytest.approx(9 / 25)
    assert through(visible_basis(bank @ back.T), back @ weight, 0, white @ mixing)[1] == pytest.approx(9 / 25)


def test_a_probe_moved_to_a_reordered_copy_gives_the_same_trajectories_with_no_labels(tmp_path):
    texts = [row["text"] for row in planted(seed=1)]
    moved = interp.fit(reordered(), texts, "probe-transfer", probe=probe(), source=chat_model())
    assert moved["r2"] > 0.999 > 0.3 > moved["map_controls"]["shuffled_pairs"]["r2"]
    opened = interp.open(moved.save(tmp_path / "moved"))
    ours, theirs = interp.trace(reordered(), texts[1], opened), interp.trace(chat_model(), texts[1], probe())
    assert ours["trajectories"][0] == pytest.approx(theirs["trajectories"][0], abs=0.02)
    with pytest.raises(interp.InterpError, match="is another model"):
        interp.trace(chat_model(), texts[1], opened)


def test_labels_only_score_it_and_a_bank_that_misses_it_is_pointed_out():
    rows, settings = planted(seed=1), {"probe": probe(), "source": chat_model()}
    moved = interp.fit(reordered(), rows, "probe-transfer", bank=[probe(), probe("b")], **settings)
    assert moved["auroc"]["value"] == pytest.approx(moved["controls"]["source"]["auroc"]["value"], abs=0.01)
    assert (moved["rank"], moved["coverage"]) == (2, pytest.approx(1))
    with pytest.warns(interp.InterpWarning, match="covers only|held-out R²"):
        missed = interp.fit(reordered(), rows, "probe-transfer", bank=[probe("b")], **settings)
    assert missed["coverage"] == pytest.approx(moved["map_controls"]["left_out"]["coverage"])
    assert len(missed.cautions) == 2


def test_a_pooled_probe_and_the_wrong_source_are_refused():
    for given, source, message in (
        (fitted(pool="max"), chat_model(), "only a linear"),
        (probe(), reordered(), "another"),
    ):
        with pytest.raises(interp.InterpError, match=message):
            interp.fit(reordered(), planted(seed=1), "probe-transfer", probe=given, source=source)


def test_a_given_split_holds_without_labels():
    rows = [{"text": row["text"], "split": "test" if i < 3 else "train"} for i, row in enumerate(planted(seed=1))]
    sizes = interp.fit(reordered(), rows, "probe-transfer", probe=probe(), source=chat_model())["sizes"]
    assert (sizes["train"] + sizes["validation"], sizes["test"]) == (157, 3)


def test_a_probe_that_stops_at_the_answer_is_moved_without_reading_it():
    def answered(answer):
        return [row | {"text": f"why {i}", "response": f"{row['text']}={answer}"} for i, row in enumerate(planted(100))]

    reading = {"chat": True, "until_answer": True, "answer_marker": "="}
    own = interp.fit(chat_model(), answered("ba"), "probe", kind="linear", layers=0, pool="mean", penalty=1, **reading)
    first, second = (
        interp.fit(
            reordered(), [row | {"label": None} for row in rows], "probe-transfer", probe=own, source=chat_model()
        )
        for rows in (answered("ba"), answered("cat cat"))
    )
    assert torch.equal(first.direction, second.direction)
    (spans,) = interp.trace(reordered(), [chat("why", "ba de=fo")], first)["spans"]
    assert (len(range(*spans["reasoning"])), len(range(*spans["answer"]))) == (3, 2)
