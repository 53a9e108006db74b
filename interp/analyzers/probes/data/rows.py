"""An example as a plain row, in which `replies` keeps it for a file or a store, and back again."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from interp.analyzers.probes.data.examples import Example, Reply
from interp.analyzers.probes.data.spans import Spans
from interp.engine import Fingerprint, Model
from interp.errors import InterpError
from interp.inputs import Row, read_label
from interp.store import Store, to_plain

SPANS = "token_spans"
"""The column by which such a row is known."""


def as_row(example: Example, tokenizer: str | None) -> dict[str, Any]:
    reply = example.reply
    texts = {"prompt_text": reply.prompt, "reply_text": reply.text, "answer_text": reply.answer}
    described = {"text": example.ids, SPANS: example.spans.to_dict(), **texts, "finished": reply.finished}
    return to_plain({**reply.row, **described, "tokenizer": tokenizer})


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


def tokenizer_of(source: Model | Store) -> str | None:
    """The hash of its vocabulary."""
    return (
        Fingerprint.from_dict(source.fingerprint) if isinstance(source, Store) else Fingerprint.of(source)
    ).tokenizer


def check_tokenizer(rows: Sequence[Row], source: Model | Store) -> None:
    """Under another tokenizer, the ids of such rows are noise that would still give an AUROC."""
    written = [row for row in rows if SPANS in row.others and "tokenizer" in row.others]
    own = tokenizer_of(source) if written else None
    for row in (row for row in written if own not in (None, row.others["tokenizer"])):
        raise InterpError(
            f"{row.where}: `probes.replies` wrote these token ids with another tokenizer than this model's. Make the "
            "rows again with this model."
        )


def unpacked(cell: Any) -> Any:
    """A list or a mapping, which in a CSV file is JSON text. Raises `ValueError` for other text."""
    return json.loads(cell) if isinstance(cell, str) else cell
