"""`Model.watch`: record the user's own calls."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.engine.architecture.site_names import moved_on
from interp.engine.capture.recording import Buffer, CaptureOptions, in_public_order, take_tokens
from interp.engine.capture.tensors import TensorRecorder
from interp.engine.hooks.calls import Call, Pass
from interp.engine.hooks.hook import Hook
from interp.engine.runner import Runner
from interp.engine.runtime.activations import Activations
from interp.engine.runtime.feed import PADDING, Feed
from interp.engine.sites import MAPS, Site
from interp.errors import InterpError


@dataclass
class _Rows:
    """The sequences of one call. A later pass overwrites an earlier one at the same position."""

    first_row: int
    lengths: Int[Tensor, "batch"]
    ids: list[dict[int, int]]
    known: Int[Tensor, "batch"]
    """How many tokens of each row the latest pass is feeding for a second time, for want of a cache."""
    edits: list[Any] = field(default_factory=list)


class _WatchHook(Hook):
    keeps_state = True

    def __init__(self, site: Site, watch: "Watch", device: torch.device) -> None:
        super().__init__(site)
        self._watch, self._device = watch, device
        self.chunks: list[tuple[Tensor, Tensor, Tensor]] = []
        """Rows, positions and values."""

    def start(self, current: Pass) -> None:
        self.require_positions(current)
        self._watch.follow(current)

    def columns(self, feed: Feed) -> Tensor | None:
        return torch.zeros_like(feed.positions[:, :0]) if self._watch.paused else None

    def visit(self, value: Tensor, feed: Feed | None) -> Tensor:
        if self._watch.paused or (rows := self._watch.latest) is None:
            return value
        if feed is None:
            if self._watch.in_pass:
                raise InterpError(f"'{self.site}' gave shape {list(value.shape)}, not [batch, position, ...].")
            return value  # a submodule called on its own
        batch, column = (feed.positions >= rows.known[:, None]).nonzero(as_tuple=True)
        taken = take_tokens(value.detach(), self.site, feed, batch, column).to(self._device)
        self.chunks.append((batch + rows.first_row, feed.positions[batch, column], taken))
        self._watch.invalidate()
        return value


class Watch(Mapping[str, Tensor]):
    """`seen["resid_post.8"]` is `[row, position, ...]` like a capture: every token fed so far.

    The passes of one `generate` call, or over one cache, make one row for each sequence; further calls
    add rows. Logits that the model did not compute are NaN.
    """

    def __init__(self, model: Runner, sites: Mapping[Site, str]) -> None:
        self._model, self._sites = model, sites
        self._calls: dict[Call, _Rows] = {}
        self._pass: Pass | None = None
        self._built: Activations | None = None
        self.latest: _Rows | None = None
        self.hooks: list[Any] = [
            _WatchHook(site, self, model.device)
            if model.architecture.follows_calls
            else TensorRecorder(site, CaptureOptions(model.device))
            for site in sites
        ]

    @property
    def activations(self) -> Activations:
        if not self._model.architecture.follows_calls:
            return self._gather_tensors()
        if self._built is None:
            self._built = self._gather_tokens()
        return self._built

    @property
    def mask(self) -> Tensor | None:
        return self.activations.mask

    @property
    def token_ids(self) -> list[list[int]]:
        """The ids fed to each row, `-1` where they were not seen: in an earlier cache, or as embeddings."""
        return self.activations.token_ids

    @property
    def generated(self) -> Bool[Tensor, "row position"]:
        """Which of the recorded tokens were generated. `generate` never feeds its last one."""
        if (mask := self.mask) is None:
            raise InterpError("This model does not generate tokens.")
        prompt_lengths = torch.cat([call.prompt_lengths for call in self._calls])
        return mask & (torch.arange(mask.shape[1]) >= prompt_lengths[:, None]).to(mask.device)

    def __getitem__(self, name: str) -> Tensor:
        return self.activations[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sites.values())

    def __len__(self) -> int:
        return len(self._sites)

    def __repr__(self) -> str:
        return f"Watch({', '.join(self)})"

    @property
    def paused(self) -> bool:
        return self._model.hook_set.ours

    @property
    def in_pass(self) -> bool:
        return self._model.hook_set.in_pass

    def invalidate(self) -> None:
        self._built = None

    def follow(self, current: Pass) -> None:
        if current is self._pass:
            return
        self._pass, feed = current, current.feed
        if current.call not in self._calls:
            nothing = torch.zeros_like(feed.prompt_lengths)
            first_row = sum(len(rows.ids) for rows in self._calls.values())
            self._calls[current.call] = _Rows(first_row, nothing, [{} for _ in nothing], nothing, self._model.edits)
        rows = self.latest = self._calls[current.call]
        rows.known = torch.zeros_like(rows.lengths) if current.cached else rows.lengths
        rows.lengths = feed.key_positions.amax(1) + 1
        ids = torch.full_like(feed.positions, PADDING) if feed.token_ids is None else feed.token_ids
        for row, positions, tokens in zip(rows.ids, feed.positions.tolist(), ids.tolist(), strict=True):
            row.update(zip(positions, tokens, strict=True))

    def _gather_tokens(self) -> Activations:
        self._require(all(hook.chunks for hook in self.hooks))
        token_ids, fed = [], []
        for call, rows in self._calls.items():
            for ids, length, start in zip(rows.ids, rows.lengths.tolist(), call.prompt_lengths.tolist(), strict=True):
                end = next((i + 1 for i in range(start, length) if ids.get(i) in call.stop_ids), length)
                token_ids.append([ids.get(i, PADDING) for i in range(end)])
                fed.append(torch.tensor([i in ids for i in range(end)], dtype=torch.bool))
        mask = torch.nn.utils.rnn.pad_sequence(fed, batch_first=True)
        tensors = {hook.site: _assemble(hook, mask) for hook in self.hooks}
        edits = {id(edit): edit for rows in self._calls.values() for edit in rows.edits}
        return Activations(
            tensors,
            self._sites,
            mask=mask.to(self._model.device),
            token_ids=token_ids,
            edits=list(edits.values()),
            vocabulary=self._model.vocabulary,
            layers=self._model.n_layers,
            moved=moved_on(self._model.architecture),
        )

    def _gather_tensors(self) -> Activations:
        self._require(all(recorder.seen for recorder in self.hooks))
        for recorder in self.hooks:
            if len({tensor.shape[1:] for tensor in recorder.seen}) > 1:
                raise InterpError(f"'{recorder.site}' changed shape between calls; watch each call by itself.")
        return Activations({r.site: torch.cat(r.seen) for r in self.hooks}, self._sites)

    def _require(self, recorded: bool) -> None:
        if not recorded:
            raise InterpError(
                "Nothing was recorded. A watch sees your own calls to `model.module`, inside its `with` block; "
                "for interp's calls use `model.capture` or `model.generate(..., capture=...)`."
            )


def _assemble(hook: _WatchHook, mask: Bool[Tensor, "row position"]) -> Tensor:
    count, width = mask.shape
    buffer, written = Buffer(hook.site, count, width, keys=width), torch.zeros_like(mask)
    for rows, positions, values in hook.chunks:
        kept = (positions < width) & mask[rows, positions.clamp(max=width - 1)]
        values = values[..., :width] if hook.site.kind in MAPS else values
        buffer.write(rows[kept], positions[kept], values[kept])
        written[rows[kept], positions[kept]] = True
    assert buffer.values is not None
    if (skipped := mask & ~written).any():
        buffer.values[skipped] = torch.nan
    return in_public_order(buffer.values, hook.site)
