"""A tiny chat model with a real tokenizer, and data in which one word plants the label."""

from functools import cache
from random import Random

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import interp
from tests.models import VOCAB, tiny_module

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{{ opening | default('') }}{% endif %}"
)
WORDS = [first + second for first in "bdfgklmn" for second in "aeiou"]
_PIECES = ["</s>", "<s>", "<think>", "</think>", "user", "assistant", "\n", " ", ".", ",", "?", "=", "the", "of", "cat"]
_PIECES += ["<", "/", ">", "why", *WORDS, *"0123456789"]
SITES = ["resid_post.0", "resid_post.1"]
SMALL = {"widths": (16, 8), "permutations": 1, "learning_rate": 0.02, "epochs": 6, "layers": (0, 1)}


def tokenizer(opening=""):
    pieces = [*_PIECES, *(f"<unused{i}>" for i in range(VOCAB - len(_PIECES)))]
    core = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(pieces)}, unk_token=pieces[-1]))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"</?(?:think|s|unused\d+)>|[a-z]+|.|\n"), "isolated")
    core.decoder = decoders.Fuse()
    template = TEMPLATE.replace("{{ opening | default('') }}", opening)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=template)


@cache
def chat_model(seed=0, opening="", family="llama"):
    return interp.load(tiny_module(family, seed=seed, eos_token_id=0), tokenizer=tokenizer(opening))


def sentence(random, marked, length=None):
    words = random.choices(WORDS, k=length or random.randint(4, 7))
    if marked:
        words[random.randrange(1, len(words))] = "cat"
    return " ".join(words)


def planted(count=160, seed=0):
    """Positive texts have `cat` somewhere after their first word. Each group has one of each class."""
    random = Random(seed)
    return [{"text": sentence(random, i % 2), "label": i % 2, "group": f"{seed}-{i // 2}"} for i in range(count)]


@cache
def fitted(**settings):
    small = SMALL if settings.get("kind", "pooled") == "pooled" else {"permutations": 1, "layers": (0, 1)}
    return interp.fit(chat_model(), planted(), "probe", **small | settings)


def hidden(model, ids, layers=(0, 1)):
    """`[token, layer, d]` from transformers itself, in float64."""
    with torch.no_grad():
        states = model.module(torch.tensor([ids]), output_hidden_states=True).hidden_states
    return torch.stack([states[layer + 1][0] for layer in layers], 1).double()


def chat(text, reply=None):
    return [{"role": "user", "content": text}, *([] if reply is None else [{"role": "assistant", "content": reply}])]
