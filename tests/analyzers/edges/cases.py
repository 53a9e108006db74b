"""Pairs of token ids for the tiny models: of mixed lengths, and differing from different positions on."""

import torch

from interp import Prompt
from tests.models import ROWS

CORRUPT = [[5, 9, 2, 71, 17, 3, 8], [20, 7, 31], [12, 40, 90, 6, 55]]
PAIRS = [Prompt(row, 10 + i, 20 + i, other) for i, (row, other) in enumerate(zip(ROWS, CORRUPT, strict=True))]


def random_pairs(model, count, seed, length=5):
    """Each with the answer and contrast that tell its two prompts apart best, so that the gap is wide."""
    generator = torch.Generator().manual_seed(seed)
    clean, corrupt = torch.randint(97, (2, count, length), generator=generator)
    with torch.no_grad():
        moved = model.module(clean).logits[:, -1] - model.module(corrupt).logits[:, -1]
    return [
        Prompt(clean[i].tolist(), int(moved[i].argmax()), int(moved[i].argmin()), corrupt[i].tolist())
        for i in range(count)
    ]


def logit_diffs(model, prompts, **options):
    logits = model.capture(prompts, "logits", at=-1, **options)["logits"]
    return torch.stack([row[p.answer] - row[p.contrast] for row, p in zip(logits, prompts, strict=True)])
