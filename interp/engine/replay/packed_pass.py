"""Reruns several variants as one row of only those tokens that can change, from the first layer that can.

The model's own norms, attention modules and MLPs do the work; only the additions between them are ours, and
the self-check `residual` has verified those. No product is spent on padding or on a token before the patch.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.engine.architecture.architecture import Architecture
from interp.engine.hooks.attention_override import AttentionOverride, override_attention
from interp.engine.hooks.call_arguments import parameter_names
from interp.engine.hooks.hook_points import hook_site
from interp.engine.replay.variants import Patch, Variant, stage
from interp.engine.runtime.activations import Activations
from interp.engine.runtime.transfers import indexes_for, pick, upload
from interp.engine.sites import INSIDE_MLP, PROJECTED, ROUTING, Site
from interp.engine.weights.norms import residual_like
from interp.engine.weights.rotary import position_arguments

CACHED = ("resid_pre", "rot_k", "v", "z", "attn_out", "mlp_out")
"""The kinds of site that the unpatched run must supply."""


class LiveTokens:
    """The live tokens of some variants, in order of variant, prompt and position."""

    def __init__(self, live: Bool[Tensor, "variant prompt position"], device: torch.device) -> None:
        self.live, self._device = live, device
        self.variant, self.prompt, self.position = live.nonzero(as_tuple=True)
        ends = live.flatten(1).sum(1).cumsum(0).tolist()
        self.of_variant = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        self.places = upload(self.prompt, device), upload(self.position, device)
        """Each token's prompt and position, on the model's device."""
        self._masks: dict[tuple[int | None, int | None], Tensor] = {}

    @cached_property
    def rows(self) -> tuple[Tensor, ...]:
        """For attention, each (variant, prompt) is a row again: the rows' prompts, and each token's row and slot."""
        return tuple(upload(index, self._device) for index in self._rows)

    def mask(self, window: int | None, chunk: int | None) -> Bool[Tensor, "row 1 slot key"]:
        """Which keys each live token sees."""
        if (window, chunk) not in self._masks:
            prompt, row, slot = self._rows
            queries = torch.zeros(len(prompt), int(slot.max()) + 1, dtype=torch.long).index_put(
                (row, slot), self.position
            )
            keys = torch.arange(int(self.position.max()) + 1, device=self._device)
            queries = upload(queries, self._device)[:, None, :, None]
            seen = (keys <= queries) & (keys > queries - (window or len(keys)))
            self._masks[window, chunk] = seen & (keys // chunk == queries // chunk) if chunk else seen
        return self._masks[window, chunk]

    def blocked(self, knockouts: Sequence[tuple[int, Patch]]) -> Bool[Tensor, "row 1 slot key"]:
        """Which keys these variants' knockouts hide."""
        (prompts, row, slot), width = self._rows, int(self.position.max()) + 1
        hidden = torch.zeros(len(prompts), 1, int(slot.max()) + 1, width, dtype=torch.bool)
        for variant, knockout in knockouts:
            own = self.of_variant[variant]
            asking = knockout.where[self.prompt[own], self.position[own]]
            hidden[row[own], 0, slot[own]] |= knockout.values[self.prompt[own], :width] & asking[:, None]
        return upload(hidden, self._device)

    @cached_property
    def _rows(self) -> tuple[Tensor, Tensor, Tensor]:
        count = self.live.shape[1]
        names, row = (self.variant * count + self.prompt).unique_consecutive(return_inverse=True)
        return names % count, row, (self.live.cumsum(2) - 1)[self.live]


class PackedPass:
    """One pass over variants that freeze the same components."""

    def __init__(
        self, architecture: Architecture, base: Activations, variants: Sequence[Variant], live: Tensor
    ) -> None:
        self._architecture, self._base = architecture, base
        self._frozen = next(variant.frozen for variant in variants if variant.patches)
        self.tokens = LiveTokens(live, architecture.device)
        self._patches: defaultdict[tuple[str, int | None], list[tuple[int, Patch]]] = defaultdict(list)
        for index, variant in enumerate(variants):
            for patch in variant.patches:
                self._patches[patch.site.kind, patch.site.layer].append((index, patch))
        self._first_layer = min(layer or 0 for _, layer in self._patches)
        self._changed = self._entering_changed = False
        self._wanted: set[tuple[str, int | None]] = set()
        self._seen: dict[tuple[str, int | None], Tensor] = {}

    def final(self, readouts: Bool[Tensor, "prompt position"]) -> Float[Tensor, "token d_model"]:
        """The last residual of the live tokens among `readouts`, which `self.tokens` then describes."""
        last = len(self._architecture.blocks) - 1
        stream = self._through(range(self._first_layer, last))
        entering, stream = self._attention_half(stream, last)
        kept = readouts[self.tokens.prompt, self.tokens.position]  # nothing after this mixes positions
        self.tokens = LiveTokens(self.tokens.live & readouts, self._architecture.device)
        return self._mlp_half(pick(entering, kept), pick(stream, kept), last)

    def read(self, sites: Sequence[Site]) -> dict[Site, Tensor]:
        """`[token, ...]` at those of the sites that the pass comes through. It ends at the last of them."""
        self._wanted = {(site.kind, site.layer) for site in sites}
        last, step = max(map(stage, sites))
        if last >= self._first_layer:
            entering, stream = self._attention_half(self._through(range(self._first_layer, last)), last)
            if step >= stage(Site("mlp_in", last))[1]:
                self._mlp_half(entering, stream, last)
        seen = {site: self._seen[key] for site in sites if (key := (site.kind, site.layer)) in self._seen}
        return {site: value if site.head is None else value[:, site.head] for site, value in seen.items()}

    def _through(self, layers: range) -> Tensor:
        stream = self._cached("resid_pre", self._first_layer)
        for layer in layers:
            stream = self._mlp_half(*self._attention_half(stream, layer), layer)
        return stream

    def _attention_half(self, stream: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """What the MLP reads, and the stream with attention added."""
        block, stream = self._architecture.layers[layer], self._visit("resid_pre", layer, stream)
        self._entering_changed = self._changed
        if block.attn is None:
            return stream, stream
        entering = self._visit("attn_in", layer, stream)
        if (self._changed and "attention" not in self._frozen) or self._patched(layer, "attn_in", *PROJECTED, "scores"):
            added = self._added("attn_out", layer, (self._attend if block.attn_proj else self._mix)(entering, layer))
        else:
            self._project(stream, layer)
            if self._patched(layer, "z"):
                z = self._visit("z", layer, self._cached("z", layer))
                added = self._call(layer, z.flatten(1), block.attn_proj, block.attn_post_norm)
                added = self._added("attn_out", layer, added)
            else:
                added = self._cached("attn_out", layer)
        middle = self._visit("resid_mid", layer, stream + self._visit("attn_out", layer, added))
        return stream if self._architecture.parallel(layer) else middle, middle

    def _mlp_half(self, entering: Tensor, stream: Tensor, layer: int) -> Tensor:
        block = self._architecture.layers[layer]
        if not block.outputs("mlp_out"):
            return self._visit("resid_post", layer, stream)
        changed = self._entering_changed if self._architecture.parallel(layer) else self._changed
        entering = self._visit("mlp_in", layer, entering)
        if (changed and "mlp" not in self._frozen) or self._patched(layer, "mlp_in", *INSIDE_MLP):
            with self._hooked(layer, *INSIDE_MLP):
                entering = self._call(layer, entering, block.mlp_norm)
                if block.mlp:
                    added = self._added(
                        "mlp_out", layer, self._call(layer, entering, *block.mlp_chain, block.mlp_post_norm)
                    )
                else:
                    added = torch.stack([self._call(layer, entering, path) * by for path, by in block.mlp_outputs]).sum(
                        0
                    )
        else:
            added = self._cached("mlp_out", layer)
        return self._visit("resid_post", layer, stream + self._visit("mlp_out", layer, added))

    def _project(self, stream: Tensor, layer: int) -> None:
        """Queries, keys and values that are to be read although attention itself is skipped."""
        block = self._architecture.layers[layer]
        if paths := {block.projection(kind) for kind in "qkv" if (kind, layer) in self._wanted}:
            normalised = self._call(layer, stream, block.attn_norm)
            with self._hooked(layer, "q", "k", "v"):
                for path in paths:
                    self._call(layer, normalised, path)

    def _call(self, layer: int, tokens: Tensor, *paths: str | None) -> Tensor:
        """Put the tokens, as one row, through each of these parts that the family has."""
        row = tokens[None]
        for path in filter(None, paths):
            row = self._architecture.part(path, layer)(row)
            row = row[0] if isinstance(row, tuple) else row  # experts come with their routing
            row = row if row.ndim == 3 else row[None]
        return row[0].to(tokens.device)

    def _added(self, kind: str, layer: int, output: Tensor) -> Tensor:
        multiplier = self._architecture.layers[layer].outputs(kind)[0][1]
        return output if multiplier == 1 else output * multiplier

    def _mix(self, stream: Tensor, layer: int) -> Tensor:
        """A mixer without heads needs every earlier token, so it runs on whole rows, unpatched up to the live ones."""
        block, (prompt, row, _) = self._architecture.layers[layer], self.tokens.rows
        position, width = self.tokens.places[1], int(self.tokens.position.max()) + 1
        rows = pick(self._base[f"resid_pre.{layer}"][:, :width], prompt).index_put((row, position), stream)
        for path in filter(None, (block.attn_norm, block.attn, block.attn_post_norm)):
            rows = self._architecture.part(path, layer)(rows)
            rows = rows[0] if isinstance(rows, tuple) else rows
        return rows.to(stream.device)[row, position]

    def _attend(self, stream: Tensor, layer: int) -> Tensor:
        architecture, family = self._architecture, self._architecture.layers[layer]
        attention = architecture.part(family.attn, layer)
        like = residual_like(architecture, layer).to(stream.dtype)
        positions = position_arguments(architecture, layer, like, self.tokens.places[1][None])
        positions = {name: value for name, value in positions.items() if name in parameter_names(attention)}

        def attend(query: Tensor, key: Tensor, value: Tensor, _: Any, **options: Any) -> tuple[Tensor, None]:
            return self._attend_over_cache(override, layer, query, key, value, options), None

        override = override_attention(architecture, layer, attend)
        try:
            with self._hooked(layer, *PROJECTED, "z"):
                normalised = self._call(layer, stream, family.attn_norm)[None].to(like.device)
                output = attention(hidden_states=normalised, attention_mask=None, **positions)
                return self._call(layer, output[0][0], family.attn_post_norm).to(stream.device)
        finally:
            override.remove()

    def _attend_over_cache(
        self,
        override: AttentionOverride,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: dict[str, Any],
    ) -> Float[Tensor, "1 token head d_head"]:
        """Each row's live keys and values go in among the unpatched ones of its earlier positions."""
        window = options.get("sliding_window") or self._architecture.window(layer)
        prompt, row, slot, position = indexes_for(key, *self.tokens.rows, self.tokens.places[1])
        mask = self.tokens.mask(window, self._architecture.chunk(layer))
        if knockouts := self._patches.get(("scores", layer)):
            mask, self._changed = mask & ~self.tokens.blocked(knockouts), True
        mask = mask.to(query.device)
        slots, width = mask.shape[2:]
        cached = (self._base[f"{kind}.{layer}"][:, :width] for kind in ("rot_k", "v"))
        keys, values = (pick(unpatched, prompt).to(key.device) for unpatched in cached)
        keys[row, position], values[row, position] = key[0].transpose(0, 1), value[0].transpose(0, 1)
        queries = query.new_zeros(len(prompt), slots, query.shape[1], query.shape[3])
        queries[row, slot] = query[0].transpose(0, 1)
        beyond_sdpa = any(options.get(name) is not None for name in ("softcap", "s_aux"))
        kernel = "eager" if override.implementation == "eager" or beyond_sdpa else "sdpa"
        if kernel == "eager":
            mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
        z, _ = override.kernel(kernel, *(x.transpose(1, 2) for x in (queries, keys, values)), mask, **options)
        return z[row, slot][None]

    def _cached(self, kind: str, layer: int) -> Tensor:
        return self._base[f"{kind}.{layer}"][self.tokens.places]

    def _patched(self, layer: int, *kinds: str) -> bool:
        return any((kind, layer) in self._patches for kind in kinds)

    def _visit(self, kind: str, layer: int, value: Tensor) -> Tensor:
        """Apply each variant's patches of this site to its own tokens, and keep the result if it is wanted."""
        if patches := self._patches.get((kind, layer)):
            value, self._changed = value.clone(), True
            for variant, patch in patches:
                own = self.tokens.of_variant[variant]
                prompt, position = self.tokens.prompt[own], self.tokens.position[own]
                chosen = patch.where[prompt, position]
                target = value[own] if patch.site.head is None else value[own, patch.site.head]
                patched = pick(patch.values, prompt[chosen], position[chosen])
                target[indexes_for(target, chosen)] = upload(patched, value.device, value.dtype)
        if (kind, layer) in self._wanted:
            self._seen[kind, layer] = value.to(self._architecture.device)
        return value

    @contextmanager
    def _hooked(self, layer: int, *kinds: str) -> Iterator[None]:
        def visit(kind: str, row: Tensor) -> Tensor:
            return self._visit(kind, layer, row) if kind in ROUTING else self._visit(kind, layer, row[0])[None]

        with ExitStack() as hooks:
            for kind in kinds:
                if (kind, layer) in self._patches or (kind, layer) in self._wanted:
                    hooks.enter_context(hook_site(self._architecture, Site(kind, layer), partial(visit, kind)))
            yield


def why_not_packed(architecture: Architecture) -> str | None:
    """What in the blocks a packed pass cannot do."""
    for layer, block in enumerate(architecture.layers):
        if block.extra_outputs or block.stream_scale != 1:
            return "its blocks do more than add a mixer and an MLP"
        if block.attn_inline:
            return "its attention modules do not take a kernel"
        if block.attn is not None and (
            block.v_norm or not architecture.has("q" if block.attn_proj else "attn_in", layer)
        ):
            return "its keys and values are not plain projections of the stream"
        if block.outputs("attn_out")[1:]:
            return "several mixers run side by side"
    return None
