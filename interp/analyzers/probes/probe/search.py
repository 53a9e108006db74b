"""Polynomial probes on one pooled vector for each example: a site and a penalty, chosen on the validation set."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from interp.analyzers.probes.data.partition import Indexes
from interp.analyzers.probes.probe.polynomials import Coordinates, Polynomial, fit_linear, fit_quadratic
from interp.errors import InterpError

PENALTIES = (1.0, 0.1, 0.01, 0.001)


@dataclass(frozen=True)
class ProbeCandidate:
    """A fitted probe with its penalty and validation loss."""

    coordinates: Coordinates
    polynomial: Polynomial
    penalty: float
    validation_loss: float

    def __call__(self, vectors: Float[Tensor, "n d"]) -> Float[Tensor, "n"]:
        return self.polynomial(self.coordinates(vectors))


@dataclass(frozen=True)
class ProbeSearch:
    """Fits standardised linear probes, or whitened ones of degree 1 or 2, and picks one on validation data."""

    whiten: bool = False
    degree: int = 1
    rank: int | None = 8
    components: int | None = None
    seed: int = 0

    def best(
        self,
        vectors: Float[Tensor, "example d"],
        labels: Bool[Tensor, "example"],
        training: Indexes,
        validation: Indexes,
        penalties: Sequence[float] = PENALTIES,
    ) -> ProbeCandidate | None:
        """None where every training example has the same state, as at the embedding of a final full stop."""
        states = vectors[training]
        if (states == states[0]).all():
            return None
        coordinates = (
            Coordinates.whitening(states, self.components) if self.whiten else Coordinates.standardising(states)
        )
        z, held = coordinates(states), coordinates(vectors[validation])
        if self.degree == 2 and self.rank is None and z.shape[1] > 2048:
            raise InterpError(f"A full quadratic form of width {z.shape[1]} is too large. Set `rank` or `components`.")
        candidates = []
        for penalty in penalties:
            if self.degree == 1:
                polynomial = fit_linear(z, labels[training], penalty, exact=self.whiten)
            else:
                polynomial = fit_quadratic(z, labels[training], penalty, self.rank, self.seed)
            loss = binary_cross_entropy_with_logits(polynomial(held), labels[validation].double())
            candidates.append(ProbeCandidate(coordinates, polynomial, penalty, float(loss)))
        return min(candidates, key=lambda candidate: candidate.validation_loss)
