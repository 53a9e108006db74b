"""A text file, gzipped or not, as a stream of characters or of lines."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, filterfalse, islice
from pathlib import Path
from typing import IO, cast

from charset_normalizer import from_bytes

from interp.errors import InterpError, first_line, warn
from interp.inputs import limits

UNICODE = ("utf_8", "utf_16")
SPREADSHEET = (*UNICODE, "cp1252")
"""Given more code pages to choose from, `charset_normalizer` misreads Windows-1252."""
_BLOCK, _SAMPLE_BYTES, _SEARCHED_BYTES = 1 << 14, 1 << 16, 128 << 20
_PIECE = 16
"""Bytes. With more ASCII around it, a Japanese phrase passes for Windows-1252."""


def encoding_of(path: Path, allowed: Sequence[str]) -> str:
    """Judged on the stretches that are not ASCII, so that one Russian row among English ones is noticed."""
    sample = bytearray()
    with _bytes(path) as file:
        blocks = islice(iter(partial(file.read, _BLOCK), b""), _SEARCHED_BYTES // _BLOCK)
        pieces = (b[i : i + _PIECE] for b in filterfalse(bytes.isascii, blocks) for i in range(0, len(b), _PIECE))
        for piece in filterfalse(bytes.isascii, pieces):
            sample += piece
            if len(sample) > _SAMPLE_BYTES and piece[-1:].isascii():  # not inside a character
                break
    allowed = allowed if sample.decode(errors="ignore").isascii() else UNICODE  # damaged UTF-8 is valid Windows-1252
    if (match := from_bytes(sample, cp_isolation=list(allowed), preemptive_behaviour=False).best()) is None:
        raise _not_text(path)
    if match.encoding not in UNICODE:
        if re.search(rb"[\xc0-\xff]{4}", sample):  # four accented letters in a row are a word of another script
            raise _not_text(path)
        with open_text(path, match.encoding) as text:
            line = next(filterfalse(str.isascii, lines_of(text, path)))
        word = next(filterfalse(str.isascii, re.split(r'[ ,;|"\t\n]', line)))[:40]
        warn(f"{path} is not UTF-8, so it was read as Windows-1252. Check that {word!r} is right.")
    return "utf_8_sig" if match.encoding == "utf_8" else match.encoding


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Every line ends in a line feed."""
    try:
        with _bytes(path) as file, io.TextIOWrapper(file, encoding) as text:
            yield text
    except UnicodeDecodeError:
        raise _not_text(path) from None


def read_text(path: Path) -> str:
    """The whole of a small file in UTF-8 or UTF-16."""
    with open_text(path, encoding_of(path, UNICODE)) as file:
        return file.read()


def lines_of(file: IO[str], path: Path) -> Iterator[str]:
    return chain.from_iterable(map(io.StringIO, blocks_of(file, path)))


def blocks_of(file: IO[str], path: Path) -> Iterator[str]:
    """Many whole lines at once, which are far quicker to check than each."""
    lines = 0
    while block := file.read(_BLOCK):
        start = block.rfind("\n") + 1
        block += file.readline(limits.ROW_CHARACTERS)
        if (nul := block.find("\0")) >= 0:
            lines += block.count("\n", 0, nul)
            raise InterpError(
                f"{path}, line {lines + 1} holds a NUL, as binary files and UTF-16 without a BOM do. Save it as UTF-8."
            )
        if len(block) - start > limits.ROW_CHARACTERS:
            lines += block.count("\n", 0, start)
            raise limits.too_long(f"{path}, line {lines + 1}")
        lines += block.count("\n")
        yield block


@contextmanager
def _bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield cast(IO[bytes], file)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InterpError(f"{path} is not a gzip file, or is damaged or cut short ({first_line(error)}).") from None
    except OSError as error:
        raise InterpError(f"Cannot read {path}: {error.strerror}.") from error


def _not_text(path: Path) -> InterpError:
    return InterpError(
        f"{path} is not text in an encoding that is read. Save it as UTF-8; a spreadsheet calls that 'CSV UTF-8'. "
        "If it is Parquet, xlsx or gzip, its name must end in .parquet, .xlsx or .gz."
    )
