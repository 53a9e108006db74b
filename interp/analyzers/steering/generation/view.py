"""Steered text beside unsteered text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from interp.analyzers.base.result import Result
from interp.errors import counted
from interp.report import Block, Fold, Note, ShadedRow, ShadedTokens, Table, Verdict, join_tokens, number

UNSTEERED = "unsteered"
_SHOWN = 50


@dataclass(frozen=True)
class SteerChange:
    """What one steer did in one run: each token's step as a share of its length, and the largest to a coordinate."""

    site: str
    steps: list[float]
    largest: float
    bound: float | None


@dataclass(frozen=True, kw_only=True)
class GenerationRun:
    """One prompt's continuation under one setting of the steers."""

    prompt: int
    run: str
    text: str
    token_ids: list[int]
    tokens: list[str]
    stopped: bool
    halted: bool
    changes: list[SteerChange]
    trajectories: list[list[float]]


@dataclass(frozen=True)
class GenerationFindings:
    runs: list[GenerationRun]


class GenerationResult(Result[GenerationFindings]):
    """`runs` has an entry for each prompt under each setting. `steps` and `trajectories` begin with the prompt."""

    def records(self) -> list[dict[str, Any]]:
        return [
            {key: getattr(run, key) for key in ("prompt", "run", "text", "stopped", "halted")}
            for run in self.found.runs
        ]

    def findings(self) -> list[Block]:
        blocks: list[Block] = []
        for index, prompt in enumerate(self.prompts[:_SHOWN]):
            runs = [run for run in self.found.runs if run.prompt == index]
            blocks += [*_texts(prompt, runs), *_followed(prompt["tokens"], runs), *_gates(prompt["tokens"], runs)]
        more = [Note(f"The first {_SHOWN} of {len(self.prompts)} prompts; `to_frame()` has all.")] * (
            len(self.prompts) > _SHOWN
        )
        return [self._verdict().showing(*blocks, *more), *blocks, *more, *_changes(self.found.runs)]

    def _verdict(self) -> Verdict:
        usual = {run.prompt: run.token_ids for run in self.found.runs if run.run == UNSTEERED}
        if not (steered := [run for run in self.found.runs if run.run != UNSTEERED]):
            return Verdict(None, f"It continued {counted(len(usual), 'prompt')} with no steer.")
        changed = sum(run.token_ids != usual[run.prompt] for run in steered)
        return Verdict(
            None, f"Steering changed {changed} of {counted(len(steered), 'continuation')}, with the same random draws."
        )


def _texts(prompt: Mapping[str, Any], runs: Sequence[GenerationRun]) -> list[Block]:
    given = prompt["text"]
    if not isinstance(given, str):
        given = str(given[-1].get("content")) if isinstance(given[-1], dict) else join_tokens(prompt["tokens"])
    rows: list[list[Any]] = [["prompt", given.split("\n")]]
    for run in runs:
        same = run.run != UNSTEERED and run.token_ids == runs[0].token_ids
        remarks = ["(unchanged)"] * same + ["(ended by a probe)"] * run.halted
        rows.append([[run.run, *remarks], run.text.split("\n")])
    return [Table(["", "text"], rows)]


def _followed(prompt: list[str], runs: Sequence[GenerationRun]) -> list[Block]:
    count = len(runs[0].trajectories)
    return [
        ShadedTokens(
            [
                _row(prompt, run, run.trajectories[index], f"{run.run}: {run.trajectories[index][-1]:.2f}")
                for run in runs
            ],
            f"Probe {index + 1}" if count > 1 else "Probe",
            "The number is its last value.",
            limit=1,
            legend="The darker a token, the higher its probability so far.",
        )
        for index in range(count)
    ]


def _gates(prompt: list[str], runs: Sequence[GenerationRun]) -> list[Block]:
    rows = [_row(prompt, run, change.steps, f"{run.run}, {change.site}") for run in runs for change in run.changes]
    caption = "The darker a token, the further its activation was moved, relative to its length."
    return [Fold("Where the steer acted", [ShadedTokens(rows, legend=caption)])] if rows else []


def _row(prompt: list[str], run: GenerationRun, values: Sequence[float], label: str) -> ShadedRow:
    tokens = [*prompt, *run.tokens]
    return ShadedRow(tokens, [*values, *[None] * len(tokens)][: len(tokens)], label)


def _changes(runs: Sequence[GenerationRun]) -> list[Block]:
    grouped: dict[tuple[str, int], list[SteerChange]] = {}
    for run in runs:
        for index, change in enumerate(run.changes):
            grouped.setdefault((run.run, index), []).append(change)
    rows = []
    for (label, _), changes in grouped.items():
        steps = [step for change in changes for step in change.steps]
        largest = max(change.largest for change in changes)
        moved = f"{sum(map(bool, steps))} of {len(steps)}"
        rows.append([label, changes[0].site, moved, f"{largest:.4g}", number(changes[0].bound, ".4g")])
    caption = "The largest change is to any one coordinate. A bound comes from an adapter's weights alone."
    return [Table(["run", "site", "tokens moved", "largest change", "bound"], rows, caption=caption)] if rows else []
