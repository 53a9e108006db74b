"""`Model.capture` for models that read images, sounds or tensors. Positions are an activation's second axis."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from interp.engine.activations import Activations
from interp.engine.feed import PADDING, Feed, padded
from interp.engine.media import Inputs
from interp.engine.naming import moved_on
from interp.engine.pooling import masked_mean
from interp.engine.recording import Wish, as_shown, on_path
from interp.engine.running import evaluating
from interp.engine.sites import MAPS, Site
from interp.engine.wiring import Listener
from interp.errors import InterpError
from interp.progress import progress_bar

if TYPE_CHECKING:
    from interp.engine.model import Model


class TensorRecorder(Listener):
    def __init__(self, site: Site, wish: Wish, maps: bool = False) -> None:
        super().__init__(site)
        self._wish, self._maps, self.writes = wish, maps, wish.grad
        self.seen: list[Tensor] = []
        self.positions: list[Tensor] = []
        """For each pass, `[row, slot]`: the positions that were kept. Empty if the site has none."""

    def columns(self, feed: Feed) -> Tensor | None:
        return None if self.writes else self._wanted(feed).clamp(min=0)

    def visit(self, value: Tensor, feed: Feed | None) -> Tensor:
        wish = self._wish
        if feed is None:
            self._keep(self._whole(value))
            return self.seen[-1].to(value.device, copy=True) if self.writes else value
        wanted = self._wanted(feed)
        real, rows = wanted != PADDING, torch.arange(len(value))[:, None]
        # Attention may have been narrowed to the wanted columns already.
        narrowed = value.shape[1] != feed.key_positions.shape[1]
        taken = (value if self.writes else value.detach()) if narrowed else value[rows, wanted.clamp(min=0)]
        if wish.mean:
            taken = masked_mean(taken, real)[:, None]
        elif not real.all():
            taken = taken.masked_fill(~real.view(*real.shape, *[1] * (value.ndim - 2)).to(value.device), 0)
        self.positions.append(wanted)
        self._keep(as_shown(taken, self.site, wish.single))
        if not self.writes:
            return value
        by_slot = self.seen[-1][:, None] if wish.single else as_shown(self.seen[-1], self.site)
        return value.index_put((rows.expand_as(wanted)[real], wanted[real]), by_slot[real].to(value.device))

    def result(self) -> Tensor:
        if len(self.seen) == 1:
            return self.seen[0]
        rows = [row for part in self.seen for row in part]
        if len({row.shape for row in rows}) == 1:
            return torch.stack(rows)
        axis = int(self.site.kind in MAPS and self.site.has_head_axis)
        by_position = [row.movedim(axis, 0) for row in rows]
        if not self.positions or self._wish.single or len({row.shape[1:] for row in by_position}) > 1:
            raise InterpError(f"'{self.site}' changes shape with the input. Capture one at a time, or give `pool`.")
        return pad_sequence(by_position, batch_first=True).movedim(1, axis + 1)

    def _wanted(self, feed: Feed) -> Tensor:
        at = self._wish.at
        return padded([range(length) for length in feed.prompt_lengths.tolist()] if at is None else feed.locate(at))

    def _whole(self, value: Tensor) -> Tensor:
        is_map = self._maps and value.ndim == 4
        if self._wish.at is not None or (self._wish.mean and value.ndim > 2 and not is_map):
            raise InterpError(f"'{self.site}' has shape {list(value.shape)}, with no position axis for `at` or `pool`.")
        if self._wish.mean and is_map:
            return value.mean((2, 3), dtype=torch.promote_types(value.dtype, torch.float32)).to(value.dtype)
        return value

    def _keep(self, value: Tensor) -> None:
        to = self._wish.to
        self.seen.append(on_path(value.to(to)) if self.writes else value.detach().to(to, copy=True))


def capture_tensors(model: "Model", given: Any, sites: Mapping[Site, str], wish: Wish) -> Activations:
    if wish.batch_size is not None and (not isinstance(wish.batch_size, Integral) or wish.batch_size < 1):
        raise InterpError(f"`batch_size` is a positive whole number, not {wish.batch_size!r}.")
    inputs, anatomy = Inputs(model, given), model.anatomy
    recorders = [TensorRecorder(site, wish, anatomy.convolves) for site in sites]
    with (
        evaluating(anatomy.module, wish.grad),
        model.wiring.attached(anatomy, recorders),
        progress_bar(len(inputs), "capture", " inputs") as bar,
    ):
        for batch in inputs.batches(len(inputs) if wish.grad else wish.batch_size):
            if wish.grad and batch.rows is not None and len(batch.rows) < len(inputs):
                raise InterpError("With grad=True all the inputs go through in one batch, so they must have one shape.")
            model.wiring.run(batch.layout, batch.args, batch.kwargs, until=recorders)
            bar.update(len(batch.rows or [0]))

    mask = seconds = None
    if (positions := _positions(recorders)) is not None:
        positions = positions[:, 0] if wish.single else positions
        mask = (positions != PADDING).to(wish.to)
        if inputs.frames is not None and not wish.mean:
            seconds = positions.clamp(min=0).double() * inputs.frames.seconds
    tensors = {recorder.site: recorder.result() for recorder in recorders}
    return Activations(
        tensors,
        sites,
        mask=mask,
        at=wish.shown_at,
        edits=model.edits,
        layers=model.n_layers,
        moved=moved_on(model.anatomy),
        seconds=seconds,
    )


def _positions(recorders: Sequence[TensorRecorder]) -> Tensor | None:
    """`[input, slot]`, if all the sites that have positions agree on them."""
    found = [padded([row for part in one.positions for row in part.tolist()]) for one in recorders if one.positions]
    return found[0] if found and all(torch.equal(found[0], other) for other in found) else None
