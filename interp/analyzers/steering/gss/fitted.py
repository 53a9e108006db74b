"""A fitted gated steer: an edit, and an analyzer that shows where its gate fires."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.fitting.adjustable import Levels
from interp.analyzers.fitting.export import random_states
from interp.analyzers.fitting.steer import Steer
from interp.analyzers.steering.fitted import Steering
from interp.analyzers.steering.gss.edit import GatedSteer, gated_steer
from interp.analyzers.steering.gss.findings import GateFindings, GSSFindings
from interp.analyzers.steering.gss.view import GateResult, gss_report
from interp.engine import Feed, Model, Prompt, Tokenized, upcast
from interp.report import Block


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedGSS(Steering[GSSFindings]):
    """`with model.edit(steer):` suppresses the memorised text, and `interp.trace(model, texts, steer)` shows where."""

    strength: Levels | None = None
    """By default the one chosen on validation data."""

    result_type: ClassVar[type] = GateResult
    texts: ClassVar[tuple[str, ...]] = (*Steering.texts, "firing", "examples")

    def unchecked_edit(self) -> GatedSteer:
        parts = {name: self.tensors[name] for name in ("probes", "steers", "thresholds")}
        strength = self.found.metrics.strength if self.strength is None else self.strength
        return gated_steer(self.found.metrics.site, self.settings["run_length"], strength=strength, **parts)

    def run(self, model: Model, prompts: Sequence[Prompt]) -> GateResult:
        (steer,), tokenized = self.edits(model), model.tokenize(prompts)
        steps = gate_steps(model, steer, tokenized)
        findings = GateFindings(
            steps=steps,
            fired=[sum(step > 0 for step in own) / len(own) for own in steps],
            on_clean_text={genre: cost.moved for genre, cost in self.found.metrics.test["fitted"].cost.items()},
            steer=self.describe(),
        )
        return GateResult.of(self, model, tokenized, findings)

    def findings(self) -> list[Block]:
        return gss_report(self)

    def _test_states(self, steer: Steer) -> Float[Tensor, "position d"]:
        """Each probe reads twice its threshold or half of it. Then all stay above it for long enough to open a gate
        that needs a run."""
        random, probes = random_states(steer), self.tensors["probes"].float()
        states = random[torch.arange(len(random) + self.settings["run_length"] + 1) % len(random)]
        above = states[:, : probes.shape[1]] > 0
        above[len(random) :] = True
        readings = torch.where(above, 2.0, 0.5) * self.tensors["thresholds"].float() * states[:, -1:].sign()
        return states + (readings - states @ probes) @ torch.linalg.pinv(probes)


def gate_steps(model: Model, steer: Steer, prompts: Sequence[Tokenized]) -> list[list[float]]:
    """How far the steer would move each token, as a share of its activation's length."""
    acts = model.capture(list(prompts), steer.site)
    assert acts.mask is not None
    hidden = upcast(acts[steer.site])
    moved = steer.apply(hidden, Feed.from_mask(acts.mask.cpu(), hidden.shape[1])) - hidden
    shares = moved.norm(dim=-1) / hidden.norm(dim=-1).clamp(min=1e-20)
    return [own[: len(prompt)].tolist() for own, prompt in zip(shares, prompts, strict=True)]
