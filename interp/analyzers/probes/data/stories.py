"""One-step arithmetic stories, which a small chat model answers rightly about half the time."""

import re
from random import Random
from typing import Any

from interp.analyzers.probes.data.examples import Reply
from interp.errors import InterpError

_PEOPLE = {
    "she": ("Anna", "Maya", "Lucy", "Nina", "Rosa", "Emma", "Zoe", "Clara"),
    "he": ("Tom", "Omar", "Ben", "Leo", "Ivan", "Sam", "Noah", "Felix"),
}
_THINGS = ("apples", "marbles", "stickers", "pencils", "books", "coins", "shells", "cards", "stamps", "cookies")
_ACTIONS = {"add": "buys {change} more", "subtract": "gives away {change}"}
_PROBLEMS = [(operation, start, change) for operation in _ACTIONS for start in range(11, 50) for change in range(2, 11)]
_NUMBER = re.compile(r"[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?")
_LIST_MARK = re.compile(r"^\W*(?:[0-9]+[.)] |Step [0-9]+)", re.MULTILINE)


def arithmetic_stories(n: int, seed: int = 0) -> list[dict[str, Any]]:
    """Rows with a `text`, its `answer`, and a `group`, which is the sum itself: `23 + 4`.

    Each of the 702 sums comes once before any comes again. A smaller `n` gives the first rows of a larger one.
    """
    if not 1 <= n <= 50 * len(_PROBLEMS):
        raise InterpError(f"There are from 1 to {50 * len(_PROBLEMS):,} stories, not {n}.")
    random = Random(f"stories {seed}")
    problems = random.sample(_PROBLEMS, len(_PROBLEMS))
    stories: dict[str, dict[str, Any]] = {}
    while len(stories) < n:
        operation, start, change = problems[len(stories) % len(problems)]
        pronoun = random.choice(list(_PEOPLE))
        name, things = random.choice(_PEOPLE[pronoun]), random.choice(_THINGS)
        action = _ACTIONS[operation].format(change=change)
        text = f"{name} has {start} {things}. {pronoun.title()} {action} {things}. "
        text += f"How many {things} does {name} have now?"
        stories[text] = {
            "text": text,
            "answer": str(start + change if operation == "add" else start - change),
            "group": f"{start} {'+' if operation == 'add' else '-'} {change}",
            "operation": operation,
            "start": start,
            "change": change,
        }
    return list(stories.values())


def is_wrong(reply: Reply) -> bool | None:
    """Whether the last number written is not the row's `answer`. None, to leave it out, if there is no number or
    the reply was cut off: a probe would otherwise learn length."""
    numbers = _NUMBER.findall(reply.text)
    if not reply.finished or not numbers:
        return None
    return _value(numbers[-1]) != float(reply.row["answer"])


def first_result(reply: Reply) -> int | None:
    """Where the reply first writes a number that is not the prompt's or that follows `=`; failing that, its last.

    As `answer_from`, it ends the reasoning before any result is on the page, right or wrong.
    """
    given = set(map(_value, _NUMBER.findall(reply.prompt)))
    marks = [range(*mark.span()) for mark in _LIST_MARK.finditer(reply.text)]
    numbers = [found for found in _NUMBER.finditer(reply.text) if not any(found.start() in mark for mark in marks)]
    results = [n for n in numbers if _value(n[0]) not in given or reply.text[: n.start()].rstrip().endswith("=")]
    results = results or numbers[-1:]
    return results[0].start() if results else None


def _value(number: str) -> float:
    return float(number.replace(",", ""))
