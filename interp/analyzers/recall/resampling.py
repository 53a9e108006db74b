"""The study's scrubbing test: outputs at the last position come from donors that the chain calls equivalent."""

from dataclasses import dataclass

import numpy as np
import torch

from interp.analyzers.recall.collisions import FactTable
from interp.engine import Model, Replace
from interp.stats import DonorSampler, Estimate, estimate_mean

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
