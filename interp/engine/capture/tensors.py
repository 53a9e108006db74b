"""Captures activations of a model of images, sounds or tensors. Positions are an activation's second axis."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from interp.engine.architecture.site_names import moved_on
from interp.engine.capture.media import Inputs
from interp.engine.capture.pooling import masked_mean
from interp.engine.capture.recording import CaptureOptions, in_public_order, with_grad
from interp.engine.hooks.hook import Hook
from interp.engine.runner import Runner
from interp.engine.runtime.activations import Activations
from interp.engine.runtime.feed import PADDING, Feed, padded
from interp.engine.sites import MAPS, Site
from interp.errors import InterpError
from interp.progress import progress_bar


class TensorRecorder(Hook):
    """Records one site of a model that does not read text."""

    def __init__(self, site: Site, options: CaptureOptions, maps: bool = False) -> None:
        super().__init__(site)
        self._options, self._maps, self.writes = options, maps, options.grad
        self.seen: list[Tensor] = []
        self.positions: list[Tensor] = []
        """For each pass, `[row, slot]`: the positions that were kept. Empty if the site has none."""

    def columns(self, feed: Feed) -> Tensor | None:
        return None if self.writes else self._wanted(feed).clamp(min=0)

    def visit(self, value: Tensor, feed: Feed | None) -> Tensor:
        options = self._options
        if feed is None:
            self._keep(self._whole(value))
            return self.seen[-1].to(value.device, copy=True) if self.writes else value
        wanted = self._wanted(feed)
        real, rows = wanted != PADDING, torch.arange(len(value))[:, None]
        # Attention may have been narrowed to the wanted columns already.
        narrowed = value.shape[1] != feed.key_positions.shape[1]
        taken = (value if self.writes else value.detach()) if narrowed else value[rows, wanted.clamp(min=0)]
        if options.mean:
            taken = masked_mean(taken, real)[:, None]
        elif not real.all():
            taken = taken.masked_fill(~real.view(*real.shape, *[1] * (value.ndim - 2)).to(value.device), 0)
        self.positions.append(wanted)
        self._keep(in_public_order(taken, self.site, options.single))
        if not self.writes:
            return value
        by_slot = self.seen[-1][:, None] if options.single else in_public_order(self.seen[-1], self.site)
        return value.index_put((rows.expand_as(wanted)[real], wanted[real]), by_slot[real].to(value.device))

    def result(self) -> Tensor:
        if len(self.seen) == 1:
            return self.seen[0]
        rows = [row for part in self.seen for row in part]
        if len({row.shape for row in rows}) == 1:
            return torch.stack(rows)
        axis = int(self.site.kind in MAPS and self.site.has_head_axis)
        by_position = [row.movedim(axis, 0) for row in rows]
        if not self.positions or self._options.single or len({row.shape[1:] for row in by_position}) > 1:
            raise InterpError(f"'{self.site}' changes shape with the input. Capture one at a time, or give `pool`.")
        return pad_sequence(by_position, batch_first=True).movedim(1, axis + 1)

    def _wanted(self, feed: Feed) -> Tensor:
        at = self._options.at
        return padded([range(length) for length in feed.prompt_lengths.tolist()] if at is None else feed.locate(at))

    def _whole(self, value: Tensor) -> Tensor:
        is_map = self._maps and value.ndim == 4
        if self._options.at is not None or (self._options.mean and value.ndim > 2 and not is_map):
            raise InterpError(f"'{self.site}' has shape {list(value.shape)}, with no position axis for `at` or `pool`.")
        if self._options.mean and is_map:
            return value.mean((2, 3), dtype=torch.promote_types(value.dtype, torch.float32)).to(value.dtype)
        return value

    def _keep(self, value: Tensor) -> None:
        to = self._options.to
        self.seen.append(with_grad(value.to(to)) if self.writes else value.detach().to(to, copy=True))


def capture_tensors(model: Runner, given: Any, sites: Mapping[Site, str], options: CaptureOptions) -> Activations:
    if options.batch_size is not None and (not isinstance(options.batch_size, Integral) or options.batch_size < 1):
        raise InterpError(f"`batch_size` is a positive whole number, not {options.batch_size!r}.")
    inputs, architecture = Inputs(model, given), model.architecture
    recorders = [TensorRecorder(site, options, architecture.convolves) for site in sites]
    with (
        model.hook_set.attached(architecture, recorders),
        model.running(options.grad),
        progress_bar(len(inputs), "capture", " inputs") as bar,
    ):
        for batch in inputs.batches(len(inputs) if options.grad else options.batch_size):
            if options.grad and batch.rows is not None and len(batch.rows) < len(inputs):
                raise InterpError("With grad=True all the inputs go through in one batch, so they must have one shape.")
            model.hook_set.run(batch.layout, batch.args, batch.kwargs, until=recorders)
            bar.update(len(batch.rows or [0]))

    mask = seconds = None
    if (positions := _positions(recorders)) is not None:
        positions = positions[:, 0] if options.single else positions
        mask = (positions != PADDING).to(options.to)
        if inputs.frames is not None and not options.mean:
            seconds = positions.clamp(min=0).double() * inputs.frames.seconds
    tensors = {recorder.site: recorder.result() for recorder in recorders}
    return Activations(
        tensors,
        sites,
        mask=mask,
        at=options.shown_at,
        edits=model.edits,
        layers=model.n_layers,
        moved=moved_on(model.architecture),
        seconds=seconds,
    )


def _positions(recorders: Sequence[TensorRecorder]) -> Tensor | None:
    """`[input, slot]`, if all the sites that have positions agree on them."""
    found = [padded([row for part in one.positions for row in part.tolist()]) for one in recorders if one.positions]
    return found[0] if found and all(torch.equal(found[0], other) for other in found) else None
