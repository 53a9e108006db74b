import numpy as np
import torch

import interp
from interp.cli import main

QUICK = {"permutations": 0}


def views(count=600, shared=8, noise=0.5, widths=(20, 30), seed=0):
    """Each has the same `shared` factors under its own noise, mixing and mean. The factors come last."""
    random = np.random.default_rng(seed)
    factors = random.normal(size=(count, shared))
    found = []
    for width in widths:
        noisy = factors + noise * random.normal(size=factors.shape)
        found.append(noisy @ random.normal(size=(shared, width)) + 3 * random.normal(size=width))
    return *found, factors


def halves(count):
    return np.array(["train", "test"] * (count // 2))


def align(x, y, **settings):
    return interp.fit(None, x, "alignment", target=y, **QUICK | settings)


def whitened(x, fit, rank):
    """By scikit-learn."""
    from sklearn.decomposition import PCA

    return PCA(rank, whiten=True, svd_solver="full").fit(x[fit]).transform(x)


def cosines(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def token_rows(count, seed=0):
    random = np.random.default_rng(seed)
    return [{"text": random.integers(3, 97, 3 + i % 4).tolist(), "label": i % 3} for i in range(count)]


def pictures(count, seed=0):
    return list(np.random.default_rng(seed).integers(0, 256, (count, 16, 16, 3), dtype=np.uint8))


def plain_means(model, rows, layer):
    """The mean of a layer's hidden states by transformers alone, one row at a time."""
    with torch.no_grad():
        passes = [model.module(torch.tensor([row["text"]]), output_hidden_states=True) for row in rows]
    return torch.stack([one.hidden_states[layer + 1][0].mean(0) for one in passes])


def command(capsys, line):
    try:
        main(line.split())
    except SystemExit as ended:
        return ended.code, *capsys.readouterr()
    raise AssertionError("The command did not exit.")
