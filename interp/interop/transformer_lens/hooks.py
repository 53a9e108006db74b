"""Edits as the `(name, function)` pairs that a bridge's `run_with_hooks` and `hooks` take."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from interp.engine import Ablate, Add, Apply, Model, Replace, Site, load, relative_gap, tolerance
from interp.engine.capture.fixed_input import sample_input
from interp.engine.edits.applying import edit_hooks
from interp.engine.hooks.hook import Hook
from interp.engine.runtime.passes import evaluating
from interp.engine.sites import STREAM, unalias
from interp.errors import InterpError
from interp.interop.active_edits import refuse_edges_with_other_edits
from interp.interop.transformer_lens.edit_hook import BridgeEditHook, put_back
from interp.interop.transformer_lens.names import hook_name
from interp.interop.transformer_lens.passes import BridgePasses

NamedHook = tuple[str, Callable[..., Tensor | None]]

_INSTEAD = "`with interp.load(bridge).edit(...)` has no such limit."


def to_hooks(
    bridge: Any, *edits: Any, prompts: Any = None, prepend_bos: bool | None = None, processed: bool = False
) -> list[NamedHook]:
    """`bridge.run_with_hooks(text, fwd_hooks=to_hooks(bridge, interp.Add("resid_post.6", vector)))`.

    Takes whatever `model.edit` takes. An edit that tells tokens or prompts apart needs the `prompts` that the bridge
    will be fed, with the call's `prepend_bos`; its positions count that BOS. On a bridge with processed weights, an
    edit whose meaning they change is refused, unless `processed=True` says that it was made for them.
    """
    if not hasattr(bridge, "run_with_hooks") or not hasattr(bridge, "original_model"):
        raise InterpError(f"`to_hooks` takes a TransformerBridge and then edits, not a {type(bridge).__name__}.")
    model = load(bridge)
    site_hooks = edit_hooks(model, edits)
    if not site_hooks:
        raise InterpError("`to_hooks` was given no edit.")
    refuse_edges_with_other_edits(site_hooks)
    hooks: list[NamedHook] = []
    passes = None
    if prompts is not None:
        bos = bridge.cfg.default_prepend_bos if prepend_bos is None else prepend_bos
        vocabulary = replace(model.vocabulary, bos=bos and getattr(model.tokenizer, "bos_token_id", None) is not None)
        window = getattr(model.architecture.config, "sliding_window", None)
        passes = BridgePasses(vocabulary.tokenize(prompts), vocabulary.pad_id, window)
        hooks += [("embed.hook_in", passes.see_tokens), ("blocks.0.attn.hook_pattern", passes.see_pattern)]
    for site_hook in site_hooks:
        if model.processed and not processed:
            _refuse_changed_meaning(site_hook)
        hooks.append((_hook_point(bridge, model, site_hook), BridgeEditHook(site_hook, passes)))
    for site_hook in {site_hook.site.path or site_hook.site.kind: site_hook for site_hook in site_hooks}.values():
        _verify(bridge, model, replace(site_hook.site, head=None), _hook_point(bridge, model, site_hook))
    return hooks


def _hook_point(bridge: Any, model: Model, site_hook: Hook) -> str:
    """The hook point's own name: in compatibility mode, a hook under an alias runs twice."""
    site: Site = site_hook.site
    # A module's output is a hook point only where the edit was given that point's name.
    name = hook_name(site) if site.path is None else str(site_hook.edit.site)
    if site_hook.attends or (site.path is not None and unalias(name) == name):
        raise InterpError(f"{site_hook.edit!r} has no hook point in TransformerLens. {_INSTEAD}")
    point = bridge.hook_dict.get(name)
    if point is None:
        raise InterpError(f"This bridge has no hook point {name!r} for '{site}'. {_INSTEAD}")
    if site.kind == "mlp_in" and not bridge.cfg.use_hook_mlp_in:
        raise InterpError(f"To edit '{site}' by a hook, call `bridge.set_use_hook_mlp_in(True)` first.")
    return point.name


def _verify(bridge: Any, model: Model, site: Site, name: str) -> None:
    """A hook point can share a site's name without being the same place, so try one edit both ways."""

    def change(x: Tensor) -> Tensor:
        return x * torch.linspace(0.25, 0.75, x.shape[-1]).to(x)

    ids = torch.tensor([sample_input(model, 4)], device=model.device)
    with model.hook_set.suspended(), evaluating(model.architecture.module):
        theirs = bridge.run_with_hooks(ids, fwd_hooks=[(name, lambda x, hook: put_back(site, x, change(x)))])
        with model.edit(Apply(site, change)):
            ours = bridge(ids)
    if relative_gap(theirs, ours) > 10 * tolerance(model.precision):
        raise InterpError(f"On this bridge, a hook at {name!r} does not do what an edit of '{site}' does. {_INSTEAD}")


def _refuse_changed_meaning(site_hook: Hook) -> None:
    edit, kind = site_hook.edit, site_hook.site.kind
    if kind in ("scores", "mlp_pre", "mlp_post"):
        return
    # Centring shifts the stream by a constant, which the model never sees and these edits do not depend on.
    shifts = isinstance(edit, Add | Replace) or (isinstance(edit, Ablate) and edit.direction is None)
    if not (shifts and kind in STREAM):
        raise InterpError(
            f"TransformerLens has processed this bridge's weights, which changes '{site_hook.site}', so {edit!r} "
            "might not do what it does on the model itself. Use a bridge without compatibility mode, or pass "
            "processed=True if the edit was made for this one."
        )
