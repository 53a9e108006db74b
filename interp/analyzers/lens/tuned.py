"""The tuned lens (Belrose et al. 2023): an affine translator for each layer, trained to match the model's output."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from interp.analyzers.base.resuming import resumable_loop
from interp.analyzers.base.settings import checked
from interp.analyzers.counterfactual.metrics import log_probabilities
from interp.analyzers.fitting.training import GradientDescent, warm_cosine
from interp.analyzers.lens.analyzer import site_after
from interp.analyzers.lens.fitted import FittedLens, LensFit, chosen_layers, held_out_kl, kl_from, split_windows
from interp.analyzers.lens.view import LensResult
from interp.engine import Model, OneDNNMatmul, Prompt, at_once, pick, require_memory, slices, upcast
from interp.progress import progress_bar

_WINDOW, _WINDOWS_A_STEP = 64, 8


@checked
@dataclass(frozen=True, kw_only=True)
class TunedLens:
    """Tuned lens: learns to read each layer's prediction, where the logit lens reads it as if it were the last."""

    layers: int | list[int] | None = None
    """By default the embedding, and all but the last."""
    steps: PositiveInt = 60
    batch_tokens: PositiveInt = 128
    """Tokens in a training step."""
    learning_rate: PositiveFloat = 1.0
    """For standardised activations, so it does not depend on the model's width or scale."""
    test_windows: PositiveInt = 16
    """Held out for the comparison with the logit lens."""
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "tuned-lens"
    artifact_type: ClassVar[type] = FittedLens
    result_type: ClassVar[type] = LensResult

    def fit(self, model: Model | None, data: Any) -> FittedLens:
        counts = self.steps * _WINDOWS_A_STEP, self.test_windows
        model, windows, held = split_windows(model, data, _WINDOW, 2, counts, self.seed)
        layers = chosen_layers(model, self.layers, first=-1)
        what = f"Training a lens for {len(layers)} layers"
        require_memory(24 * len(layers) * model.d_model**2, model.device, what, "Choose fewer `layers`.")
        with OneDNNMatmul(model.device):
            matrices, biases = self._train(model, layers, windows)
            findings = LensFit(layers, len(windows), held_out_kl(model, layers, matrices, biases, held))
        return FittedLens.of(self, model, findings, tensors={"matrices": matrices, "biases": biases})

    def _train(self, model: Model, layers: list[int], windows: list[list[int]]) -> tuple[Tensor, Tensor]:
        """`h + A h + b`, from zero. `A` acts on each coordinate's standard score, and writes at the layer's scale."""
        unembedding, width, sites = model.weights.unembedding(), model.d_model, [*map(site_after, layers)]

        def batch(step: int, count: int) -> tuple[Tensor, Tensor]:
            """The states `[layer, token, d_model]`, and the last. A first token is an attention sink."""
            rows = [windows[(step * _WINDOWS_A_STEP + i) % len(windows)] for i in range(_WINDOWS_A_STEP)]
            places = [(row, at) for row, ids in enumerate(rows) for at in range(1, len(ids))]
            chosen = torch.from_numpy(np.random.default_rng([self.seed, step]).permutation(places)[:count]).unbind(1)
            acts = model.capture([*map(Prompt, rows)], [*sites, "resid_post.-1"])
            states = torch.stack([upcast(pick(acts[site], *chosen)) for site in (*sites, "resid_post.-1")])
            return states[:-1], states[-1]

        sample = batch(0, _WINDOW * _WINDOWS_A_STEP)[0]
        mean, spread = sample.mean(1, keepdim=True), sample.std(1, correction=0, keepdim=True)
        scale = spread.median(2, keepdim=True).values.clamp(min=1e-6)
        spread = spread.maximum(scale)
        weights, shifts = (sample.new_zeros(len(layers), rows, width, requires_grad=True) for rows in (width, 1))
        groups = [
            {"params": [weights], "lr": self.learning_rate / width},
            {"params": [shifts], "lr": self.learning_rate / 4},
        ]
        descent = GradientDescent(torch.optim.Adam(groups), schedule=lambda step: warm_cosine(step, 3, self.steps))

        def step(number: int) -> None:
            states, last = batch(number, self.batch_tokens)
            with torch.no_grad():
                target = log_probabilities(unembedding.logits(last))
            with torch.enable_grad():
                moved = states + scale * torch.baddbmm(shifts, (states - mean) / spread, weights)
                gradients: list[Tensor] = []  # a few layers' logits at a time
                for some in slices(len(layers), at_once(2 * len(last) * model.vocabulary.logit_bytes)):
                    own = moved[some].detach().requires_grad_()
                    gradients += torch.autograd.grad(kl_from(target, unembedding.logits(own)).mean(1).sum(), own)
                descent.step((moved * torch.cat(gradients)).sum())
            bar.update(number + 1 - bar.n)

        with progress_bar(self.steps, "tuned-lens", "step") as bar:
            resumable_loop(step, range(self.steps), descent.state)
        change = scale * weights.detach() / spread.mT
        biases = (scale * shifts.detach() - mean @ change)[:, 0]
        return change.mT + torch.eye(width, device=change.device), biases
