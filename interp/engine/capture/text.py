"""Captures activations of a text model: runs prompts in batches, as far as the last site asked for."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from interp.engine.architecture.site_names import SiteNames, moved_on, resolve_sites
from interp.engine.capture.recording import CaptureOptions, Recorder, WantedPositions, require_capture
from interp.engine.hooks.prompt_ends import with_replies_marked
from interp.engine.positions import At, checked_at, is_single, locate
from interp.engine.prompts.tokenization import Tokenized
from interp.engine.runner import Runner
from interp.engine.runtime.activations import Activations
from interp.engine.runtime.feed import PADDING, Feed, padded
from interp.engine.runtime.memory import in_halves
from interp.engine.runtime.passes import plan_batches
from interp.engine.runtime.transfers import upload
from interp.engine.sites import MAPS, Site
from interp.errors import InterpError
from interp.progress import progress_bar


def capture_at(model: Runner, inputs: Any, sites: SiteNames, at: At | None) -> Activations:
    """`Model.capture` of text, with no other option."""
    return capture_tokens(
        model,
        model.tokenize(inputs),
        resolve_sites(model.architecture, sites),
        CaptureOptions(model.device, checked_at(at)),
    )


def capture_tokens(
    model: Runner,
    prompts: Sequence[Tokenized],
    sites: Mapping[Site, str],
    options: CaptureOptions,
) -> Activations:
    at, grad = options.at, options.grad
    architecture, hook_set = model.architecture, model.hook_set
    prompts = with_replies_marked(list(prompts), hook_set.stated_prompts)
    lengths = [len(prompt) for prompt in prompts]
    targets = WantedPositions(padded([_positions(prompt, at, grad) for prompt in prompts]))
    recorders = [Recorder(site, targets, max(lengths), options) for site in sites]
    planned = _batches(model, lengths, sites, targets.positions.shape[1], options)
    forced = torch.tensor([prompt.forced for prompt in prompts])
    narrow_logits = Site("logits") in sites and not _unembedding_is_hooked(sites, model)

    def run(rows: list[int]) -> int:
        for recorder in recorders:
            del recorder.untokened[len(batches) :]  # what a pass that ran out of memory left
        ids = padded([prompts[row].ids for row in rows])
        real = ids != PADDING
        feed = Feed.from_mask(real, ids.shape[1], real.sum(1) - forced[rows], rows, prompts, int(forced.max()))
        # Padding goes on the right, where it shifts no position. Its id does not matter.
        inputs = {"input_ids": ids.clamp(min=0), "attention_mask": real.long()}
        inputs = {name: upload(tensor, architecture.device) for name, tensor in inputs.items()}
        columns = targets.columns(feed) if narrow_logits else None
        with nullcontext() if columns is None else hook_set.unembedding_only(architecture, columns):
            hook_set.run(feed, (), inputs | model.accepted(use_cache=False), until=recorders)
        return int(real.sum())

    batches: list[list[int]] = []
    with (
        hook_set.attached(architecture, recorders),
        model.running(grad),
        progress_bar(sum(lengths) if len(planned) > 1 else 1, "capture", "token") as bar,
    ):
        for rows, tokens in [(planned[0], run(planned[0]))] if grad else in_halves(run, planned):
            batches.append(rows)
            bar.update(tokens)

    mask = upload(targets.positions != PADDING, options.to)
    return Activations(
        {recorder.site: _result(recorder, at, batches, lengths) for recorder in recorders},
        sites,
        mask=mask[:, 0] if options.single else mask,
        at=options.shown_at,
        token_ids=[prompt.ids for prompt in prompts],
        edits=model.edits,
        vocabulary=model.vocabulary,
        layers=model.n_layers,
        moved=moved_on(architecture),
    )


def _unembedding_is_hooked(sites: Mapping[Site, str], model: Runner) -> bool:
    """Narrowing the unembedding would mislead a hook on its module path, or a function of the logits."""
    if Site("logits") in model.hook_set.edited_sites and not all(edit.allows_padding for edit in model.edits):
        return True
    named = (model.architecture.submodule(site.path) for site in (*sites, *model.hook_set.edited_sites) if site.path)
    return any(
        part is model.architecture.unembed for module in named if module is not None for part in module.modules()
    )


def _positions(prompt: Tokenized, at: At | None, grad: bool) -> Sequence[int]:
    if at is None:
        return range(len(prompt))
    positions = locate(at, len(prompt), prompt.spans, f"the prompt {prompt}")
    if is_single(at) and len(positions) > 1:
        raise InterpError(
            f"The span {at!r} is {len(positions)} tokens in the prompt {prompt}. Ask for at=[{at!r}] to get "
            f"them all, or at='{at}[-1]' for the last."
        )
    if grad and len(set(positions)) < len(positions):
        raise InterpError(f"at={at!r} names one token of {prompt} twice, which would split its gradient.")
    return positions


def _batches(
    model: Runner, lengths: list[int], sites: Collection[Site], slots: int, options: CaptureOptions
) -> list[list[int]]:
    """`slots` positions are wanted of each prompt. Refuses a capture that memory cannot hold."""
    footprint, batch_size = model.footprint, options.batch_size
    require_capture(footprint, sites, len(lengths), 1 if options.mean else slots, max(lengths), options.to)
    patterns = any(site.kind in MAPS for site in model.hook_set.edited_sites) or (
        slots > 1 and any(site.kind in MAPS for site in sites)
    )
    logits = footprint.site(Site("logits"), 0) * (Site("logits") in sites)

    def row_bytes(length: int) -> int:
        return footprint.layer(length, patterns) + 2 * logits * min(slots, length)

    pad = all(edit.allows_padding for edit in model.edits) and not model.architecture.rescales_positions(max(lengths))
    if not options.grad:
        return plan_batches(lengths, model.device, batch_size, pad, row_bytes=row_bytes)
    if (batch_size or len(lengths)) < len(lengths) or not (pad or len(set(lengths)) == 1):
        raise InterpError(
            "With grad=True all the prompts go through in one batch, which rules out a smaller `batch_size`, "
            "and Apply on prompts of different lengths. Call `capture` once for each group."
        )
    return [list(range(len(lengths)))]


def _result(recorder: Recorder, at: At | None, batches: list[list[int]], lengths: list[int]) -> Tensor:
    if not (parts := recorder.untokened):
        return recorder.result()
    by_prompt = [len(part) for part in parts] == [len(rows) for rows in batches]
    may_hold_padding = parts[0].ndim > 2 and len(set(lengths)) > 1
    if at is not None or not by_prompt or may_hold_padding:
        raise InterpError(
            f"'{recorder.site}' gave a tensor of shape {list(parts[0].shape)}, not [prompt, position, ...]. "
            "It can be captured only without `at`, and one prompt at a time."
        )
    order = torch.tensor([row for rows in batches for row in rows]).argsort()
    return parts[0] if len(parts) == 1 else torch.cat(parts)[order]
