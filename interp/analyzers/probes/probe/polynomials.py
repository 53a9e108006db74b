"""Logistic probes of degree 1 and 2 on one vector for each example, and the coordinates they are fitted in.

A penalty is the same in all coordinates only after full whitening: two of them then differ by a rotation, which an L2
norm ignores. The family is that of Lee and Kondor (arXiv 2605.11448); the fitting is our design.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from interp.errors import InterpError
from interp.stats import Ints
from interp.stats.logistic import EarlyStoppedLogistic

_FLAT = 1e-6
"""Of the largest spread. Below it a direction holds only the rounding of float32 states."""


@dataclass(frozen=True)
class Coordinates:
    """`z = (h - mean) @ matrix`, in float64."""

    mean: Float[Tensor, "d"]
    matrix: Float[Tensor, "d k"] | Float[Tensor, "d"]
    """A vector stands for a diagonal matrix."""

    @classmethod
    def standardising(cls, states: Float[Tensor, "n d"]) -> "Coordinates":
        spread = states.double().std(0, correction=0)
        return cls(states.double().mean(0), torch.where(spread > _FLAT * spread.max(), 1 / spread, 0))

    @classmethod
    def whitening(cls, states: Float[Tensor, "n d"], components: int | None = None) -> "Coordinates":
        mean = states.double().mean(0)
        _, spreads, axes = torch.linalg.svd((states.double() - mean) / len(states) ** 0.5, full_matrices=False)
        kept = min(int((spreads > _FLAT * spreads[0]).sum()), components or len(spreads))
        return cls(mean, axes[:kept].T / spreads[:kept])

    def __call__(self, states: Float[Tensor, "n d"]) -> Float[Tensor, "n k"]:
        centred = states.double() - self.mean
        return centred * self.matrix if self.matrix.ndim == 1 else centred @ self.matrix

    def raw(self, forms: Float[Tensor, "k form"]) -> tuple[Float[Tensor, "d form"], Float[Tensor, "form"]]:
        """Linear forms of `z` as affine forms of `h`."""
        weights = self.matrix[:, None] * forms if self.matrix.ndim == 1 else self.matrix @ forms
        return weights, -self.mean @ weights


@dataclass(frozen=True)
class Polynomial:
    """`z @ weight + bias + sum((z @ left) * (z @ right))`; of degree 1 when `left` and `right` have no columns."""

    weight: Float[Tensor, "k"]
    bias: Float[Tensor, ""]
    left: Float[Tensor, "k rank"]
    right: Float[Tensor, "k rank"]

    @classmethod
    def linear(cls, weight: Tensor, bias: Tensor | float) -> "Polynomial":
        nothing = weight.new_zeros(len(weight), 0)
        return cls(weight, torch.as_tensor(bias, dtype=weight.dtype), nothing, nothing)

    def __call__(self, z: Float[Tensor, "n k"]) -> Float[Tensor, "n"]:
        return z @ self.weight + self.bias + ((z @ self.left) * (z @ self.right)).sum(1)

    def tensors(self, coordinates: Coordinates) -> dict[str, Tensor]:
        """The same function of the raw states of one site, as a `Readout` takes it."""
        weight, shift = coordinates.raw(self.weight[:, None])
        tensors = {"weight": weight[:, 0], "bias": self.bias + shift[0], "mix": weight.new_ones(())}
        for name, forms in (("left", self.left), ("right", self.right)) if self.left.shape[1] else ():
            tensors[name], tensors[f"{name}_bias"] = coordinates.raw(forms)
        return {name: tensor[None] for name, tensor in tensors.items()} | {"offset": weight.new_zeros(())}


def fit_linear(z: Float[Tensor, "n k"], labels: Bool[Tensor, "n"], penalty: float, exact: bool = False) -> Polynomial:
    """Minimises the mean log loss plus `penalty / 2` times the squared norm of the weights."""
    solver = {"solver": "newton-cg", "tol": 1e-10} if exact else {"solver": "lbfgs", "max_iter": 200}
    fitted = EarlyStoppedLogistic(C=1 / (penalty * len(z)), **solver).fit(z.numpy(), labels.numpy())
    return Polynomial.linear(torch.from_numpy(fitted.coef_[0]), float(fitted.intercept_[0]))


def fit_quadratic(
    z: Float[Tensor, "n k"], labels: Bool[Tensor, "n"], penalty: float, rank: int | None = 8, seed: int = 0
) -> Polynomial:
    """As `fit_linear`, with `rank` products of linear forms or, for None, a full quadratic form, which is convex."""
    n, k = z.shape
    if rank is None:
        forms = [z.new_zeros(k, k), torch.eye(k, dtype=z.dtype)]
    else:  # random sums of the examples, which turn with the coordinates as random vectors would not
        mixtures = torch.randn(2, n, rank, generator=torch.Generator().manual_seed(seed), dtype=z.dtype)
        forms = [0.3 * z.T @ mixture / (n * k) ** 0.5 for mixture in mixtures]
    polynomial = Polynomial(z.new_zeros(k), z.new_zeros(()), *forms)
    penalised = [polynomial.weight, *forms[: 1 if rank is None else 2]]
    parameters = [tensor.requires_grad_() for tensor in (polynomial.bias, *penalised)]
    optimiser = torch.optim.LBFGS(
        parameters,
        max_iter=1000 if rank is None else 150,
        tolerance_grad=1e-10,
        tolerance_change=1e-16 if rank is None else 1e-9,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def objective() -> Tensor:
        optimiser.zero_grad()
        loss = binary_cross_entropy_with_logits(polynomial(z), labels.to(z))
        loss = loss + penalty / 2 * sum(tensor.square().sum() for tensor in penalised)
        loss.backward()
        return loss.detach()

    optimiser.step(objective)
    for tensor in parameters:
        tensor.requires_grad_(False).grad = None
    return polynomial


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
        training: Ints,
        validation: Ints,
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
