"""Clean and corrupt prompts, checked to line up wherever they will be patched."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from interp.engine import Answers, At, Model, Prompt, Tokenized, doubtful_answers, locate, refuse_mistyped
from interp.errors import InterpError, counted
from interp.report import Block, Table

_SHOWN_DROPPED = 5
_BY_ROLE = ", or patch only the last position (at=-1) or named spans"


@dataclass(frozen=True)
class Pair:
    """A clean prompt with its corrupt counterpart and its answers."""

    index: int
    """Its place among the prompts that were given."""
    clean: Tokenized
    corrupt: Tokenized | None
    answers: Answers
    """Always the clean prompt's. Empty if it has none."""

    @property
    def shared_prefix(self) -> int:
        """How many tokens the two begin with in common: there, patching one into the other changes nothing."""
        theirs = [] if self.corrupt is None else self.corrupt.ids
        same = [a == b for a, b in zip(self.clean.ids, theirs, strict=False)]
        return same.index(False) if False in same else len(same)


@dataclass(frozen=True, order=True)
class Dropped:
    """A prompt that was left out, by its place among those given."""

    index: int
    reason: str


@dataclass(frozen=True)
class Pairs:
    """The pairs that line up, and the reasons why any others were dropped."""

    kept: list[Pair]
    dropped: list[Dropped]

    @property
    def cautions(self) -> list[str]:
        rows = ", ".join(str(row.index) for row in self.dropped[:20]) + (", ..." if len(self.dropped) > 20 else "")
        total = len(self.kept) + len(self.dropped)
        dropped = f"Dropped {len(self.dropped)} of {total} prompts ({rows}); `dropped` gives the reasons."
        return [dropped] if rows else []


def make_pairs(
    model: Model,
    prompts: Sequence[Prompt],
    *,
    needs: Sequence[str] = ("corrupt",),
    at: At | None = None,
    aligned: bool = True,
    whole: bool = False,
    sequences: bool = False,
    drop_bad: bool = False,
) -> Pairs:
    """Tokenise and check each prompt.

    `needs` names the fields that must be set, among `corrupt`, `answer` and `contrast`. With `aligned`, the
    two prompts must be equally long unless `at` holds only the last position and spans; with `whole`, even then.
    """
    kept, dropped = [], []
    for index, prompt in enumerate(prompts):
        try:
            pair = _pair(model, index, prompt, needs, at, aligned, sequences)
            if whole and pair.corrupt is not None:
                _check_alignment(model, pair.clean, pair.corrupt, None, remedy="")
            kept.append(pair)
        except InterpError as error:
            dropped.append(Dropped(index, str(error)))
    if dropped and not (drop_bad and kept):
        message = f"Prompt {dropped[0].index}: {dropped[0].reason}"
        if kept:
            message += (
                f"\n{len(dropped)} of {len(prompts)} prompts cannot be used; set drop_bad=True to leave them out."
            )
        raise InterpError(message)
    if doubtful := [pair.clean for pair in kept if doubtful_answers(pair.clean)]:
        for clean, logits in zip(doubtful, model.capture(doubtful, "logits", at=-1)["logits"], strict=True):
            refuse_mistyped(model, clean, logits)
    return Pairs(kept, dropped)


def show_dropped(dropped: Sequence[Dropped]) -> list[Block]:
    """A result's `dropped` as a table, if there are any."""
    rows = [[str(row.index), row.reason.splitlines()] for row in dropped[:_SHOWN_DROPPED]]
    caption = f"The first {len(rows)} of {len(dropped)}." if len(dropped) > len(rows) else ""
    return [Table(["prompt", "why it was dropped"], rows, caption=caption)] if rows else []


def positions_of(prompt: Tokenized, at: At) -> list[int]:
    """The positions that `at` means in a prompt, leaving aside any forced continuation."""
    return locate(at, len(prompt) - prompt.forced, prompt.spans, f"the prompt {prompt}")


def _pair(
    model: Model, index: int, prompt: Prompt, needs: Sequence[str], at: At | None, aligned: bool, sequences: bool
) -> Pair:
    (clean,) = model.tokenize([prompt])
    for name in needs:
        if getattr(prompt, name) is None:
            raise InterpError(
                f"{clean} has no `{name}`, which this analysis needs (--{name}, or that column of a file). If the "
                f"column has another name, give that: --column {name}=NAME, or columns={{{name!r}: NAME}} in Python."
            )
    answers = model.answers(clean, sequences=sequences)
    if at is not None:
        positions_of(clean, at)
    if prompt.corrupt is None:
        return Pair(index, clean, None, answers)

    (corrupt,) = model.tokenize([Prompt(prompt.corrupt, spans=prompt.corrupt_spans, chat=prompt.chat)])
    in_place = clean.spans if len(clean) == len(corrupt) else {}
    corrupt = replace(corrupt, spans={**in_place, **carried_spans(model, prompt), **corrupt.spans})
    if aligned:
        _check_alignment(model, clean, corrupt, at)
    return Pair(index, clean, corrupt, answers)


def _check_alignment(model: Model, clean: Tokenized, corrupt: Tokenized, at: At | None, remedy: str = _BY_ROLE) -> None:
    def refuse(reason: str) -> InterpError:
        spelt = [model.vocabulary.tokens(prompt.ids) for prompt in (clean, corrupt)]
        return InterpError(f"{reason}\n  clean:   {spelt[0]}\n  corrupt: {spelt[1]}")

    items = [] if at is None else [at] if isinstance(at, int | str) else at
    by_position = at is None or any(isinstance(item, int) and item != -1 for item in items)
    if by_position and len(clean) != len(corrupt):
        raise refuse(
            f"the clean prompt has {len(clean)} tokens and the corrupt one {len(corrupt)}, so their positions do not "
            f"line up. Choose words of equal length in tokens{remedy}."
        )
    if by_position and (
        name := next((name for name, span in clean.spans.items() if corrupt.spans[name] != span), None)
    ):
        raise refuse(
            f"the span {name!r} is at {clean.spans[name]} in the clean prompt and {corrupt.spans[name]} in the corrupt "
            f"one, so their positions do not line up. Choose words of equal length in tokens{remedy}."
        )
    for item in items:
        if isinstance(item, str) and not {item, item.partition("[")[0]} & corrupt.spans.keys():
            raise refuse(f"it is unclear where the span {item!r} lies in the corrupt prompt. Give `corrupt_spans`.")
        ours, theirs = len(positions_of(clean, item)), len(positions_of(corrupt, item))
        if ours != theirs:
            raise refuse(
                f"the span {item!r} is {counted(ours, 'token')} in the clean prompt and {theirs} in the corrupt one. "
                f"Patch one token of it, such as '{item}[-1]'."
            )


def carried_spans(model: Model, prompt: Prompt) -> dict[str, list[int]]:
    """The spans in the corrupt text, for those whose ends a word-by-word comparison of the texts can place."""
    spans = {name: span for name, span in prompt.spans.items() if name not in prompt.corrupt_spans}
    if not spans or not isinstance(prompt.text, str) or not isinstance(prompt.corrupt, str):
        return {}
    ours, theirs = (re.findall(r"\s*\w+|\s*\S|\s+", text) for text in (prompt.text, prompt.corrupt))
    offsets: dict[int, set[int]] = {}
    # With as many words, the nth plays the nth's role: two swapped names must not each be followed.
    same_places = [
        ("equal" if x == y else "replace", i, i + 1, i, i + 1)
        for i, (x, y) in enumerate(zip(ours, theirs, strict=False))
    ]
    blocks = same_places if len(ours) == len(theirs) else SequenceMatcher(None, ours, theirs, False).get_opcodes()
    for tag, a, b, c, d in blocks:
        start, end, their_start, their_end = (
            len("".join(w[:i])) for w, i in ((ours, a), (ours, b), (theirs, c), (theirs, d))
        )
        space = prompt.text[start : start + 1] == prompt.corrupt[their_start : their_start + 1] == " "
        shared = end - start if tag == "equal" else int(space and tag == "replace")
        for here, there in [*((start + i, their_start + i) for i in range(shared + 1)), (end, their_end)]:
            offsets.setdefault(here, set()).add(there)
    carried: dict[str, list[int]] = {}
    for name, (start, end) in spans.items():
        if start in offsets and end in offsets and (span := (max(offsets[start]), min(offsets[end])))[0] < span[1]:
            try:
                carried.update(model.tokenize([Prompt(prompt.corrupt, spans={name: span})])[0].spans)
            except InterpError:  # it cuts a token there; this matters only if the span is patched
                continue
    return carried
