"""Reads each layer's residual through the final norm and the unembedding (nostalgebraist, 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from jaxtyping import Float
from pydantic import PositiveInt
from torch import Tensor

from interp.analyzers.base.parallel import ParallelMap
from interp.analyzers.base.predictions import record_prediction
from interp.analyzers.base.settings import checked
from interp.analyzers.counterfactual.metrics import log_probabilities
from interp.analyzers.lens.view import LensFindings, LensResult, PromptLens
from interp.engine import Activations, Answers, Model, Prompt, Tokenized, Unembedding, score_sequences, summarise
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
        answers = [model.answers(prompt, sequences=True) for prompt in tokenized]
        unembedding = model.weights.unembedding()
        # The last row is the model's own output, which sees edits of the final norm and the logits too.
        sites = ["resid_pre.0", *(f"resid_post.{layer}" for layer in range(model.n_layers - 1)), "logits"]
        lenses = []
        with progress_bar(len(tokenized), "lens", "prompt") as bar:
            cases = zip(tokenized, answers, strict=True)
            for lens in spread(lambda case: self._lens(model, unembedding, sites, *case), cases):
                lenses.append(lens)
                bar.update()
        return LensResult.of(self, model, tokenized, LensFindings(["embed", *map(str, range(model.n_layers))], lenses))

    def _lens(
        self, model: Model, unembedding: Unembedding, sites: list[str], prompt: Tokenized, answers: Answers
    ) -> PromptLens:
        def read(acts: Activations) -> Float[Tensor, "layer prompt position vocab"]:
            early = unembedding.logits(torch.stack([acts[site].to(model.device) for site in sites[:-1]]))
            return torch.cat([early, acts["logits"][None].to(early)])

        positions = list(range(len(prompt)))[-self.last :]
        logits = read(model.capture(prompt, sites, at=positions))[:, 0]
        answers, prediction = record_prediction(model, prompt, answers, logits[-1, -1])
        whole = score_sequences(model, prompt, answers, sites, read) if answers.are_sequences else [None] * len(sites)
        top = log_probabilities(logits).max(-1)
        return PromptLens(
            prediction,
            [summarise(model, answers, row[-1], scores) for row, scores in zip(logits, whole, strict=True)],
            positions,
            [model.vocabulary.tokens(row, alone=True) for row in top.indices.tolist()],
            top.values.exp().cpu().double().numpy(),
        )
