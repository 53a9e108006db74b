"""What the tuned and the Jacobian lens share: a matrix for each layer, their texts, and their held-out test."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from jaxtyping import Float
from pydantic import PositiveInt
from torch import Tensor

from interp.analyzers.base.artifact import Artifact
from interp.analyzers.base.data import Data, require_model
from interp.analyzers.base.parallel import ParallelMap
from interp.analyzers.counterfactual.metrics import log_probabilities
from interp.analyzers.fitting.windows import Corpus, Window
from interp.analyzers.lens.analyzer import LensReader, site_after
from interp.analyzers.lens.view import ComparedLensFindings, LensResult
from interp.engine import Model, Prompt, at_once, slices, upcast, upload
from interp.errors import InterpError, counted
from interp.progress import progress_bar
from interp.report import Block, Curve, Curves, Note, Table, Verdict, with_interval
from interp.stats import Estimate, estimate_mean, split_groups

_FEWEST_ROWS = 5


@dataclass(frozen=True)
class HeldOutKL:
    """In nats for each token, from the model's own output, after one layer."""

    lens: Estimate
    logit_lens: Estimate
    gain: Estimate
    """The second less the first."""


@dataclass(frozen=True)
class LensFit:
    layers: list[int]
    """-1 is the embedding."""
    texts: int
    """How many windows of text it was fitted on."""
    held_out: list[HeldOutKL] | None
    """For each of the layers. None where no text was held out, as for a published lens."""


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedLens(Artifact[LensFit]):
    """`interp.trace(model, prompt, lens)` reads `matrices[i] @ h + biases[i]` as the model reads its last residual."""

    last: PositiveInt = 1
    """For how many of the prompt's last positions to record each layer's top token."""

    remark: ClassVar[str] = ""

    def run(self, model: Model, prompts: Sequence[Prompt], spread: ParallelMap = map) -> LensResult:
        self.check(model)
        tokenized, logits, layers = model.tokenize(prompts), model.weights.unembedding().logits, self.found.layers
        matrices = upload(self.tensors["matrices"], model.device)
        biases = self.tensors.get("biases", torch.zeros(len(layers), model.d_model))
        reader = LensReader(model, layers, lambda states: logits(translated(states, matrices, biases)), self.last)
        lenses, control = (one.read(tokenized, spread) for one in (reader, replace(reader, decode=logits, last=1)))
        return LensResult.of(self, model, tokenized, ComparedLensFindings(reader.labels, lenses, control, None))

    def findings(self) -> list[Block]:
        found = self.found
        if found.held_out is None:
            text = (
                f"A lens for {counted(len(found.layers), 'layer')}, fitted on {counted(found.texts, 'text')}, with "
                "none held out here."
            )
            return [Verdict(None, f"{text} Its traces are shown beside the logit lens.")]
        labels = ["embed" if layer < 0 else str(layer) for layer in found.layers]
        worse = [label for label, kl in zip(labels, found.held_out, strict=True) if kl.gain.at_least <= 0]
        ours, theirs = (np.median([getattr(kl, key).value for kl in found.held_out]) for key in ("lens", "logit_lens"))
        reason = f"Its held-out KL is {ours:.2f} in the median layer, against {theirs:.2f} for the logit lens. "
        reason += f"It is below the logit lens's after {len(labels) - len(worse)} of {counted(len(labels), 'layer')}"
        reason += f": not after {', '.join(worse)}." if worse and len(worse) < len(labels) else "."
        rows = [
            {"after layer": label, "this lens": with_interval(kl.lens), "logit lens": with_interval(kl.logit_lens)}
            for label, kl in zip(labels, found.held_out, strict=True)
        ]
        shown = slice(int(found.layers[0] < 0 < len(found.layers) - 1), None)
        curves = [
            Curve.of(name, found.layers[shown], [getattr(kl, key) for kl in found.held_out[shown]], key != "lens")
            for key, name in (("lens", "this lens"), ("logit_lens", "logit lens"))
        ]
        return [
            Verdict(len(worse) < len(labels) / 2, reason),
            Note(f"Fitted on {found.texts:,} windows of text. {self.remark}".strip()),
            Curves(curves, "after layer", "KL from the model's output (nats)"),
            Table.of(rows, "Held-out KL", "In nats for each token, with 95% intervals over windows."),
        ]


def translated(states: Float[Tensor, "layer ... d_model"], matrices: Tensor, biases: Tensor) -> Tensor:
    flat = upcast(states).flatten(1, -2)
    return torch.baddbmm(upload(biases, flat.device, flat.dtype)[:, None], flat, matrices.to(flat).mT).view_as(states)


def chosen_layers(model: Model, given: int | list[int] | None, first: int) -> list[int]:
    """By default all from the `first`, but for the last, which needs no lens."""
    numbers = [given] if isinstance(given, int) else given
    layers = list(range(first, model.n_layers - 1)) if numbers is None else sorted({*map(model.layer, numbers)})
    if not layers or layers[-1] == model.n_layers - 1:
        raise InterpError(f"A lens is for the layers before the last, which is {model.n_layers - 1}.")
    return layers


def split_windows(
    given: Model | None, data: Any, width: int, shortest: int, counts: tuple[int, int], seed: int
) -> tuple[Model, list[list[int]], list[list[int]]]:
    """At most `counts` windows to fit on and to hold out. They are from different rows, or with few rows from
    the start and the end."""
    model = require_model(given, "to fit a lens")
    model.weights.unembedding()
    width = min(width, model.vocabulary.context or width)
    corpus = Corpus(model, [{"text": text} for text in Data.of(data).inputs()], width, None)
    windows: dict[tuple[int, ...], Window] = {}
    for window in (window for batch in corpus.batches() for window in batch if len(window.ids) >= shortest):
        windows.setdefault(tuple(window.ids), window)
        if len(windows) >= 4 * sum(counts):
            break
    if windows and not counts[1]:
        return model, [*map(list, windows)][: counts[0]], []
    if len(windows) < 2:
        raise InterpError(
            f"A lens needs at least two different texts of {shortest} tokens or more, and has {len(windows)}."
        )
    rows = [window.row for window in windows.values()]
    share = min(counts[1] / min(sum(counts), len(rows)), 0.2)
    if (
        len(set(rows)) >= _FEWEST_ROWS
        and (parts := split_groups(rows, (1 - share, share), seed)).any()
        and not parts.all()
    ):
        held = parts == 1
    else:
        held = np.arange(len(rows)) >= len(rows) - max(round(share * len(rows)), 1)
    random, ids = np.random.default_rng(seed), [*map(list, windows)]
    fit, test = ([ids[i] for i in random.permutation(np.flatnonzero(side))] for side in (~held, held))
    return model, fit[: counts[0]], test[: counts[1]]


@torch.no_grad()
def held_out_kl(
    model: Model, layers: list[int], matrices: Tensor, biases: Tensor, windows: list[list[int]], most: int = 32
) -> list[HeldOutKL]:
    """On up to `most` evenly spaced tokens of each window, without its first."""
    unembedding, sites, found = model.weights.unembedding(), [*map(site_after, layers)], []
    matrices = upload(matrices, model.device)
    with progress_bar(len(windows), "held-out KL", "text") as bar:
        for window in windows:
            at = list(range(len(window) - 1, 0, -max((len(window) - 1) // most, 1)))[:most]
            acts = model.capture(Prompt(window), [*sites, "logits"], at=at)
            target, states = log_probabilities(acts["logits"][0]), torch.stack([acts[site][0] for site in sites])
            both = torch.cat([translated(states, matrices, biases), upcast(states)])
            steps = slices(len(both), at_once(len(at) * model.vocabulary.logit_bytes))
            found.append(torch.cat([kl_from(target, unembedding.logits(both[some])).mean(1) for some in steps]).cpu())
            bar.update()
    ours, theirs = torch.stack(found).double().T.chunk(2)
    return [
        HeldOutKL(*(estimate_mean(one.numpy()) for one in (a, b, b - a))) for a, b in zip(ours, theirs, strict=True)
    ]


def kl_from(target: Float[Tensor, "token vocab"], logits: Float[Tensor, "... token vocab"]) -> Tensor:
    """`target` holds log-probabilities."""
    weights = target.exp()
    return logits.logsumexp(-1) - torch.linalg.vecdot(logits, weights) + torch.special.xlogy(weights, weights).sum(-1)
