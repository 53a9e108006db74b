"""Each feature's strongest examples and a random sample of its others, kept in constant memory."""

from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor


class ExampleSlots:
    """For each feature, the examples with the largest keys so far. A key of 0 is no example.

    An example is a row of whole numbers that says where it is, and the feature's values around it.
    """

    def __init__(self, features: int, size: int, place: int, context: int, dtype: torch.dtype) -> None:
        self.keys = torch.zeros(features, size, dtype=torch.float64)
        self.places = torch.full((features, size, place), -1, dtype=torch.int32)
        self.values = torch.zeros(features, size, context, dtype=dtype)

    def offer(
        self,
        features: Int[Tensor, "offered"],
        keys: Float[Tensor, "offered"],
        examples: Callable[[Int[Tensor, "kept"]], tuple[Int[Tensor, "kept place"], Float[Tensor, "kept context"]]],
    ) -> None:
        """One example for each of these distinct features. `examples` is asked only for those that are kept."""
        weakest, slot = self.keys[features].min(1)
        if len(kept := (keys > weakest).nonzero()[:, 0]):
            into, (places, values) = (features[kept], slot[kept]), examples(kept)
            self.keys[into], self.places[into] = keys[kept].double(), places.int()
            self.values[into] = values.to(self.values.dtype)


class TopExamples:
    """Offer each example to `top` with its strength as the key, and to `random` with one of `random_keys`."""

    def __init__(
        self, features: int, top: int, random: int, *, place: int, context: int, dtype: torch.dtype, seed: int
    ) -> None:
        self.top, self.random = (ExampleSlots(features, size, place, context, dtype) for size in (top, random))
        self._generator = torch.Generator().manual_seed(seed % 2**63)

    def random_keys(self, count: int, dtype: torch.dtype = torch.float64) -> Float[Tensor, "count"]:
        """The examples with the largest random keys are a uniform sample of all that were ever offered."""
        return 1 + torch.rand(count, generator=self._generator, dtype=dtype)
