"""Data whose works and performers are known, and settings that fit them quickly."""

import warnings
from itertools import product

import numpy as np
import torch

import interp
from tests.models import VOCAB, random_vector, tiny_module

QUICK = {"latents": 16, "k": 2, "steps": 10, "works": 4, "renditions": 3, "positions": 4, "baselines": None}
WORKS, PERFORMERS, KEYS, LENGTH = 12, 6, 2, 8


def planted_model(work_scale=1.0, performer_scale=1.0):
    """A token is a (work, performer) pair, and its embedding is the sum of a vector of each. Positions add noise."""
    module = tiny_module("gpt2")
    works, performers = random_vector(WORKS, 32, seed=1), random_vector(PERFORMERS, 32, seed=2)
    with torch.no_grad():
        planted = (work_scale * works[:, None] + performer_scale * performers).flatten(0, 1)
        module.transformer.wte.weight[: len(planted)] = planted
    return interp.load(module), works, performers


def planted_rows():
    """Among its own token, each window has some that belong to no work and no performer."""
    random, rows = np.random.default_rng(0), []
    for work, performer, key in product(range(WORKS), range(PERFORMERS), range(KEYS)):
        fillers = random.integers(WORKS * PERFORMERS, VOCAB, LENGTH)
        ids = np.where(random.random(LENGTH) < 0.8, work * PERFORMERS + performer, fillers).tolist()
        rows.append({"text": ids, "work": f"w{work}", "rendition": performer, "performer": f"p{performer}", "key": key})
    return rows


def worded_rows():
    """For `sample_model`: a work is a pair of letters, and a performer a name that is full of markup."""
    from interp.analyzers.conformance.samples import HOSTILE

    return [
        {
            "text": f" {work} {name}{HOSTILE} {verb} {work} {name}{HOSTILE}",
            "work": work + HOSTILE,
            "rendition": name,
            "performer": name,
            "key": verb,
        }
        for work, name, verb in product(("bc", "de", "fg", "hk"), ("Ann", "Bob", "Cat", "Dan", "Eve"), ("met", "gave"))
    ]


def tones(seconds=0.3, rate=8000):
    """A work is a pitch, and a performer an overtone."""
    time = np.arange(round(seconds * rate)) / rate
    return [
        {
            "audio": interp.Audio((np.sin(900 * (1 + work) * time) + np.sin(7000 * (1 + who / 2) * time)) / 4, rate),
            "work": work,
            "rendition": who,
            "performer": f"p{who}",
        }
        for work, who in product(range(3), range(4))
    ]


def fit(model, data, **settings):
    """A few steps without controls give cause for several cautions, which stay in `cautions`."""
    with warnings.catch_warnings(action="ignore", category=interp.InterpWarning):
        return interp.fit(model, data, "dc-sae", **QUICK | settings)


def weights(artifact):
    return [artifact.tensors[name].numpy().tobytes() for name in ("W_enc", "b_enc", "W_dec", "b_dec")]
