"""Denoising patches of the two-block model at the last position: modules, edges and the chain A1 -> M1 -> M2."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from interp.analyzers.recall.collisions import FactPairs
from interp.analyzers.recall.two_blocks import MODULES
from interp.engine import Add, Edit, Model, Replace

Points = NDArray[np.float64]
"""For each pair, a rise in the clean answer's probability, in percentage points."""
LEAST_POINTS = 1.0
"""A smaller module effect is not divided by."""


class Effects:
    """With `control`, patches come from a third subject that lacks the answer, in place of the clean one."""

    def __init__(self, model: Model, pairs: FactPairs, control: bool = False) -> None:
        self._model, self._pairs = model, pairs
        self._clean = model.capture(pairs.control if control else pairs.clean, MODULES, at=-1)
        self._corrupt = model.capture(pairs.corrupt, MODULES, at=-1)
        self._unpatched = self._points(pairs.corrupt, [])

    def total(self) -> Points:
        """The whole difference between the clean and the corrupt run."""
        return self._points(self._pairs.clean, []) - self._unpatched

    def module(self, name: str) -> Points:
        return self._effect([Replace(name, self._clean[name], at=-1)])

    def edge(self, sender: str, receiver: str, strict: bool) -> Points:
        """The sender's change goes to the receiver alone. If `strict`, the later modules do not react."""
        later = MODULES[MODULES.index(receiver) + 1 :] if strict else ()
        frozen = [Replace(name, self._corrupt[name], at=-1) for name in later]
        return self._effect([_into(receiver, self._clean[sender] - self._corrupt[sender]), *frozen])

    def chain(self) -> Points:
        """A1's change goes into M1, M1's resulting change into M2, and M2's to the read-out."""
        with self._model.edit(_into("M1", self._clean["A1"] - self._corrupt["A1"])):
            passed_on = self._model.capture(self._pairs.corrupt, "M1", at=-1)["M1"]
        return self._effect([_into("M2", passed_on - self._corrupt["M1"])])

    def _effect(self, edits: Sequence[Edit]) -> Points:
        return self._points(self._pairs.corrupt, edits) - self._unpatched

    def _points(self, tokens: Tensor, edits: Sequence[Edit]) -> Points:
        with self._model.edit(edits):
            logits = self._model.capture(tokens, "readout")["readout"].cpu()
        return 100 * logits.double().softmax(-1).gather(1, self._pairs.answers[:, None])[:, 0].numpy()


def _into(receiver: str, change: Float[Tensor, "pair width"]) -> Add:
    return Add(f"{receiver}.input", change, at=-1)
