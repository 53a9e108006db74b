"""The same tiny model as each library holds it, and random SAEs for it."""

import copy
import warnings
from functools import cache

import torch
from sae_lens import SAE
from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge
from sae_lens.registry import SAE_CLASS_REGISTRY
from transformer_lens.model_bridge.sources import build_bridge_from_module

import interp
from interp.analyzers.conformance import sample_model
from tests.models import tiny_module

NAME = "someone/tiny"
TEXTS = [" it met a bird today", " to it", " and then a"]
"""Of mixed lengths."""


@cache
def _tokenizer():
    tokenizer = sample_model().tokenizer
    tokenizer.pad_token = tokenizer.bos_token  # as in GPT-2, where padding and BOS cannot be told apart
    return tokenizer


def tokenizer():
    return copy.deepcopy(_tokenizer())


def module(family):
    built = tiny_module(family, attention="eager", vocab_size=len(_tokenizer()))
    built.config.architectures = [type(built).__name__]
    built.name_or_path = NAME
    return built


@cache
def raw(family="gpt2", bos=True):
    return interp.load(module(family), tokenizer=tokenizer(), bos=bos)


@cache
def bridge(family="gpt2", compatible=False, **processing):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        built = SAETransformerBridge.boot_transformers(
            NAME, hf_model=module(family), tokenizer=tokenizer(), device="cpu", **processing
        )
        if compatible:
            built.enable_compatibility_mode(disable_warnings=True)
    built.cfg.default_prepend_bos = True
    return built


def bridge_of(given, compatible=False):
    given = copy.deepcopy(given)
    built = build_bridge_from_module(given, type(given).__name__, hf_config=given.config, device="cpu")
    if compatible:
        built.enable_compatibility_mode(disable_warnings=True)
    return built


def random_sae(architecture="standard", hook="blocks.1.hook_resid_pre", d_in=32, config=(), **metadata):
    extra = {
        "topk": {"k": 8},
        "abstopk": {"k": 8},
        "temporal": {"n_heads": 2, "bottleneck_factor": 4, "kval_topk": 8},
        "matching_pursuit": {"max_iterations": 6},
    }.get(architecture, {})
    if "transcoder" in architecture:
        extra = {"d_out": 32, "apply_b_dec_to_input": False}
    settings = {"d_in": d_in, "d_sae": 64, **extra, **dict(config)}
    metadata = {"model_name": NAME, "hook_name": hook, **metadata}
    assert architecture in SAE_CLASS_REGISTRY
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        sae = SAE.from_dict({"architecture": architecture, **settings, "metadata": metadata})
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in sae.named_parameters():
            noise = 0.2 * torch.randn(weight.shape, generator=generator)
            weight.copy_(noise.abs() if name == "threshold" else noise)
    return sae
