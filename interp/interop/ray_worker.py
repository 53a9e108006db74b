"""What runs in a Ray worker, and how work gets there. Only messages between the processes are pickled, never files."""

import io
import pickle
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from interp.engine import Budget, Edit, Model, is_out_of_memory, preferring_float32, prefers_float32, spending
from interp.engine.weights.sketches import bits_checksum
from interp.errors import InterpError, InterpWarning, first_line
from interp.version import versions


@dataclass(frozen=True)
class RemoteCall:
    """A function, with the state of the caller's thread that bears on its result."""

    function: Callable[[Any], Any]
    edits: list[Edit]
    grad: bool
    autocast: torch.dtype | None
    onednn: bool
    matmul_precision: str
    float32: bool

    @classmethod
    def here(cls, function: Callable[[Any], Any], model: Model) -> "RemoteCall":
        autocast = model.precision if torch.is_autocast_enabled(model.device.type) else None
        onednn, precision = bool(torch.backends.mkldnn.enabled), torch.get_float32_matmul_precision()
        return cls(function, model.edits, torch.is_grad_enabled(), autocast, onednn, precision, prefers_float32())


@dataclass(frozen=True)
class RemoteResult:
    """What a worker sends back: a packed value with its cautions, or a refusal."""

    value: bytes = b""
    cautions: tuple[str, ...] = ()
    refusal: str | None = None
    needs_weights: bool = False
    """Of loading: the worker could not read these very weights for itself."""
    shares_card: bool = False
    """Of loading: the worker was given the driver's GPU, and has loaded nothing."""


def releases() -> dict[str, str]:
    """Without torch's build, since a driver on a CPU may have workers on GPUs."""
    return versions() | {"torch": torch.__version__.partition("+")[0]}


@dataclass(frozen=True)
class PackedModel:
    """The model as it is in memory, with the user's own hooks. It may leave out weights that `reload` can read."""

    model: bytes
    reload: Callable[[], nn.Module] | None
    checksums: dict[str, Any]
    """Of the weights that are left out, by name."""

    @classmethod
    def of(cls, model: Model, whole: bool) -> "PackedModel":
        reload, plain = None if whole else model.reload, {}
        if reload is not None:
            plain = {name: weight for name, weight in model.module.named_parameters() if type(weight) is nn.Parameter}
        checksums = {name: (found, weight.device) for name, weight in plain.items() if (found := bits_checksum(weight))}
        with model.hook_set.suspended():
            return cls(pack(model, {name: plain[name] for name in checksums}), reload, checksums)

    def unpack(self) -> Model | None:
        """None if the checkpoint cannot be read here, or any weight has changed since it was loaded."""
        try:
            weights = {} if self.reload is None else dict(self.reload().named_parameters())
        except Exception as error:  # a missing folder, no network and no token all come to the same
            if is_out_of_memory(error):
                raise
            return None
        if any(
            name not in weights or (bits_checksum(weights[name]), weights[name].device) != known
            for name, known in self.checksums.items()
        ):
            return None
        return unpack(self.model, weights)


def card() -> str | None:
    """Identifies this process's first GPU among all of a cluster's."""
    return str(torch.cuda.get_device_properties(0).uuid) if torch.cuda.is_available() else None


def model_parts(model: Model) -> dict[str, Any]:
    """What both ends have already, so that a message need only name it."""
    named = [*model.module.named_modules(), *model.module.named_parameters(), *model.module.named_buffers()]
    own = {
        "model": model,
        "architecture": model.architecture,
        "hook_set": model.hook_set,
        "vocabulary": model.vocabulary,
    }
    return own | {f"module.{name}": part for name, part in named}


def pack(value: Any, parts: dict[str, Any]) -> bytes:
    from ray import cloudpickle

    names = {id(part): name for name, part in parts.items()}

    class Packer(cloudpickle.CloudPickler):
        def persistent_id(self, item: Any) -> str | None:
            return names.get(id(item))

    file = io.BytesIO()
    try:
        Packer(file).dump(value)
    except (pickle.PicklingError, TypeError, RuntimeError, AttributeError) as error:
        raise InterpError(
            f"The model, its edits or the work cannot be copied to another process ({first_line(error)}). "
            "Run without workers."
        ) from error
    return file.getvalue()


def unpack(message: bytes, parts: dict[str, Any]) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return parts[name]

    try:
        return Unpacker(io.BytesIO(message)).load()
    except ImportError as error:
        raise InterpError(
            f"A worker lacks code that it needs ({first_line(error)}). Install it on every node."
        ) from None


class Worker:
    """One copy of the model."""

    def load(self, packed: PackedModel, threads: int, expected: dict[str, str], taken: str | None) -> RemoteResult:
        """`taken` is a card that it must not use."""
        if (found := releases()) != expected:
            return RemoteResult(
                refusal=f"A worker has {found}, but this process has {expected}. Install the same on both."
            )
        if taken is not None and card() == taken:
            return RemoteResult(shares_card=True)
        torch.set_num_threads(threads)
        try:
            model = packed.unpack()
        except InterpError as error:
            return RemoteResult(refusal=str(error))
        if model is None:
            return RemoteResult(needs_weights=True)
        self._model, self._parts, self._packed_task = model, model_parts(model), b""
        return RemoteResult()

    def run(self, packed_task: bytes, item: bytes) -> RemoteResult:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", InterpWarning)
            try:
                if packed_task != self._packed_task:
                    self._task, self._packed_task = unpack(packed_task, self._parts), packed_task
                value = self._run(self._task, unpack(item, self._parts))
                cautions = tuple(str(one.message) for one in caught if issubclass(one.category, InterpWarning))
                return RemoteResult(pack(value, self._parts), cautions)
            except InterpError as error:
                return RemoteResult(refusal=str(error))

    def _run(self, task: RemoteCall, item: Any) -> Any:
        torch.backends.mkldnn.enabled = task.onednn  # type: ignore[assignment]
        torch.set_float32_matmul_precision(task.matmul_precision)
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(task.grad))
            stack.enter_context(preferring_float32(task.float32))
            stack.enter_context(spending(Budget.of(self._model.device)))
            if task.autocast is not None:
                stack.enter_context(torch.autocast(self._model.device.type, task.autocast))
            if task.edits:
                stack.enter_context(self._model.edit(*task.edits))
            return task.function(item)
