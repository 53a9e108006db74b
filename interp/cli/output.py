"""Results go to stdout and to the files that were asked for, everything else to stderr."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from rich.console import Console

from interp.cli.paths import Paths
from interp.cli.signals import uninterrupted
from interp.errors import InterpError, first_line
from interp.report import Block, html_page, print_blocks, printable
from interp.report.figures import FIGURE_SUFFIXES

if TYPE_CHECKING:
    from interp import Result

_PIPE_WIDTH = 110
STDOUT = "standard output"


def say(message: str) -> None:
    with suppress(OSError):  # the terminal may have closed
        print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def show(blocks: Sequence[Block]) -> None:
    print_blocks(blocks, _Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH))


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit, and with it the analyzers that are still to run."""
        raise BrokenPipeError


def checked_files(json: str | None, html: Path | None, csv: Path | None = None, figure: Path | None = None) -> Paths:
    """The files among these options. Refuses, before any long work, one that could not or should not be written."""
    from interp.store.outputs import check_output

    if html is not None and html.suffix.lower() in FIGURE_SUFFIXES:
        raise InterpError(f"--html writes a web page, not {html.suffix}. For a picture, `interp trace` has --figure.")
    if figure is not None and figure.suffix.lower() not in FIGURE_SUFFIXES:
        raise InterpError(f"--figure writes .png, .pdf or .svg, not {str(figure)!r}.")
    given = {"--json": None if json == "-" else json, "--csv": csv, "--html": html, "--figure": figure}
    return [(option, check_output(path)) for option, path in given.items() if path is not None]


@dataclass
class Writes:
    """Outputs that are written one by one, so that a failure costs no other."""

    written: dict[str, Path | None] = field(default_factory=dict)
    failed: dict[str, Exception] = field(default_factory=dict)

    def attempt(self, option: str, write: Callable[[], Path | None]) -> None:
        try:
            self.written[option] = write()
            if option != STDOUT:  # a file is written whole each time
                self.failed.pop(option, None)
        except BrokenPipeError:  # its reader, such as `head`, has seen enough
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), sys.stdout.fileno())
        except Exception as error:
            self.written.pop(option, None)
            self.failed[option] = error

    def finish(self, whole: str, rescue: Callable[[Path], Path] | None = None) -> str | None:
        """Say what was written, and return what failed. Unless the output `whole` holds the result, `rescue` saves
        it in the folder that it is given."""
        for path in filter(None, self.written.values()):
            say(f"Wrote {path}")
        if not self.failed:
            return None
        problems = [
            str(error) if isinstance(error, InterpError) else f"Cannot write {option}: {first_line(error)}."
            for option, error in self.failed.items()
        ]
        kept = self.written.get(whole) or (rescue and _rescued(rescue))
        return "\n".join([*problems, *([f"The result is kept in {kept}, which `interp.open` reads."] if kept else [])])

    def fail(self, message: str) -> None:
        """A fault in a view is our bug, and keeps its traceback."""
        for error in self.failed.values():
            if not isinstance(error, InterpError | OSError):
                say(message)
                raise error
        raise InterpError(message)


def _rescued(rescue: Callable[[Path], Path]) -> Path | None:
    """In a new folder that only this user can enter, and that is never cleared."""
    from interp.store.saved_work import cache_folder

    for parent in (cache_folder() / "unsaved", None, Path.cwd()):  # None is the system's temporary folder
        with suppress(OSError, InterpError):
            if parent is not None:
                parent.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=time.strftime("interp-%Y%m%d-%H%M%S-"), dir=parent))
            try:
                return rescue(folder)
            finally:
                with suppress(OSError):
                    folder.rmdir()  # if nothing could be written
    return None


def print_json(document: str) -> None:
    sys.stdout.write(document)
    sys.stdout.flush()


class Results:
    """Inside `with results:`, `results.add(result)` prints it and writes the files again, with all results so far."""

    def __init__(self, json: str | None, html: Path | None, csv: Path | None, figure: Path | None = None) -> None:
        self.files, self._json_alone = checked_files(json, html, csv, figure), json == "-"
        self._results: list[Result] = []
        self._writes = Writes()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if not self._results:
            return
        with uninterrupted():
            self._write(streams=True)
            if self._json_alone:
                self._writes.attempt(STDOUT, lambda: print_json(self._document()))
            if failure := self._writes.finish("--json", self._rescue):
                if error is None:
                    self._writes.fail(failure)
                say(failure)

    def add(self, result: "Result") -> None:
        with uninterrupted():
            self._results.append(result)
            self._write(streams=False)
            if not self._json_alone:
                self._writes.attempt(STDOUT, lambda: show(self._results[-1].view()))

    def _write(self, streams: bool) -> None:
        """A pipe cannot be written again, so it gets all the results at the end."""
        from interp.store.files import is_stream

        for option, path in self.files:
            if is_stream(path) == streams and not (option == "--figure" and option in self._writes.written):
                self._writes.attempt(option, partial(self._write_file, option, path))

    def _write_file(self, option: str, path: Path) -> Path:
        from interp.store import safe_csv
        from interp.store.outputs import write_output

        results = self._results
        if option == "--figure":
            return results[0].save_figure(path)
        if option == "--csv":
            rows = [{"analyzer": result.analyzer, **record} for result in results for record in result.records()]
            return write_output(path, safe_csv(rows))
        if option == "--html":
            title = f"{', '.join(result.analyzer for result in results)} on {results[0].model['name']}"
            return write_output(path, html_page(title, [block for one in results for block in one.view(paged=True)]))
        return write_output(path, self._document())

    def _rescue(self, folder: Path) -> Path:
        return self._write_file("--json", folder / "results.json")

    def _document(self) -> str:
        from interp.store import results_json

        return results_json([result.to_dict() for result in self._results])
