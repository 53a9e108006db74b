"""`interp fit carry`: a steering direction of one model, carried through an alignment and tried in the other."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import torch
from jaxtyping import Float
from pydantic import Field, NonNegativeInt
from torch import Tensor

from interp.analyzers.alignment.carrying_view import (
    CarriedEffect,
    CarryFindings,
    CarryMetrics,
    RandomEffects,
    carry_report,
)
from interp.analyzers.alignment.pair.fitted import FittedAlignment
from interp.analyzers.alignment.reading.matrices import is_matrices, read_arrays
from interp.analyzers.base.artifact import Artifact, known_by
from interp.analyzers.base.data import Data, require_model
from interp.analyzers.base.settings import checked
from interp.analyzers.fitting.adjustable import Adjustable, Levels, added
from interp.analyzers.fitting.export import EXPORT_NAMES, GGUF_NAME, export_offset, module_of
from interp.analyzers.fitting.steer import Offset
from interp.engine import Add, Model, OneDNNMatmul, Prompt, Tokenized, summarise
from interp.errors import InterpError
from interp.inputs import PROMPT_COLUMNS
from interp.progress import progress_bar
from interp.report import Block
from interp.stats import estimate_mean, p_value


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedCarry(Adjustable[CarryFindings]):
    """`with model.edit(carried):` adds it from the prompt's last token onward, as a `contrast` does."""

    strength: Levels | None = None
    """By default the one that it was tried at."""

    export_names: ClassVar[tuple[str, ...]] = (*EXPORT_NAMES, GGUF_NAME)

    @property
    def site(self) -> str:
        return self.found.site

    @property
    def vector(self) -> Float[Tensor, "d"]:
        return self.tensors["vector"].clone()

    def edits(self, model: Model) -> list[Add]:
        self.check(model)
        edit = added(self.site, self.vector, self._strength)
        return [replace(edit, at=-1), replace(edit, tokens="generated")]

    def exports(self) -> dict[str, bytes]:
        steer = Offset(self.site, strength=self._strength, vector=self.vector, onward=True)
        return export_offset(steer, self.found.module, self.model)

    @property
    def _strength(self) -> Levels:
        return self.settings["strength"] if self.strength is None else self.strength

    def findings(self) -> list[Block]:
        return carry_report(self)


@checked
@dataclass(frozen=True, kw_only=True)
class Carry:
    """Carries a `vector` through an `alignment` into this model, and tries it beside random ones."""

    alignment: Any
    """A fitted alignment whose target is this model, or its folder."""
    vector: Any
    """A vector at the alignment's source site, a .npy file of one, or a fitted `contrast` or its folder."""
    strength: float = 1.0
    """The multiple of the carried vector to add. A contrast's own was chosen for its own model, and is not used."""
    controls: Annotated[int, Field(ge=1)] = 20
    """Of each kind."""
    seed: NonNegativeInt = 0
    check_model: bool = True

    name: ClassVar[str] = "carry"
    artifact_type: ClassVar[type] = FittedCarry

    def fit(self, model: Model | None, data: Any) -> FittedCarry:
        model, (alignment, direction) = require_model(model, "to try a direction"), self._opened()
        alignment.check_target(model)
        if alignment.found.target.fingerprint is None:
            raise InterpError(
                "This alignment's target is a matrix, which has no site in the model. Use `alignment.carry(vector)`."
            )
        site, prompts = alignment.found.target.site, model.tokenize(_prompts(Data.of(data)))
        vector = alignment.carry(direction).float()
        if direction.ndim != 1 or not vector.any():
            raise InterpError("`vector` is one vector [d], of which the map must keep something.")
        generator, (start, end) = torch.Generator().manual_seed(self.seed), alignment.whitenings()
        # A random rotation turns a whitened vector into a random one of its length.
        drawn = {
            "random": torch.randn(self.controls, len(vector), generator=generator),
            "random_maps": end.out_of(torch.randn(self.controls, start.rank, generator=generator).double(), False),
        }
        controls = [one.float() * (vector.norm() / one.norm().float()) for one in torch.cat([*drawn.values()])]
        shifts, divergences = _effects(model, prompts, site, self.strength * torch.stack([vector, -vector, *controls]))
        carried, opposite = (
            CarriedEffect(estimate_mean(shifts[row], seed=self.seed), float(divergences[row])) for row in (0, 1)
        )
        random, random_maps = (
            RandomEffects(own.tolist(), float(moved.mean()), p_value(float(shifts[0].mean()), own.numpy()))
            for own, moved in zip(shifts[2:].mean(1).chunk(2), divergences[2:].chunk(2), strict=True)
        )
        kept, sizes, aligned = float(alignment.kept(direction)), {"test": len(prompts)}, alignment.found.metrics
        metrics = CarryMetrics(carried, opposite, random, random_maps, kept, sizes, aligned.displacement, aligned.rank)
        return FittedCarry.of(
            replace(self, alignment=alignment, vector=direction),
            model,
            CarryFindings(metrics, site, alignment.found.source, module_of(model, site)),
            sites=known_by(site, model),
            tensors={"vector": vector},
            cautions=metrics.verdict.cautions,
        )

    def _opened(self) -> tuple[FittedAlignment, Tensor]:
        alignment, direction = FittedAlignment.given(self.alignment, "alignment", self.check_model), self.vector
        if isinstance(direction, str | os.PathLike) and not is_matrices(direction):
            direction = Artifact.open(direction)
        elif isinstance(direction, str | os.PathLike):
            direction, *more = read_arrays(direction).values()
            if more:
                raise InterpError(f"{self.vector} holds {1 + len(more)} arrays, and `vector` is one vector.")
        return alignment, alignment.vectors(direction)


def _prompts(data: Data) -> list[Prompt]:
    prompts = []
    for row in data.rows({name: PROMPT_COLUMNS[name] for name in ("text", "answer", "contrast")}):
        if not all(isinstance(row.values.get(name), str | int | list) for name in ("answer", "contrast")):
            raise InterpError(f"{row.where} needs an 'answer', which the direction should favour, and a 'contrast'.")
        prompts.append(Prompt(**row.values))
    return prompts


def _effects(
    model: Model, prompts: Sequence[Tokenized], site: str, vectors: Float[Tensor, "vector d"]
) -> tuple[Float[Tensor, "vector prompt"], Float[Tensor, "vector"]]:
    """The change in each prompt's logit difference, and the mean KL from the unsteered next-token distribution."""
    answers = [model.answers(prompt) for prompt in prompts]

    def run() -> tuple[Tensor, Tensor]:
        with OneDNNMatmul(model.device):
            logits = model.capture(prompts, "logits", at=-1, to="cpu")["logits"]
        gaps = [summarise(model, own, row).logit_diff for own, row in zip(answers, logits, strict=True)]
        return torch.tensor(gaps, dtype=torch.float64), logits.double().log_softmax(-1)

    (usual, before), shifts, divergences = run(), [], []
    with progress_bar(len(vectors), "directions", "") as bar:
        for vector in vectors:
            with model.edit(Add(site, vector, at=-1)):
                gaps, after = run()
            shifts.append(gaps - usual)
            divergences.append((before.exp() * (before - after)).nansum(-1).mean())
            bar.update()
    return torch.stack(shifts), torch.stack(divergences)
