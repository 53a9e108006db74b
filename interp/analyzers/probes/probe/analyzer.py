"""`interp fit probe`: fits a probe, and scores it and its controls on groups that it has not seen."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from interp.analyzers.base.data import Data
from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.base.settings import Names, checked, listed
from interp.analyzers.fitting.activations import TokenActivations, TokenVectors
from interp.analyzers.fitting.training import training_device
from interp.analyzers.probes.data.examples import Example, activations_of, choose_sites, visible
from interp.analyzers.probes.data.labelling import Labelling
from interp.analyzers.probes.data.partition import Partition
from interp.analyzers.probes.data.transcripts import has_reply
from interp.analyzers.probes.evaluation.cross_validation import Band, CrossValidation, bands
from interp.analyzers.probes.probe.findings import (
    ProbeFindings,
    ProbeMetrics,
    ProbeReads,
    ProbeSelection,
    SiteScore,
    TrajectorySample,
    Transcription,
)
from interp.analyzers.probes.probe.fitted import FittedProbe
from interp.analyzers.probes.probe.polynomials import PENALTIES, ProbeSearch
from interp.analyzers.probes.probe.readouts import Pool, Readout, pool_all
from interp.analyzers.probes.probe.training import ProbeTrainer, moments
from interp.analyzers.probes.probe.view import ProbeResult
from interp.engine import Model
from interp.errors import InterpError
from interp.progress import advancing, progress_bar
from interp.stats import Floats, Ints
from interp.store import Store

_OWN_SETTINGS = {
    "pooled": {"widths", "epochs", "batch_size", "learning_rate"},
    "linear": {"penalty"},
    "stable": {"penalty", "degree", "rank", "components"},
}
_CURVED, _SHOWN, _SHOWN_TOKENS = 400, 3, 400


@dataclass(frozen=True)
class _Fit:
    readout: Readout
    sites: list[str]
    scores: Floats
    permuted: Floats
    selection: ProbeSelection
    cautions: list[str] = field(default_factory=list)


@checked
@dataclass(frozen=True, kw_only=True)
class Probe(Labelling):
    """A probe for a concept, fitted on `text` and `label`. It then gives a probability at every token."""

    kind: Literal["pooled", "linear", "stable"] = "pooled"
    """An MLP on several layers; or a logistic probe on the best single layer, standardised or coordinate-stable."""
    pool: Pool | None = None
    """By default max for a pooled probe, and last for the others."""
    layers: tuple[int, ...] | int | None = None
    """By default those at 1/2, 2/3 and 5/6 of the depth; all of them for a linear probe, or from a store."""
    sites: Names | None = None
    """In place of `layers`, which mean `resid_post`."""
    skip: NonNegativeInt = 1
    """First positions that are never read: the first token's activations are outliers."""
    skip_prompt: bool = False
    """Read only the replies."""
    until_answer: bool = False
    """Whether to cut each example where its reasoning ends, so as to predict an answer rather than read it."""
    permutations: PositiveInt = 3
    widths: tuple[PositiveInt, ...] = (128, 64)
    """Of a pooled probe's hidden layers."""
    epochs: PositiveInt | None = None
    """By default 5, or enough for 60 steps."""
    batch_size: PositiveInt = 32
    learning_rate: PositiveFloat = 1e-3
    penalty: PositiveFloat | None = None
    """By default the best on the validation set of 1, 0.1, 0.01 and 0.001."""
    degree: Literal[1, 2] = 1
    """Of a stable probe's polynomial: 1 or 2."""
    rank: PositiveInt | None = 8
    """Of the quadratic form; None is the full one."""
    components: PositiveInt | None = None
    """Principal components to keep, at the price of exact stability."""

    name: ClassVar[str] = "probe"
    artifact_type: ClassVar[type] = FittedProbe
    result_type: ClassVar[type] = ProbeResult

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layers is not None and self.sites is not None:
            raise InterpError("`layers` and `sites` both say where the probe reads. Give one.")
        for setting in ("layers", "sites", "widths"):
            if getattr(self, setting) == ():
                raise InterpError(f"`{setting}` is empty.")
        if self.kind == "stable" and self.pool == "max":
            raise InterpError("A maximum of each coordinate depends on the coordinates. Use pool=last or mean.")
        for entry in fields(self):
            owners = [kind for kind, own in _OWN_SETTINGS.items() if entry.name in own]
            if owners and self.kind not in owners and getattr(self, entry.name) != entry.default:
                raise InterpError(f"`{entry.name}` does nothing for a {self.kind} probe. It is for kind={owners[0]}.")

    def fit(self, model: Model | None, data: Any) -> FittedProbe:
        data = Data.of(data)
        source = data.origin(model)
        sites, (pool, skip) = choose_sites(source, self._named_sites(), self._default_layers), self._pooling(data.store)
        examples, left_out = self.examples(model, data)
        if self.until_answer and not any(has_reply(example.spans) for example in examples):
            raise InterpError(
                "`until_answer` finds no reply in these texts, so it would cut nothing. Put replies in a column "
                "'response', or give chats; for a store of chats, pass the model too."
            )
        if self.until_answer and not any(example.spans.reasoning for example in examples):
            raise InterpError(
                "`until_answer` finds no reasoning in these replies, so the probe would read their prompts alone. Say "
                "where an answer starts with `think_tags`, `answer_marker` or `answer_from`."
            )
        partition = Partition.of(examples, data.windows_of)
        training, validation, test = partition.three_ways(self.seed)
        fitted = np.concatenate([training, validation])
        cross_validation = CrossValidation(partition, [(fitted, test)], self.seed)
        states = activations_of(source, sites, examples, [self._read(example, skip) for example in examples])
        prior = float(partition.labels[training].mean())

        with self._fitting(states, cross_validation, training, validation, pool, training_device(model)) as (
            fit,
            blocks,
        ):
            shown = test[np.random.default_rng(self.seed).permutation(len(test))[:_CURVED]]
            pooled = data.store and data.store.pooled
            drawn, samples = (None, None) if pooled else _pictures(model, states, cross_validation, fit, shown, blocks)
        ends = [stretch.positions.stop for stretch in states.stretches]
        controls = {
            "length": cross_validation.of_length(ends),
            "tfidf": cross_validation.of_text(visible(model, examples, ends)),
            "permuted": fit.permuted,
        }
        metrics = ProbeMetrics(
            **vars(cross_validation.board(fit.scores, fit.scores > 0, controls)),
            **vars(partition.counted(train=training, validation=validation, test=test)),
            **vars(fit.selection),
            left_out=left_out,
        )
        reads = ProbeReads(
            **vars(Transcription.of(self)),
            sites=fit.sites,
            pool=pool,
            skip=skip,
            skip_prompt=self.skip_prompt,
            prior=prior,
            until_answer=self.until_answer,
        )
        kind = self.kind if self.degree == 1 else "quadratic"
        return FittedProbe.of(
            self,
            source,
            ProbeFindings(metrics=metrics, reads=reads, kind=kind, bands=drawn, samples=samples),
            sites=fit.sites,
            tensors=FittedProbe.named(fit.readout) | partition.remembered(fitted) | cross_validation.record(fit.scores),
            cautions=[*partition.cautions, *fit.cautions],
        )

    def _named_sites(self) -> list[str] | None:
        if self.layers is not None:
            return [f"resid_post.{layer}" for layer in np.atleast_1d(self.layers)]
        return None if self.sites is None else listed(self.sites)

    def _default_layers(self, depth: int) -> Sequence[int]:
        return range(depth) if self.kind == "linear" else [max(depth * sixths // 6 - 1, 0) for sixths in (3, 4, 5)]

    def _pooling(self, store: Store | None) -> tuple[Pool, int]:
        if store is None or not store.pooled:
            return self.pool or ("max" if self.kind == "pooled" else "last"), self.skip
        pool = "last" if store.at == -1 else store.pool
        if self.kind == "pooled" or pool not in ("mean", "last") or self.skip_prompt or self.until_answer:
            raise InterpError(
                "This store holds one vector for each text. That serves kind=linear or stable, if it is the mean or "
                "the last token of the whole text. For anything else, capture every position."
            )
        if self.pool not in (None, pool):
            raise InterpError(f"This store holds each text's {pool} state, so `pool` cannot be {self.pool!r}.")
        return ("mean", 0) if pool == "mean" else ("last", self.skip)

    def _read(self, example: Example, skip: int) -> range:
        start = max(skip, len(example.spans.prompt) if self.skip_prompt else 0)
        span = range(start, example.before_answer if self.until_answer else len(example.ids))
        if not span:
            remedy = f"The first {skip} of its {span.stop} tokens are skipped: add a BOS, or set skip=0."
            if self.skip_prompt:
                remedy = "It has no reply, or no reasoning, and skip_prompt is set."
            raise InterpError(f"{example.where} leaves the probe no token to read. {remedy}")
        return span

    @contextmanager
    def _fitting(
        self,
        states: TokenActivations,
        cross_validation: CrossValidation,
        training: Ints,
        validation: Ints,
        pool: Pool,
        device: torch.device,
    ) -> Iterator[tuple[_Fit, Callable[[int], TokenVectors] | None]]:
        """The fit and, while they are at hand, the states."""
        if torch.is_inference_mode_enabled():
            raise InterpError("A probe cannot be trained under `torch.inference_mode()`; fit it outside that block.")
        if self.kind != "pooled":
            yield self._swept(states, cross_validation, training, validation, pool), None
            return
        with states.by_index() as read:
            schedule: dict[str, Any] = {name: getattr(self, name) for name in _OWN_SETTINGS["pooled"]}
            mean, scale = moments(read, training)
            trainer = ProbeTrainer(read, training, validation, mean, scale, pool, device=device, **schedule)
            with progress_bar(trainer.steps * (1 + self.permutations), "train", "step") as bar:
                labels = [
                    torch.from_numpy(cross_validation.partition.labels),
                    *self._permuted(cross_validation, training, validation),
                ]
                runs = []
                for run, given in enumerate(labels):
                    with advancing(bar, trainer.steps):
                        runs.append(resumable_call(trainer.fit, given, self.seed + run, bar.update))
            scores = np.stack([trainer.scores(network, cross_validation.held).double().numpy() for network, _ in runs])
            readout, losses = runs[0]
            selection = ProbeSelection(validation_loss=losses, epoch=1 + int(np.argmin(losses)))
            yield _Fit(readout.to(torch.device("cpu")), list(states.sites), scores[0], scores[1:], selection), read

    def _swept(
        self, states: TokenActivations, cross_validation: CrossValidation, training: Ints, validation: Ints, pool: Pool
    ) -> _Fit:
        vectors = states.reduced(
            lambda block: pool_all(block[None], torch.ones(1, len(block), dtype=torch.bool), pool)[0]
        )
        family = ProbeSearch(self.kind == "stable", self.degree, self.rank, self.components, self.seed)
        labels = torch.from_numpy(cross_validation.partition.labels)
        penalties = [self.penalty] if self.penalty else PENALTIES
        best, chosen, sweep = None, 0, []
        with progress_bar(len(states.sites), "sweep", "site") as bar:
            for index, site in enumerate(states.sites):
                if found := resumable_call(family.best, vectors[:, index], labels, training, validation, penalties):
                    auroc = cross_validation.ranking.auroc(found(vectors[cross_validation.held, index]))
                    loss = found.validation_loss
                    sweep.append(SiteScore(site, found.penalty, loss, auroc))
                    if best is None or loss < best.validation_loss:
                        best, chosen = found, index
                bar.update()
        if best is None:
            raise InterpError(f"Every example has the same state at {', '.join(states.sites)}. Read another site.")
        vectors, permuted = vectors[:, chosen], []
        for shuffled in self._permuted(cross_validation, training, validation):
            control = resumable_call(family.best, vectors, shuffled, training, validation, [best.penalty])
            assert control is not None
            permuted.append(control(vectors[cross_validation.held]).numpy())
        cautions = []
        if self.kind == "stable" and best.polynomial.weight.numel() == len(training) - 1 < vectors.shape[1]:
            cautions.append(
                f"With {len(training)} training examples for {vectors.shape[1]} dimensions, whitening is not full: "
                "this probe is not exactly coordinate-stable, and will overfit. Add data, or set `components`."
            )
        selection = ProbeSelection(sweep=sweep, site=states.sites[chosen], penalty=best.penalty)
        readout = Readout(best.polynomial.tensors(best.coordinates), pool)
        scores = best(vectors[cross_validation.held]).numpy()
        return _Fit(readout, [states.sites[chosen]], scores, np.stack(permuted), selection, cautions)

    def _permuted(self, cross_validation: CrossValidation, training: Ints, validation: Ints) -> Iterator[Tensor]:
        return map(torch.from_numpy, cross_validation.shuffled_labels(self.permutations, training, validation))


def _pictures(
    model: Model | None,
    states: TokenActivations,
    cross_validation: CrossValidation,
    fit: _Fit,
    shown: Ints,
    read: Callable[[int], TokenVectors] | None,
) -> tuple[dict[str, Band], list[TrajectorySample]]:
    """The mean trajectory of each class on the test set, and a few of its texts."""
    again = replace(states, sites=fit.sites, stretches=[states.stretches[i] for i in shown])
    examples, spans = (
        [cross_validation.partition.examples[i] for i in shown],
        [one.positions for one in again.stretches],
    )
    blocks = iter(again) if read is None else ((place, read(int(index))) for place, index in enumerate(shown))
    followed = {
        place: fit.readout.follow(block[None], torch.ones(1, len(block), dtype=torch.bool), 0.5)[0][0].numpy()
        for place, block in blocks
    }
    series, labels = [followed[place] for place in range(len(shown))], cross_validation.partition.labels[shown]
    samples = [
        TrajectorySample(
            examples[place].label,
            model.vocabulary.tokens(examples[place].ids[: spans[place].stop][-_SHOWN_TOKENS:]),
            [*[None] * spans[place].start, *series[place].round(4).tolist()][-_SHOWN_TOKENS:],
        )
        for label in (True, False)
        for place in np.flatnonzero(labels == label)[:_SHOWN]
        if model is not None
    ]
    return bands(series, labels, cross_validation.partition.groups[shown], cross_validation.seed), samples
