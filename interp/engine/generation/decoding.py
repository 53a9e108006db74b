"""`Model.generate`: batched decoding with a cache, with edits and captures at every token."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine.architecture.site_names import moved_on
from interp.engine.capture.recording import CaptureOptions, Recorder, WantedPositions, require_capture
from interp.engine.generation.caches import growing_in_place, longest_versions, spread_cache, without_padding
from interp.engine.generation.monitors import Monitoring
from interp.engine.generation.sampling import Sampler, uniform_draws
from interp.engine.hooks.call_arguments import find_cache
from interp.engine.hooks.hook import Hook
from interp.engine.hooks.user_hooks import user_hooks
from interp.engine.prompts.tokenization import Tokenized
from interp.engine.runner import Runner
from interp.engine.runtime.activations import Activations
from interp.engine.runtime.feed import PADDING, BatchKey, Feed, padded
from interp.engine.runtime.memory import in_halves, require_memory
from interp.engine.runtime.passes import plan_batches
from interp.engine.runtime.transfers import upload
from interp.engine.sites import MAPS, Site
from interp.errors import InterpError
from interp.progress import progress_bar

_WORTH_DROPPING = 1 / 8
"""The share of a batch that must have ended before the cache is copied without those rows."""


@dataclass(frozen=True)
class Generation:
    """The new tokens that were generated for each prompt, with their text and activations."""

    text: list[str]
    token_ids: list[list[int]]
    """The stop token that ended a row is its last id, and is left out of its text."""
    activations: Activations
    """One row for each new token, from the pass that feeds it. The last token gets a pass of its own."""
    stopped: list[bool]
    """Whether each row ended by a stop token, rather than by `max_new_tokens`."""
    prompt_ids: list[list[int]]
    seed: int | None
    """The seed that reproduces this sample; None for greedy decoding."""
    halted: list[bool]
    """Whether a monitor ended each row. The token at which it did is the row's last."""


@dataclass(frozen=True)
class Decoder:
    """The settings of one `generate` call."""

    model: Runner
    prompts: Sequence[Tokenized]
    limits: Sequence[int]
    """The most new tokens of each prompt."""
    sampler: Sampler
    stop_ids: list[int]
    use_cache: bool
    may_pad: bool
    monitors: Sequence[Monitoring] = ()

    @property
    def steps(self) -> int:
        return max(self.limits)

    def run(self, sites: Mapping[Site, str], seed: int | None, options: CaptureOptions) -> Generation:
        model, prompts = self.model, self.prompts
        if seed is None:  # drawn from torch, so that torch.manual_seed governs it
            seed = int(torch.randint(2**31, ())) if self.sampler.temperature else 0
        draws = uniform_draws(prompts, self.steps, seed)
        lengths = [len(prompt) for prompt in prompts]
        wanted = torch.tensor(lengths)[:, None] + torch.arange(self.steps)
        targets = WantedPositions(wanted.clone())
        recorders = [Recorder(site, targets, max(lengths) + self.steps, options) for site in sites]
        # Padding goes on the left, which only a model that takes `position_ids` can be told to ignore.
        pad = all(edit.allows_padding for edit in model.edits) and bool(model.accepted(position_ids=None))
        pad = pad and self.may_pad and not model.architecture.rescales_positions(max(lengths) + self.steps)
        batches = self._batches(lengths, sites, options, pad)
        hooks = [*recorders, *(one for monitor in self.monitors for one in monitor.hooks)]
        new_ids: list[list[int]] = [[] for _ in prompts]
        halted = torch.zeros(len(prompts), dtype=torch.bool)
        with (
            model.hook_set.attached(model.architecture, hooks),
            model.running(),
            progress_bar(len(prompts) * self.steps, "generate", "token") as bar,
        ):

            def decode(rows: list[int]) -> list[list[int]]:
                targets.positions[rows] = wanted[rows]  # an attempt that ran out of memory has crossed some off
                return self._decode(rows, draws, targets, hooks, halted, bar)

            # A monitor cannot take back what it has been shown.
            for rows, decoded in (
                ((rows, decode(rows)) for rows in batches) if self.monitors else in_halves(decode, batches)
            ):
                for row, ids in zip(rows, decoded, strict=True):
                    new_ids[row] = ids

        stopped = [bool(ids) and ids[-1] in self.stop_ids for ids in new_ids]
        text = [
            model.vocabulary.decode(ids[:-1] if ended else ids, after=prompt.ids)
            for prompt, ids, ended in zip(prompts, new_ids, stopped, strict=True)
        ]
        activations = self._activations(recorders, sites, new_ids, options.to)
        prompt_ids = [prompt.ids for prompt in prompts]
        sampled_with = seed if self.sampler.temperature else None
        return Generation(text, new_ids, activations, stopped, prompt_ids, sampled_with, halted.tolist())

    def _batches(
        self, lengths: list[int], sites: Collection[Site], options: CaptureOptions, pad: bool
    ) -> list[list[int]]:
        """Refuses work that memory cannot hold. A row may stop early, so only its prompt's cache is certain."""
        model, footprint, longest = self.model, self.model.footprint, max(lengths)
        require_capture(footprint, sites, len(lengths), self.steps, longest + self.steps, options.to)
        if self.use_cache and len({weight.device for weight in model.module.parameters()}) == 1:
            certain = longest + (0 if self.stop_ids or self.monitors else self.steps)
            require_memory(
                footprint.cache(certain), model.device, f"The KV cache of {certain:,} tokens", "Use fewer tokens."
            )

        def row_bytes(length: int) -> int:
            return footprint.cache(length + self.steps) + footprint.layer(length) + 2 * model.vocabulary.logit_bytes

        return plan_batches(lengths, model.device, options.batch_size, pad, self.steps, row_bytes)

    def _decode(
        self,
        rows: list[int],
        draws: Float[Tensor, "prompt step"],
        targets: WantedPositions,
        hooks: list[Hook],
        halted: Tensor,
        bar: Any,
    ) -> list[list[int]]:
        ids = padded([self.prompts[row].ids for row in rows], left=True)
        lengths = torch.tensor([len(self.prompts[row]) - self.prompts[row].forced for row in rows])
        most = self.steps + max(prompt.forced for prompt in self.prompts)
        new_ids: dict[int, list[int]] = {row: [] for row in rows}
        stop_ids = torch.tensor(self.stop_ids, dtype=torch.long)
        ended = torch.zeros(len(rows), dtype=torch.bool)
        limits = torch.tensor(self.limits)
        cache, batch = self._shared_prefixes(rows), BatchKey()
        for step in range(self.steps + 1):
            last = step == self.steps or bool(ended.all())
            if last and not hooks:
                break
            cache = None if self._is_outdated(cache, ids) else cache
            columns = ids.shape[1] if cache is None else 1
            feed = Feed.from_mask(ids != PADDING, columns, lengths, rows, self.prompts, most, batch)
            inputs = self._inputs(ids, feed, cache)
            for monitor in self.monitors:
                monitor.begin(ids[:, -columns:])
            output = self.model.hook_set.run(feed, (), inputs, until=hooks if last else ())
            targets.positions[rows, :step] = PADDING  # a token that is fed again keeps its first activations
            for stopping in (monitor.stopping for monitor in self.monitors if monitor.stopping is not None):
                halted[rows] |= stopping & ~ended
                ended |= stopping
            if last or (self.monitors and ended.all()):
                break
            cache = growing_in_place(find_cache(output)) if self.use_cache else None
            chosen = self.sampler.choose(output.logits[:, -1], draws[rows, step]).masked_fill(ended, PADDING)
            ids = torch.cat([ids, chosen[:, None]], dim=1)
            ended |= torch.isin(chosen, stop_ids) | (limits[rows] <= step + 1)
            for row, token in zip(rows, chosen.tolist(), strict=True):
                if token != PADDING:
                    new_ids[row].append(token)
            bar.update(len(new_ids))
            idle = chosen == PADDING if hooks else ended  # a hook is shown the stop token too
            if idle.sum() >= _WORTH_DROPPING * len(rows) and not ended.all() and self._may_drop_rows(cache):
                kept = (~idle).nonzero()[:, 0]
                if cache is not None:
                    cache.batch_select_indices(kept)
                rows = [rows[index] for index in kept]
                ids, lengths, ended = ids[kept], lengths[kept], ended[kept]
                ids = ids if self.model.hook_set.in_use else without_padding(cache, ids)
        bar.update(len(new_ids) * (self.steps - step))
        return list(new_ids.values())

    def _shared_prefixes(self, rows: list[int]) -> Any:
        """The cache of all but each prompt's last token, if prompts share enough. No hook may miss a token."""
        model, prompts = self.model, [self.prompts[row].ids for row in rows]
        architecture, width = model.architecture, max(map(len, prompts))
        plain = self.use_cache and architecture.known_family is not None and architecture.attends_plainly
        if not plain or model.hook_set.in_use or (parents := longest_versions(prompts)) is None:
            return None
        if user_hooks(architecture.module) or architecture.rescales_positions(width + self.steps):
            return None
        kept = sorted(set(parents))
        ids = padded([prompts[parent] for parent in kept], left=True)[:, :-1]
        feed = Feed.from_mask(ids != PADDING, width - 1)
        cache = find_cache(model.hook_set.run(feed, (), self._inputs(ids, feed, None)))
        dropped = [len(prompts[parent]) - len(own) for parent, own in zip(parents, prompts, strict=True)]
        return cache if spread_cache(cache, [*map(kept.index, parents)], dropped, width - 1) else None

    def _is_outdated(self, cache: Any, ids: Tensor) -> bool:
        """Whether transformers would drop the cache here, as it does for Phi-3 where all positions rotate anew."""
        module: Any = self.model.architecture.module
        if cache is None or not self.model.architecture.rescales_positions(ids.shape[1]):
            return False
        inputs = module.prepare_inputs_for_generation(ids, past_key_values=cache, next_sequence_length=1)
        return inputs.get("past_key_values") is not cache

    def _may_drop_rows(self, cache: Any) -> bool:
        """Not if anything relies on a row keeping its place, nor from a cache that may hold more than keys."""
        follows_rows = self.monitors or any(edit.keeps_state or not edit.allows_padding for edit in self.model.edits)
        plain_cache = self.model.architecture.attends_plainly and hasattr(cache, "batch_select_indices")
        return not follows_rows and (cache is None or plain_cache)

    def _inputs(self, ids: Tensor, feed: Feed, cache: Any) -> dict[str, Any]:
        device = self.model.device
        # A model with nothing but a recurrent state takes a mask of the tokens that it is fed, not of all so far.
        masked = ids if self.model.accepted(past_key_values=None) else ids[:, -feed.positions.shape[1] :]
        # Some models count their positions from another number than 0, so these are given only with padding.
        positions = {"position_ids": upload(feed.positions.clamp(min=0), device)} if self.may_pad else {}
        return {
            "input_ids": upload(ids[:, -feed.positions.shape[1] :].clamp(min=0), device),
            "attention_mask": upload((masked != PADDING).long(), device),
            **self.model.accepted(
                **positions,
                **dict.fromkeys(("past_key_values", "cache_params", "state"), cache),
                use_cache=self.use_cache,
                logits_to_keep=1,
            ),
        }

    def _activations(
        self, recorders: list[Recorder], sites: Mapping[Site, str], new_ids: list[list[int]], device: torch.device
    ) -> Activations:
        mask = padded(new_ids) != PADDING
        keys = max(len(prompt) + len(ids) for prompt, ids in zip(self.prompts, new_ids, strict=True))
        tensors = {}
        for recorder in recorders:
            tensor, width = recorder.result(), mask.shape[1]
            tensors[recorder.site] = tensor[..., :width, :keys] if recorder.site.kind in MAPS else tensor[:, :width]
        model = self.model
        return Activations(
            tensors,
            sites,
            mask=mask.to(device),
            token_ids=new_ids,
            edits=model.edits,
            vocabulary=model.vocabulary,
            layers=model.n_layers,
            moved=moved_on(model.architecture),
        )


def token_limits(model: Runner, prompts: Sequence[Tokenized], given: int | Sequence[int]) -> list[int]:
    """`max_new_tokens` for each prompt. Refuses a model or a prompt that cannot be continued so far."""
    module: Any = model.architecture.module
    if not model.architecture.causal or not module.can_generate():
        raise InterpError(f"{type(module).__name__} is not a causal language model, so it cannot generate.")
    limits: list[Any] = list(given) if isinstance(given, list | tuple) else [given] * len(prompts)
    if len(limits) != len(prompts) or not all(isinstance(limit, Integral) and int(limit) >= 1 for limit in limits):
        raise InterpError(f"`max_new_tokens` is a positive whole number, or one for each prompt, not {given!r:.60}.")
    for prompt, limit in zip(prompts, limits, strict=True):
        model.vocabulary.check_length(prompt, limit)
    return [*map(int, limits)]
