"""Results go to stdout, everything else to stderr."""

import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from interp.errors import InterpError
from interp.report import Block, html_page, print_blocks, printable
from interp.report.figures import FIGURE_SUFFIXES

if TYPE_CHECKING:
    from interp import Result

_PIPE_WIDTH = 110


def say(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def show(blocks: Sequence[Block]) -> None:
    print_blocks(blocks, Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH))


def check_page(html: Path | None) -> None:
    if html is not None and html.suffix.lower() in FIGURE_SUFFIXES:
        raise InterpError(f"--html writes a web page, not {html.suffix}. For a picture, `interp trace` has --figure.")


def check_outputs(
    json: str | None, html: Path | None, csv: Path | None, source: Path | None, figure: Path | None = None
) -> None:
    """Refuse, before any long work, files that `deliver` could not or should not write."""
    from interp.store import check_writable

    check_page(html)
    if figure is not None and figure.suffix.lower() not in FIGURE_SUFFIXES:
        raise InterpError(f"--figure writes .png, .pdf or .svg, not {str(figure)!r}.")
    written = (None if json == "-" else json, html, csv, figure)
    paths = [check_writable(path).resolve() for path in written if path is not None]
    paths += [source.expanduser().resolve()] if source else []
    if len(set(paths)) < len(paths):
        raise InterpError("--prompts, --json, --html, --csv and --figure must name different files.")


def deliver(
    results: list["Result"], json: str | None, html: Path | None, csv: Path | None, figure: Path | None = None
) -> None:
    from interp.store import results_json, safe_csv, write_whole

    blocks = cache(lambda: [block for result in results for block in result.view()])
    document = results_json([result.to_dict() for result in results]) if json else ""
    try:  # files first: a closed pipe, or a fault in a view, must not cost them
        if json and json != "-":
            say(f"Wrote {write_whole(json, document)}")
        if csv:
            rows = [{"analyzer": result.analyzer, **record} for result in results for record in result.records()]
            say(f"Wrote {write_whole(csv, safe_csv(rows))}")
        if html:
            title = f"{', '.join(result.analyzer for result in results)} on {results[0].model['name']}"
            say(f"Wrote {write_whole(html, html_page(title, blocks()))}")
        if figure:
            say(f"Wrote {results[0].save_figure(figure)}")
    finally:
        if json == "-":
            sys.stdout.write(document)
        else:
            show(blocks())
