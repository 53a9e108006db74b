import csv
import io
import random

import pytest

from interp.store import safe_csv


def cells(data, delimiter=","):
    return list(csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""), delimiter=delimiter))


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_cell_starts_a_formula_whichever_separator_the_spreadsheet_assumes(delimiter):
    draw = random.Random(0)
    texts = ["".join(draw.choices('=+-@ \t\r\n;,"a', k=draw.randint(1, 7))) for _ in range(3000)]
    records = [{"=name": first, "b": second} for first, second in zip(texts[::2], texts[1::2], strict=True)]
    for row in cells(safe_csv(records), delimiter):
        assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in row), row


def test_numbers_and_ordinary_text_are_unchanged():
    record = {"a": -1.5, "b": " Zoë, a-b", "c": None, "d": float("nan"), "e": [-1, "x"], "f": "-1"}
    assert cells(safe_csv([record])) == [list("abcdef"), ["-1.5", " Zoë, a-b", "", "", '[-1, "x"]', "'-1"]]
