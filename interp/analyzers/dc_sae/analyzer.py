"""`interp fit dc-sae`: check the data, capture, train the dictionary and its controls, and evaluate them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, ClassVar

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from interp.analyzers.base.data import Data, require_model
from interp.analyzers.base.resuming import depends_on
from interp.analyzers.base.settings import checked
from interp.analyzers.dc_sae.capturing import Source, choose_site
from interp.analyzers.dc_sae.catalogue import Catalogue, is_perturbed
from interp.analyzers.dc_sae.contents import Contents
from interp.analyzers.dc_sae.corpus import StoredWindows
from interp.analyzers.dc_sae.encodings import read_renditions
from interp.analyzers.dc_sae.evaluation import DCSAEMetrics, DictionaryEvaluation
from interp.analyzers.dc_sae.fitted import FittedDCSAE
from interp.analyzers.dc_sae.runs import CONTROLS, MAIN, Control, Runs
from interp.analyzers.dc_sae.sampling import checked_sampler
from interp.analyzers.dc_sae.settings import BRANCHES, DictionarySettings
from interp.analyzers.dc_sae.spread import names_of
from interp.analyzers.dc_sae.tracing import DCSAEResult
from interp.analyzers.dc_sae.view import verdict
from interp.analyzers.fitting.training import training_device
from interp.engine import Model
from interp.errors import InterpError, counted, first_line
from interp.store import Store

_MOSTLY_DEAD = 0.5


@checked
@dataclass(frozen=True, kw_only=True)
class DCSAE(DictionarySettings):
    """A sparse autoencoder with one branch for what a thing is, and one for how it is rendered."""

    site: str | None = None
    """By default a store's only one, or the residual halfway up the model."""
    d_in: PositiveInt | None = None
    """The width that you expect the site to have."""
    baselines: tuple[Control, ...] | None = CONTROLS
    """The controls to train, each of which is one more training. `none` trains none."""
    held_out: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of renditions to evaluate on. By default as a column `split` says, or else 0.3."""
    evaluated: Annotated[int, Field(ge=20)] = 2000
    """The most renditions, held out or not, that the probes and galleries read."""
    examples: PositiveInt = 4
    """How many of its strongest windows each feature keeps."""
    max_tokens: Annotated[int, Field(ge=2)] = 128
    """Longer texts are cut into windows."""
    seconds: PositiveFloat = 10.0
    """Longer sounds are cut into windows."""
    skip: NonNegativeInt | None = None
    """First positions of each window to leave out: by default 1 for text and MusicGen, and else 0."""
    store: Path | None = None
    """A folder in which to keep a file's activations. Without it or `checkpoint`, they go to a temporary one."""
    checkpoint: Path | None = None
    """A folder from which the same call resumes."""
    device: str | None = None
    """Where to train; by default on CUDA if there is one."""

    name: ClassVar[str] = "dc-sae"
    artifact_type: ClassVar[type] = FittedDCSAE
    result_type: ClassVar[type] = DCSAEResult
    written_settings: ClassVar[tuple[str, ...]] = ("store", "checkpoint")

    def __post_init__(self) -> None:
        if self.k > self.latents:
            raise InterpError(f"`k` is {self.k}, but a branch has only {self.latents} `latents` to choose among.")
        if self.warm_up + self.ramp > 1:
            raise InterpError("`warm_up` and `ramp` are shares of the steps, and add up to more than 1.")

    def fit(self, model: Model | None, data: Data) -> FittedDCSAE:
        data, device = Data.of(data), self._device()
        if data.store is not None:
            self._check_store(model, data.store)
            return self._fit(model, StoredWindows.of(data.store, self.site, self.skip), data, None, device)
        source = Source(require_model(model, "to read rows that are not in a store"), data, self.seconds)
        site = choose_site(source.model, self.site)
        Catalogue.read(enumerate(source.rows()), self.held_out, self.seed)  # its refusals come before the long work
        if self.d_in is not None:
            self._check_width(site, source.width(site))
        if source.model.modality == "audio" and self.view in (None, "augment"):
            source = replace(source, perturbs=not any(map(is_perturbed, source.rows())))
        with self._store_folder() as folder:
            store = source.capture(site, self.max_tokens, folder, lasting=bool(self.store or self.checkpoint))
            return self._fit(model, StoredWindows.of(store, site, self.skip), Data(store), source, device)

    def _fit(
        self, model: Model | None, corpus: StoredWindows, data: Data, source: Source | None, device: torch.device
    ) -> FittedDCSAE:
        self._check_width(corpus.site, corpus.d)
        depends_on(corpus.store.manifest.data)
        too_short: list[int] = []
        catalogue = Catalogue.read(corpus.labelled(data, too_short), self.held_out, self.seed)
        training, sample = catalogue.training, catalogue.sample(self.evaluated, self.seed)
        view = checked_sampler(training, corpus.read, self).view
        mean, scale = corpus.scaling(training)
        runs = Runs(training, corpus.read, replace(self, view=view), mean.to(device), scale, self._checkpoints)
        names = [MAIN, *(name for name in CONTROLS if name in (self.baselines or ()))]
        for name in names:
            runs.check(name)

        evaluation, contents = DictionaryEvaluation(sample, self.seed), Contents(corpus, sample, self)
        for number, name in enumerate(names, 1):
            dictionary, history = runs.train(name, f"{name} ({number} of {len(names)})")
            visit = contents.examples.add if name == MAIN else None
            evaluation.add(name, reading := read_renditions(dictionary, sample.renditions, corpus.read, visit))
            if name == MAIN:
                contents.fill(dictionary, history, reading, model, source)
            del dictionary, reading

        counts = {"works": len({one.work for one in training}), "performers": len(names_of(sample.performers))}
        sizes = {"train": len(training), "test": sum(sample.held_out)}
        metrics = evaluation.metrics(counts, sizes)
        cautions = [*_doubts(metrics, names, len(too_short), corpus.skip), *contents.cautions]
        findings = contents.findings(metrics, view, scale)
        return FittedDCSAE.of(self, corpus.store, findings, tensors=contents.tensors, cautions=cautions)

    @property
    def _checkpoints(self) -> Path | None:
        return None if self.checkpoint is None else Path(self.checkpoint).expanduser()

    @contextmanager
    def _store_folder(self) -> Iterator[Path]:
        if kept := self.store or (self._checkpoints and self._checkpoints / "activations"):
            yield Path(kept)
        else:
            with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                yield Path(folder)

    def _device(self) -> torch.device:
        try:
            return torch.empty(0, device=self.device or training_device(None)).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise InterpError(f"Cannot train on the device {self.device!r}: {first_line(error)}") from None

    def _check_width(self, site: str, width: int) -> None:
        if self.d_in not in (None, width):
            raise InterpError(
                f"`d_in` is {self.d_in}, but '{site}' has width {width}. Check the model and the site, or leave "
                "`d_in` out. A branch's number of features is `latents`."
            )

    def _check_store(self, model: Model | None, store: Store) -> None:
        if given := [key for key in ("max_tokens", "seconds", "store") if getattr(self, key) != getattr(DCSAE, key)]:
            raise InterpError(
                f"`{given[0]}` is for capturing from a file, and these activations are in a store already."
            )
        if model is not None:
            store.check(model)


def _doubts(metrics: DCSAEMetrics, trained: list[str], too_short: int, skip: int) -> Iterator[str]:
    if missing := [name for name in CONTROLS if name not in trained]:
        yield f"Not trained, as `baselines` asks: {', '.join(missing)}. Train them before you report these figures."
    if too_short:
        yield f"Left out: {counted(too_short, 'window')} with no position after the first {skip}."
    for branch, scores in zip(BRANCHES, (metrics.identity, metrics.variation), strict=True):
        if (scores.dead or 0) > _MOSTLY_DEAD:
            yield f"{scores.dead:.0%} of the {branch} features are dead. Lower `latents`, or train longer."
    if metrics.work_gap and metrics.work_gap.at_least <= 0:
        yield verdict(metrics).reason
