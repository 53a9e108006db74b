"""Cells that hold more than text: token ids with their mask, chats, and lists of answers."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice, takewhile
from numbers import Integral
from operator import eq
from typing import Any

from interp.engine import AssumedId
from interp.errors import InterpError
from interp.inputs.rows import Row, column_key, names_ids

_INPUTS = ("text", "corrupt", "positive", "negative", "response")
_ANSWERS = ("answer", "contrast")
_SPANS = ("spans", "corrupt_spans")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
_ROLES |= {role: role for role in ("system", "user", "assistant", "tool")}
"""ShareGPT's speakers."""
_IDS = re.compile(r"(?:tensor|array)?[(\[\s]*+((?:[0-9]{1,18}+(?:\.0)?+(?:[\s,]++|(?=[\])]|$)))++)[\])\s]*")
"""As Python, NumPy and PyTorch print them."""
_CHAT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']""")
_SAMPLE_ROWS = 20


def with_tokens(rows: Iterator[Row], typed: bool) -> Iterator[Row]:
    """The rows, with ids and messages as lists, and without padding. In a source that is not `typed`, as after
    `DataFrame.to_csv`, a list is text."""
    top = list(islice(rows, _SAMPLE_ROWS))
    if top and not typed:
        _refuse_unnamed_ids(top)
    yield from _refuse_padding([_read(row, typed) for row in top])
    if typed or not top or any(_may_hold_ids(top[0], name) for name in top[0].keys):
        yield from (_read(row, typed) for row in rows)
        return
    watched = [name for name in top[0].keys if name in (*_INPUTS, *_ANSWERS, *_SPANS)]
    for row in rows:  # most rows of most files hold no list, and are passed on at once
        for name in watched:
            if row.values.get(name, " ")[0] in "[{":
                _read(row, typed)
                break
        yield row


def _may_hold_ids(row: Row, name: str) -> bool:
    return name in (*_INPUTS, *_ANSWERS) and (names_ids(row.keys[name]) or "tok" in row.keys[name])


def _read(row: Row, typed: bool) -> Row:
    try:
        for name, cell in row.values.items():
            if name in _ANSWERS:
                row.values[name] = _answer(row, name, cell, typed)
            elif name in _INPUTS and (not isinstance(cell, str) or cell[0] == "[" or names_ids(row.keys[name])):
                row.values[name] = _input(row, name, cell, typed)
            elif name in _SPANS and isinstance(cell, str):
                row.values[name] = _literal(cell, row.keys[name])
        if any(isinstance(cell, list | tuple) for cell in row.values.values()):
            _unpad(row)
    except InterpError as error:
        raise InterpError(f"{row.where}: {error}") from None
    return row


def _input(row: Row, name: str, cell: Any, typed: bool) -> Any:
    key = row.keys[name]
    if not isinstance(cell, str):
        cell = cell.tolist() if getattr(cell, "ndim", 0) == 1 else cell
    elif names_ids(key) or (not typed and _IDS.fullmatch(cell) and _is_tokenised(row, key)):
        return _ids(cell, key)
    elif _CHAT.match(cell) and (not typed or key in ("messages", "conversations")):
        cell = _literal(cell, key)
    if isinstance(cell, list) and cell and all(isinstance(t, Mapping) and t.keys() >= {"from", "value"} for t in cell):
        cell = _messages(cell)
    is_chat = isinstance(cell, list) and cell and isinstance(cell[0], Mapping) and "role" in cell[0]
    if is_chat and name == "text" and (system := row.others.get("system")) and cell[0]["role"] != "system":
        return [{"role": "system", "content": system}, *cell]
    return cell


def _is_tokenised(row: Row, key: str) -> bool:
    beside = set(map(column_key, row.others))
    return key.endswith(("tokens", "toks")) or bool(beside & {"attention_mask", "token_spans"})


def _messages(turns: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """From ShareGPT's `from` and `value`."""
    if unknown := [turn["from"] for turn in turns if str(turn["from"]).lower() not in _ROLES]:
        raise InterpError(f"the speaker {unknown[0]!r:.40} is none of {', '.join(_ROLES)}. Write it as one of them.")
    return [{"role": _ROLES[turn["from"].lower()], "content": turn["value"]} for turn in turns]


def _answer(row: Row, name: str, cell: Any, typed: bool) -> Any:
    """A whole number is a token id, and digits in a CSV are text, unless the column's name says that they are ids."""
    key, text = row.keys[name], row.values.get("text")
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if names_ids(key):
        ids = _ids(str(cell), key)
        return ids if len(ids) > 1 else ids[0]
    if isinstance(cell, str) and (not typed or key.endswith("answers")) and re.match(r"""\[(["']|\d)""", cell):
        if key.endswith("s") or re.fullmatch(r"""\[["'].*["']\]""", cell):
            return _literal(cell, key)
    elif isinstance(cell, str):
        as_ids = "tok" in key or names_ids(row.keys.get("text", ""))
        if not typed and as_ids and cell.isdecimal():
            raise _unclear(name, cell, key, "save the table as JSON Lines")
    elif isinstance(cell, int) and isinstance(text, str) and re.search(r"\b\d+\b", text):
        raise _unclear(name, cell, key, "write it in quotes, with any leading space")
    elif isinstance(cell, int) and not isinstance(cell, bool) and "tok" not in key:
        if "choices" in map(column_key, row.others):
            raise InterpError(f"the {name} {cell} seems to number one of the 'choices'. Write that choice as text.")
        return AssumedId(cell)
    return cell


def _unclear(name: str, cell: Any, key: str, as_text: str) -> InterpError:
    return InterpError(
        f"the {name} {cell} could be a token id or the number itself. If it is an id, rename the column {key!r} to "
        f"'{name}_token_id'. If it is text, {as_text}."
    )


def _ids(cell: str, key: str) -> list[int]:
    if not (found := _IDS.fullmatch(cell)) or cell.count("[") != cell.count("]"):
        cause = " NumPy shortens a long array when it is saved as CSV: save Parquet." if "..." in cell else ""
        raise InterpError(
            f"the column {key!r} should hold whole numbers, such as [464, 3139], not {cell!r:.60}.{cause}"
        )
    return [int(number.removesuffix(".0")) for number in found[1].replace(",", " ").split()]


def _literal(cell: str, key: str) -> Any:
    """JSON, or exactly what Python prints. NumPy prints `['a' 'b']`, which Python would read as one string."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if repr(value := ast.literal_eval(cell)).replace(" ", "") == cell.replace(" ", ""):
            return value
    raise InterpError(
        f"the column {key!r} holds {cell!r:.60}, which is neither JSON nor a Python value. Save the table as JSON "
        "Lines or Parquet, which keep lists."
    )


def _unpad(row: Row) -> None:
    """Applies each column's own mask, or else `attention_mask`, and leaves a mask of ones."""
    holders = {column_key(name): (cells, name) for cells in (row.others, row.values) for name in cells}
    if "token_type_ids" in row.others and not isinstance(row.values.get("text", ""), str):
        segments = row.others["token_type_ids"]
        if any(_ids(segments, "token_type_ids") if isinstance(segments, str) else segments):
            raise InterpError(
                "'token_type_ids' marks a second segment, but only the ids reach the model. To run them as one "
                "segment, drop that column."
            )
    used: dict[str, tuple[list[int], list[int]]] = {}
    for name in _INPUTS:
        if not (isinstance(ids := row.values.get(name), list | tuple) and ids and isinstance(ids[0], Integral)):
            continue
        stem = re.sub(r"_?(input_ids|ids|tokens|toks)$", "", row.keys[name])
        own = (f"{stem}_attention_mask", f"{stem}_mask", f"attention_mask_{stem.removeprefix('input_ids_')}")
        if not (
            key := next(
                (k for k in (*own, "attention_mask", "mask")[: 3 if name == "response" else None] if k in holders), None
            )
        ):
            continue
        cells, column = holders[key]
        mask = _ids(cells[column], key) if isinstance(cells[column], str) else cells[column]
        mask = mask.tolist() if hasattr(mask, "tolist") else mask
        if not isinstance(mask, list | tuple) or any(flag not in (0, 1) for flag in mask) or not any(mask):
            raise InterpError(f"{column!r} should be a list of ones and zeros with a one in it, not {mask!r:.60}.")
        if all(mask):
            continue
        if len(mask) != len(ids):
            raise InterpError(f"{column!r} has {len(mask)} entries, but {row.keys[name]!r} has {len(ids)} ids.")
        padding = [token for token, real in zip(ids, mask, strict=True) if not real]
        row.values[name] = [token for token, real in zip(ids, mask, strict=True) if real]
        if used.setdefault(key, (padding, row.values[name]))[0] != padding:
            raise InterpError(f"{column!r} does not fit {row.keys[name]!r}. Give that its own, as '{own[0]}'.")
        if isinstance(spans := row.values.get(field := "spans" if name == "text" else f"{name}_spans"), Mapping):
            row.values[field] = {label: _unpadded_span(label, span, mask) for label, span in spans.items()}
    for key, (_, kept) in used.items():
        cells, column = holders[key]
        cells[column] = [1] * len(kept)


def _unpadded_span(label: str, span: Any, mask: Sequence[int]) -> tuple[int, int]:
    with suppress(TypeError, ValueError):
        start, end = span
        if 0 <= start < end <= len(mask) and all(mask[start:end]):
            return sum(mask[:start]), sum(mask[:end])
    raise InterpError(f"the span {label!r} is {span!r:.40}. It counts among the padded ids, and must cover no padding.")


def _refuse_unnamed_ids(top: Sequence[Row]) -> None:
    """A list of numbers in one row is text. In every row, it may well be ids."""
    for name in (name for name in (*_INPUTS, *_ANSWERS) if name in top[0].values):
        key, cells = top[0].keys[name], [row.values.get(name, "") for row in top]
        if names_ids(key) or key.endswith("answers") or (name in _INPUTS and _is_tokenised(top[0], key)):
            continue
        if all(cell.startswith(("[", "tensor(")) and _IDS.fullmatch(cell) for cell in cells):
            raise InterpError(
                f"{top[0].where}: the column {key!r} holds lists of numbers, such as {cells[0]:.40}. If they are token "
                f"ids, name it '{key}_ids' and give --column {name}={key}_ids. Or save the table as JSON Lines, where "
                "a list differs from text."
            )


def _refuse_padding(top: list[Row]) -> list[Row]:
    """Without a mask: equally long `input_ids`, with runs of unequal length of a token that is nowhere else."""
    if not top or top[0].keys.get("text") != "input_ids" or "attention_mask" in map(column_key, top[0].others):
        return top
    rows = [row.values.get("text") for row in top]
    lists = [ids for ids in rows if isinstance(ids, list) and ids and isinstance(ids[0], Integral)]
    if len(lists) < len(rows) or len(set(map(len, lists))) > 1:
        return top
    for side in (lists, [ids[::-1] for ids in lists]):
        for pad in {ids[0] for ids in side if ids[1:2] == ids[:1]}:
            runs = [len(list(takewhile(partial(eq, pad), ids))) for ids in side]
            rest = chain.from_iterable(ids[run:-1] for ids, run in zip(side, runs, strict=True))
            if len(set(runs)) > 1 and pad not in rest:
                raise InterpError(
                    f"{top[runs.index(max(runs))].where}: these ids look padded with token {pad}, which the model "
                    "would read as text. Add the column 'attention_mask'; if every token is meant, fill it with ones."
                )
    return top
