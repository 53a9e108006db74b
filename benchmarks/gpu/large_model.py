"""Llama-3.1-8B's shape with random weights, in bfloat16: time, peak memory and syncs of each analyzer and generation.

The analyzers run on the small samples of the tests, so these figures are their fixed costs, not those of a study.
"""

import json
import time
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer

import interp
from benchmarks.dash_generation import contestants, speeds
from benchmarks.gpu.worker import Cases, Machine
from benchmarks.timing import compare, counting_syncs
from interp.analyzers.base.registry import _BUILT_IN
from interp.analyzers.conformance import sample_data, sample_model, sample_prompts
from interp.analyzers.dash_attention import calibrate
from interp.engine import product
from tests.analyzers.needs import needs, run_small

LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA |= {"num_key_value_heads": 8, "vocab_size": 128256}
SMALL = dict(zip(LLAMA, (32, 48, 3, 4, 2, 300), strict=True))
_ANALYZER_SECONDS = 20


@cache
def large_model(machine: Machine) -> interp.Model:
    return random_llama(SMALL if machine.rehearsal else LLAMA, machine.device)


def random_llama(sizes: dict[str, int], device: str, **options: Any) -> interp.Model:
    """In bfloat16. Its tokenizer is the sample model's, with made-up words for the rest of the vocabulary."""
    described = json.loads(sample_model().tokenizer.backend_tokenizer.to_str())
    vocabulary = described["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in described["added_tokens"]}
    vocabulary |= {f"Ġw{index}": index for index in range(len(vocabulary), sizes["vocab_size"])}
    backend = Tokenizer.from_str(json.dumps(described))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<s>")
    rope = {"rope_type": "default", "rope_theta": 500000.0}
    config = transformers.LlamaConfig(
        **sizes, max_position_embeddings=131072, rope_parameters=rope, bos_token_id=0, eos_token_id=0
    )
    torch.manual_seed(0)
    with torch.device(device):
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return interp.load(module.eval(), tokenizer=tokenizer, **options)


def split_products(machine: Machine) -> dict[str, Any]:
    """The float32 product over a half-precision weight: its error, and its time over the native product's."""
    figures, width = {}, 64 if machine.rehearsal else 4096
    for dtype in (torch.bfloat16, torch.float16):
        x, weight = (
            torch.randn(512, width, device=machine.device),
            torch.randn(width, width, device=machine.device).to(dtype).T,
        )
        exact = x.double() @ weight.double()
        error = float((product(x, weight) - exact).abs().max() / exact.abs().max())
        assert error < 1e-4, error
        ours, native = (lambda: product(x, weight).sum().item()), (lambda: (x.to(dtype) @ weight).sum().item())  # noqa: B023
        figures[str(dtype)] = {"error": f"{error:.1e}", "time": round(compare(ours, native, 5).ratio, 2)}
    return figures


def cost(machine: Machine, work: Callable[[], object]) -> dict[str, Any]:
    """Memory is counted above what was held before, which is the weights."""
    device = torch.device(machine.device)
    if not machine.rehearsal:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    held, start = torch.cuda.memory_allocated(), time.perf_counter()
    with counting_syncs(device) as syncs:
        work()
    torch.ones((), device=device).item()
    places = Counter(f"{'/'.join(one.filename.split('/')[-2:])}:{one.lineno}" for one in syncs)
    return {
        "seconds": round(time.perf_counter() - start, 2),
        "peak GB": round((torch.cuda.max_memory_allocated() - held) / 1e9, 2),
        "syncs": len(syncs),
        "most at": dict(places.most_common(2)),
    }


def analyzer(machine: Machine, name: str) -> dict[str, Any]:
    model = large_model(machine)
    return cost(machine, partial(run_small, name, model, needs(name, model)))


def short_generation(machine: Machine) -> dict[str, Any]:
    """32 tokens for each of 8 short prompts."""
    model, texts = large_model(machine), [row["text"] for row in sample_data()[:24:3]]
    ids = torch.tensor([prompt.ids for prompt in model.tokenize(texts)], device=model.device)
    theirs = partial(
        model.module.generate, ids, attention_mask=torch.ones_like(ids), max_new_tokens=32, eos_token_id=None
    )
    ours, direction = partial(model.generate, texts, max_new_tokens=32, stop_ids=[]), torch.randn(model.d_model)
    edits = {"Add": interp.Add("resid_post.1", direction), "Ablate": interp.Ablate("resid_post.*", direction)}
    theirs(), ours()
    figures = {"transformers": cost(machine, theirs), "interp": cost(machine, ours)}
    for name, edit in edits.items():
        with model.edit(edit):
            figures[f"interp, under {name}"] = cost(machine, ours)
    return figures


def long_generation(machine: Machine) -> dict[str, Any]:
    """After 32,768 random tokens. Gamma is calibrated on this model's own queries, which are not a trained model's."""
    model = large_model(machine)
    tokens, targets = (512, (0.25,)) if machine.rehearsal else (32768, (0.75, 0.9375))
    ids = torch.randint(
        1, model.module.config.vocab_size, (tokens,), generator=torch.Generator().manual_seed(0)
    ).tolist()
    edits = contestants(**{f"{target:.2%}": calibrate(model, [ids], target) for target in targets})
    figures = speeds(model, [*ids, 1], edits, (1, 8), steps=2 if machine.rehearsal else 12)
    return {name: {key: round(value, 2) for key, value in own.items()} for name, own in figures.items()}


def cases(machine: Machine) -> Cases:
    found: Cases = {
        "load": lambda: cost(machine, partial(large_model, machine)),
        "split products": partial(split_products, machine),
        "self-checks": lambda: cost(machine, lambda: large_model(machine).weights),
        "predict": lambda: cost(machine, partial(large_model(machine).predict, sample_prompts())),
        "short generation": partial(short_generation, machine),
        "long generation": partial(long_generation, machine),
    }
    for name in _BUILT_IN:
        found[name] = partial(analyzer, machine, name)
        vars(found[name])["limit"] = _ANALYZER_SECONDS
    return found
