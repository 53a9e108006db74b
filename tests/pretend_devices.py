"""Accelerators that are only labels on CPU tensors, and that refuse what real ones refuse.

This finds code that assumes one device, on a machine that has no other. It says nothing of a real device's kernels.
"""

from unittest.mock import patch

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
TWO, MPS = ("xpu:0", "xpu:1"), ("mps:0", "mps:0")
_READS_ONLY_THE_FIRST = {"copy_", "expand_as", "view_as", "reshape_as", "register_hook", "__set__"}
_INDEXED = {"__getitem__", "__setitem__", "index_put", "index_put_"}

_READS = {
    "item",
    "tolist",
    "equal",
    "nonzero",
    "unique",
    "masked_select",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}
_READS |= {"linalg_pinv", "linalg_svd", "linalg_eigh"}


def place(tensor):
    return getattr(tensor, "_place", CPU)


class PretendDevices(TorchFunctionMode):
    def __enter__(self):
        """Making a parameter is not a torch function, so its label is carried over here."""
        new = torch.nn.Parameter.__new__

        def labelled(cls, data=None, requires_grad=True):
            return _label(new(cls, data, requires_grad), place(data))

        self._parameters = patch.object(torch.nn.Parameter, "__new__", staticmethod(labelled))
        self._parameters.start()
        return super().__enter__()

    def __exit__(self, *raised):
        self._parameters.stop()
        return super().__exit__(*raised)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__" and (attribute := func.__self__.__name__) in ("device", "is_cpu"):
            return place(args[0]) if attribute == "device" else place(args[0]) == CPU
        if name in ("numpy", "__array__") and place(args[0]) != CPU:
            raise TypeError(f"can't convert a {place(args[0])} tensor to numpy")
        if name in ("to", "cpu", "type_as"):
            return _moved(name, *args, **kwargs)
        if name in ("backward", "grad"):
            gradients = func(*args, **kwargs)
            for gradient, tensor in zip(gradients or (), tree_leaves(args[1:2]), strict=False):
                _label(gradient, place(tensor))
            return gradients
        if kwargs.get("device") is not None:
            target, kwargs["device"] = torch.device(kwargs["device"]), CPU
            result = func(*args, **kwargs)
            result = result.clone() if any(result is arg for arg in args) else result
        else:
            target, result = _shared_place(name, args, kwargs), func(*args, **kwargs)
        if kwargs.get("generator") is not None and target != CPU:
            raise RuntimeError(f"{name}: a CPU generator cannot fill a tensor on {target}")
        for leaf in tree_leaves(result):
            _label(leaf, target)
        return result


class CountingWaits(PretendDevices):
    """Counts operations on a device, and what would make the host wait: a read from the device, a plain copy to it
    (as of an index), or an operation whose shape or success depends on values there."""

    operations = waits = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, result = getattr(func, "__name__", ""), super().__torch_function__(func, types, args, kwargs)
        there = bool(args) and place(args[0]) != CPU
        self.operations += name != "__get__" and (place(result) != CPU or (there and name == "__setitem__"))
        if name in ("to", "cpu"):
            self.waits += place(result) != place(args[0]) and not (kwargs or {}).get("non_blocking")
        elif name in ("tensor", "as_tensor"):
            self.waits += place(result) != CPU and not there
        elif name in _READS:
            self.waits += there
        elif name in _INDEXED and there:
            indexes = args[1] if isinstance(args[1], tuple) else (args[1],)
            tensors = [index for index in indexes if isinstance(index, Tensor) and index.ndim]
            self.waits += sum(place(index) == CPU or index.dtype == torch.bool for index in tensors)
            self.waits += sum(isinstance(index, list | range) for index in indexes)
        return result


def _label(tensor, target):
    if isinstance(tensor, Tensor):
        if target.type == "mps" and tensor.dtype == torch.float64:
            raise TypeError("MPS has no float64")
        tensor._place = target
    return tensor


def _moved(name, tensor, *args, copy=False, device=None, dtype=None, **options):
    target = CPU if name == "cpu" else place(tensor) if device is None else torch.device(device)
    for arg in args:
        if isinstance(arg, Tensor):
            target, dtype = place(arg), arg.dtype
        elif isinstance(arg, str | torch.device):
            target = torch.device(arg)
        elif isinstance(arg, torch.dtype):
            dtype = arg
    return _label(tensor.to(dtype or tensor.dtype, copy=copy or target != place(tensor), **options), target)


def _shared_place(name, args, kwargs):
    """Scalars on the CPU go with anything, and so do indexes."""
    if name in _READS_ONLY_THE_FIRST or name.startswith("new_"):
        return place(args[0])
    if name in _INDEXED:
        indexes = [leaf for leaf in tree_leaves(args[1]) if isinstance(leaf, Tensor)]
        copies = name == "__setitem__" and not any(index.ndim for index in indexes)
        args = [args[0], *(index for index in indexes if place(index) != CPU), *([] if copies else args[2:])]
    tensors = [leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, Tensor)]
    places = {place(tensor) for tensor in tensors if tensor.ndim or place(tensor) != CPU}
    if len(places) > 1:
        raise RuntimeError(f"{name}: tensors are on {' and '.join(sorted(map(str, places)))}")
    return places.pop() if places else CPU


class _Align(AlignDevicesHook):
    def init_hook(self, module):
        return module


def spread(module, first, second):
    """As `device_map` would: the first block and what comes before it on one device, and the rest on the other."""
    first, second, device = torch.device(first), torch.device(second), torch.device(first)
    placed = {}
    for path, part in list(module.named_modules()):
        device = second if path.endswith(".1") else device
        own = [*part.parameters(recurse=False), *part.buffers(recurse=False)]
        for tensor in own:
            tensor._place = placed.setdefault(id(tensor), device)  # a tied unembedding stays with the embedding
        if first != second and (own or not path or path.rpartition(".")[2].isdecimal()):
            add_hook_to_module(part, _Align(place(own[0]) if own else device, io_same_device=not path))
    return module
