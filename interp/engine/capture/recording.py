"""Copies chosen tokens out of passing activations, into one padded tensor for each site."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from interp.engine.capture.pooling import masked_mean
from interp.engine.hooks.hook import Hook
from interp.engine.positions import At, is_single
from interp.engine.runtime.feed import PADDING, Feed
from interp.engine.runtime.footprint import Footprint
from interp.engine.runtime.memory import require_memory
from interp.engine.runtime.transfers import indexes_for, pick, upload
from interp.engine.sites import MAPS, Site
from interp.errors import InterpError, counted

MEAN = "(mean)"
"""The `at` of a capture that is a mean over positions."""


@dataclass(frozen=True)
class CaptureOptions:
    """The options of a capture, besides its sites."""

    to: torch.device
    at: At | None = None
    mean: bool = False
    grad: bool = False
    batch_size: int | None = None

    @property
    def single(self) -> bool:
        """Whether the result has no position axis."""
        return self.mean or is_single(self.at)

    @property
    def shown_at(self) -> At | None:
        return MEAN if self.mean else self.at


@dataclass(frozen=True)
class TokenIndex:
    """Indexes of the wanted tokens: where each is in the pass, and where it goes in the result."""

    batch: Int[Tensor, "token"]
    column: Int[Tensor, "token"]
    row: Int[Tensor, "token"]
    slot: Int[Tensor, "token"]
    everything: bool
    """Whether the pass holds the whole result, token for token, so that a plain copy will do."""


def require_capture(
    footprint: Footprint, sites: Iterable[Site], prompts: int, slots: int, keys: int, to: torch.device
) -> None:
    """Refuses a capture whose tensors would not fit where they are to be kept."""
    require_memory(
        prompts * slots * sum(footprint.site(site, keys) for site in sites),
        to,
        f"A capture of {counted(slots, 'position')} of {counted(prompts, 'prompt')} at these sites",
        "Ask for fewer sites or positions"
        + ", keep it on the host with to='cpu'," * (to.type != "cpu")
        + " or write it to a store with `interp.capture`.",
    )


class WantedPositions:
    """The positions wanted from each prompt of a call, as `[prompt, slot]` filled up with `PADDING`."""

    def __init__(self, positions: Int[Tensor, "prompt slot"]) -> None:
        self.positions = positions
        self._latest: tuple[Tensor, TokenIndex] | None = None

    def token_index(self, feed: Feed) -> TokenIndex:
        if self._latest is None or self._latest[0] is not feed.positions:  # the sites of a pass share these
            wanted = self.positions[feed.rows]
            # Invert the feed: the column of each position. The spare last entry is where padding lands.
            width = max(int(wanted.max()), int(feed.key_positions.max())) + 2
            columns = torch.full((len(wanted), width), PADDING)
            columns.scatter_(1, feed.positions % width, torch.arange(feed.positions.shape[1]).expand_as(feed.positions))
            columns = columns.gather(1, wanted % width)
            batch, slot = ((wanted != PADDING) & (columns != PADDING)).nonzero(as_tuple=True)
            everything = torch.equal(self.positions, feed.positions) and len(batch) == wanted.numel()
            self._latest = feed.positions, TokenIndex(batch, columns[batch, slot], feed.rows[batch], slot, everything)
        return self._latest[1]

    def columns(self, feed: Feed) -> Int[Tensor, "batch chosen"] | None:
        """The columns that hold wanted tokens (shorter rows take spare ones); None if that is all of them."""
        token_index = self.token_index(feed)
        if token_index.everything:
            return None
        wanted = torch.zeros_like(feed.positions)
        wanted[token_index.batch, token_index.column] = 1
        count = int(wanted.sum(1).max())
        return None if count == wanted.shape[1] else wanted.argsort(dim=1, descending=True, stable=True)[:, :count]


def take_tokens(value: Tensor, site: Site, feed: Feed, batch: Tensor, column: Tensor) -> Tensor:
    """A copy `[token, ...]` of these tokens. A key axis comes back counting real tokens."""
    taken = pick(value, batch, column)
    if site.kind not in MAPS or not len(taken):
        return taken
    width = int(feed.key_positions.max()) + 1
    keys = upload(feed.key_positions[batch] % (width + 1), taken.device)  # padding lands in a spare column
    keys = keys.view(len(keys), *[1] * (taken.ndim - 2), -1).expand_as(taken)
    blank = taken.new_full((*taken.shape[:-1], width + 1), _unseen(site, taken))
    return blank.scatter(-1, keys, taken)[..., :width]


class Buffer:
    """One site's captured tensor while the passes fill it in."""

    def __init__(self, site: Site, prompts: int, slots: int, keys: int) -> None:
        self._site, self._shape, self._keys = site, (prompts, slots), keys
        self.values: Tensor | None = None
        """`[prompt, slot, ...]`, allocated when the first tokens show its shape."""

    def write(self, rows: Tensor, slots: Tensor, taken: Tensor) -> None:
        if self._site.kind in MAPS:
            missing = self._keys - taken.shape[-1]
            taken = torch.nn.functional.pad(taken, (0, missing), value=_unseen(self._site, taken))
        if self.values is None:
            self.values = taken.new_zeros(*self._shape, *taken.shape[1:])
        if taken.shape[1:] != self.values.shape[2:]:
            raise InterpError(f"'{self._site}' changes shape with the prompt's length: capture one at a time.")
        self.values[indexes_for(self.values, rows, slots)] = taken


def in_public_order(values: Tensor, site: Site, single: bool = False) -> Tensor:
    """`[prompt, slot, ...]` in the documented axis order, which is TransformerLens's."""
    if single:
        return values[:, 0]
    return values.transpose(1, 2) if site.kind in MAPS and site.has_head_axis else values


class Recorder(Hook):
    """Records one site over the passes of one of our own calls."""

    def __init__(self, site: Site, targets: WantedPositions, keys: int, options: CaptureOptions) -> None:
        super().__init__(site)
        self._targets, self._options, self._single, self.writes = targets, options, options.single, options.grad
        self._buffer = Buffer(site, len(targets.positions), 1 if options.mean else targets.positions.shape[1], keys)
        self._shown: Tensor | None = None
        self.untokened: list[Tensor] = []
        """The site's tensor in each pass, if it turns out to have no position axis."""

    def columns(self, feed: Feed) -> Int[Tensor, "batch chosen"] | None:
        return self._targets.columns(feed)

    def visit(self, value: Tensor, feed: Feed | None) -> Tensor:
        to = self._options.to
        if feed is None:
            self.untokened.append(with_grad(value.to(to)) if self.writes else value.detach().to(to, copy=True))
            return self.untokened[-1].to(value.device, copy=True) if self.writes else value
        token_index = self._targets.token_index(feed)
        source = value if self.writes else value.detach()
        if self._options.mean:
            chosen = torch.zeros_like(feed.real).index_put((token_index.batch, token_index.column), torch.tensor(True))
            self._buffer.write(feed.rows, torch.zeros_like(feed.rows), masked_mean(source, chosen).to(to))
        elif token_index.everything and feed.key_positions.shape == feed.positions.shape:
            self._buffer.values = source.to(to, copy=True, memory_format=torch.contiguous_format)
        elif len(token_index.row) or self._buffer.values is None:
            self._buffer.write(
                token_index.row,
                token_index.slot,
                take_tokens(source, self.site, feed, token_index.batch, token_index.column).to(to),
            )
        if not self.writes:
            return value
        # The pass goes on from the very tensor that the user gets, so its gradient is the whole gradient.
        shown = self._shown = with_grad(self.result())
        by_slot = shown[:, None] if self._single else in_public_order(shown, self.site)
        if token_index.everything and by_slot.shape == value.shape:
            return by_slot.to(value.device, copy=True)
        passed_on = pick(by_slot, token_index.row, token_index.slot).to(value.device)
        return value.index_put(indexes_for(value, token_index.batch, token_index.column), passed_on)

    def result(self) -> Tensor:
        if self._shown is not None:
            return self._shown
        if self._buffer.values is None:
            raise InterpError(f"'{self.site}' has no position axis, so it has no value for each token.")
        return in_public_order(self._buffer.values, self.site, self._single)


def with_grad(value: Tensor) -> Tensor:
    """A copy that will get a `.grad`, whether or not anything before it requires one."""
    if not value.requires_grad:
        return value.clone().requires_grad_()
    value = value.clone()
    value.retain_grad()
    return value


def _unseen(site: Site, like: Tensor) -> float:
    """The value for a masked key, chosen so that the softmax of captured scores is the pattern."""
    return torch.finfo(like.dtype).min if site.kind == "scores" else 0.0
