"""Resampling by sentence: the outcomes before and after each, and with one injected or removed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from interp.analyzers.probes.commitment.resampling import Prefix, Resampler
from interp.analyzers.probes.commitment.sentence_view import Kind, PooledEffect, SentenceEffect
from interp.analyzers.probes.data.examples import Example
from interp.errors import InterpError
from interp.stats import Floats, Ints, estimate_mean, p_value

_END = re.compile(r"(?<!\b(?:Mr|Ms|Dr|St|vs))(?<!\bMrs|e\.g|i\.e)[.!?]+[\"'”’)*]*(?=\s)|[。！？]+|\n+")  # noqa: RUF001
_NUMBERING = re.compile(r"\W*\d{0,2}\W*")
_SHUFFLES = 4000


def split_sentences(pieces: Sequence[str], span: range) -> list[range]:
    """The tokens of each sentence or line. Blank lines join the sentence before them, and a list's number the next."""
    text, ends = "".join(pieces[span.start : span.stop]), [*accumulate(len(pieces[at]) for at in span)]
    cuts = [0]
    for found in _END.finditer(text):
        cut = int(np.searchsorted(ends, found.end())) + 1
        own = "".join(pieces[span.start + cuts[-1] : span.start + cut])
        if not own.strip() and cuts[1:]:
            cuts[-1] = max(cut, cuts[-1])
        elif not _NUMBERING.fullmatch(own) or (own.strip() and own.endswith("\n")):
            cuts.append(cut)
    if cuts[1:] and not "".join(pieces[span.start + cuts[-1] : span.stop]).strip():
        cuts.pop()
    return [range(span.start + a, span.start + b) for a, b in pairwise([*cuts, len(span)]) if a < b]


@dataclass(frozen=True)
class Trial:
    """Two beginnings of a reply that differ by one sentence."""

    kind: Kind
    sentence: int
    text: str
    before: Prefix
    after: Prefix


@dataclass(frozen=True)
class SentenceStudy:
    resampler: Resampler
    every: bool
    inject: str | None
    inject_at: int
    remove: str | None

    def run(
        self, traces: Sequence[Example], samples: int, seed: int
    ) -> tuple[list[SentenceEffect], list[PooledEffect]]:
        from scipy.stats import false_discovery_control, fisher_exact

        trials = [trial for trace in traces for trial in self._trials(trace)]
        if not trials:
            missing = "matches `remove`" if self.remove else "could be found"
            raise InterpError(f"No sentence of the {len(traces)} replies {missing}.")
        keys = {_key(one): one for trial in trials for one in (trial.before, trial.after)}
        positive, judged = self.resampler.counts(list(keys.values()), samples, seed + 1)
        self.resampler.require_judged(judged)
        place = {key: index for index, key in enumerate(keys)}
        sides = np.array([[place[_key(trial.before)], place[_key(trial.after)]] for trial in trials])
        positive, judged, random = positive[sides], judged[sides], np.random.default_rng(seed)
        p = [fisher_exact([yes, total - yes]).pvalue for yes, total in zip(positive, judged, strict=True)]
        q, shuffled = false_discovery_control(np.minimum(p, 1)), _shuffled(positive, judged, random)
        w, null = cohens_w(positive, judged), np.quantile(cohens_w(shuffled, judged), 0.95, axis=0, method="higher")
        effects = [
            SentenceEffect(
                trial.kind,
                trial.before.trace.index,
                trial.sentence,
                trial.text,
                positive[i],
                judged[i],
                w[i],
                null[i],
                p[i],
                q[i],
            )
            for i, trial in enumerate(trials)
        ]
        pooled = []
        for kind in ("injected", "removed"):
            if own := [i for i, trial in enumerate(trials) if trial.kind == kind and judged[i].all()]:
                pooled.append(_pooled(kind, [effects[i] for i in own], shuffled[:, own], seed))
        return effects, pooled

    def _trials(self, trace: Example) -> Iterator[Trial]:
        ids, vocabulary, span = trace.ids, self.resampler.model.vocabulary, trace.spans.reasoning or trace.spans.answer
        sentences = split_sentences(self.resampler.reader.finder.pieces(ids), span)
        texts = [vocabulary.decode(ids[own.start : own.stop], after=ids[: own.start]) for own in sentences]
        for index, (own, text) in enumerate(zip(sentences, texts, strict=True)):
            if self.every:
                yield Trial("written", index, text, Prefix(trace, ids[: own.start]), Prefix(trace, ids[: own.stop]))
            if self.remove and re.search(self.remove, text):
                # The next sentence is kept, or the model would mostly write this one again.
                end = sentences[min(index + 1, len(sentences) - 1)].stop
                without = [*ids[: own.start], *ids[own.stop : end]]
                yield Trial("removed", index, text, Prefix(trace, ids[:end]), Prefix(trace, without))
        if self.inject:
            cuts = [span.start if span else len(trace.spans.prompt), *(own.stop for own in sentences)]
            index = max(min(self.inject_at + len(cuts) * (self.inject_at < 0), len(cuts) - 1), 0)
            before = ids[: cuts[index]]
            # It starts with a space if the sentence whose place it takes did.
            spaced = texts[index][:1].isspace() if texts[index:] else not vocabulary.decode(before)[-1:].isspace()
            after = [*before, *vocabulary.encode_apart(" " * (spaced and not self.inject[0].isspace()) + self.inject)]
            yield Trial("injected", index, self.inject, Prefix(trace, before), Prefix(trace, after))


def cohens_w(positive: Ints, judged: Ints) -> Floats:
    """Of the table of outcome by side, from `[..., side]`: the root of chi-squared over n. 0 if nothing varies."""
    (a, c), (b, d) = np.moveaxis(positive, -1, 0), np.moveaxis(judged - positive, -1, 0)
    spread = np.sqrt((a + b) * (c + d) * (a + c).astype(float) * (b + d))
    return np.abs(a * d - b * c) / np.where(spread > 0, spread, np.inf)


def _key(prefix: Prefix) -> tuple[int, ...]:
    return prefix.trace.index, *prefix.ids


def _shuffled(positive: Ints, judged: Ints, random: np.random.Generator) -> Ints:
    """`[draw, trial, side]`: each trial's outcomes, dealt to its two sides at random."""
    total = positive.sum(1)
    first = random.hypergeometric(total, judged.sum(1) - total, judged[:, 0], (_SHUFFLES, len(total)))
    return np.stack([first, total - first], axis=-1)


def _pooled(kind: Kind, effects: list[SentenceEffect], shuffled: Ints, seed: int) -> PooledEffect:
    """Outcomes are shuffled within each trial, so prompts with different base rates make no effect."""
    positive, judged = np.array([one.positive for one in effects]), np.array([one.judged for one in effects])
    prompts = np.unique([one.prompt for one in effects], return_inverse=True)[1]
    changes, nulls = (np.diff(counts / judged)[..., 0] for counts in (positive, shuffled))
    weights = 1 / np.bincount(prompts)[prompts]
    return PooledEffect(
        kind,
        prompts=int(prompts.max()) + 1,
        change=estimate_mean(np.bincount(prompts, changes * weights), seed=seed),
        w=float(cohens_w(positive.sum(0), judged.sum(0))),
        null_w=float(np.quantile(cohens_w(shuffled.sum(1), judged.sum(0)), 0.95, method="higher")),
        p=p_value(abs(float(changes @ weights)), np.abs(nulls @ weights)),
    )
