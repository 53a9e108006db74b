"""Runs a half-precision module in float32, as `module.float()` would, while its weights stay as they are."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from interp.engine.runtime.matmul import HALF, batched_product, onednn_asked, product

Compute = Literal["float32", "native"]

_preferred = ContextVar("float32", default=False)
_paused = ContextVar("float32 paused", default=False)


@contextmanager
def preferring_float32(preferred: bool = True) -> Iterator[None]:
    """In this block, our passes compute in float32 on every model that was loaded without a choice of `compute`."""
    token = _preferred.set(preferred)
    try:
        yield
    finally:
        _preferred.reset(token)


def prefers_float32() -> bool:
    return _preferred.get()


@contextmanager
def float32_arithmetic(module: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """For passes of `module`, whose own dtype is `dtype`. Quantised layers still run their kernels in that dtype."""
    parts = list(module.modules())
    narrow = {weight.dtype for part in parts for weight in part._parameters.values() if weight is not None}
    with ExitStack() as stack:
        if narrow := {*narrow, dtype}.intersection(HALF):
            stack.callback(_paused.set, _paused.get())  # an interrupted layer does not resume the mode itself
            for part in quantised_layers(module):
                _pause_around(part, dtype, stack)
            for part in parts:
                _pause_while_fetching(part, stack)
                _leave_flash_attention(part, stack)
            stack.enter_context(_Widening(narrow))
        yield


@contextmanager
def native_arithmetic() -> Iterator[None]:
    """Inside a pass under `float32_arithmetic`, leaves operations as they are."""
    token = _paused.set(True)
    try:
        yield
    finally:
        _paused.reset(token)


def quantised_layers(module: nn.Module) -> list[nn.Module]:
    """The outermost submodules that hold packed weights, which only their own kernels can multiply."""
    named = chain(module._parameters.items(), (entry for entry in module._buffers.items() if "weight" in entry[0]))
    packed = any(
        tensor is not None
        and (
            tensor.element_size() == 1
            or not (tensor.is_floating_point() or tensor.is_complex())
            or type(tensor.data) is not Tensor
        )
        for _, tensor in named
    )
    if packed or type(module).__module__.startswith(("torch.ao.nn.quantized", "transformers.integrations.mxfp4")):
        return [module]
    return [layer for child in module.children() for layer in quantised_layers(child)]


# fmt: off
_READS_NO_VALUES = frozenset({
    "__get__", "__set__", "__len__", "__hash__", "size", "dim", "numel", "stride", "element_size", "data_ptr",
    "is_contiguous", "is_floating_point", "is_complex", "untyped_storage", "requires_grad_", "retain_grad",
})
_REARRANGES = frozenset({
    "__getitem__", "t", "transpose", "permute", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze",
    "expand", "narrow", "select", "split", "chunk", "unbind", "detach", "contiguous",
})
# fmt: on
_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16}


class _Widening(TorchFunctionMode):
    """Widens the half-precision operands of every operation, and turns casts to the weights' dtype into float32."""

    def __init__(self, dtypes: set[torch.dtype]) -> None:
        self._dtypes = dtypes

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _READS_NO_VALUES or _paused.get():
            return func(*args, **kwargs)
        if _CASTS.get(name) in self._dtypes:
            return args[0].float()
        if not self._is_narrow([*args, *kwargs.values()]):
            return func(*args, **kwargs)
        if name in _REARRANGES and args and isinstance(args[0], Tensor):
            # A view of a weight stays narrow until it is multiplied. A copy might be added to in place.
            result = func(*args, **kwargs)
            is_view = name == "detach" or result is args[0] or not isinstance(result, Tensor) or result._is_view()
            return result if is_view else self._widened(result)
        if name == "embedding":
            return self._widened(func(*args, **kwargs))
        if (found := self._product(name, args, kwargs)) is not None:
            return found
        # A weight may move between devices as it is, and what is written to must be the tensor itself.
        kept = int(name in ("to", "cpu", "cuda", "__setitem__") or (name.endswith("_") and not name.endswith("__")))
        if name == "to" and args[0].dtype in HALF and not self._is_narrow([*args[1:], *kwargs.values()]):
            return func(*args, **kwargs)
        options = {key: value if key == "out" else self._widened(value) for key, value in kwargs.items()}
        return func(*args[:kept], *map(self._widened, args[kept:]), **options)

    def _product(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """The products with large weights, which are never widened whole. None for any other operation."""
        match name, args:
            case "linear", (x, Tensor(ndim=2) as weight, *bias) if weight.dtype in HALF:
                return product(self._widened(x), weight.T, bias[0] if bias else kwargs.get("bias"), onednn_asked.get())
            case "addmm", (Tensor(ndim=1) as bias, x, weight) if weight.dtype in HALF and not kwargs:
                return product(self._widened(x), weight, bias, onednn_asked.get())
            case "matmul" | "__matmul__" | "mm", (x, Tensor(ndim=2) as weight) if weight.dtype in HALF and not kwargs:
                return product(self._widened(x), weight, None, onednn_asked.get())
            case "bmm", (x, weight) if weight.dtype in HALF and not kwargs:
                return batched_product(self._widened(x), weight)
            case "_grouped_mm" | "grouped_mm_fallback", (Tensor(ndim=2) as x, Tensor(ndim=3) as weights, *rest):
                if weights.dtype in HALF and kwargs.get("bias") is None and not rest[1:]:
                    return _by_expert(self._widened(x), weights, rest[0] if rest else kwargs["offs"])
        return None

    def _is_narrow(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.dtype in HALF
        if type(value) in (list, tuple):
            return any(map(self._is_narrow, value))
        return isinstance(value, torch.dtype) and value in self._dtypes

    def _widened(self, value: Any) -> Any:
        if not self._is_narrow(value):
            return value
        if isinstance(value, Tensor):
            return value.float()
        return torch.float32 if isinstance(value, torch.dtype) else type(value)(map(self._widened, value))


def _by_expert(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """`torch._grouped_mm`. Rows after the last expert's belong to none."""
    *groups, unrouted = x.tensor_split(ends.tolist())
    outputs = [product(rows, weights[expert]) for expert, rows in enumerate(groups) if len(rows)]
    return torch.cat([*outputs, unrouted.new_zeros(len(unrouted), weights.shape[2])])


def _pause_around(layer: nn.Module, dtype: torch.dtype, stack: ExitStack) -> None:
    """The layer gets `dtype`, as in the user's own calls. Hooks on it still see float32 on both sides."""

    def enter(_: nn.Module, args: Any, kwargs: Any) -> Any:
        _paused.set(True)
        return tree_map_only(Tensor, lambda x: x.to(dtype) if x.dtype == torch.float32 else x, (args, kwargs))

    def leave(_: nn.Module, args: Any, output: Any) -> Any:
        output = tree_map_only(Tensor, lambda x: x.float() if x.dtype in HALF else x, output)
        _paused.set(False)
        return output

    stack.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
    stack.enter_context(layer.register_forward_hook(leave, prepend=True, always_call=True))


def _pause_while_fetching(part: nn.Module, stack: ExitStack) -> None:
    """accelerate casts an offloaded weight to the model's dtype as it fetches it, and that cast must stand."""
    hook = vars(part).get("_hf_hook")
    for name in ("pre_forward", "post_forward") if hook is not None else ():
        if name not in vars(hook):
            setattr(hook, name, native_arithmetic()(getattr(hook, name)))
            stack.callback(delattr, hook, name)


def _leave_flash_attention(part: nn.Module, stack: ExitStack) -> None:
    """Flash kernels take only half precision. SDPA stands in, or the eager kernel where SDPA lacks a part."""
    config = vars(part).get("config")
    kernel = getattr(config, "_attn_implementation_internal", None)
    if config is not None and hasattr(part, "_supports_sdpa") and "flash" in str(kernel):
        plain = part._supports_sdpa and getattr(config, "attn_logit_softcapping", None) is None
        config._attn_implementation_internal = "sdpa" if plain else "eager"
        stack.callback(setattr, config, "_attn_implementation_internal", kernel)
