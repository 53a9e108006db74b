"""A probe that follows generation as it happens, at a cost per token that does not grow with the text."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interp.analyzers.fitting.activations import stacked
from interp.analyzers.probes.probe.readouts import Pooled, TrajectoryScorer
from interp.analyzers.probes.probe.view import ProbeResult
from interp.engine import Feed, Tokenized
from interp.errors import InterpError


@dataclass(frozen=True)
class Reading:
    """A probe's score at one generated token, as it is passed to `on_token`."""

    row: int
    position: int
    """Counted from the prompt's first token."""
    token_id: int
    probability: float


@dataclass
class Track:
    """The tokens and scores of one sequence so far."""

    prompt_length: int = 0
    token_ids: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)
    stopped_at: int | None = None


@dataclass
class _Batch:
    rows: list[int]
    pooled: Pooled | None = None


class ProbeMonitor:
    """`probe.monitor(model)` returns one, for `model.generate(..., monitor=...)` or `with model.watch(...)`.

    Rows are in the order of the prompts, and a further call adds rows.
    """

    def __init__(
        self,
        scorer: TrajectoryScorer,
        report: Callable[[list[Track]], ProbeResult],
        on_token: Callable[[Reading], Any] | None,
        stop_above: float | None,
        check_prompts: Callable[[Sequence[Tokenized]], None],
    ) -> None:
        self._check_prompts = check_prompts
        self.sites = list(scorer.sites)
        self._scorer, self._report, self._on_token, self._stop_above = scorer, report, on_token, stop_above
        self._tracks: list[Track] = []
        self._batches: WeakKeyDictionary[Any, _Batch] = WeakKeyDictionary()
        self._latest: list[int] = []
        self._first_row = 0

    @property
    def tracks(self) -> list[Track]:
        return self._tracks

    @property
    def trajectories(self) -> list[list[float]]:
        """For each row, the probability at every token fed so far, the prompt's included."""
        return [list(track.probabilities) for track in self._tracks]

    @property
    def token_ids(self) -> list[list[int]]:
        return [list(track.token_ids) for track in self._tracks]

    @property
    def stopped_at(self) -> list[int | None]:
        """The position at which each row was told to stop. Nothing after it is followed."""
        return [track.stopped_at for track in self._tracks]

    def result(self) -> ProbeResult:
        """What `interp.trace` would give for these tokens."""
        if not self._tracks or not all(track.token_ids for track in self._tracks):
            raise InterpError(
                "Nothing was followed. `model.watch` sees your own calls to `model.module`; for interp's, use "
                "`model.generate(..., monitor=...)`."
            )
        return self._report(self._tracks)

    def stopping_criterion(self, input_ids: Tensor, scores: Any = None, **_: Any) -> Bool[Tensor, "batch"]:
        """For your own `generate(..., stopping_criteria=[seen.stopping_criterion])`, which ends rows a token late."""
        stopped = [self._tracks[row].stopped_at is not None for row in self._latest]
        return torch.tensor(stopped or [False] * len(input_ids), device=input_ids.device)

    def observe(
        self, values: Mapping[str, Tensor], feed: Feed, token_ids: Int[Tensor, "batch column"] | None
    ) -> Bool[Tensor, "batch"]:
        batch = self._batches.get(feed.batch) or self._begin(feed)
        self._latest, tracks = batch.rows, [self._tracks[row] for row in batch.rows]
        known = torch.tensor([len(track.token_ids) for track in tracks])[:, None]
        new = feed.positions >= known
        read = new & (feed.positions >= self._scorer.skip)
        states = stacked([values[site] for site in self.sites], self.sites, lead=2)
        columns = slice(int(new.any(0).int().argmax()), None)  # without a cache, the earlier ones are fed again
        if batch.pooled is None:
            self._scorer = replace(self._scorer, readout=self._scorer.readout.to(states.device))
        read = read & feed.generated if self._scorer.skip_prompt else read
        probabilities, batch.pooled = self._scorer.step(states[:, columns], read[:, columns], batch.pooled)

        ids = torch.full_like(feed.positions, -1) if token_ids is None else token_ids
        fed = (feed.positions.tolist(), ids[:, columns].tolist(), probabilities.tolist())
        for row, track, positions, tokens, found in zip(batch.rows, tracks, *fed, strict=True):
            if track.stopped_at is None:
                _check_continues(track, positions)
            for reading in map(Reading, [row] * len(found), positions[columns], tokens, found):
                if track.stopped_at is None and reading.position == len(track.token_ids):
                    self._note(track, reading)
        return torch.tensor([track.stopped_at is not None for track in tracks])

    def _begin(self, feed: Feed) -> _Batch:
        """The batches of one of our calls fill its rows in any order. Each of the user's calls is one batch."""
        self._check_prompts([feed.prompts[row] for row in feed.rows.tolist()] if feed.prompts else [])
        rows = [self._first_row + row for row in feed.rows.tolist()]
        if feed.prompts is None or max(rows) >= len(self._tracks) or any(self._tracks[row].token_ids for row in rows):
            self._first_row = len(self._tracks)
            self._tracks += [Track() for _ in feed.all_lengths]
            rows = [self._first_row + row for row in feed.rows.tolist()]
        for row, length in zip(rows, feed.prompt_lengths.tolist(), strict=True):
            self._tracks[row].prompt_length = length
        self._batches[feed.batch] = _Batch(rows)
        return self._batches[feed.batch]

    def _note(self, track: Track, reading: Reading) -> None:
        if math.isnan(reading.probability):
            raise InterpError("The probe read NaN. Is an edit too strong, or the precision too low?")
        track.token_ids.append(reading.token_id)
        track.probabilities.append(reading.probability)
        if reading.position >= track.prompt_length:
            asked = self._on_token is not None and _is_true(self._on_token(reading))
            if asked or (self._stop_above is not None and reading.probability > self._stop_above):
                track.stopped_at = reading.position

    def __repr__(self) -> str:
        return f"ProbeMonitor({len(self._tracks)} rows, {sum(len(t.token_ids) for t in self._tracks)} tokens)"


def _is_true(value: Any) -> bool:
    """Only a truth value stops a row, and not the count that `file.write` happens to return."""
    return (value.item() if getattr(value, "ndim", None) == 0 else value) is True


def _check_continues(track: Track, positions: list[int]) -> None:
    first = next((position for position in positions if position >= 0), None)
    if first is not None and first not in (0, len(track.token_ids)):
        raise InterpError(
            f"A probe pools every token in order, but this pass starts at position {first} of a row that it has "
            f"followed to {len(track.token_ids)}. Fill the cache inside the `with` block, and do not crop it, as "
            "assisted decoding does."
        )
