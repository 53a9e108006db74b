"""The pairs of tokens in a corpus that a signal and its partner match best, in two halves that share no text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.acc.circuit import SIDE_NAMES
from interp.analyzers.acc.recomputed_signals import Signal
from interp.analyzers.base.resuming import resumable_loop
from interp.analyzers.fitting.windows import Window
from interp.engine import Model, OneDNNMatmul, Prompt, token_budget
from interp.errors import InterpError
from interp.progress import progress_bar
from interp.stats import split_groups

_ROWS_TO_SPLIT = 10
"""With fewer rows than this, such as one book, the windows are split instead."""


@dataclass(frozen=True)
class TokenPair:
    """A destination and a source token in their context, with the score that a signal gives them."""

    tokens: list[str]
    """A window, up to the destination."""
    dest: int
    src: int
    score: float
    row: int
    """Of the corpus."""
    start: int
    """The index of the window's first token in that row."""


@dataclass(frozen=True)
class Sample:
    """A signal's top-scoring token pairs, and random ones."""

    top: list[TokenPair]
    random: list[TokenPair]


@dataclass(frozen=True)
class PairSamples:
    """The sample that a description is written from, and the held-out one that scores it."""

    shown: Sample
    """What a description is written from."""
    held_out: Sample
    """What it is scored on."""


def pair_scores(signal: Signal, queries: Tensor, keys: Tensor) -> Float[Tensor, "window dest src"]:
    """`(x_i · u)(x_j · v)`, from the head's rotated queries and keys `[window, position, d_head]`."""
    directions = signal.directions()
    dest, src = (
        x.cpu().double() @ (signal.qk_circuit.coordinates(side) @ directions[side]).cpu()
        for side, x in zip(SIDE_NAMES, (queries, keys), strict=True)
    )
    return dest[:, :, None] * src[:, None, :]


def find_examples(
    model: Model, signals: Sequence[Signal], windows: Sequence[Window], count: int, sink: bool, seed: int
) -> list[PairSamples]:
    """A window gives at most one example, so that a sample is not one sentence many times over."""
    windows = list({tuple(window.ids): window for window in reversed(windows) if len(window.ids) > 1}.values())[::-1]
    rows = [window.row for window in windows]
    groups = rows if len(set(rows)) >= _ROWS_TO_SPLIT else range(len(rows))
    parts = split_groups(groups, [1, 1], seed) if windows else np.zeros(0)
    halves = [np.flatnonzero(parts == part) for part in (0, 1)]
    if (count := min(count, *(len(half) // 2 for half in halves))) < 2:
        raise InterpError(
            f"The corpus has {len(windows)} different windows of two tokens or more, too few to describe a signal on "
            "one half and score the description on the other. Give at least 8, and better a thousand."
        )
    random = np.random.default_rng(seed)
    found = _search(model, signals, windows, sink, random)

    def sample(pairs: np.ndarray, half: np.ndarray) -> Sample:
        def example(index: int, kind: int) -> TokenPair:
            (dest, src, score), window = pairs[index, kind], windows[index]
            tokens = model.vocabulary.tokens(window.ids[: int(dest) + 1])
            return TokenPair(tokens, int(dest), int(src), float(score), window.row, window.offset)

        ranked = half[np.argsort(-pairs[half, 0, 2], kind="stable")]
        drawn = random.choice(np.sort(ranked[count:]), count, replace=False)
        return Sample([example(index, 0) for index in ranked[:count]], [example(index, 1) for index in drawn])

    return [PairSamples(*(sample(pairs, half) for half in halves)) for pairs in found]


def _search(
    model: Model, signals: Sequence[Signal], windows: Sequence[Window], sink: bool, random: np.random.Generator
) -> Float[np.ndarray, "signal window best_then_random dest_src_score"]:
    sites = [
        (f"rot_q.{s.qk_circuit.layer}.{s.qk_circuit.head}", f"rot_k.{s.qk_circuit.layer}.{s.qk_circuit.kv_head}")
        for s in signals
    ]
    step = max(token_budget(model.device) // max(len(window.ids) for window in windows), 1)
    found = np.zeros((len(signals), len(windows), 2, 3))

    def search(start: int) -> None:
        batch = [Prompt(window.ids) for window in windows[start : start + step]]
        with OneDNNMatmul(model.device):
            acts = model.capture(batch, sorted({site for pair in sites for site in pair}), to="cpu")
        assert acts.mask is not None
        width = acts.mask.shape[1]
        behind = torch.arange(width)[:, None] - torch.arange(width)
        # The first token has only itself to attend to, so it is no destination.
        real = (acts.mask & (torch.arange(width) > 0))[:, :, None] & (behind >= 0)
        noise = torch.as_tensor(random.random(real.shape))
        for index, (signal, (query, key)) in enumerate(zip(signals, sites, strict=True)):
            hidden = ~real | (behind >= signal.qk_circuit.softmax.visible(width))
            if not sink and signal.firing.src > 0:  # its activations are outliers, and would win in most windows
                hidden[:, :, 0] = True
            scores = pair_scores(signal, acts[query], acts[key])
            chosen = torch.stack([x.masked_fill(hidden, -torch.inf).flatten(1).argmax(1) for x in (scores, noise)], 1)
            columns = [chosen // width, chosen % width, scores.flatten(1).gather(1, chosen)]
            found[index, start : start + step] = torch.stack(columns, -1).numpy()
        bar.update(start + len(batch) - bar.n)

    with progress_bar(len(windows), "signals", "window") as bar, torch.no_grad():
        resumable_loop(search, range(0, len(windows), step), [found, random])
    return found
