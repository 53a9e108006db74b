"""The one exception and the one warning that interp raises for things a user can get wrong."""

import difflib
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

_PACKAGE = str(Path(__file__).parent)


class InterpError(Exception):
    """Something was asked that cannot be answered correctly. The message names the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows: the user's own lines, and not ours. `%debug` still has them all."""
        libraries = (_PACKAGE, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
        own = [frame for frame in traceback.extract_tb(self.__traceback__) if not frame.filename.startswith(libraries)]
        cause = [f"(from {type(self.__cause__).__name__}: {first_line(self.__cause__)})"] if self.__cause__ else []
        return [*map(_place, own), f"InterpError: {self}", *cause]


class MissingError(InterpError, KeyError):
    """A lookup by name failed. It is also a `KeyError`, so `in` and `.get` work on our mappings."""

    __str__ = Exception.__str__  # KeyError would print the message as a repr


class InterpWarning(UserWarning):
    """The result is what was asked for, but there is reason to read it with care."""


def _place(frame: traceback.FrameSummary) -> str:
    file = f"{frame.filename}, " if Path(frame.filename).is_file() else ""  # a cell is no file
    return f"{file}line {frame.lineno}: {frame.line}"


def warn(message: str) -> None:
    """Issue an `InterpWarning` that points at the caller's own line, however deep in interp it arose."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, InterpWarning, stacklevel=level)


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put a file and line before the message of an `InterpError` that the block raises."""
    try:
        yield
    except InterpError as error:
        raise InterpError(f"{where}: {error}") from None


def suggest(given: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to append to an error about a misspelt name; empty when nothing is close."""
    close = difflib.get_close_matches(given, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]!r}?" if close else ""


def first_line(error: BaseException) -> str:
    """Another library's exception, cut down to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def counted(count: float, noun: str, verb: str = "") -> str:
    """`1 prompt` and `1,024 prompts`; with the verb "has/have", `1 prompt has` and `2 prompts have`."""
    agreeing = verb.split("/")[-int(count != 1)]
    return f"{int(count) if count == int(count) else count:,} {noun}{'s' * int(count != 1)} {agreeing}".rstrip()
