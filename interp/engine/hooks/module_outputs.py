"""What modules return, measured on the model: which axes are prompts and positions, and whether an edit is used.

Sizes alone cannot tell axes apart, since a batch may have as many prompts as tokens, heads or streams.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from interp.engine.architecture.architecture import Architecture
from interp.engine.hooks.hook_points import first_tensor, hook_site
from interp.engine.runtime.passes import evaluating, is_device_failure
from interp.engine.sites import OUTPUT, ROUTING, Site
from interp.errors import InterpError

Arguments = tuple[Sequence[Any], Mapping[str, Any]]
_ROWS, _COLUMNS = (2, 3), (5, 7)
"""The sizes of two trial batches. No axis of a fixed size has both, and no other product of them does."""


@dataclass(frozen=True)
class Axes:
    """Where a tensor has its prompts and its positions. Equal numbers mean one axis for both, prompt by prompt."""

    prompt: int = 0
    position: int = 1

    def as_tokens(self, value: Tensor, rows: int, columns: int) -> Tensor | None:
        """A view `[batch, column, ...]`; None if this tensor does not hold the tokens of the pass."""
        if self.prompt == self.position:
            return value.unflatten(0, (rows, columns)) if value.ndim > 1 and len(value) == rows * columns else None
        if value.ndim <= max(self.prompt, self.position, 2):
            return None
        if self == BATCH_FIRST and value.shape[:2] == (rows, columns):
            return value
        tokens = value.movedim((self.prompt, self.position), (0, 1))
        fits = tokens.shape[1] == columns and len(tokens) in (1, rows)  # position embeddings are shared by the rows
        return tokens.expand(rows, *tokens.shape[1:]) if fits else None

    def restored(self, tokens: Tensor) -> Tensor:
        if self.prompt == self.position:
            return tokens.flatten(0, 1)
        return tokens if self == BATCH_FIRST else tokens.movedim((0, 1), (self.prompt, self.position)).contiguous()


BATCH_FIRST, FLAT = Axes(0, 1), Axes(0, 0)


@dataclass(frozen=True)
class _Seen:
    shape: torch.Size
    several: bool
    """Whether the module returned more tensors than this one."""
    rows_repeat: bool
    """Whether its first axis is the rows of the trial batch, one after another. Those rows are equal."""


class ModuleOutputs:
    """The facts about one model's sites that no self-check vouches for. `measure` needs the model without edits."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self._axes: dict[nn.Module, Axes | None] | None = None
        self._several: set[nn.Module] = set()
        self._used: set[Site] = set()
        self._by_path: dict[str, nn.Module | None] = {}

    def lacks(self, sites: Sequence[Site], edited: Sequence[Site]) -> bool:
        """Whether `measure` has yet to run for these sites."""
        if self._axes is None:
            return any(self._module(site) is not None for site in sites)
        return any(map(self._is_doubtful, edited))

    def measure(self, edited: Sequence[Site], arguments: Arguments | None = None) -> None:
        """Refuses an edit that the model would ignore. A model that does not read text gives a call's `arguments`."""
        trials = self._token_batches() if arguments is None else [_first_input(arguments)]
        with evaluating(self._architecture.module):
            if self._axes is None:
                seen = [self._observe(trial, rows) for trial, rows in zip(trials, _ROWS, strict=False)]
                find = _token_axes if arguments is None else _input_axes
                self._axes = {part: find(*(one.get(part) for one in seen)) for part in seen[0]}
                self._several = {part for part, one in seen[0].items() if one.several}
            for site in filter(self._is_doubtful, edited):
                self._require_use(site, arguments or trials[0])
                self._used.add(site)

    def axes(self, site: Site, value: Tensor) -> Axes | None:
        """None if the site has no position axis, or did not run in the trial of a text model."""
        if self._axes is None or (module := self._module(site)) is None:
            return FLAT if site.kind in ROUTING or (value.ndim == 2 and site.path is None) else BATCH_FIRST
        return self._axes.get(module, None if self._architecture.reads_tokens else BATCH_FIRST)

    def _module(self, site: Site) -> nn.Module | None:
        """The module whose output shows the site's axes; None if a self-check has shown them."""
        if site.path is not None:
            if site.path not in self._by_path:  # finding it may walk the whole model
                self._by_path[site.path] = self._architecture.submodule(site.path)
            return self._by_path[site.path]
        if site.kind not in ("resid_pre", "resid_post"):
            return None
        checked = self._architecture.has("attn_out", site.layer) or self._architecture.has("mlp_out", site.layer)
        return None if checked else self._architecture.blocks[site.layer or 0]

    def _is_doubtful(self, site: Site) -> bool:
        return site.path not in (None, OUTPUT) and site not in self._used and self._module(site) in self._several

    def _token_batches(self) -> list[Arguments]:
        size = getattr(self._architecture.config, "vocab_size", None) or 8
        batches: list[Arguments] = []
        for rows, columns in zip(_ROWS, _COLUMNS, strict=True):
            ids = ((torch.arange(columns) * 997 + 257) % size).repeat(rows, 1).to(self._architecture.device)
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            if self._architecture.is_decoder:
                like = next(self._architecture.module.parameters())
                inputs["encoder_hidden_states"] = like.new_ones(rows, 4, self._architecture.d_model)
            batches.append(((), inputs))
        return batches

    def _observe(self, arguments: Arguments, rows: int) -> dict[nn.Module, _Seen]:
        seen: dict[nn.Module, _Seen] = {}

        def note(part: nn.Module, _: Any, output: Any) -> None:
            if (found := first_tensor(output)) is not None and not found[1].is_nested and part not in seen:
                several = sum(isinstance(leaf, Tensor) for leaf in tree_leaves(output)) > 1
                seen[part] = _Seen(found[1].shape, several, _rows_repeat(found[1], rows))

        with ExitStack() as hooks:
            for part in self._architecture.module.modules():
                hooks.enter_context(part.register_forward_hook(note))
            try:
                self._architecture.module(*arguments[0], **arguments[1])
            except Exception as error:  # a model that cannot take the trial is known as far as it got
                if is_device_failure(error):
                    raise
        return seen

    def _require_use(self, site: Site, arguments: Arguments) -> None:
        def output() -> Tensor:
            found = first_tensor(self._architecture.module(*arguments[0], **arguments[1]))
            return torch.zeros(()) if found is None else found[1].float()

        def spoil(value: Tensor) -> Tensor:
            return torch.full_like(value, torch.nan if value.is_floating_point() else 0)

        plain = output()
        with hook_site(self._architecture, site, spoil):
            ignored = torch.allclose(output(), plain, rtol=0, atol=1e-3 * float(plain.nan_to_num(0, 0, 0).abs().max()))
        if ignored:
            raise InterpError(
                f"'{site}' returns several tensors, and the model's output does not depend on the first, which is the "
                "one that an edit changes. A router, for one, has chosen its experts by then; edit 'router_logits', or "
                "a module before, inside or around it. It can still be captured."
            )


def _rows_repeat(value: Tensor, rows: int) -> bool:
    if value.ndim != 2 or len(value) % rows or not value.numel():
        return False
    first, *_, last = value.float().chunk(rows)
    return bool((first - last).norm() <= 0.05 * first.norm())


def _token_axes(first: _Seen | None, second: _Seen | None = None) -> Axes | None:
    if first is None or second is None or len(first.shape) != len(second.shape):
        return None
    sizes = list(zip(first.shape, second.shape, strict=True))
    if sizes[0] == (_ROWS[0] * _COLUMNS[0], _ROWS[1] * _COLUMNS[1]):
        return FLAT if first.rows_repeat and second.rows_repeat else None  # experts may get their tokens sorted
    if sizes[:2] in ([_ROWS, _COLUMNS], [(1, 1), _COLUMNS]):
        return BATCH_FIRST
    if sizes[0] != _ROWS and sizes.count(_ROWS) == sizes.count(_COLUMNS) == 1:
        return Axes(sizes.index(_ROWS), sizes.index(_COLUMNS))
    return None


def _input_axes(seen: _Seen | None) -> Axes | None:
    """Of a tensor that one input alone gave."""
    return BATCH_FIRST if seen is not None and seen.shape[0] == 1 else None


def _first_input(arguments: Arguments) -> Arguments:
    count = next((len(leaf) for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor) and leaf.ndim), None)
    return tree_map_only(Tensor, lambda x: (x[:1] if x.ndim and len(x) == count else x).clone(), arguments)
