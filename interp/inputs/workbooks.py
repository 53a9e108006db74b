"""An xlsx workbook, with every cell as the text that a CSV of it would hold."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

from interp.errors import InterpError, InterpWarning, first_line
from interp.inputs import limits
from interp.inputs.rows import ColumnMatcher, Converted, Row
from interp.inputs.tables import Cells, find_header, rows_under_header

_AS_TEXT = "Format the column as Text, and type it again."


def workbook_rows(path: Path, matcher: ColumnMatcher) -> Iterator[Row]:
    """From the one visible sheet that has the required column."""
    try:
        with ExitStack() as stack:
            values, formulas = (_open(path, stack, computed) for computed in (True, False))

            def cells(title: str) -> Iterator[Cells]:
                return _cells(values[title], formulas[title], f"{path}, sheet {title!r}")

            titles = [sheet.title for sheet in values.worksheets if sheet.sheet_state == "visible"]
            headers = {title: find_header((row for _, row in cells(title)), matcher) for title in titles}
            if not (found := [title for title, (score, _) in headers.items() if score]):
                first = next((row for title in titles for _, row in cells(title) if any(row)), [])
                raise matcher.no_column(str(path), matcher.required, f"Its first row is {first!r:.80}.")
            if len(found) > 1:
                raise InterpError(
                    f"{path}: the sheets {found[0]!r} and {found[1]!r} both have a column {matcher.required!r}. "
                    "Hide or delete all but the one that you mean."
                )
            yield from rows_under_header(lambda: islice(cells(found[0]), headers[found[0]][1], None), matcher)
    except (InterpError, InterpWarning):
        raise
    except Exception as error:  # openpyxl passes on whatever a damaged part raises
        raise InterpError(
            f"{path} is not an xlsx spreadsheet that can be read ({first_line(error)}). Save it as xlsx or CSV, "
            "without a password."
        ) from None


def _open(path: Path, stack: ExitStack, computed: bool) -> Any:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if (size := sum(part.file_size for part in archive.infolist())) > limits.WORKBOOK_BYTES:
            raise InterpError(
                f"{path} unpacks to {size:,} bytes, more than the limit of {limits.WORKBOOK_BYTES:,}. Save it as CSV."
            )
    with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
        return stack.enter_context(closing(openpyxl.load_workbook(path, read_only=True, data_only=computed)))


def _cells(values: Any, formulas: Any, where: str) -> Iterator[Cells]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some programs record a wrong size, which would cut rows off
    for number, (row, typed) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        yield f"{where}, row {number}", [_text(*pair) for pair in zip(row, typed, strict=True)]


def _text(cell: Any, typed: Any) -> str:
    from openpyxl.utils.escape import unescape

    value, layout = cell.value, cell.number_format or "General"
    if value is None and typed.data_type == "f" and cell.data_type != "str":
        formula = str(getattr(typed.value, "text", typed.value))
        return _converted(formula, f"is a formula ({formula:.40}) that was never calculated. If it is text: {_AS_TEXT}")
    if value is None:
        return ""
    if cell.data_type == "e":
        return _converted(value, f"is the spreadsheet error {value}.")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return _converted(str(value), f"was turned into a date or time ({value}) by the spreadsheet. {_AS_TEXT}")
    text = str(int(value)) if value == int(value) else repr(value)
    if set(layout) == {"0"} and value == int(value):
        return text.zfill(len(layout))
    if layout in ("General", "@"):
        return text
    return _converted(text, f"is the number {text} in the format {layout!r}, so its text is unclear. {_AS_TEXT}")


def _converted(text: str, cause: str) -> Converted:
    cell = Converted(text)
    cell.cause = cause
    return cell
