"""Every analyzer, every family and the user's own `generate`, on tiny models: the device against the CPU."""

import copy
from functools import partial
from typing import Any

import torch

import interp
from benchmarks.gpu.worker import Cases, Machine
from interp.analyzers.base.registry import _BUILT_IN
from interp.analyzers.conformance import sample_model
from interp.analyzers.conformance.case import findings
from interp.analyzers.dash_attention import DashAttention
from interp.engine import tiny_module
from tests.analyzers.needs import run_small
from tests.findings import assert_same_findings, numbers
from tests.models import FAMILIES, LONG_ROW, MORE_FAMILIES, ROWS, assert_near, random_vector, tiny_model


def moved(model: interp.Model, device: str, dtype: torch.dtype | None = None) -> interp.Model:
    return interp.load(copy.deepcopy(model.module).to(device, dtype), tokenizer=model.tokenizer)


def analyzer(name: str, device: str) -> dict[str, Any]:
    model = sample_model()
    expected, found = run_small(name, model), run_small(name, moved(model, device))
    pairs = list(zip(numbers(findings(found)), numbers(findings(expected)), strict=True))
    largest = max((abs(ours - theirs) for ours, theirs in pairs), default=0)
    try:
        assert_same_findings(found, expected)
    except AssertionError:
        theirs = findings(expected)
        differing = {
            key: f"{value!r:.300} / {theirs[key]!r:.300}"
            for key, value in findings(found).items()
            if value != theirs[key]
        }
        raise AssertionError(f"The findings differ by up to {largest:.1e}: {differing}") from None
    return {"numbers": len(pairs), "largest difference": float(f"{largest:.2g}")}


def family(name: str, device: str) -> dict[str, Any]:
    """Captures and generation agree, and the self-checks pass in float32 and in both half precisions."""
    model = tiny_model(name, attention="eager" if name == "gemma2" else None)  # SDPA would ignore its soft-cap
    sites = ["logits", "pattern.1", "z.2"]
    there = moved(model, device)
    for site, found in there.capture(ROWS, sites).items():
        assert_near(found.cpu(), model.capture(ROWS, site)[site], 1e-3)
    sampling = {"max_new_tokens": 8, "temperature": 0.8, "seed": 0}
    assert there.generate(ROWS, **sampling).token_ids == model.generate(ROWS, **sampling).token_ids
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        failed = [str(check) for check in moved(model, device, dtype).check() if not check.passed]
        assert not failed, (dtype, failed)
    return {"checks": len(there.check())}


def own_generate(edit: Any, cache: str | None, device: str) -> dict[str, Any]:
    """A padded batch under an edit. With a static cache, transformers compiles the model on a GPU."""
    ids = torch.tensor([LONG_ROW * 2, [0] * 5 + (LONG_ROW * 2)[5:]])
    mask = (torch.arange(ids.shape[1]) >= torch.tensor([[0], [5]])).long()

    def logits(where: str, *edits: Any) -> list[torch.Tensor]:
        """Before, inside and after the block."""
        model, runs = interp.load(tiny_module("llama").to(where)), []
        options = {"max_new_tokens": 9, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
        for active in ((), edits, ()):
            with model.edit(*active):
                out = model.module.generate(
                    ids.to(where), attention_mask=mask.to(where), cache_implementation=cache, **options
                )
            runs.append(torch.stack(out.logits).cpu())
        return runs

    expected = logits("cpu", edit)
    for found, wanted in zip(logits(device, edit), expected, strict=True):
        assert_near(found, wanted, 1e-3)
    return {"the edit's effect": round(float((expected[1] - expected[0]).abs().max()), 2)}


def cases(machine: Machine) -> Cases:
    device, found = machine.device, {}
    steer = interp.Add("resid_post.1", random_vector(32), tokens="generated")
    for cache in ("static", None):
        for name, edit in (("Add", steer), ("DashAttention", DashAttention(3.0, chunk_size=4, prior="raw"))):
            found[f"own generate, {name}, {cache or 'dynamic'} cache"] = partial(own_generate, edit, cache, device)
    found |= {name: partial(analyzer, name, device) for name in _BUILT_IN}
    return found | {f"family {name}": partial(family, name, device) for name in (*FAMILIES, *MORE_FAMILIES)}
