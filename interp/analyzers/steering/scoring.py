"""Scores fixed passages under many steers. Only what a steer can change is run again, or unembedded again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.counterfactual.metrics import log_probabilities
from interp.analyzers.fitting.steer import Steer
from interp.analyzers.steering.passages import Passage
from interp.engine import Feed, Model, Patch, Replay, Variant, at_once, pick, upcast, upload
from interp.errors import InterpError
from interp.progress import advancing, progress_bar

_KEPT_CHUNKS = 5
"""A search scores the same passages again and again, so their unsteered passes are kept, up to so many budgets."""
_UNEMBEDDED = 128
"""Tokens at a time: their logits then stay near the cache."""


@dataclass(frozen=True)
class Scores:
    """A figure for each scored token, and zeros beyond each passage's end."""

    mask: Bool[Tensor, "passage token"]
    logprob: Float[Tensor, "passage token"]
    correct: Bool[Tensor, "passage token"]
    """Whether it is the likeliest token."""
    kl: Float[Tensor, "passage token"]
    """Of the unsteered prediction from the steered one, if that was asked for."""
    moved: Bool[Tensor, "passage token"]
    """Whether the steer changed the position that predicts it."""
    largest: float
    """The largest change to any coordinate."""

    @property
    def reproduced(self) -> Bool[Tensor, "passage"]:
        """Whether greedy decoding from the prompt gives exactly these tokens."""
        return (self.correct | ~self.mask).all(1)

    def mean(self, figure: Tensor) -> Float[Tensor, "passage"]:
        return figure.double().sum(1) / self.mask.sum(1)


class PassageScorer:
    """`PassageScorer(model, passages, ["resid_post.8"]).score([None, steer])`, where None is no steer."""

    def __init__(self, model: Model, passages: Sequence[Passage], sites: Sequence[str] = (), kl: bool = False) -> None:
        self._model, self._sites, self._kl, self._count = model, list(sites), kl, len(passages)
        token_bytes = Replay.bytes_per_token(model) + 4 * (model.vocabulary.size or 0)
        self._groups: list[list[Passage]] = [[]]
        width = 0
        for passage in passages:
            width = max(width, len(passage.ids))
            if self._groups[-1] and len(self._groups[-1]) >= at_once(width * token_bytes):
                self._groups.append([])
                width = len(passage.ids)
            self._groups[-1].append(passage)
        self._kept: dict[int, _Chunk] = {}

    def score(self, steers: Sequence[Steer | None]) -> list[Scores]:
        found: list[list[Tensor]] = [[] for _ in steers]
        largest = [0.0] * len(steers)

        def scored(number: int, *_: Any) -> list[tuple[list[Tensor], float]]:
            """Its other arguments tell this step from any other."""
            scores = []
            for score in self._chunk(number).score(steers):
                scores.append(score)
                bar.update(len(score[0]))
            return scores

        with progress_bar(self._count * len(steers), "score", "passage") as bar:
            for number, group in enumerate(self._groups):
                with advancing(bar, len(group) * len(steers)):
                    scores = resumable_call(scored, number, group, list(steers))
                for index, (figures, most) in enumerate(scores):
                    found[index] += figures
                    largest[index] = max(largest[index], most)
        return [_assembled(figures, most) for figures, most in zip(found, largest, strict=True)]

    def hidden(self, site: str) -> Float[Tensor, "token d"]:
        """The unsteered activations that predict the scored tokens."""
        chunks = map(self._chunk, range(len(self._groups)))
        return torch.cat([chunk.hidden[site][chunk.predicting] for chunk in chunks])

    def _chunk(self, number: int) -> "_Chunk":
        chunk = self._kept.get(number) or _Chunk(self._model, self._groups[number], self._sites, self._kl)
        if self._sites and number < _KEPT_CHUNKS:
            self._kept[number] = chunk
        return chunk


def score_plainly(model: Model, passages: Sequence[Passage]) -> Scores:
    return PassageScorer(model, passages).score([None])[0]


class _Chunk:
    """Passages that fit in memory together. Those that differ only in their last token share a row."""

    def __init__(self, model: Model, passages: Sequence[Passage], sites: Sequence[str], kl: bool) -> None:
        self._model, self._kl = model, kl
        rows = {(passage.ids[:-1], passage.start): passage for passage in passages}
        self._prompts = model.tokenize([passage.fed() for passage in rows.values()])
        self._sites = {name: model.resolve(name)[0] for name in sites}
        self._replay = Replay(model, self._prompts, self._sites.values(), plain=not sites)
        self._unembedding = None if self._replay.why_plain else model.weights.unembedding()

        lengths, starts = torch.tensor([(len(fed), start) for fed, start in rows]).T
        real = torch.arange(int(lengths.max())) < lengths[:, None]
        self._feed = Feed.from_mask(real, real.shape[1], starts)
        self.predicting = self._feed.positions >= starts[:, None] - 1
        readouts = dict(
            zip(rows, torch.arange(int(self.predicting.sum())).split((lengths - starts + 1).tolist()), strict=True)
        )
        self._readout = torch.cat([readouts[passage.ids[:-1], passage.start] for passage in passages])
        self._targets = torch.tensor([token for passage in passages for token in passage.targets])
        self._sizes = [len(passage.targets) for passage in passages]

        (self._outputs,) = self._replay.outputs([Variant()])
        self._unsteered = torch.zeros(len(self._targets), 4)
        self._expected: list[Tensor] = []
        for tokens, logprobs in self._predictions(self._outputs, torch.arange(len(self._targets))):
            self._unsteered[tokens, :2] = self._figures(tokens, logprobs)
            self._expected += logprobs if kl else ()

    @cached_property
    def hidden(self) -> dict[str, Tensor]:
        return {name: self._replay.unpatched(site) for name, site in self._sites.items()}

    def score(self, steers: Sequence[Steer | None]) -> Iterator[tuple[list[Tensor], float]]:
        """For each steer, each passage's `[token, figure]`, and the largest change."""
        patches: list[tuple[Tensor, float]] = []

        def variant(steer: Steer) -> Variant:
            before = self.hidden[str(steer.site)]
            after = steer.apply(before, self._feed)
            change = (upcast(after) - upcast(before)).abs().amax(-1).cpu() * self._feed.real
            patches.append((change != 0, float(change.max())))
            return Variant([Patch(self._sites[str(steer.site)], after, change != 0)])

        outputs = self._replay.outputs(variant(steer) for steer in steers if steer is not None)
        for steer in steers:
            figures, largest = self._unsteered.clone(), 0.0
            if steer is not None:
                output = next(outputs)
                where, largest = patches.pop(0)
                figures[:, 3] = where[self.predicting][self._readout]
                changed = (output != self._outputs).any(-1).cpu()[self._readout].nonzero()[:, 0]
                for tokens, logprobs in self._predictions(output, changed):
                    figures[tokens, :2] = self._figures(tokens, logprobs)
                    if self._kl:
                        figures[tokens, 2] = _kl(torch.stack([self._expected[t] for t in tokens.tolist()]), logprobs)
            yield list(figures.split(self._sizes)), largest

    def _predictions(self, outputs: Tensor, tokens: Tensor) -> Iterator[tuple[Tensor, Float[Tensor, "token vocab"]]]:
        for some in tokens.split(at_once(self._model.vocabulary.logit_bytes, _UNEMBEDDED)) if len(tokens) else ():
            readouts, order = self._readout[some].unique(return_inverse=True)
            logits = (
                pick(outputs, readouts)
                if self._unembedding is None
                else self._unembedding.logits(pick(outputs, readouts))
            )
            logprobs = log_probabilities(logits)
            yield some, logprobs if torch.equal(readouts, self._readout[some]) else pick(logprobs, order)

    def _figures(self, tokens: Tensor, logprobs: Tensor) -> Float[Tensor, "token 2"]:
        targets = upload(self._targets[tokens], logprobs.device)
        own = logprobs.gather(1, targets[:, None])[:, 0]
        figures = torch.stack([own, logprobs.argmax(-1) == targets], dim=1).float().cpu()
        if figures.isnan().any():
            raise InterpError("The model's logits are NaN. Is a steer too strong, or the precision too low?")
        return figures


def _kl(expected: Tensor, logprobs: Tensor) -> Tensor:
    return torch.linalg.vecdot(expected.exp(), expected.sub_(logprobs)).clamp(min=0).float().cpu()


def _assembled(figures: list[Tensor], largest: float) -> Scores:
    logprob, correct, kl, moved = pad_sequence(figures, batch_first=True).unbind(-1)
    mask = torch.arange(logprob.shape[1]) < torch.tensor([len(one) for one in figures])[:, None]
    return Scores(mask, logprob, correct.bool(), kl, moved.bool(), largest)
