"""One budget sizes all work, a lack of memory is survived, and neither changes a number."""

import resource
from dataclasses import dataclass
from types import SimpleNamespace

import psutil
import pytest
import torch

import interp
from interp.analyzers.acc import patterns, removal
from interp.engine import Budget, at_once
from interp.engine.runtime import memory
from tests.analyzers.acc.cases import WIDE, random_rows, selective
from tests.analyzers.edges.cases import random_pairs
from tests.findings import assert_same_findings
from tests.models import ROWS, assert_near, tiny_model

CPU = torch.device("cpu")


def allow(monkeypatch, count):
    monkeypatch.setenv("INTERP_MEMORY_GB", str(count / 1e9))


def failing_above(model, rows):
    """A hook that runs out of memory in any larger batch, and the list of the batches that it saw."""
    seen = []

    def hook(_, args):
        seen.append(len(args[0]))
        if seen[-1] > rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    return model.module.get_input_embeddings().register_forward_pre_hook(hook), seen


def test_the_budget_is_half_of_what_is_free_rounded_down(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * 2**30))
    assert Budget.of(CPU) == Budget(32 * 2**30, 500e6)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (7 * 2**30, 80 * 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 20 * 2**30)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 18 * 2**30)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)
    assert Budget.of(torch.device("cuda")) == Budget(4 * 2**30, 4 * 2**30)
    allow(monkeypatch, 1e8)
    assert at_once(1e7) == 5
    monkeypatch.setenv("INTERP_MEMORY_GB", "2GB")
    with pytest.raises(interp.InterpError, match="positive number of gigabytes"):
        at_once(1)


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="Linux only")
def test_the_limits_of_a_container_and_of_the_process_count(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 3 * 2**28, limits[1]))
    try:
        assert Budget.of(CPU).most == 2**28
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    (tmp_path / "memory.max").write_text(f"{10 * 2**20}\n")
    (tmp_path / "memory.stat").write_text(f"anon {5 * 2**20}\nfile {4 * 2**20}\n")
    assert Budget.of(CPU).most == 2 * 2**20


def test_generation_counts_its_cache(monkeypatch):
    model, rows = tiny_model("llama"), random_rows(12, 4)
    expected = model.generate(rows, max_new_tokens=50, temperature=1.0, seed=0, stop_ids=[])
    cache = model.module(torch.tensor([rows[0] + expected.token_ids[0]])).past_key_values
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert model.footprint.cache(54) == held
    allow(monkeypatch, 10 * held)
    hook, seen = failing_above(model, 100)
    with hook:
        assert (
            model.generate(rows, max_new_tokens=50, temperature=1.0, seed=0, stop_ids=[]).token_ids
            == expected.token_ids
        )
    assert 1 < max(seen) <= 5


def test_a_batch_that_runs_out_of_memory_is_halved():
    model, rows = tiny_model("gpt2"), random_rows(8, 5)

    def use():
        out = model.generate(rows, max_new_tokens=3, capture="z.1", stop_ids=[])
        return model.capture(rows, "logits")["logits"], out.activations["z.1"]

    expected, (hook, seen) = use(), failing_above(model, 2)
    with hook:
        for ours, theirs in zip(use(), expected, strict=True):
            assert_near(ours, theirs)
    assert [size for size in seen if size > 2] == [8, 4, 8, 4]
    with failing_above(model, 0)[0], pytest.raises(torch.OutOfMemoryError):
        use()


def test_an_analyzer_that_runs_out_of_memory_is_run_again_with_smaller_steps():
    model = tiny_model("llama")
    pairs = random_pairs(model, 6, seed=0)
    expected = interp.trace(model, pairs, "eap")
    hook, seen = failing_above(model, 2)
    with hook:
        assert_same_findings(interp.trace(model, pairs, "eap"), expected, 1e-4)
    assert max(seen) == 6 * 5  # every step of every prompt


def test_work_that_cannot_be_divided_is_not_tried_again():
    calls = []

    @dataclass(frozen=True)
    class Greedy:
        def run(self, model, prompts):
            calls.append(at_once(100, 4))
            raise MemoryError

    with pytest.raises(MemoryError):
        interp.trace(tiny_model("gpt2"), ROWS, Greedy())
    assert calls == [4, 2, 1]


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda model, pair: model.capture([pair] * 100, "logits"), r"40 positions of 100 prompts.* 1.55 MB"),
        (lambda model, pair: model.generate(pair, max_new_tokens=20, stop_ids=[]), "KV cache of 60 tokens"),
        (lambda model, pair: interp.trace(model, pair, "acc"), r"ACC\+\+ on a prompt of 40 tokens"),
        (lambda model, pair: interp.trace(model, pair, "path-patching"), "Patching a prompt of 40 tokens"),
        (lambda model, pair: interp.trace(model, pair, "eap"), "edges of a prompt of 40 tokens"),
    ],
)
def test_work_that_cannot_fit_is_refused_before_it_starts_with_its_size(work, message, monkeypatch):
    model = tiny_model("gpt2")
    (pair,), lengths = random_pairs(model, 1, seed=0, length=40), []
    model.module.get_input_embeddings().register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    interp.trace(model, ROWS, "attribution")  # for the self-checks
    allow(monkeypatch, 40_000)
    with pytest.raises(interp.InterpError, match=f"{message}.* INTERP_MEMORY_GB allows 0.04 MB"):
        work(model, pair)
    assert 40 not in lengths


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma2"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("lens", {"last": 30}),
        ("eap", {}),
        ("eap", {"steps": 1, "replacement": "zero"}),
        ("acc", WIDE),
        ("activation-patching", {"metric": "kl"}),
    ],
)
def test_a_long_prompt_in_the_smallest_steps_gives_the_same(family, name, settings, monkeypatch):
    model = interp.load(selective(family)[0].module.double())
    pairs = random_rows(1, 30) if name == "acc" else random_pairs(model, 1, seed=1, length=30)
    expected = interp.trace(model, pairs, name, **settings)
    monkeypatch.setattr(Budget, "of", lambda device: Budget(1, 1))
    assert_same_findings(interp.trace(model, pairs, name, **settings), expected, 1e-5)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "gemma2", "olmo2", "gpt_oss"])
def test_bounds_and_blocks_give_the_circuit_of_ranking_everything(family, monkeypatch):
    model, rows = selective(family)[0], [*random_rows(2, 24), *random_rows(1, 9)]
    if family == "gemma2":  # in float64, transformers' eager kernel gives NaN for padding beyond a sliding window
        model.module.float()
    monkeypatch.setattr(removal, "_FIRST_MESSAGES", 10**6)
    expected = interp.trace(model, rows, **WIDE)
    assert sum(len(circuit["firings"]) for circuit in expected["circuits"]) > 3
    monkeypatch.setattr(removal, "_FIRST_MESSAGES", 2)
    monkeypatch.setattr(removal, "_FIRST_REMOVALS", 2)
    monkeypatch.setattr(patterns, "_BLOCK", 5)
    assert_same_findings(interp.trace(model, rows, **WIDE), expected, 1e-4)


def test_a_lack_of_memory_is_no_failed_self_check(monkeypatch):
    allow(monkeypatch, 1000)
    with pytest.raises(interp.InterpError, match=r"^A capture of 6 position"):
        tiny_model("gpt2")
