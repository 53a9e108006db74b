"""An example as a plain row, in which `replies` keeps it for a file or a store, and back again."""

import json
from collections.abc import Mapping
from typing import Any

from interp.analyzers.probes.examples import Example, Reply
from interp.analyzers.probes.spans import Spans
from interp.errors import InterpError
from interp.inputs import read_label
from interp.store import to_plain

SPANS = "token_spans"
"""The column by which such a row is known."""


def as_row(example: Example) -> dict[str, Any]:
    reply = example.reply
    texts = {"prompt_text": reply.prompt, "reply_text": reply.text, "answer_text": reply.answer}
    described = {"text": example.ids, SPANS: example.spans.to_dict(), **texts, "finished": reply.finished}
    return to_plain({**reply.row, **described})


def from_row(ids: list[int], columns: Mapping[str, Any], index: int, where: str) -> Example:
    try:
        spans = Spans.from_dict(unpacked(columns[SPANS]))
        if not spans.prompt or max(span.stop for span in vars(spans).values()) > len(ids):
            raise ValueError
    except (ValueError, TypeError, KeyError):
        raise InterpError(f"{where}: {SPANS!r} is not as `probes.replies` wrote it for these tokens.") from None
    prompt, text, answer = (str(columns.get(f"{part}_text", "")) for part in ("prompt", "reply", "answer"))
    finished = bool(read_label(columns.get("finished", True), where))
    return Example(ids, spans, Reply(prompt, text, answer, finished, columns), where, index)


def unpacked(cell: Any) -> Any:
    """A list or a mapping, which in a CSV file is JSON text. Raises `ValueError` for other text."""
    return json.loads(cell) if isinstance(cell, str) else cell
