"""Registers the PyTorch hook that reads and replaces each kind of site's tensor."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from interp.engine.architecture.architecture import Architecture
from interp.engine.architecture.family import Outputs
from interp.engine.hooks.experts import hook_routing
from interp.engine.hooks.user_hooks import let_collectors_run_last
from interp.engine.sites import LINEAR, OUTPUT, PROJECTED, Site
from interp.errors import InterpError

Visit = Callable[[Tensor], Tensor]
"""Is shown a site's tensor. Returns that very tensor to leave it alone, and never changes it in place."""


_unnormalised: WeakKeyDictionary[nn.Module, Tensor] = WeakKeyDictionary()
"""For a module behind a shared norm: the stream as it reads it, after the hooks so far."""


def hook_site(architecture: Architecture, site: Site, visit: Visit) -> ExitStack:
    """Call `visit` with the site's tensor, `[batch, column, ...]` with all its heads, on every pass until closed."""
    with ExitStack() as hooks:
        for handle in _handles(architecture, site, visit):
            hooks.enter_context(handle)
            if hasattr(handle, "hooks_dict_ref"):
                let_collectors_run_last(handle.hooks_dict_ref())
        return hooks.pop_all()


def _handles(architecture: Architecture, site: Site, visit: Visit) -> Iterator[Any]:
    if site.path is not None:
        module = architecture.submodule(site.path)
        assert module is not None
        yield _on_output(module, site, visit)
    elif site.kind == "logits":  # after any scaling or capping that follows the unembedding
        yield _on_output(architecture.module, site, visit)
    elif site.layer is None:
        scale = architecture.family.embed_scale if site.kind == "embed" else 1.0
        yield from _on_sum(architecture, ((getattr(architecture.family, site.kind), scale),), site, visit)
    elif site.kind == "resid_pre":
        yield _on_input(architecture.blocks[site.layer], visit)
    elif site.kind == "resid_post":
        yield _on_output(architecture.blocks[site.layer], site, visit)
    else:
        yield from _within_block(architecture, site, site.layer, visit)


def _within_block(architecture: Architecture, site: Site, layer: int, visit: Visit) -> Iterator[Any]:
    block = architecture.layers[layer]

    def part(path: str | None) -> nn.Module:
        return architecture.part(path, layer)

    def projection(path: str | None, point: str) -> nn.Module:
        """In compatibility mode a bridge does some products itself, and calls only the projection's hook points."""
        return getattr(part(path), point, part(path)) if architecture.bridged else part(path)

    def mlp_entry() -> nn.Module:
        return part(block.mlp_chain[0] if block.norms_stream else block.mlp_norm or block.mlp_chain[0])

    match site.kind:
        case kind if kind in PROJECTED:
            by_head = visit_view(partial(architecture.split_heads, kind, layer), visit)
            yield _on_output(projection(block.projection(kind), "hook_out"), site, by_head)
        case "z":
            by_head = visit_view(lambda x: x.unflatten(-1, (architecture.heads(layer).queries, -1)), visit)
            yield _on_input(projection(block.attn_proj, "hook_in"), by_head)
        case "attn_out" | "mlp_out" | "extra_out":
            yield from _on_sum(architecture, block.outputs(site.kind), site, visit)
        case "resid_mid" if block.norms_stream:
            yield _on_output(part(block.attn_norm), site, visit)
        case "resid_mid":
            yield _on_input(mlp_entry(), _in_place(visit))
        case "attn_in" | "mlp_in" if block.shares_norm:
            reader = part(block.attn if site.kind == "attn_in" else block.mlp_chain[0])
            yield from _behind_shared_norm(part(block.attn_norm), reader, visit)
        case "attn_in":
            yield _on_input(part(block.attn_norm or block.attn), visit)
        case "mlp_in":
            yield _on_input(mlp_entry(), visit)
        case "extra_in":
            yield _on_input(part(block.extra_entry), visit)
        case "mlp_pre":
            gate = visit_view(lambda x: x[..., : x.shape[-1] // 2], visit) if block.fuses_gate else visit
            yield _on_output(projection(block.mlp_pre, "hook_out"), site, gate)
        case kind if kind == LINEAR:
            linear = visit_view(lambda x: x[..., x.shape[-1] // 2 :], visit) if block.fuses_gate else visit
            yield _on_output(projection(block.mlp_linear, "hook_out"), site, linear)
        case "mlp_post":
            yield _on_input(projection(block.mlp_proj, "hook_in"), visit)
        case _:
            yield hook_routing(architecture, site, visit)


def _on_sum(architecture: Architecture, outputs: Outputs, site: Site, visit: Visit) -> Iterator[Any]:
    """Visit the weighted sum of some modules' outputs. The last of them takes up any change."""
    *earlier, (last, multiplier) = outputs
    terms: list[Tensor] = []

    def note(scale: float, first: bool, value: Tensor) -> Tensor:
        terms[:] = [*([] if first else terms), value * scale]
        return value

    def total(value: Tensor) -> Tensor:
        others = [term.view_as(value) for term in terms]
        terms.clear()
        whole = sum(others, value if multiplier == 1 else value * multiplier)
        if (changed := visit(whole)) is whole:
            return value
        return (
            changed - sum(others) if others else changed
        ) / multiplier  # always a copy: some blocks add to it in place

    for index, (path, scale) in enumerate(earlier):
        yield _on_output(architecture.part(path, site.layer), site, partial(note, scale, not index))
    yield _on_output(architecture.part(last, site.layer), site, total)


def _behind_shared_norm(norm: nn.Module, reader: nn.Module, visit: Visit) -> Iterator[Any]:
    """Visit the stream as one of a norm's two readers gets it. If it changes, it is normalised again for that one."""

    def note(stream: Tensor) -> Tensor:
        _unnormalised[reader] = stream
        return stream

    def read(normalised: Tensor) -> Tensor:
        stream = _unnormalised[reader]
        changed = _unnormalised[reader] = visit(stream)
        return normalised if changed is stream else norm.forward(changed)

    with_cleanup = ExitStack()
    with_cleanup.callback(_unnormalised.pop, reader, None)
    yield from (with_cleanup, _on_input(norm, note), _on_input(reader, read))


def visit_view(view: Callable[[Tensor], Tensor], visit: Visit) -> Visit:
    """Visit only a view of the tensor, such as one head."""

    def visit_whole(whole: Tensor) -> Tensor:
        part = view(whole)
        if (changed := visit(part)) is part:
            return whole
        whole = whole.clone()
        view(whole).copy_(changed)
        return whole

    return visit_whole


def _in_place(visit: Visit) -> Visit:
    """The block keeps its own reference to `resid_mid` for the skip connection, so overwrite the tensor."""

    def overwrite(stream: Tensor) -> Tensor:
        before = stream.clone()  # autograd may need the old values
        if (changed := visit(before)) is not before:
            stream.copy_(changed)
        return stream

    return overwrite


def _on_input(module: nn.Module, visit: Visit) -> RemovableHandle:
    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (visit(args[0]), *args[1:]), kwargs
        return args, {**kwargs, "hidden_states": visit(kwargs["hidden_states"])}

    return module.register_forward_pre_hook(hook, with_kwargs=True)


def _on_output(module: nn.Module, site: Site, visit: Visit) -> RemovableHandle:
    def hook(_: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if isinstance(output, Tensor):
            return visit(output)
        if (found := first_tensor(output)) is None:
            raise InterpError(f"'{site}' returned a {type(output).__name__} that holds no tensor.")
        key, value = found
        if (changed := visit(value)) is value:
            return output
        if str(site) in ("logits", OUTPUT) and key != next(iter(_tensors(output))):
            raise InterpError(f"The model's loss would not see an edit of '{site}': compute it from the logits.")
        return _with_item(output, key, changed)

    return module.register_forward_hook(hook)


def first_tensor(output: Any) -> tuple[Any, Tensor] | None:
    """The tensor that stands for a module's output, with its index or key. A loss has no axes, and is skipped."""
    tensors = {None: output} if isinstance(output, Tensor) else _tensors(output)
    return next(((key, tensor) for key, tensor in tensors.items() if tensor.ndim), None)


def _tensors(output: Any) -> dict[Any, Tensor]:
    slots = dict(enumerate(output)) if isinstance(output, tuple | list) else output
    return {k: v for k, v in slots.items() if isinstance(v, Tensor)} if isinstance(slots, Mapping) else {}


def _with_item(container: Any, key: Any, value: Tensor) -> Any:
    if isinstance(container, tuple):
        items = (*container[:key], value, *container[key + 1 :])
        return container._make(items) if hasattr(container, "_make") else items
    container = copy.copy(container)
    container[key] = value
    return container
