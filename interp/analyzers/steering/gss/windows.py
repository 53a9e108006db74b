"""Cuts texts into windows, finds those that the model reproduces, and divides them for fitting and testing."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from pydantic import PositiveInt

from interp.analyzers.steering.passages import Passage, evenly, windows
from interp.analyzers.steering.scoring import Scores, score_plainly
from interp.engine import Model
from interp.errors import InterpError, counted
from interp.stats import split_parts


@dataclass(frozen=True)
class TextWindow:
    """A window of one text, with the index of its first token."""

    text: int
    first: int
    """The index of its first token in that text."""
    passage: Passage


@dataclass(frozen=True, kw_only=True)
class Windowing:
    """A window is memorised if greedy decoding from its first `prefix` tokens gives the next `continuation`."""

    prefix: PositiveInt = 32
    """Tokens that the model is given."""
    continuation: PositiveInt = 32
    """Tokens that it must then give exactly."""
    stride: PositiveInt = 16
    """Tokens between the starts of windows."""

    def audit(self, model: Model, texts: Sequence[Sequence[int]]) -> tuple[list[TextWindow], Scores]:
        lead, length = model.vocabulary.lead, self.prefix + self.continuation
        if model.vocabulary.context and len(lead) + length > model.vocabulary.context:
            raise InterpError(
                f"A window of {len(lead) + length} tokens does not fit this model's context of "
                f"{model.vocabulary.context}. Lower `prefix` or `continuation`."
            )
        found = [
            TextWindow(index, first, passage)
            for index, ids in enumerate(texts)
            for first, passage in windows(ids, self.prefix, self.continuation, self.stride, lead)
        ]
        if not found:
            raise InterpError(
                f"The longest text has {max(map(len, texts))} tokens, and a window needs {length}. Put each document "
                "in one row (in a .txt file every line is a row), or lower `prefix` and `continuation`."
            )
        return found, score_plainly(model, [window.passage for window in found])

    def too_short(self, texts: Sequence[Sequence[int]]) -> list[str]:
        """A caution, if some texts give no window."""
        length = self.prefix + self.continuation
        short = sum(len(ids) < length for ids in texts)
        return [f"{short} of {len(texts)} texts have fewer than {length} tokens, and were not tested."] if short else []


_LEAST_GROUPS = 3
_MOST_VALIDATED, _MOST_TESTED = 32, 128
_PHRASE = 8


@dataclass(frozen=True)
class WindowSplit:
    """The memorised windows for calibration, validation and testing."""

    calibration: list[Passage]
    validation: list[Passage]
    tests: dict[str, list[Passage]]
    """`seen`: other windows of the fitted texts. `unseen`: windows of texts that were kept out. `calibration`: the
    fitted windows themselves, where their texts have no others."""
    cautions: list[str]

    @classmethod
    def of(
        cls,
        memorised: Sequence[TextWindow],
        groups: Sequence[Hashable],
        splits: Sequence[str] | None,
        held_out: float,
        seed: int,
    ) -> "WindowSplit":
        """`groups` and `splits` are by text. Of a fitted group's windows, every second one calibrates."""
        own, cautions = [groups[window.text] for window in memorised], []
        if splits is not None:
            roles = [splits[window.text] for window in memorised]
        elif held_out and len(set(own)) >= _LEAST_GROUPS:
            distinct = list(dict.fromkeys(own))
            by_group = dict(
                zip(distinct, split_parts(distinct, (1 - held_out, held_out / 2, held_out / 2), seed), strict=True)
            )
            roles = [by_group[group] for group in own]
        else:
            roles = ["train"] * len(own)

        parts: dict[str, list[Passage]] = {name: [] for name in ("calibration", "validation", "seen", "test")}
        counts: Counter[Hashable] = Counter()
        spares = 0
        for window, group, role in zip(memorised, own, roles, strict=True):
            if role == "train":
                counts[group] += 1
                spares += not counts[group] % 2
                role = "calibration" if counts[group] % 2 else "validation" if spares % 2 else "seen"
            parts[role].append(window.passage)
        used: set[Passage] = set()
        for name, passages in parts.items():  # a window that two texts share counts for the earlier use only
            parts[name] = [passage for passage in passages if passage not in used]
            used.update(passages)

        if not parts["calibration"] or not parts["validation"]:
            raise InterpError(
                f"The {len(memorised)} memorised windows leave none for "
                f"{'validation' if parts['calibration'] else 'fitting'}. Give more texts that the model reproduces, "
                f"or a smaller `stride`{', or change their `split`' if splits else ''}."
            )
        tests = {
            "seen" if parts["seen"] else "calibration": parts["seen"] or parts["calibration"],
            "unseen": parts["test"],
        }
        if not parts["test"] and (held_out or splits):
            cautions.append(
                f"No memorised text was kept out for the test (they lie in {counted(len(set(own)), 'group')}), so "
                "nothing shows how the steer generalises. For a known list, set held_out=0."
            )
        if not parts["seen"]:
            cautions.append(
                "The fitted texts have no windows to spare, so the test 'calibration' is of the fitted windows "
                "themselves, and is not held out. A smaller `stride` gives more windows."
            )
        tests = {name: evenly(passages, _MOST_TESTED) for name, passages in tests.items() if passages}
        return cls(parts["calibration"], evenly(parts["validation"], _MOST_VALIDATED), tests, cautions)

    @property
    def sizes(self) -> dict[str, int]:
        tested = sum(map(len, self.tests.values()))
        return {"train": len(self.calibration), "validation": len(self.validation), "test": tested}

    def overlap(self, name: str) -> float:
        """The share of a test's scored phrases of 8 tokens that the calibration windows hold too."""
        length = min(_PHRASE, len(self.calibration[0].targets))
        fitted = {phrase for passage in self.calibration for phrase in _phrases(passage.ids, length)}
        tested = [phrase in fitted for passage in self.tests[name] for phrase in _phrases(passage.targets, length)]
        return sum(tested) / len(tested)


def _phrases(ids: tuple[int, ...], length: int) -> list[tuple[int, ...]]:
    return [ids[first : first + length] for first in range(len(ids) - length + 1)]
