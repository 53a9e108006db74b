"""The feature activations that an SAE gives for a capture."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.engine import Activations
from interp.interop.saes.sae_runner import SAERunner


@dataclass(frozen=True, eq=False, repr=False)
class FeatureActivations:
    """`sae.capture(prompts).values` is `[prompt, position, feature]`, laid out and padded like any capture."""

    values: Tensor
    features: Sequence[int]
    """Which features the last axis holds."""
    mask: Tensor
    """`[prompt, position]` (or `[prompt]`): which entries are real tokens."""
    active: Tensor
    """Like `mask`: how many of all the SAE's features are non-zero."""
    inputs: Tensor
    """What the SAE read: the activation, converted as in its training."""
    reconstruction: Tensor
    target: Tensor
    """What the reconstruction should equal: `inputs`, but for a transcoder."""
    explained_variance: float | None
    """Over these tokens, without each prompt's first; None for fewer than two."""
    activations: Activations
    """The capture underneath, with the tokens and the active edits."""

    def __repr__(self) -> str:
        explained = "unknown" if self.explained_variance is None else f"{self.explained_variance:.3f}"
        active = float(self.active[self.mask].float().mean())
        return f"Features({list(self.values.shape)}, {active:.1f} active per token, explained variance {explained})"


def encode(
    sae_runner: SAERunner,
    x: Float[Tensor, "prompt position d_in"],
    real: Bool[Tensor, "prompt position"],
    kept: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """The `kept` features, the count of active ones and the reconstruction. Padding is never encoded."""
    columns = slice(None) if kept == range(sae_runner.d_sae) else list(kept)
    values, output = x.new_zeros(*real.shape, len(kept)), x.new_zeros(*real.shape, sae_runner.d_out)
    active = torch.zeros_like(real, dtype=torch.long)
    for tokens in _in_steps(sae_runner, real):
        features, reconstruction = sae_runner.run(x[tokens][None])
        values[tokens], output[tokens] = features[0][:, columns], reconstruction[0]
        active[tokens] = features[0].count_nonzero(-1)
    return values, active, output


def pull_back(
    sae_runner: SAERunner,
    x: Float[Tensor, "prompt position d_in"],
    real: Bool[Tensor, "prompt position"],
    gradient: Float[Tensor, "prompt position d_out"],
) -> Float[Tensor, "prompt position d_sae"]:
    """From a gradient at the SAE's output to that at its features, active or not."""
    found, leaves = x.new_zeros(*real.shape, sae_runner.d_sae), list[Tensor]()

    def cut(features: Tensor) -> Tensor:
        leaves.append(features.detach().requires_grad_())
        return leaves[-1]

    for tokens in _in_steps(sae_runner, real):
        with torch.enable_grad():
            output = sae_runner.run(x[tokens][None], cut)[1]
        found[tokens] = torch.autograd.grad(output, leaves.pop(), gradient[tokens][None].to(output))[0][0].to(found)
    return found


def _in_steps(sae_runner: SAERunner, real: Bool[Tensor, "prompt position"]) -> Iterator[tuple[Tensor, Tensor]]:
    rows, positions = real.nonzero(as_tuple=True)
    sizes = real.sum(1).tolist() if sae_runner.reads_context else sae_runner.tokens_at_once
    return zip(rows.split(sizes), positions.split(sizes), strict=True)


def explained_variance(target: Float[Tensor, "token d"], reconstruction: Float[Tensor, "token d"]) -> float | None:
    spread = float((target - target.mean(0)).square().sum()) if len(target) > 1 else 0.0
    return 1 - float((target - reconstruction).square().sum()) / spread if spread else None
