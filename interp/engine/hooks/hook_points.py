"""Registers the PyTorch hook that reads and replaces each kind of site's tensor."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from interp.engine.architecture.architecture import Architecture
from interp.engine.sites import OUTPUT, Site
from interp.errors import InterpError

Visit = Callable[[Tensor], Tensor]
"""Is shown a site's tensor. Returns that very tensor to leave it alone, and never changes it in place."""


def hook_site(architecture: Architecture, site: Site, visit: Visit) -> RemovableHandle:
    """Call `visit` with the site's tensor, `[batch, column, ...]` with all its heads, on every pass."""
    if site.path is not None:
        module = architecture.submodule(site.path)
        assert module is not None
        return _on_output(module, site, visit)
    if site.kind == "logits":  # after any scaling or capping that follows the unembedding
        return _on_output(architecture.module, site, visit)
    if site.layer is None:
        return _on_output(architecture.part(getattr(architecture.family, site.kind)), site, visit)
    if site.kind == "resid_pre":
        return _on_input(architecture.blocks[site.layer], visit)
    if site.kind == "resid_post":
        return _on_output(architecture.blocks[site.layer], site, visit)
    return _within_block(architecture, site, visit)


def _within_block(architecture: Architecture, site: Site, visit: Visit) -> RemovableHandle:
    family = architecture.family

    def part(path: str | None) -> nn.Module:
        return architecture.part(path, site.layer)

    def projection(path: str | None, point: str) -> nn.Module:
        """In compatibility mode a bridge does some products itself, and calls only the projection's hook points."""
        return getattr(part(path), point, part(path)) if architecture.bridged else part(path)

    mlp_entry = family.mlp_chain[0] if family.norms_stream else family.mlp_norm or family.mlp_chain[0]
    match site.kind:
        case "q" | "k" | "v":
            by_head = visit_view(lambda x: architecture.split_heads(site.kind, x), visit)
            return _on_output(projection(family.qkv["qkv".index(site.kind)], "hook_out"), site, by_head)
        case "z":
            by_head = visit_view(lambda x: x.unflatten(-1, (architecture.n_heads, -1)), visit)
            return _on_input(projection(family.attn_proj, "hook_in"), by_head)
        case "attn_out":
            last = family.attn_proj if family.norms_stream else family.attn_post_norm or family.attn
            return _on_output(part(last), site, visit)
        case "resid_mid" if family.norms_stream:
            return _on_output(part(family.attn_norm), site, visit)
        case "resid_mid":
            return _on_input(part(mlp_entry), _in_place(visit))
        case "mlp_in":
            return _on_input(part(mlp_entry), visit)
        case "mlp_pre":
            gate = visit_view(lambda x: x[..., : x.shape[-1] // 2], visit) if family.fuses_gate else visit
            return _on_output(projection(family.mlp_pre, "hook_out"), site, gate)
        case "mlp_post":
            return _on_input(projection(family.mlp_proj, "hook_in"), visit)
        case _:
            return _on_output(part(family.mlp_post_norm or family.mlp_chain[-1]), site, visit)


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
