"""Edges of a circuit as a value that `with model.edit(...)` accepts."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, Literal, get_args

from interp.analyzers.acc.edits.shifts import Scope, shifts
from interp.analyzers.acc.recomputed_signals import Signal, signals_of
from interp.analyzers.acc.source_circuits import given_circuits
from interp.engine import Edit, Model
from interp.errors import InterpError

Keys = Literal["all", "src"]


@dataclass(frozen=True, eq=False)
class SignalEdit:
    """`with model.edit(SignalEdit(result, 12)):` ablates the signal of edge 12, and `scale=1.0` doubles it.

    The signal is a fixed vector from the bare model on the traced prompt, computed when `model.edit` is called.
    """

    circuit: Any
    """`result.circuit(i)`; or a result of one prompt, or its file."""
    edges: int | Sequence[int]
    """Indexes into the circuit's `edges`, as the explorer shows them."""
    _: KW_ONLY
    scale: float = -1.0
    """The multiple of the signal to add."""
    scope: Scope = "local"
    """`local`: only the head that reads it sees the change. `global`: it is made where the signal is written."""
    keys: Keys = "all"
    """Where a key's signal is changed: at every key up to the destination, as it was traced, or at the source."""
    check_prompt: bool = True
    """Refuse other tokens than those traced, in the user's own calls too."""

    def __post_init__(self) -> None:
        if self.scope not in get_args(Scope):
            raise InterpError(f"`scope` is 'local' or 'global', not {self.scope!r}.")
        if self.keys not in get_args(Keys):
            raise InterpError(f"`keys` is 'all' or 'src', not {self.keys!r}.")
        if not isinstance(self.scale, Real) or not math.isfinite(self.scale):
            raise InterpError(f"`scale` is a number, such as -1 to ablate or 1 to double, not {self.scale!r}.")

    def edits(self, model: Model) -> list[Edit]:
        circuit, *others = given_circuits(model, self.circuit)
        if others:
            raise InterpError(
                f"This result has {len(others) + 1} circuits. Give SignalEdit one, such as `result.circuit(0)`."
            )
        given: Any = [self.edges] if isinstance(self.edges, Integral | str) else self.edges
        signals = signals_of(model, circuit, [int(i) if isinstance(i, Integral) else i for i in given])
        if not signals:
            raise InterpError("SignalEdit was given no edge.")
        terms = [(at_keys(signal, self.keys), self.scale) for signal in signals.values()]
        return shifts(model, [terms], self.scope, circuit.token_ids if self.check_prompt else None)


def at_keys(signal: Signal, keys: Keys) -> Signal:
    return signal.alone() if keys == "src" else signal
