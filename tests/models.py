"""The models that tests run: tiny random ones for logic, pretrained ones for truth."""

from functools import cache

import torch

import interp
from interp.engine import tiny_module

SHORT = "The capital of France is"
IOI = "When Mary and John went to the store, John gave a drink to"
REAL = {
    "gpt2": "openai-community/gpt2",
    "pythia": "EleutherAI/pythia-160m",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
FAMILIES = ("gpt2", "gpt_neox", "llama")
MORE_FAMILIES = (
    "gptj", "opt", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "gemma3", "phi3", "olmo2", "mixtral",
    "qwen3_moe", "gpt_oss",
)  # fmt: skip
"""The other causal language models. They are tested where they differ, rather than in every test."""
VOCAB = 97
ROWS = [[5, 9, 2, 44, 17, 3, 8], [61, 7, 30], [12, 12, 90, 4, 55]]
"""Token ids of mixed lengths for the tiny models."""
LONG_ROW = [index * 37 % VOCAB for index in range(1, 14)]


def tiny_model(family, **options):
    return interp.load(tiny_module(family, **options))


@cache
def real_model(key):
    return interp.load(REAL[key], device="cpu")


def random_vector(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def assert_near(ours, theirs, tolerance=1e-4):
    """Equal up to `tolerance` of the largest entry."""
    assert ours.shape == theirs.shape
    torch.testing.assert_close(ours, theirs.to(ours), rtol=0, atol=tolerance * max(theirs.abs().max().item(), 1e-3))


def footprint(module):
    """All that a call could leave behind on a module."""
    return {
        "weights": {name: (id(w), w._version, w.requires_grad, w.grad) for name, w in module.named_parameters()},
        "keys": list(module.state_dict()),
        "attention": getattr(getattr(module, "config", None), "_attn_implementation", None),
        "modules": {
            name: (
                part.training,
                id(getattr(part, "config", None)),
                sorted(vars(part)),
                [list(hooks) for key, hooks in vars(part).items() if "hooks" in key and isinstance(hooks, dict)],
            )
            for name, part in module.named_modules()
        },
    }
