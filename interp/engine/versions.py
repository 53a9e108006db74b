"""Two versions of one model: how their weights differ, and passes with a part of that change undone or scrambled.

No tensor of the user's is written to. A module holds another parameter for the length of a block.
"""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from interp.engine.architecture.wrappers import adapters_of
from interp.engine.model import Model
from interp.engine.runtime.memory import require_memory
from interp.engine.weights.projections import read_parameter, upcast
from interp.errors import InterpError

_WRAPPING = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_FACTOR = re.compile(r"\.lora_(embedding_)?[AB]\.")


class _WithoutAdapters(Model):
    """The same module, whose adapters are off in our passes. Only for captures and predictions."""

    @contextmanager
    def running(self, grad: bool = False) -> Iterator[None]:
        with _switched_off(_adapters(self.architecture.module).values()), super().running(grad):
            yield

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"adapters": []}


def without_adapters(model: Model) -> Model:
    """The base of a PEFT model, with no second copy of its weights."""
    if not (adapters := _adapters(model.architecture.module)):
        raise InterpError(
            f"{model.name} has no active PEFT adapter to turn off. Name the other model, or give its module."
        )
    if any(getattr(layer, "merged", False) for layer in adapters.values()):
        raise InterpError("This adapter is merged into the weights. Call `unmerge_adapter()`, or name the base model.")
    view = copy.copy(model)
    view.__class__, view.name = _WithoutAdapters, f"{model.name} without its adapters"
    return view


@dataclass(frozen=True)
class _Weight:
    """A parameter, by the module that holds it, with any LoRA layer that adds to it."""

    holder: nn.Module
    attribute: str
    lora: Any

    @property
    def parameter(self) -> nn.Parameter:
        return getattr(self.holder, self.attribute)

    def value(self) -> Tensor:
        own = upcast(read_parameter(self.holder, self.attribute).detach())
        active = [] if self.lora is None else adapters_of(self.lora) or []
        return own + sum(upcast(self.lora.get_delta_weight(name)) for name in active if name in self.lora.r)


class WeightChanges:
    """`WeightChanges(model, base).sizes[name]` holds the Frobenius norms of a parameter's change and base value."""

    @torch.no_grad()
    def __init__(self, model: Model, base: Model) -> None:
        self._model, module = model, model.architecture.module
        bare, same = isinstance(base, _WithoutAdapters), base.architecture.module is module
        self._own, unread = _weights(module, adapted=True)
        self._base, theirs = _weights(base.architecture.module, adapted=not bare)
        names = {id(part): name for name, part in module.named_modules()}
        self._blocks = [f"{names[id(block)]}." for block in model.architecture.blocks]
        self.sizes: dict[str, tuple[float, float]] = {}
        self._changed: list[str] = []
        seen: set[int] = set()
        for name, own in self._own.items():
            if (other := self._base.get(name)) is None or other.parameter.shape != own.parameter.shape:
                unread.append(name)
                continue
            before, after = other.value(), own.value()
            change = _norm(after - before.to(after.device))
            self._changed += [name] * (change > 0)
            if id(own.parameter) not in seen or own.lora is not None:  # tied weights are listed once
                self.sizes[name] = change, _norm(before)
            seen.add(id(own.parameter))
        self.unread = [] if same and not bare else sorted({*unread, *theirs, *self._base.keys() - self._own.keys()})
        """Parameters that are quantised, belong to another kind of adapter than LoRA, or are in one model only."""
        held = [one[name] for name in self._changed for one in (self._own, self._base)]
        self.why_fixed = (
            f"{len(self.unread)} parameters cannot be compared, such as {self.unread[0]}" if self.unread
            else "some weights are offloaded" if any(one.parameter.is_meta for one in held)
            else "the base has adapters too" if any(self._base[name].lora is not None for name in self._changed)
            else None
        )  # fmt: skip
        """Why `reset` and `scrambled` cannot be used, if so."""

    def layer_of(self, name: str) -> int | None:
        return next((layer for layer, prefix in enumerate(self._blocks) if name.startswith(prefix)), None)

    def part_of(self, name: str) -> str:
        """A block's own submodule, such as its MLP; outside the blocks, the parameter's module."""
        if (layer := self.layer_of(name)) is None:
            return name.rpartition(".")[0] or name
        return self._blocks[layer] + name.removeprefix(self._blocks[layer]).partition(".")[0]

    @property
    def changed_layers(self) -> list[int | None]:
        """None stands for all that lies outside the blocks."""
        return sorted({*map(self.layer_of, self._changed)}, key=lambda layer: -1 if layer is None else layer)

    @contextmanager
    def reset(self, layer: int | None) -> Iterator[None]:
        """The model has the base's weights in this block."""
        names = [name for name in self._changed if self.layer_of(name) == layer]
        loras = [self._own[name].lora for name in names if self._own[name].lora is not None]
        with _holding({self._own[name]: self._base[name].parameter for name in names}), _switched_off(loras):
            yield

    @contextmanager
    def scrambled(self, seed: int) -> Iterator[None]:
        """The model is the base plus a random change: its own, with the sign of each row and column drawn at random.

        That keeps each parameter's norm and singular values, and is as exact in half precision as the change is.
        """
        pairs = [(self._own[name], self._base[name].parameter) for name in self._changed]
        copied = [(own, base) for own, base in pairs if own.parameter is not base]
        what = "A random change to the weights"
        require_memory(sum(own.parameter.nbytes for own, _ in copied), self._model.device, what, "Set controls=0.")
        generator, made = torch.Generator().manual_seed(seed), {}

        def flipped(tensor: Tensor, axes: Iterable[int]) -> Tensor:
            for axis in axes:
                signs = torch.randint(2, (tensor.shape[axis],), generator=generator) * 2 - 1
                tensor = tensor * signs.to(tensor).view(-1, *[1] * (tensor.ndim - 1 - axis))
            return tensor

        with torch.no_grad():
            for own, base in copied:
                if (key := id(own.parameter)) not in made:
                    before = upcast(base).to(own.parameter.device)
                    made[key] = (before + flipped(own.parameter - before, range(base.ndim))).to(own.parameter.dtype)
            held = {own: made[id(own.parameter)] for own, _ in copied}
            for lora in (own.lora for own, _ in pairs if own.lora is not None):
                for name, factor in lora.named_parameters():
                    if _FACTOR.search(f".{name}") and factor.ndim > 1:
                        path, _, attribute = name.rpartition(".")
                        axis = 1 if name.partition(".")[0].endswith("A") else 0
                        held[_Weight(lora.get_submodule(path), attribute, None)] = flipped(factor, [axis])
        with _holding(held):
            yield


def _norm(tensor: Tensor) -> float:
    """`sum` adds in a tree, and so loses less than `norm` over millions of entries."""
    return float(tensor.square().sum().sqrt())


def _adapters(module: nn.Module) -> dict[str, Any]:
    """PEFT's layers that are switched on."""
    return {name: part for name, part in module.named_modules() if vars(part).get("_disable_adapters") is False}


def _weights(module: nn.Module, adapted: bool) -> tuple[dict[str, _Weight], list[str]]:
    """By the names that they have without PEFT; and the names of those that cannot be read."""
    found, unread, adapters = {}, [], _adapters(module)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        path, _, attribute = name.rpartition(".")
        owner = re.split(r"\.(?:base_layer|original_module|modules_to_save)\b", name)[0]
        layer = adapters.get(owner) if adapted else None
        saved = [f".modules_to_save.{one}." for one in getattr(layer, "active_adapters", ())]
        if _FACTOR.search(name) or (".modules_to_save." in name and not any(one in name for one in saved)):
            continue
        if ".original_module." in name and saved:
            continue
        wrapped = layer if ".base_layer." in name and attribute == "weight" and adapters_of(layer or module) else None
        inside = not _WRAPPING.search(name) and any(name.startswith(f"{one}.") for one in adapters)
        plain_lora = wrapped is None or (hasattr(wrapped, "lora_A") and not getattr(wrapped, "lora_variant", None))
        if inside and not adapted:
            continue
        if inside or not plain_lora or type(parameter) is not nn.Parameter or parameter.element_size() < 2:
            unread.append(name)
        else:
            found[_WRAPPING.sub("", name)] = _Weight(module.get_submodule(path), attribute, wrapped)
    return found, unread


@contextmanager
def _holding(tensors: Mapping[_Weight, Tensor]) -> Iterator[None]:
    with ExitStack() as restore:
        for weight, tensor in tensors.items():
            held, own = weight.holder._parameters, weight.parameter
            restore.callback(held.__setitem__, weight.attribute, own)
            held[weight.attribute] = nn.Parameter(tensor.detach().to(own), requires_grad=False)
        yield


@contextmanager
def _switched_off(layers: Iterable[Any]) -> Iterator[None]:
    """PEFT's own switch also changes which parameters train."""
    with ExitStack() as restore:
        for layer in layers:
            restore.callback(setattr, layer, "_disable_adapters", layer._disable_adapters)
            layer._disable_adapters = True
        yield
