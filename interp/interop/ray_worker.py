"""What runs in a Ray worker, and how work gets there. Only messages between the processes are pickled, never files."""

import io
import pickle
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from interp.engine import Edit, Model
from interp.errors import InterpError, InterpWarning, first_line


@dataclass(frozen=True)
class RemoteCall:
    """A function, with the state of the caller's thread that bears on its result."""

    function: Callable[[Any], Any]
    edits: list[Edit]
    grad: bool
    autocast: torch.dtype | None
    onednn: bool
    matmul_precision: str

    @classmethod
    def here(cls, function: Callable[[Any], Any], model: Model) -> "RemoteCall":
        autocast = model.precision if torch.is_autocast_enabled(model.device.type) else None
        onednn, precision = bool(torch.backends.mkldnn.enabled), torch.get_float32_matmul_precision()
        return cls(function, model.edits, torch.is_grad_enabled(), autocast, onednn, precision)


@dataclass(frozen=True)
class RemoteResult:
    """What a worker sends back: a packed value with its cautions, or a refusal."""

    value: bytes = b""
    cautions: tuple[str, ...] = ()
    refusal: str | None = None


def versions() -> dict[str, str]:
    import transformers

    from interp.version import __version__

    return {
        "interp": __version__,
        "torch": torch.__version__.partition("+")[0],
        "transformers": transformers.__version__,
    }


def pack_model(model: Model) -> bytes:
    """The model as it is in memory, changed weights and the user's own hooks included."""
    with model.hook_set.suspended():
        return pack(model, {})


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

    def load(self, model: bytes, threads: int, expected: dict[str, str]) -> RemoteResult:
        if (found := versions()) != expected:
            return RemoteResult(
                refusal=f"A worker has {found}, but this process has {expected}. Install the same on both."
            )
        torch.set_num_threads(threads)
        try:
            self._model: Model = unpack(model, {})
        except InterpError as error:
            return RemoteResult(refusal=str(error))
        self._parts, self._packed_task = model_parts(self._model), b""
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
            if task.autocast is not None:
                stack.enter_context(torch.autocast(self._model.device.type, task.autocast))
            if task.edits:
                stack.enter_context(self._model.edit(*task.edits))
            return task.function(item)
