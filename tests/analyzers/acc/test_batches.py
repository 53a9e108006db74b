import pytest
import torch

import interp
from interp.analyzers.acc import ACC
from tests.analyzers.acc.cases import WIDE, random_rows, selective
from tests.findings import numbers
from tests.plain_hooks import plain_sites


def structure(circuit):
    nodes = [{**node, "attention": None} for node in circuit["nodes"]]
    return nodes, [(e["upstream"], e["downstream"], e["side"], e["channels"]) for e in circuit["edges"]]


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "gemma2", "olmo2", "gpt_oss"])
def test_a_batch_of_mixed_lengths_gives_the_circuits_of_its_single_prompts(family):
    model, ids = selective(family)
    if family == "gemma2":  # in float64, transformers' eager kernel gives NaN for padding beyond a sliding window
        model.module.float()
    rows = [ids[:6], ids, ids[:1], *random_rows(2, 9)]
    together = interp.trace(model, rows, **WIDE)["circuits"]
    assert sum(len(circuit["firings"]) for circuit in together) > 1
    for row, ours in zip(rows, together, strict=True):
        (alone,) = interp.trace(model, row, **WIDE)["circuits"]
        assert structure(ours) == structure(alone)
        assert numbers(ours) == pytest.approx(numbers(alone), abs=1e-5 if model.dtype == torch.float64 else 1e-3)


def test_gpt2_gives_the_same_circuits_in_a_batch(gpt2):
    prompts = interp.task(gpt2, "ioi", n=4)
    together, alone = (interp.trace(gpt2, prompts, batch_size=size)["circuits"] for size in (None, 1))
    assert len({len(circuit["token_ids"]) for circuit in together}) > 1
    for ours, theirs in zip(together, alone, strict=True):
        assert structure(ours) == structure(theirs)
        assert numbers(ours["edges"]) == pytest.approx(numbers(theirs["edges"]), abs=1e-3)


def test_every_head_node_has_the_models_own_attention_row():
    model, ids = selective("gpt2")
    circuit = interp.trace(model, [ids[:7], ids], **WIDE)["circuits"][0]
    sites, rows = plain_sites(model.module, ids[:7]), circuit["rows"]
    heads = {(n["layer"], n["head"], n["dest"]) for n in circuit["nodes"] if n["kind"] == "head"}
    assert {(row["layer"], row["head"], row["dest"]) for row in rows} == heads
    for row in rows:
        expected = sites[f"pattern.{row['layer']}"][0, row["head"], row["dest"], : row["dest"] + 1]
        assert row["weights"] == pytest.approx(expected.tolist(), abs=1e-6)


def test_batches_are_bounded_in_memory_and_shared_among_workers(gpt2):
    assert [len(batch) for batch in ACC()._batches(gpt2, [1000] * 3, workers=1)] == [1, 1, 1]
    assert ACC()._batches(gpt2, [5, 9, 7, 8], workers=2) == [[1, 3], [2, 0]]
    assert ACC(batch_size=2)._batches(gpt2, [5, 9, 7], workers=1) == [[1, 2], [0]]
