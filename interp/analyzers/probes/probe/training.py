"""Training the pooled probe of Chrabąszcz et al., a batch at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils.rnn import pad_sequence

from interp.analyzers.base.resuming import resumable_loop
from interp.analyzers.fitting.activations import TokenVectors
from interp.analyzers.fitting.training import GradientDescent, warm_cosine
from interp.analyzers.probes.probe.readouts import Pool, Readout, pool_all, random_network
from interp.engine import pick, slices, upload
from interp.errors import InterpError
from interp.stats import Ints

_DECAY, _WARM_UP, _CLIP = 0.01, 0.05, 1.0
_EPOCHS, _FEWEST_STEPS = 5, 60
_REMEDY = "Lower `learning_rate`, and check that the activations are finite."


def moments(
    read: Callable[[int], TokenVectors], indexes: Ints
) -> tuple[Float[Tensor, "site d"], Float[Tensor, "site d"]]:
    """Each coordinate's mean and standard deviation over these examples' tokens. A constant one gets scale 1."""
    origin = read(int(indexes[0]))[0].double()
    count, total, squares = 0, torch.zeros_like(origin), torch.zeros_like(origin)
    for index in indexes.tolist():
        block = read(index).double() - origin
        count, total, squares = count + len(block), total + block.sum(0), squares + block.square().sum(0)
    if not squares.isfinite().all():
        raise InterpError("Some activations are not finite. Did half precision overflow?")
    spread = (squares / count - (total / count).square()).clamp(min=0).sqrt().float()
    return (origin + total / count).float(), torch.where(spread > 0, spread, 1)


@dataclass(frozen=True)
class ProbeTrainer:
    """Trains a pooled probe, and keeps the epoch with the lowest validation loss."""

    read: Callable[[int], TokenVectors]
    """The states of an example's tokens that the probe reads."""
    training: Ints
    validation: Ints
    mean: Tensor
    scale: Tensor
    pool: Pool
    widths: Sequence[int]
    epochs: int | None
    batch_size: int
    learning_rate: float
    device: torch.device

    @property
    def n_epochs(self) -> int:
        return self.epochs or max(_EPOCHS, math.ceil(_FEWEST_STEPS / self._batches))

    @property
    def steps(self) -> int:
        return self.n_epochs * self._batches

    def fit(
        self, labels: Bool[Tensor, "example"], seed: int, step: Callable[[], object]
    ) -> tuple[Readout, list[float]]:
        """The probe of the epoch with the lowest validation loss, and that loss for each epoch."""
        network = random_network(self.mean, self.scale, self.widths, self.pool, seed).to(self.device)
        weights = [tensor.requires_grad_() for name, tensor in network.tensors.items() if name not in ("mean", "scale")]
        optimiser = torch.optim.AdamW(weights, self.learning_rate, weight_decay=_DECAY, foreach=True)
        descent = GradientDescent(optimiser, schedule=self._rate, clip=_CLIP, remedy=_REMEDY)
        random, targets = np.random.default_rng(seed), labels.float().to(self.device)
        best: dict[str, Tensor] = {}
        losses: list[float] = []

        def epoch(_: int) -> None:
            for batch in self._batched(random.permutation(self.training)):
                with torch.enable_grad():
                    descent.step(
                        binary_cross_entropy_with_logits(
                            self._logits(network, batch), pick(targets, torch.tensor(batch))
                        )
                    )
                step()
            scores = self.scores(network, self.validation)
            losses.append(float(binary_cross_entropy_with_logits(scores, labels[self.validation].float())))
            if not math.isfinite(losses[-1]):
                raise InterpError(f"Training diverged. {_REMEDY}")
            if losses[-1] == min(losses):
                best.update({name: tensor.detach().clone() for name, tensor in network.tensors.items()})

        resumable_loop(epoch, range(self.n_epochs), [*descent.state, random, best, losses])
        return Readout(best, self.pool), losses

    @torch.no_grad()
    def scores(self, network: Readout, indexes: Ints) -> Float[Tensor, "example"]:
        return torch.cat([self._logits(network, batch) for batch in self._batched(indexes)]).cpu()

    @property
    def _batches(self) -> int:
        return math.ceil(len(self.training) / self.batch_size)

    def _batched(self, indexes: Ints) -> list[list[int]]:
        return [indexes[rows].tolist() for rows in slices(len(indexes), self.batch_size)]

    def _rate(self, step: int) -> float:
        return warm_cosine(step, math.ceil(_WARM_UP * self.steps), self.steps)

    def _logits(self, network: Readout, batch: list[int]) -> Float[Tensor, "batch"]:
        blocks = [self.read(index)[-1 if self.pool == "last" else 0 :] for index in batch]
        lengths = [len(block) for block in blocks]
        # Tokens go through the MLP packed, and are padded only once they are narrow.
        encoded = pad_sequence(
            list(network.encode(upload(torch.cat(blocks), self.device)).split(lengths)), batch_first=True
        )
        read = torch.arange(encoded.shape[1]) < torch.tensor(lengths)[:, None]
        return network.logit(pool_all(encoded, upload(read, self.device), self.pool))
