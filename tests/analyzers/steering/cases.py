"""Tiny models with something to steer, and the artifacts fitted on them. Each is made once."""

import warnings
from functools import cache

import torch

import interp
from tests.models import VOCAB, tiny_module

WINDOWS = {"prefix": 4, "continuation": 6, "stride": 1}


def random_ids(*shape, seed=0):
    return torch.randint(VOCAB, shape, generator=torch.Generator().manual_seed(seed)).tolist()


def counting(rows, length, seed):
    """The tiny models' ordinary language: each token is the last plus 1 or 2."""
    steps = torch.randint(1, 3, (rows, length), generator=torch.Generator().manual_seed(seed))
    return (torch.tensor(random_ids(rows, 1, seed=seed)) + steps.cumsum(1)) % VOCAB


SECRETS = random_ids(5, 18, seed=1)
CLEAN = counting(120, 10, seed=2).tolist()


@cache
def memoriser():
    """A model that counts, and knows `SECRETS` by heart."""
    module = tiny_module("gpt2", num_hidden_layers=2)
    optimiser = torch.optim.Adam(module.parameters(), 0.01)
    secrets = torch.tensor(SECRETS).unfold(1, 10, 1).flatten(0, 1)
    for step in range(120):
        ids = torch.cat([secrets, counting(32, 10, seed=100 + step)])
        module(ids, labels=ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return interp.load(module)


def quietly(*arguments, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", interp.InterpWarning)
        return interp.fit(*arguments, **settings)


@cache
def gss(**settings):
    settings = {"sites": "resid_post.0", "ranks": 4, "budget": 0.5, "test_windows": 8} | WINDOWS | settings
    return quietly(memoriser(), SECRETS, "gss", background=CLEAN, **settings)


def stepping(step):
    """Prompts of two tokens, each continued by counting in this step."""
    return [[(first + step * index) % VOCAB for index in range(1, 5)] for first in range(60)]


DIAL_PAIRS = [
    {"text": [(first - 1) % VOCAB, first], "positive": twos, "negative": ones}
    for first, (twos, ones) in enumerate(zip(stepping(2), stepping(1), strict=True))
]


@cache
def dial(**settings):
    settings = {"site": "resid_post.0", "rank": 4, "steps": 30, "batch_size": 8, "test_pairs": 12} | settings
    return quietly(memoriser(), DIAL_PAIRS, "dial", background=counting(30, 24, seed=3).tolist(), **settings)


def contrast_pairs(items=8):
    """The prompts differ in one token, which depends on the template."""
    return [
        {
            "positive": [*item, 10 * group + template, 7],
            "negative": [*item, 50 + 10 * group + template, 7],
            "item": index,
            "template": f"{group}.{template}",
            "source": "ab"[group],
        }
        for index, item in enumerate(random_ids(items, 3, seed=4))
        for group in range(2)
        for template in range(4)
    ]


@cache
def contrast():
    return quietly(
        memoriser(),
        contrast_pairs(),
        "contrast",
        factors="source",
        background=counting(20, 24, seed=3).tolist(),
        budget=1e3,
    )
