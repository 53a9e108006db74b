from dataclasses import replace

import numpy as np
import pytest
import torch

import interp
from interp.analyzers.recall import CollisionResult, CollisionStudy, FactTable, TwoBlocks, train
from interp.analyzers.recall.collisions import PATTERNS
from interp.analyzers.recall.measurements import Effects, donor_facts, probe
from tests.models import assert_near, footprint

SMALL = FactTable("subject", strength=1.0, subjects=24, relations=8, answers=12, fillers=4, length=4)


@pytest.fixture(scope="module")
def network():
    network = TwoBlocks(SMALL, width=32, hidden=64)
    assert train(network, SMALL, 2000, batch_size=64, learning_rate=3e-3, stop_at=0.85).steps < 2000
    return network


def test_each_pattern_collides_where_it_says():
    def agreement(a, b):
        return (a == b).double().mean().item()

    chance, shared = pytest.approx(1 / 256, abs=0.005), pytest.approx(0.9**2, abs=0.02)
    subject, relation, answer, independent = (FactTable(pattern).table for pattern in PATTERNS)
    assert (agreement(subject[2:], subject[:-2]), agreement(subject[1:], subject[:-1])) == (shared, chance)
    assert (agreement(relation[:, 2:], relation[:, :-2]), agreement(relation[2:], relation[:-2])) == (shared, chance)
    assert answer.flatten().bincount().topk(4).values.sum() / 128**2 == pytest.approx(0.9, abs=0.02)
    assert (agreement(independent[2:], independent[:-2]), agreement(independent[:, 2:], independent[:, :-2])) == (
        chance,
        chance,
    )


def test_pairs_differ_in_the_subject_alone_and_in_their_answer():
    table = FactTable("answer")
    pairs = table.pairs(300, torch.Generator().manual_seed(0))
    assert torch.equal(pairs.clean != pairs.corrupt, pairs.clean < 128)
    assert set((pairs.clean < 128).nonzero()[:, 1].tolist()) == set(range(15))
    clean, corrupt = (table.table[tokens[tokens < 128], tokens[:, -1] - 128] for tokens in (pairs.clean, pairs.corrupt))
    assert torch.equal(clean, pairs.answers)
    assert (clean != corrupt).all()
    assert (clean != table.table[pairs.control[pairs.control < 128], pairs.clean[:, -1] - 128]).all()


@pytest.mark.parametrize("pattern", ["subject", "independent"])
def test_scrubbing_donors_agree_as_claimed(pattern):
    table, facts = replace(SMALL, pattern=pattern), torch.arange(len(SMALL))
    donors, classes = donor_facts(table, facts.numpy(), np.random.default_rng(0)), 2 if pattern == "subject" else 24
    assert all(torch.equal(donors[name] // 8 % classes, facts // 8 % classes) for name in ("A1", "M1"))
    assert (donors["A1"] % 8 != facts % 8).all()
    assert torch.equal(donors["M1"] % 8, facts % 8)
    assert torch.equal(table.table.flatten()[donors["M2"]], table.table.flatten())


@torch.no_grad()
def test_the_network_is_two_of_torchs_own_pre_norm_layers(network):
    tokens = SMALL.inputs(torch.arange(20), torch.Generator().manual_seed(0))
    stream = network.tokens(tokens) + network.positions.weight
    for attention, mlp in ((network.A1, network.M1), (network.A2, network.M2)):
        layer = torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True, norm_first=True)
        readers = (attention.query, attention.key, attention.value)
        layer.self_attn.in_proj_weight.copy_(torch.cat([reader.weight for reader in readers]))
        layer.self_attn.in_proj_bias.copy_(torch.cat([reader.bias for reader in readers]))
        layer.self_attn.out_proj, layer.norm1 = attention.out, attention.norm
        layer.norm2, layer.linear1, layer.linear2 = mlp.norm, mlp.up, mlp.down
        stream = layer(stream)
    assert_near(network(tokens), network.readout(stream[:, -1]))


@torch.no_grad()
def test_effects_match_the_formulas_on_the_raw_modules(network):
    pairs = SMALL.pairs(16, torch.Generator().manual_seed(0))

    def at_last(stream, change):
        return torch.cat([stream[:, :-1], stream[:, -1:] + change[:, -1:]], dim=1)

    def points(stream):
        return 100 * network.readout(stream[:, -1]).softmax(-1)[range(16), pairs.answers]

    def second_block(stream):
        middle = stream[:, -1:] + network.A2(stream)
        return middle, middle + network.M2(middle)

    embedded, clean = (network.tokens(tokens) + network.positions.weight for tokens in (pairs.corrupt, pairs.clean))
    a1_change = network.A1(clean) - network.A1(embedded)
    after_a1 = embedded + network.A1(embedded)
    after_m1 = after_a1 + network.M1(after_a1)
    after_a2, final = second_block(after_m1)
    patched = at_last(after_a1, a1_change)
    m1_change = (network.M1(patched) - network.M1(after_a1))[:, -1:]

    effects = Effects(interp.load(network), pairs)
    for ours, stream in [
        (effects.module("A1"), second_block(patched + network.M1(patched))[1]),
        (effects.edge("A1", "M1", strict=True), final + m1_change),
        (effects.edge("A1", "M1", strict=False), second_block(at_last(after_m1, m1_change))[1]),
        (effects.chain(), after_a2 + network.M2(after_a2 + m1_change)),
    ]:
        np.testing.assert_allclose(ours, points(stream) - points(final), atol=1e-3)


def test_a_probe_is_class_balanced_and_scored_on_held_out_rows():
    random = np.random.default_rng(0)
    labels, noise = (random.random(800) < 0.1).astype(int), random.normal(size=(800, 200))
    blind, seeing = (probe(features, labels, 0) for features in (noise, noise[:, :2] + 10 * labels[:, None]))
    assert blind.correct.mean() > 0.65
    assert blind.balanced(blind.correct, 0).value == pytest.approx(0.5, abs=0.12)
    assert seeing.balanced(seeing.correct, 0).value == 1
    assert seeing.balanced(seeing.shuffled, 0).value == pytest.approx(0.5, abs=0.12)


def test_the_small_study_separates_each_finding_from_its_control(network, tmp_path, monkeypatch):
    monkeypatch.setattr("interp.analyzers.recall.study.LEAST_POINTS", -np.inf)  # so small a model hardly uses M1
    before = footprint(network)
    result = CollisionStudy(pairs=100, scrubbed=400).run(network, SMALL)
    assert result["accuracy"] > 0.95
    assert result["probes"]["M2"]["balanced"]["low"] > result["probes"]["M2"]["shuffled"]["high"]
    # Only attention can bring the subject to the last position; which layer does so is the model's choice.
    assert any(
        result["modules"][name]["effect"]["low"] > result["modules"][name]["control"]["high"] for name in ("A1", "A2")
    )
    assert result["scrubbing"][0]["scrubbed"]["low"] > result["scrubbing"][0]["control"]["high"]
    edges = {(edge["sender"], edge["receiver"]): edge["strict"]["value"] for edge in result["edges"]}
    a1, m1 = (result["modules"][name]["effect"]["value"] for name in ("A1", "M1"))
    assert result["chain_share"]["strict"]["value"] == pytest.approx(edges["A1", "M1"] * edges["M1", "M2"] / (a1 * m1))
    # The last token is the same in both runs, so A1's clean output gives M1 its whole clean input.
    assert result["chain_share"]["joint"]["value"] == pytest.approx(edges["M1", "M2"] / a1, abs=1e-3)
    assert "Probes against patching" in result.to_html()
    assert len(result.to_frame()) == 4
    reopened = interp.open(result.save(tmp_path / "study.json"))
    assert (type(reopened), reopened.data) == (CollisionResult, result.data)
    assert footprint(network) == before


def test_an_untrained_model_gets_a_caution_and_no_shares():
    with pytest.warns(interp.InterpWarning, match="Was it trained"):
        result = CollisionStudy(pairs=50, scrubbed=10).run(TwoBlocks(SMALL, width=8, hidden=8), SMALL)
    assert set(result["chain_share"].values()) == {None}
    assert "not divided by" in repr(result)


def test_mistakes_are_named(network):
    with pytest.raises(interp.InterpError, match="one of subject"):
        FactTable("object")
    with pytest.raises(interp.InterpError, match="nothing to patch"):
        replace(SMALL, k=1).pairs(4, torch.Generator())
    with pytest.raises(interp.InterpError, match="and that table"):
        CollisionStudy().run(network, FactTable("subject"))
