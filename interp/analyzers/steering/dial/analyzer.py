"""`interp fit dial`: trains a bounded adapter, and a FiLM baseline on the same steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from interp.analyzers.base.artifact import known_by
from interp.analyzers.base.data import Data, require_model
from interp.analyzers.base.settings import checked
from interp.analyzers.fitting.steer import Steer
from interp.analyzers.steering.background import BackgroundUse, described, joined, read_background
from interp.analyzers.steering.dial.fitted import DialSteer, FilmSteer, FittedDIAL
from interp.analyzers.steering.dial.pairs import Preference, PreferencePair, read_pairs
from interp.analyzers.steering.dial.sweep import sweeps
from interp.analyzers.steering.dial.training import draw_batches, train
from interp.analyzers.steering.dial.view import DialFindings, DialMetrics, dial_verdict
from interp.analyzers.steering.evaluation import SteerEvaluation
from interp.analyzers.steering.fitted import module_paths
from interp.analyzers.steering.passages import Passage, as_fed, evenly, require_language_model
from interp.engine import Model
from interp.errors import InterpError

_WINDOW, _TRAINING_WINDOW, _TEST_WINDOWS = 24, 16, 12
_CLOSED_GATE = -2.0
# On distilgpt2, a scale of 32 at a site whose coordinates have a root mean square of 5.2 gave the largest swing.
_SCALE_PER_RMS = 6.0


@checked
@dataclass(frozen=True, kw_only=True)
class DIAL:
    """A bounded adapter whose control moves the model between the `negative` and `positive` continuations of `text`."""

    site: str | None = None
    """By default the block at 3/4 of the depth."""
    rank: PositiveInt = 16
    """Of the adapter."""
    scale: PositiveFloat | None = None
    """Widens the bound, which is otherwise below 1. By default six times the site's root mean square."""
    temperature: PositiveFloat = 1.0
    """The control at which the adapter is three quarters saturated."""
    steps: PositiveInt = 60
    batch_size: PositiveInt = 3
    learning_rate: PositiveFloat = 0.03
    kl_weight: NonNegativeFloat = 0.1
    """Of the loss that keeps neutral text unchanged."""
    film_rate: PositiveFloat | None = 0.05
    """The baseline's learning rate. None leaves the baseline out, which halves the time."""
    background: Any = None
    """Neutral text, for the KL term and for the cost. By default a page of ordinary English."""
    test_pairs: Annotated[int, Field(ge=2)] = 40
    """At most so many rows are kept for the test."""
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "dial"
    artifact_type: ClassVar[type] = FittedDIAL

    def fit(self, model: Model | None, data: Any) -> FittedDIAL:
        model = require_language_model(require_model(model, "to train an adapter"))
        modules = module_paths(model, [self.site or f"resid_post.{model.n_layers * 3 // 4}"])
        if len(modules) > 1:
            raise InterpError(f"An adapter has one site, and {self.site!r} names {len(modules)}.")
        if self.rank > model.d_model:
            raise InterpError(f"A rank of {self.rank} is more than the model's width of {model.d_model}.")
        (site,) = modules
        training, test, cautions = read_pairs(model, Data.of(data), self.test_pairs, self.seed)
        test = evenly(test, self.test_pairs)
        needs = {
            "training": BackgroundUse("train", min(self.steps, 60), 1),
            "test": BackgroundUse("test", _TEST_WINDOWS, 2),
        }
        neutral = read_background(model, self.background, _WINDOW, needs)

        short = [Passage(one.ids[: one.start + _TRAINING_WINDOW], one.start) for one in joined(neutral["training"])]
        batches = draw_batches(training, short, self.steps, self.batch_size, self.seed)
        start = self._start(model, site, training)
        dial = train(model, start, batches, self.temperature, self.learning_rate, self.kl_weight)
        adapters: dict[str, Steer] = {"fitted": dial}
        tensors = {"directions": dial.directions, "gate": dial.gate}
        if self.film_rate is not None:
            blank = FilmSteer(site, gain=torch.zeros(model.d_model), shift=torch.zeros(model.d_model))
            adapters["film"] = film = train(model, blank, batches, self.temperature, self.film_rate, self.kl_weight)
            tensors |= {"film.gain": film.gain, "film.shift": film.shift}

        evaluation = SteerEvaluation(model, Preference(model, test, site), neutral["test"], [site])
        responses = sweeps(evaluation, adapters, self.temperature, self.seed)
        metrics = DialMetrics(site, dial.scale, dial.bound, responses, {"train": len(training), "test": len(test)})
        return FittedDIAL.of(
            replace(self, background=described(self.background, neutral)),
            model,
            DialFindings(metrics=metrics, modules=modules, pairs_used=min(len(training), self.steps * self.batch_size)),
            sites=known_by(site, model),
            cautions=[*cautions, *dial_verdict(responses).cautions],
            tensors=tensors,
        )

    def _start(self, model: Model, site: str, pairs: Sequence[PreferencePair]) -> DialSteer:
        """Orthonormal directions, since at zero they would get no gradient, and a gate that is nearly shut."""
        noise = torch.randn(model.d_model, self.rank, generator=torch.Generator().manual_seed(self.seed))
        return DialSteer(
            site,
            directions=torch.linalg.qr(noise).Q.contiguous(),
            gate=torch.full((model.d_model,), _CLOSED_GATE),
            temperature=self.temperature,
            scale=self.scale or _scale(model, site, pairs),
        )


def _scale(model: Model, site: str, pairs: Sequence[PreferencePair]) -> float:
    """From the median token, which position 0's outliers cannot move."""
    acts = model.capture([as_fed(pair.positive.fed().ids) for pair in evenly(pairs, 8)], site, to="cpu")
    lengths = acts[site][acts.mask].float().norm(dim=-1)
    return float(f"{_SCALE_PER_RMS * float(lengths.median()) / math.sqrt(model.d_model):.2g}")
