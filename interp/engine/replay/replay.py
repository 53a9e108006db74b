"""Reruns the same prompts under many patches, exactly, sharing whatever a patch cannot change."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.engine.architecture.architecture import Architecture
from interp.engine.architecture.site_names import SiteNames
from interp.engine.checks.gaps import relative_gap, tolerance
from interp.engine.edits.edit import Edit
from interp.engine.hooks.user_hooks import user_hooks
from interp.engine.model import Model
from interp.engine.prompts.tokenization import Tokenized
from interp.engine.replay.packed_pass import CACHED, PackedPass, why_not_packed
from interp.engine.replay.variants import STEPS, Knockout, Patch, Variant, stage
from interp.engine.runtime.activations import Activations
from interp.engine.runtime.feed import Feed
from interp.engine.runtime.matmul import OneDNNMatmul
from interp.engine.runtime.memory import at_once
from interp.engine.runtime.passes import is_device_failure, token_budget
from interp.engine.runtime.transfers import indexes_for, pick, upload
from interp.engine.sites import BRANCHES, MAPS, Site
from interp.errors import InterpError

_HOOKED = "hooks of your own act on the model"
_READABLE = ("resid_pre", "attn_in", "q", "k", "v", "attn_out", "resid_mid", "mlp_in", "mlp_out", "resid_post")

_MIXER_CHUNK = 256
_FEW_TOKENS = 24
"""A pass over so few tokens costs little more than reading the weights."""


class Replay:
    """`for output in Replay(model, prompts, sites).outputs(variants)`: one rerun of the prompts for each variant.

    `sites` are those that will be patched or read. Where work cannot be shared, each variant is one ordinary
    pass with edits, which is also the tests' oracle: `why_plain` gives the reason, and `plain=True` asks for it.
    `memory_gb` is what the variants that run together may take, in place of the usual budget. `embeddings` is a
    patch before the first block that every run has, the unpatched one too.
    """

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Tokenized],
        sites: Iterable[Site],
        *,
        plain: bool = False,
        memory_gb: float | None = None,
        embeddings: Patch | None = None,
    ) -> None:
        self._under = [] if embeddings is None else [_Put(embeddings.site, embeddings)]
        self._model, self._prompts, self._memory = model, list(prompts), memory_gb and memory_gb * 1e9
        self._sites = {site.whole for site in sites}
        for site in (site for site in self._sites if site.kind in MAPS):
            raise InterpError(
                f"'{site}' has a key axis, and cannot be swept. Patch 'q' and 'k', or use `attention-knockout`."
            )
        lengths = torch.tensor([len(prompt) for prompt in prompts])[:, None]
        columns = torch.arange(int(lengths.max()))
        self._real = columns < lengths
        self._readouts = self._real & (columns >= lengths - 1 - torch.tensor([[p.forced] for p in prompts]))
        self.why_plain = "it was asked for" if plain else self._obstacle()
        """None when work is shared."""

    @staticmethod
    def bytes_per_token(model: Model) -> int:
        """About what a replay keeps for each token of its prompts, for choosing how many to give it."""
        width = getattr(model.architecture.config, "hidden_size", 1024)
        return max(model.n_layers, 1) * (len(CACHED) + 1) * width * model.activation_dtype.itemsize

    def outputs(self, variants: Iterable[Variant]) -> Iterator[Float[Tensor, "readout width"]]:
        """For each variant, the output at each prompt's last position (and at any forced tokens after it).

        That is the last residual when work is shared, so that only the logits needed have to be computed,
        and the logits otherwise.
        """
        if self.why_plain:
            yield from map(self._plain_logits, self._checked(variants))
            return
        unpatched = pick(self._base[f"resid_post.{self._model.n_layers - 1}"], self._readouts)
        slot = self._readouts.flatten().cumsum(0).view_as(self._readouts) - 1
        for batch, live in self._batches(variants, self._readouts):
            outputs = unpatched.repeat(len(batch), 1, 1)
            if live.any():
                with self._bare():
                    packed = PackedPass(self._model.architecture, self._base, batch, live)
                    final = packed.final(self._readouts)
                tokens = packed.tokens
                outputs[indexes_for(outputs, tokens.variant, slot[tokens.prompt, tokens.position])] = final.to(outputs)
            yield from outputs

    def arrivals(self, variants: Iterable[Variant], sites: Sequence[Site]) -> Iterator[list[Patch]]:
        """For each variant, what arrives at these sites, as patches that would put it into another run."""
        if unreadable := [site for site in sites if site.kind not in _READABLE]:
            raise InterpError(f"A replay can read {', '.join(_READABLE)}, but not '{unreadable[0]}'.")
        if self.why_plain:
            for variant in self._checked(variants):
                with self._model.edit(self._edits(variant)):
                    acts = self._model.capture(self._prompts, sites)
                yield [Patch(site, acts[site], self._real) for site in sites]
            return
        for batch, live in self._batches(variants, self._real):
            seen = {}
            if live.any():
                with self._bare():
                    packed = PackedPass(self._model.architecture, self._base, batch, live)
                    seen = packed.read(sites)
            for index, variant in enumerate(batch):
                patches = []
                for site in seen if live[index].any() else ():
                    if stage(site) >= _start(variant):
                        values = seen[site].new_zeros(*self._real.shape, *seen[site].shape[1:])
                        values[indexes_for(values, live[index])] = seen[site][packed.tokens.of_variant[index]]
                        patches.append(Patch(site, values, live[index]))
                yield patches

    def unpatched(self, site: Site) -> Float[Tensor, "prompt position *d"]:
        """A site without any patch, for patches that are a function of it. Not to be changed."""
        if not self.why_plain:
            if site.kind == "resid_post" and site.layer is not None and site.layer + 1 < self._model.n_layers:
                return self._base[Site("resid_pre", site.layer + 1)]
            if site.kind in (*CACHED, "resid_post"):
                return self._base[site]
        with OneDNNMatmul(self._model.device):
            return self._capture(site)[site]

    @cached_property
    def _base(self) -> Activations:
        with OneDNNMatmul(self._model.device):
            sites = [Site(kind, layer) for kind in CACHED for layer in self._model.layers_with(kind)]
            return self._capture([*sites, "resid_post.-1"])

    def _capture(self, sites: SiteNames) -> Activations:
        with self._model.edit(self._under):
            return self._model.capture(self._prompts, sites)

    @contextmanager
    def _bare(self) -> Iterator[None]:
        with self._model.hook_set.suspended(), OneDNNMatmul(self._model.device), self._model.running():
            yield

    def _checked(self, variants: Iterable[Variant]) -> Iterator[Variant]:
        for variant in variants:
            for patch in variant.patches:
                site = patch.site
                if site.whole not in self._sites and not isinstance(patch, Knockout):
                    raise InterpError(f"'{site}' was not among the sites that this replay was made for.")
                if not patch.values.shape[:2] == patch.where.shape == self._real.shape:
                    raise InterpError(
                        f"A patch at '{site}' must be laid out {list(self._real.shape)}, like the prompts."
                    )
            yield variant

    def _batches(
        self, variants: Iterable[Variant], needed: Bool[Tensor, "prompt position"]
    ) -> Iterator[tuple[list[Variant], Bool[Tensor, "variant prompt position"]]]:
        """Consecutive variants that fit the budgets, with the tokens that they can change. They start in one layer,
        unless they are very few tokens."""
        model = self._model
        heads = model.n_heads if model.layers_with("z") else 0
        row_bytes = self._real.shape[1] * 4 * (4 * model.d_model + heads * self._real.shape[1])
        if not model.architecture.attends_plainly:  # a mixer runs on whole rows, and may pad them to a chunk
            row_bytes += model.footprint.layer(max(self._real.shape[1], _MIXER_CHUNK))
        # Half of the budget each for the rows' attention and the tokens' other work.
        most_rows = at_once(2 * row_bytes, token_budget(model.device), self._memory, model.device)
        most_tokens = at_once(2 * model.footprint.layer(1), token_budget(model.device), self._memory, model.device)
        batch: list[Variant] = []
        lives: list[Tensor] = []
        tokens, rows, kind = 0, 0, None
        for variant in self._checked(variants):
            live = self._live(variant, needed)
            own_tokens, own_rows = int(live.sum()), 0 if "attention" in variant.frozen else int(live.any(1).sum())
            own_kind = (variant.frozen, _start(variant)[0]) if own_tokens else kind
            full = tokens + own_tokens > most_tokens or rows + own_rows > most_rows
            few = tokens + own_tokens <= _FEW_TOKENS and kind is not None and kind[0] == variant.frozen
            if batch and (full or (tokens and own_kind != kind and not few)):
                yield batch, torch.stack(lives)
                batch, lives, tokens, rows = [], [], 0, 0
            batch.append(variant if own_tokens else Variant())
            lives.append(live)
            tokens, rows, kind = tokens + own_tokens, rows + own_rows, own_kind
        if batch:
            yield batch, torch.stack(lives)

    def _live(self, variant: Variant, needed: Bool[Tensor, "prompt position"]) -> Bool[Tensor, "prompt position"]:
        """The tokens that the variant can change, and that can matter."""
        changed = torch.zeros_like(self._real)
        for patch in variant.patches:
            changed |= patch.where
        last_attention = stage(Site("v", self._model.n_layers - 1))
        if "attention" in variant.frozen or not variant.patches or _start(variant) > last_attention:
            return changed & needed
        return (changed.cumsum(1) > 0) & self._real

    def _obstacle(self) -> str | None:
        model = self._model
        if model.architecture.known_family is None:
            return "the model's family is not known"
        if model.architecture.bridged:
            return "a TransformerLens bridge computes attention in its own way"
        if model.architecture.family.norms_stream or not model.architecture.causal:
            return "the model is not a causal decoder"
        if model.architecture.rescales_positions(self._real.shape[1]):
            return "at this length the model's rotation depends on the longest prompt"
        hooked = set(user_hooks(model.architecture.module).values())
        checks = (check for check in model.check() if check.name in ("attention", "residual"))
        if failed := [check for check in checks if not check.passed]:
            return _HOOKED if hooked else str(failed[0])
        weights, blocks = model.weights, range(model.n_layers)
        parts = [("logits", None), *(("resid_post", i) for i in blocks), *(("z", i) for i in model.layers_with("z"))]
        if reason := why_not_packed(model.architecture) or next(filter(None, starmap(weights.why_not, parts)), None):
            return _HOOKED if hooked else reason
        if model.edits:
            return "edits are active"
        if other := [site for site in self._sites if site.kind not in STEPS]:
            return f"'{other[0]}' is not one of a block's named sites"
        if hooked:
            return None if self._survives(hooked) else _HOOKED
        # The self-checks see a few tokens, and a model may treat longer prompts in ways of its own.
        measured, width = model.architecture.measured, self._real.shape[1]
        if width > measured.get("packs up to", 0):
            if not self._survives(set()):
                return "a packed pass does not reproduce this model's output"
            measured["packs up to"] = width
        return None

    def _survives(self, hooked: set[torch.nn.Module]) -> bool:
        """A packed pass may go around a block and its attention module, but calls whatever else is in a block.
        Hooks there are sound if it still reproduces the plain pass."""
        architecture = self._model.architecture
        bypassed = {
            *architecture.blocks,
            *(architecture.find(block.attn, layer) for layer, block in enumerate(architecture.layers)),
        }
        if not hooked <= {part for block in architecture.blocks for part in block.modules()} - bypassed:
            return False
        same = Patch(Site("resid_pre", 0), self._base["resid_pre.0"], self._real)
        live = self._real & (self._readouts | (torch.arange(self._real.shape[1]) > 0))
        try:
            with self._bare():
                final = PackedPass(self._model.architecture, self._base, [Variant([same])], live[None]).final(
                    self._readouts
                )
        except Exception as error:  # a hook or a module that expects the usual shapes or arguments
            if is_device_failure(error):
                raise
            return False
        unpatched = self._base[f"resid_post.{self._model.n_layers - 1}"][self._readouts]
        excess = relative_gap(final, unpatched) - tolerance(self._model.precision)
        return excess <= 0 or excess <= self._rounding_of_scores()

    def _rounding_of_scores(self) -> float:
        """Pythia's attention scores reach 1e5, where another order of sums alone moves a pattern by a percent."""
        if not self._model.layers_with("scores"):
            return 0.0
        rows = self._model.capture(self._prompts, "scores.*", at=-1).values()
        largest = torch.stack([row.abs().masked_fill(row < -1e30, 0).max() for row in rows]).max()
        return 4 * torch.finfo(self._model.precision).eps * float(largest)

    def _plain_logits(self, variant: Variant) -> Tensor:
        prompts = [prompt.continued([]) for prompt in self._prompts]
        with self._model.edit(self._edits(variant)):
            acts = self._model.capture(prompts, "logits", at=["predicting"])
        return acts["logits"][acts.mask]

    def _edits(self, variant: Variant) -> list[Edit]:
        frozen = [Patch(site, self._outputs[site], self._real) for part in variant.frozen for site in self._held[part]]
        patches = (*frozen, *variant.patches)
        return [*self._under, *((_Hide if isinstance(one, Knockout) else _Put)(one.site, one) for one in patches)]

    @cached_property
    def _outputs(self) -> Activations:
        return self._capture([*self._held["attention"], *self._held["mlp"]])

    @cached_property
    def _held(self) -> dict[str, list[Site]]:
        """Where each kind of component is frozen. A mixer that is not its heads alone is frozen whole."""
        architecture, held = self._model.architecture, {"attention": [], "mlp": []}  # type: ignore[var-annotated]
        for site in self._model.resolve([f"{kind}.*" for kind in BRANCHES if _has_any(architecture, kind)]):
            by_head = architecture.has("z", site.layer) and not architecture.layers[site.layer or 0].attn_outputs[1:]
            if site.kind != "attn_out":
                held["mlp"].append(site)
            else:
                held["attention"].append(Site("z", site.layer) if by_head else site)
        return held


@dataclass(frozen=True, eq=False, repr=False)
class _Put(Edit):
    patch: Patch

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        index = feed.rows[:, None], feed.positions.clamp(min=0)
        where = self.patch.where[index].view(*chosen.shape, *[1] * (value.ndim - 2))
        return torch.where(upload(where, value.device), pick(self.patch.values, *index).to(value), value)


@dataclass(frozen=True, eq=False, repr=False)
class _Hide(Edit):
    knockout: Patch

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        asking = self.knockout.where[feed.rows[:, None], feed.positions.clamp(min=0)]
        keys = self.knockout.values[feed.rows[:, None], feed.key_positions.clamp(min=0)]
        hidden = upload(asking[:, :, None, None] & keys[:, None, None], value.device)
        return value.masked_fill(hidden, torch.finfo(value.dtype).min)


def _has_any(architecture: Architecture, kind: str) -> bool:
    return any(architecture.offers(kind, layer) for layer in range(len(architecture.blocks)))


def _start(variant: Variant) -> tuple[int, int]:
    return min(stage(patch.site) for patch in variant.patches)
