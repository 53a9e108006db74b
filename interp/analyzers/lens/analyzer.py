"""Reads each layer's residual through the final norm and the unembedding (nostalgebraist, 2020)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from jaxtyping import Float
from pydantic import PositiveInt
from torch import Tensor

from interp.analyzers.base.parallel import ParallelMap
from interp.analyzers.base.predictions import record_prediction
from interp.analyzers.base.settings import checked
from interp.analyzers.lens.view import LensFindings, LensResult, PromptLens
from interp.engine import (
    Activations,
    Answers,
    Model,
    Prompt,
    Tokenized,
    at_once,
    score_sequences,
    slices,
    summarise,
)
from interp.progress import progress_bar


@checked
@dataclass(frozen=True, kw_only=True)
class Lens:
    """Logit lens: what the model would predict if it stopped after each layer."""

    last: PositiveInt = 1
    """For how many of the prompt's last positions to record each layer's top token."""

    name: ClassVar[str] = "lens"
    result_type: ClassVar[type] = LensResult

    def run(self, model: Model, prompts: Sequence[Prompt], spread: ParallelMap = map) -> LensResult:
        tokenized = model.tokenize(prompts)
        reader = LensReader(model, range(-1, model.n_layers - 1), model.weights.unembedding().logits, self.last)
        return LensResult.of(self, model, tokenized, LensFindings(reader.labels, reader.read(tokenized, spread)))


def site_after(layer: int) -> str:
    """Layer -1 is the embedding."""
    return "resid_pre.0" if layer < 0 else f"resid_post.{layer}"


@dataclass(frozen=True)
class LensReader:
    """Reads the stream after some layers. The last row is the model's own output, which sees every edit."""

    model: Model
    layers: Sequence[int]
    decode: Callable[[Float[Tensor, "layer prompt position d_model"]], Float[Tensor, "layer prompt position vocab"]]
    last: int

    @property
    def labels(self) -> list[str]:
        return ["embed" if layer < 0 else str(layer) for layer in (*self.layers, self.model.n_layers - 1)]

    def read(self, prompts: Sequence[Tokenized], spread: ParallelMap) -> list[PromptLens]:
        cases, lenses = [(prompt, self.model.answers(prompt, sequences=True)) for prompt in prompts], []
        with progress_bar(len(cases), "lens", "prompt") as bar:
            for lens in spread(lambda case: self._lens(*case), cases):
                lenses.append(lens)
                bar.update()
        return lenses

    def _lens(self, prompt: Tokenized, answers: Answers) -> PromptLens:
        model, sites = self.model, [*map(site_after, self.layers), "logits"]

        def read(acts: Activations, at: slice = slice(None)) -> Float[Tensor, "layer prompt position vocab"]:
            early = self.decode(torch.stack([acts[site][:, at].to(model.device) for site in sites[:-1]]))
            return torch.cat([early, acts["logits"][None, :, at].to(early)])

        positions, tops = list(range(len(prompt)))[-self.last :], []
        # Each pass holds the model's own logits at its positions, and each step those of every layer at a few.
        step = at_once(2 * len(sites) * model.vocabulary.logit_bytes)
        for some in slices(len(positions), at_once(model.vocabulary.logit_bytes)):
            acts = model.capture(prompt, sites, at=positions[some])
            for at in slices(some.stop - some.start, step):
                logits = read(acts, at)[:, 0]
                top = logits.max(-1)
                tops.append((top.indices, 1 / (logits - top.values[..., None]).exp_().sum(-1)))
        top_ids, top_probs = (torch.cat(part, dim=1).cpu() for part in zip(*tops, strict=True))
        last = logits[:, -1].cpu()
        answers, prediction = record_prediction(model, prompt, answers, last[-1])
        whole = score_sequences(model, prompt, answers, sites, read) if answers.are_sequences else [None] * len(sites)
        return PromptLens(
            prediction,
            [summarise(model, answers, row, scores) for row, scores in zip(last, whole, strict=True)],
            positions,
            [model.vocabulary.tokens(row, alone=True) for row in top_ids.tolist()],
            top_probs.double().numpy(),
        )
