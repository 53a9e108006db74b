"""Follows one pass, and records what each tensor was made from.

A tensor is a `Sum`: some `Value`s, each with a multiplier. Additions, multiplications by a number and changes of shape
keep a tensor a sum of the same values, and any other operation makes a new one. So a block's output reads as
`input + 0.22 * attention + 0.22 * mlp`, whatever the weights are.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from interp.engine.hooks.attention_override import InterfaceOverride
from interp.engine.hooks.hook_points import first_tensor
from interp.engine.hooks.inline_attention import SDPA, factors, sdpa_arguments
from interp.engine.weights.projections import is_linear

ROWS, COLUMNS = 2, 5
KERNEL, MODULE = "attention kernel", "module"

# fmt: off
_KEEPS_VALUES = frozenset({
    "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone",
    "detach", "to", "type", "type_as", "float", "half", "bfloat16", "dropout", "expand", "expand_as", "__getitem__",
})
# fmt: on
_ADDS = frozenset({"add", "add_", "__add__", "__radd__", "__iadd__"})
_MULTIPLIES = frozenset({"mul", "mul_", "__mul__", "__rmul__", "__imul__"})
_DIVIDES = frozenset({"div", "div_", "__truediv__", "__itruediv__"})


@dataclass(eq=False)
class Value:
    """The result of an operation that is not linear in one tensor, or else the output of a module."""

    operation: str
    operands: list["Sum"]
    """Of a module: what it returned, in terms of the values inside it, and then its input."""
    call: "ModuleCall | None"
    """The module that returned it, or else the innermost one that was running."""

    def is_output_of(self, test: Callable[[nn.Module], bool]) -> bool:
        return self.operation == MODULE and self.call is not None and test(self.call.module)


Sum = dict[Value, float]


@dataclass(frozen=True)
class Attention:
    """One computation of attention. The tensors are `[batch, head, position, d_head]`, or `[batch * head, ...]`."""

    query: Tensor
    key: Tensor
    sums: tuple[Sum, Sum, Sum]
    """The query, the key and the value."""
    inline: bool
    scale: float | None = None
    scores: Tensor | None = None
    """What the softmax was given, or SDPA's mask."""


@dataclass(eq=False)
class ModuleCall:
    """One call of a module."""

    module: nn.Module
    parent: "ModuleCall | None"
    input: Sum
    arguments: tuple[Any, ...]
    """Each argument by position, then by keyword. Of a tensor only the shape and dtype are kept."""
    output: Sum = field(default_factory=dict)
    shape: tuple[int, ...] = ()
    tensor: Tensor | None = None
    """The output of a linear layer or of a block."""
    stream: Value | None = None
    """What a block's input is called inside it."""
    children: list["ModuleCall"] = field(default_factory=list)
    steps: list[tuple[Value, tuple[Tensor, ...]]] = field(default_factory=list)
    """Its own products of two activations and its softmaxes, with their operands."""
    attention: Attention | None = None
    choices: list[Value] = field(default_factory=list)
    """Its own calls of `topk`."""

    def inside(self) -> Iterator["ModuleCall"]:
        """Itself and all the calls within it, in the order in which they began."""
        yield self
        for child in self.children:
            yield from child.inside()

    def contains(self, value: Value) -> bool:
        call = value.call
        while call is not None and call is not self:
            call = call.parent
        return call is self


def ancestors(start: Sum, stop: Callable[[Value], bool] = lambda value: False) -> list[Value]:
    """The values that these were made from, themselves included, nearest first. Nothing behind a `stop` is visited."""
    found = list(start)
    seen = set(found)
    for value in found:
        for operand in () if stop(value) else value.operands:
            found += [one for one in operand if one not in seen]
            seen.update(operand)
    return found


def only(total: Sum) -> Value | None:
    """The one value of which this is a multiple."""
    return next(iter(total)) if len(total) == 1 else None


def linear_calls(call: ModuleCall) -> list[ModuleCall]:
    """The linear layers within a call, in order, without those inside an adapted one."""
    return [call] if is_linear(call.module) else [one for child in call.children for one in linear_calls(child)]


class Dataflow(TorchFunctionMode):
    """`Dataflow(module, blocks).follow(inputs)` is the call of the whole module, with every call inside it."""

    def __init__(self, module: nn.Module, blocks: set[nn.Module]) -> None:
        self._module, self._blocks = module, blocks
        self._sums: dict[int, tuple[weakref.ref[Tensor], Sum]] = {}
        self._running: list[ModuleCall] = []
        self._around_blocks: set[ModuleCall] = set()
        self._paused = False
        self.inputs: dict[str, Value] = {}

    def follow(self, inputs: dict[str, Any]) -> ModuleCall:
        for name, tensor in inputs.items():
            if isinstance(tensor, Tensor):
                self.inputs[name] = self._new(tensor, name, [])
        outside = ModuleCall(self._module, None, {}, ())
        self._running = [outside]
        with ExitStack() as hooks:
            for part in self._module.modules():
                hooks.enter_context(part.register_forward_pre_hook(self._enter, with_kwargs=True))
                hooks.enter_context(part.register_forward_hook(self._leave))
                if _calls_interface(part):
                    self._watch_kernel(part, hooks)
            with self:
                output = first_tensor(self._module(**inputs))
        outside.children[0].tensor = None if output is None else output[1]
        return outside.children[0]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result = func(*args, **kwargs)
        target = args[0] if name == "__setitem__" else result
        if self._paused or not isinstance(target, Tensor | tuple | list) or isinstance(target, torch.Size):
            return result
        operands = [total for tensor in _tensors((*args, *kwargs.values())) if (total := self._sum(tensor))]
        if not operands:
            return result
        if isinstance(target, Tensor) and (kept := self._linear(name, args, kwargs, target)):
            self._sums[id(target)] = weakref.ref(target), kept
            return result
        call = self._running[-1]
        if name == SDPA:
            given = sdpa_arguments(args, kwargs)
            self._note_attention(call, given, given.get("scale"), True, given.get("attn_mask"))
        for tensor in _tensors([target]):
            value = self._new(tensor, name, operands)
            if name == "topk" and not tensor.is_floating_point():
                call.choices.append(value)
            elif name == "softmax" and args[0].shape[-2:] == (COLUMNS, COLUMNS):
                call.steps.append((value, (args[0],)))
            elif (pair := factors(name, args, kwargs)) and pair[0].shape[-2] == COLUMNS and all(map(self._sum, pair)):
                value.operands = [*map(self._sum, pair)]
                call.steps.append((value, pair))
        return result

    def _linear(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor) -> Sum | None:
        """The result as a sum of known values, if it is one."""
        if name in _KEEPS_VALUES:
            return self._sum(args[0]) if args and args[0].numel() == result.numel() else None
        if kwargs or len(args) != 2:
            return None
        if name in _ADDS and all(isinstance(one, Tensor) for one in args):
            first, second = (self._sum(one) or {Value("constant", [], self._running[-1]): 1.0} for one in args)
            return first | {value: scale + first.get(value, 0.0) for value, scale in second.items()}
        for tensor, number in (args, args[::-1]) if name in _MULTIPLIES else (args,) * (name in _DIVIDES):
            is_number = not isinstance(number, Tensor) or (number.numel() == 1 and not self._sum(number))
            if is_number and isinstance(tensor, Tensor) and (factor := float(number)):
                factor = 1 / factor if name in _DIVIDES else factor
                return {value: scale * factor for value, scale in self._sum(tensor).items()}
        return None

    def _sum(self, tensor: Any) -> Sum:
        """Empty for a tensor that owes nothing to the inputs or to a module."""
        held = self._sums.get(id(tensor))
        return held[1] if held is not None and held[0]() is tensor else {}

    def _new(self, tensor: Tensor, operation: str, operands: list[Sum]) -> Value:
        value = Value(operation, operands, self._running[-1] if self._running else None)
        self._sums[id(tensor)] = weakref.ref(tensor), {value: 1.0}
        return value

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._paused:
            return
        first = args[0] if args else kwargs.get("hidden_states", kwargs.get("x"))
        given = ((one.shape, one.dtype) if isinstance(one, Tensor) else one for one in (*args, *kwargs.values()))
        call = ModuleCall(module, self._running[-1], self._sum(first), tuple(given))
        if module in self._blocks and isinstance(first, Tensor):
            self._around_blocks.update(self._running)
            call.stream = self._new(first, "stream", [])
        self._running[-1].children.append(call)
        self._running.append(call)

    def _leave(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        """Whatever a module has made by itself becomes one value, its output."""
        if self._paused:
            return
        call, first = self._running[-1], first_tensor(output)
        if call not in self._around_blocks and call.stream is None:
            for tensor in _tensors([output]):
                if not isinstance(tensor, nn.Parameter) and all(map(call.contains, total := self._sum(tensor))):
                    self._new(tensor, MODULE, [total, call.input])
        if first is not None:
            call.output, call.shape = self._sum(first[1]), tuple(first[1].shape)
            keeps = call.stream is not None or (is_linear(module) and self._running[-2] not in self._around_blocks)
            call.tensor = first[1] if keeps else None
        self._running.pop()

    def _watch_kernel(self, module: nn.Module, hooks: ExitStack) -> None:
        def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
            self._paused = True
            try:
                result = override.kernel(override.implementation, query, key, value, mask, **options)
            finally:
                self._paused = False
            given = {"query": query, "key": key, "value": value}
            self._note_attention(self._running[-1], given, options.get("scaling"), False)
            self._new(result[0], KERNEL, [self._sum(tensor) for tensor in given.values()])
            return result

        override = InterfaceOverride(module, attend)
        hooks.callback(override.remove)

    def _note_attention(
        self, call: ModuleCall, given: dict[str, Any], scale: float | None, inline: bool, mask: Tensor | None = None
    ) -> None:
        query, key, value = (given[name] for name in ("query", "key", "value"))
        sums = self._sum(query), self._sum(key), self._sum(value)
        call.attention = call.attention or Attention(query, key, sums, inline, scale or query.shape[-1] ** -0.5, mask)


def _calls_interface(module: nn.Module) -> bool:
    """Whether its `forward` looks its kernel up in transformers' `AttentionInterface`."""
    if "config" not in vars(module):
        return False
    return "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(type(module).forward).__code__.co_names


def _tensors(things: Any) -> Iterator[Tensor]:
    for thing in things:
        if isinstance(thing, Tensor):
            yield thing
        elif isinstance(thing, tuple | list):
            yield from _tensors(thing)
