"""The sites of a mixture of experts. They are visited as `[token, ...]`, with the rows of a batch one after another."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from interp.engine.architecture.architecture import Architecture
from interp.engine.hooks.intercepting import Intercept, Interception
from interp.engine.sites import Site
from interp.engine.weights.projections import is_linear
from interp.errors import InterpError

_Visit = Callable[[Tensor], Tensor]

_router_visits: WeakKeyDictionary[nn.Module, list[_Visit]] = WeakKeyDictionary()
_by_expert: WeakKeyDictionary[nn.Module, tuple[Tensor, Tensor]] = WeakKeyDictionary()
"""An experts module's output after the hooks so far, and each expert's part of it."""


def hook_routing(architecture: Architecture, site: Site, visit: _Visit) -> AbstractContextManager[Any]:
    block = architecture.layers[site.layer or 0]
    if site.kind == "router_logits":
        return _on_router(architecture.part(block.router, site.layer), visit)
    experts, count = (
        architecture.part(block.experts, site.layer),
        architecture.head_count(Site("expert_out", site.layer)),
    )
    if site.kind == "expert_out":
        return _on_outputs(experts, count, visit)
    index = 1 if site.kind == "experts" else 2

    def hook(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        changed = visit(args[index])
        if (
            index == 1
            and changed is not args[1]
            and not ((changed % 1 == 0) & (changed >= 0) & (changed < count)).all()
        ):
            raise InterpError(f"'{site}' holds numbers of experts, from 0 to {count - 1}, and an edit made others.")
        return (*args[:index], changed.to(args[index].dtype), *args[index + 1 :])

    return experts.register_forward_pre_hook(hook)


def _on_router(router: nn.Module, visit: _Visit) -> AbstractContextManager[Any]:
    """The router goes on to choose its experts from the visited logits."""
    visits, hooks = _router_visits.setdefault(router, []), ExitStack()
    visits.append(visit)
    hooks.callback(visits.remove, visit)

    def visited(logits: Tensor) -> Tensor:
        return reduce(lambda value, visit: visit(value), visits, logits.flatten(0, -2)).reshape(logits.shape)

    def new_intercept() -> Intercept:
        waiting = True

        def intercept(name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            nonlocal waiting
            if name != "linear" or not waiting:
                return func(*args, **kwargs)
            waiting = False
            return visited(func(*args, **kwargs))

        return intercept

    if len(visits) == 1 and is_linear(router):
        hooks.enter_context(router.register_forward_hook(lambda _, args, logits: visited(logits)))
    elif len(visits) == 1:
        hooks.callback(Interception(router, new_intercept).remove)
    return hooks


def _on_outputs(experts: nn.Module, count: int, visit: _Visit) -> AbstractContextManager[Any]:
    """Runs the experts again, with a row for each choice of each token, to tell their outputs apart."""

    def hook(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        tokens, chosen, weights = args
        if (held := _by_expert.get(experts)) is not None and held[0] is output:
            parts = held[1]
        else:
            rows = tokens.repeat_interleave(chosen.shape[1], dim=0)
            apart = experts.forward(rows, chosen.reshape(-1, 1), weights.reshape(-1, 1)).view(*chosen.shape, -1)
            places = torch.arange(len(chosen), device=chosen.device)[:, None], chosen
            parts = apart.new_zeros(len(chosen), count, apart.shape[2]).index_put(places, apart, accumulate=True)
        changed = visit(parts)
        output = output if changed is parts else changed.sum(1).view_as(output)
        _by_expert[experts] = output, changed
        return output

    hooks = ExitStack()
    hooks.callback(_by_expert.pop, experts, None)
    hooks.enter_context(experts.register_forward_hook(hook))
    return hooks
