"""The three measurements of the two-block model: denoising patches, linear probes and the scrubbing test.

All are at the last position. Probes are scored on facts that they were not fitted to, and scrubbing takes outputs
from donors that the chain A1 -> M1 -> M2 calls equivalent.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from interp.analyzers.recall.collisions import FactPairs, FactTable
from interp.analyzers.recall.two_blocks import MODULES
from interp.engine import Add, Edit, Model, Replace
from interp.stats import DonorSampler, Estimate, estimate_mean

Points = NDArray[np.float64]
"""For each pair, a rise in the clean answer's probability, in percentage points."""
LEAST_POINTS = 1.0
"""A smaller module effect is not divided by."""


class Effects:
    """With `control`, patches come from a third subject that lacks the answer, in place of the clean one."""

    def __init__(self, model: Model, pairs: FactPairs, control: bool = False) -> None:
        self._model, self._pairs = model, pairs
        self._clean = model.capture(pairs.control if control else pairs.clean, MODULES, at=-1)
        self._corrupt = model.capture(pairs.corrupt, MODULES, at=-1)
        self._unpatched = self._points(pairs.corrupt, [])

    def total(self) -> Points:
        """The whole difference between the clean and the corrupt run."""
        return self._points(self._pairs.clean, []) - self._unpatched

    def module(self, name: str) -> Points:
        return self._effect([Replace(name, self._clean[name], at=-1)])

    def edge(self, sender: str, receiver: str, strict: bool) -> Points:
        """The sender's change goes to the receiver alone. If `strict`, the later modules do not react."""
        later = MODULES[MODULES.index(receiver) + 1 :] if strict else ()
        frozen = [Replace(name, self._corrupt[name], at=-1) for name in later]
        return self._effect([_into(receiver, self._clean[sender] - self._corrupt[sender]), *frozen])

    def chain(self) -> Points:
        """A1's change goes into M1, M1's resulting change into M2, and M2's to the read-out."""
        with self._model.edit(_into("M1", self._clean["A1"] - self._corrupt["A1"])):
            passed_on = self._model.capture(self._pairs.corrupt, "M1", at=-1)["M1"]
        return self._effect([_into("M2", passed_on - self._corrupt["M1"])])

    def _effect(self, edits: Sequence[Edit]) -> Points:
        return self._points(self._pairs.corrupt, edits) - self._unpatched

    def _points(self, tokens: Tensor, edits: Sequence[Edit]) -> Points:
        with self._model.edit(edits):
            logits = self._model.capture(tokens, "readout")["readout"].cpu()
        return 100 * logits.double().softmax(-1).gather(1, self._pairs.answers[:, None])[:, 0].numpy()


def _into(receiver: str, change: Float[Tensor, "pair width"]) -> Add:
    return Add(f"{receiver}.input", change, at=-1)


_HELD_OUT = 0.25
_ITERATIONS = 100
"""An early stop that also regularises: a late residual separates the classes, and its loss falls for ever."""


@dataclass(frozen=True)
class Probed:
    """A linear probe's held-out results and weights, beside those on shuffled answers."""

    correct: NDArray[np.float64]
    """1 or 0 for each held-out fact."""
    weights: NDArray[np.float64]
    """They make every answer count equally."""
    shuffled: NDArray[np.float64]
    """`correct`, with the held-out labels shuffled."""

    def balanced(self, samples: NDArray[np.float64], seed: int) -> Estimate:
        return estimate_mean(samples, self.weights, seed)


def probe(features: NDArray[np.float32], answers: NDArray[np.int64], seed: int) -> Probed:
    """Class-balanced logistic regression, one row for each fact. A seed fixes the split, so sites are paired."""
    from interp.stats.logistic import EarlyStoppedLogistic, standardised

    random = np.random.default_rng(seed)
    held, fitted = np.split(random.permutation(len(answers)), [max(int(_HELD_OUT * len(answers)), 1)])
    classifier = standardised(EarlyStoppedLogistic(class_weight="balanced", max_iter=_ITERATIONS))
    predicted = classifier.fit(features[fitted], answers[fitted]).predict(features[held])
    truth = answers[held]
    return Probed(
        (predicted == truth).astype(float),
        1 / np.bincount(truth)[truth],
        (random.permutation(predicted) == truth).astype(float),
    )


VARIANTS = {"A1, M1 and M2": ("A1", "M1", "M2"), "without M2": ("A1", "M1"), "M2 alone": ("M2",)}
"""The paper's test, then ours: M2's donor has the answer already, and might pass the first test by itself."""


@dataclass(frozen=True)
class Scrubbed:
    """The model's accuracies under the scrubbing test."""

    variant: str
    unscrubbed: Estimate
    scrubbed: Estimate
    control: Estimate
    gap: Estimate


def donor_facts(table: FactTable, facts: np.ndarray, random: np.random.Generator) -> dict[str, torch.Tensor]:
    """For A1 the same class of subject and another relation, for M1 both the same, for M2 the same answer.

    Every fact is listed twice, so one that is alone in its class donates to itself, through another input.
    """
    listed = torch.arange(len(table)).repeat(2)
    classes, relations = table.subject_class(listed).tolist(), (listed % table.relations).tolist()
    donors = {
        "A1": DonorSampler(classes, relations),
        "M1": DonorSampler(list(zip(classes, relations, strict=True)), range(len(listed))),
        "M2": DonorSampler(table.answer(listed).tolist(), range(len(listed))),
    }
    return {name: listed[among.draw(facts, random)] for name, among in donors.items()}


def scrubbing_test(model: Model, table: FactTable, count: int, seed: int) -> list[Scrubbed]:
    random, fillers = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    facts = torch.from_numpy(random.integers(len(table), size=count))
    tokens, answers = table.inputs(facts, fillers).to(model.device), table.answer(facts)

    def outputs(donors: dict[str, torch.Tensor]) -> dict[str, Replace]:
        inputs = {name: table.inputs(donated, fillers).to(model.device) for name, donated in donors.items()}
        return {name: Replace(name, model.capture(inputs[name], name, at=-1)[name], at=-1) for name in donors}

    def correct(edits: list[Replace]) -> np.ndarray:
        with model.edit(edits):
            return (model.capture(tokens, "readout")["readout"].argmax(-1).cpu() == answers).double().numpy()

    agreeing = outputs(donor_facts(table, facts.numpy(), random))
    anyone = outputs({name: torch.from_numpy(random.integers(len(table), size=count)) for name in agreeing})
    unscrubbed, found = correct([]), []
    for variant, names in VARIANTS.items():
        scrubbed, control = (correct([edits[name] for name in names]) for edits in (agreeing, anyone))
        accuracies = (
            estimate_mean(samples, seed=seed) for samples in (unscrubbed, scrubbed, control, scrubbed - control)
        )
        found.append(Scrubbed(variant, *accuracies))
    return found
