"""A model, prompts and data to check an analyzer on, with nothing to download."""

from itertools import permutations
from typing import Any

import torch

from interp.engine import Model, Prompt, load

TAG = "<x-canary>"
ESCAPE = "\x1b]canary\x07"
MARKUP = "[/canary]$\\canary{{"
"""Ruinous if read as rich's markup, as matplotlib's maths or as a template."""
HOSTILE = TAG + ESCAPE + MARKUP

_NAMES = ("Ann", "Bob", "Cat", "Dan", "Eve", "Fay")
_WORDS = ("a", "and", "gave", "it", "met", "then", "to", "today", *_NAMES)


def sample_model(seed: int = 0) -> Model:
    """A random GPT-2 of 3 layers, 4 heads and width 32. It reads any text, and every name in it ends in markup."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    symbols = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_tokens([_token(word) for word in _WORDS])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<s>")
    sizes = {"n_layer": 3, "n_head": 4, "n_embd": 32, "n_positions": 256, "vocab_size": len(tokenizer)}
    with torch.random.fork_rng(devices=[]):
        module = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():  # the usual initialisation is too small for any head to matter
        for name, weight in module.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(1 + 0.2 * noise if weight.ndim == 1 and name.endswith("weight") else 0.25 * noise)
    module.name_or_path = f"sample{HOSTILE}"
    return load(module.eval(), tokenizer=tokenizer)


def sample_prompts() -> list[Prompt]:
    """Four prompts of two lengths, each with an answer, a contrast, a corrupt text and the span `subject`."""
    prompts = []
    for index, (answer, subject, other) in enumerate([_NAMES[:3], _NAMES[1:4], _NAMES[2:5], _NAMES[3:]]):
        start = _text(*["today"] * (index % 2), answer, "met", subject, "and")
        text, corrupt = (start + _text(name, "gave", "it", "to") for name in (subject, other))
        span = len(start), len(start) + len(_token(subject))
        prompts.append(Prompt(text, _token(answer), _token(subject), corrupt, {"subject": span}))
    return prompts


def sample_data() -> list[dict[str, Any]]:
    """Sixty rows with a `text` and a `label`, 0 or 1."""
    rows = list(permutations(_NAMES, 3))[::2]
    return [
        {
            "text": _text(*names, *["today"] * (index % 3), ("met", "gave")[index % 2]),
            "label": index % 2,
        }
        for index, names in enumerate(rows)
    ]


def _token(word: str) -> str:
    return f" {word}{HOSTILE if word in _NAMES else ''}"


def _text(*words: str) -> str:
    return "".join(map(_token, words))
