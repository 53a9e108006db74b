"""Previous-token, duplicate-token and induction scores, on random tokens that repeat (Olsson et al. 2022)."""

import numpy as np
import torch

from interp.engine import Model, Prompt, Site
from interp.errors import InterpError
from interp.stats import Floats

Scores = dict[str, Floats]
"""By kind, `[layer, head]`. NaN where a layer has no such head."""


def random_rows(model: Model, count: int, length: int, seed: int) -> tuple[list[list[int]], list[list[int]]]:
    """Rows of a first token and two copies of `length` distinct others; and the same without the repetition."""
    tokenizer, size = model.tokenizer, model.vocabulary.size or 0
    usable = np.setdiff1d(
        range(min(size, len(tokenizer)) if tokenizer else size), getattr(tokenizer, "all_special_ids", [])
    )
    reach = min(
        filter(None, (model.vocabulary.context, *map(model.window, model.layers_with("pattern")))), default=None
    )
    length = min(length, (min(len(usable), reach or len(usable)) - 1) // 2)
    if length < 2:
        raise InterpError(f"{model.name} has too few tokens or positions for a sequence that repeats.")
    random, first = np.random.default_rng(seed), getattr(tokenizer, "bos_token_id", None)
    plain = [random.choice(usable, 2 * length + 1, replace=False).tolist() for _ in range(count)]
    plain = [row if first is None else [first, *row[1:]] for row in plain]
    return [row[: length + 1] + row[1 : length + 1] for row in plain], plain


def head_scores(model: Model, repeated: list[list[int]], plain: list[list[int]]) -> tuple[Scores, Scores]:
    """Each head's mean attention at the offsets 1, n and n - 1, and the controls.

    The control of the last two is the same offset where nothing repeats. That of the first is uniform attention.
    """
    period = len(repeated[0]) // 2
    offsets = {"previous_token": (1, 2), "duplicate_token": (period, period + 1), "induction": (period - 1, period + 1)}
    sites = [Site("pattern", layer) for layer in model.layers_with("pattern")]
    found = np.full((2, len(offsets), model.n_layers, max(map(model.head_count, sites))), np.nan)
    for side, rows in enumerate((repeated, plain)):
        means = []
        for row in rows:
            patterns = torch.cat([own[0] for own in model.capture(Prompt(row), sites).values()]).float()
            diagonals = (patterns.diagonal(-offset, 1, 2)[:, first - offset :] for offset, first in offsets.values())
            means.append(torch.stack([diagonal.mean(1) for diagonal in diagonals]))
        by_layer = torch.stack(means).mean(0).cpu().split([*map(model.head_count, sites)], dim=1)
        for site, own in zip(sites, by_layer, strict=True):
            found[side, :, site.layer, : own.shape[1]] = own.numpy()
    found[1, 0] = 0 * found[0, 0] + np.mean(1 / np.arange(3, 2 * period + 2))
    return dict(zip(offsets, found[0], strict=True)), dict(zip(offsets, found[1], strict=True))
