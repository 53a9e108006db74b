"""A file's bytes as text, a piece at a time, in the encodings that editors and spreadsheets save."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from interp.errors import InterpError, first_line, warn
from interp.inputs import limits

_PIECE_BYTES = 1 << 18
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BINARY = {
    b"PK\x03\x04": "a spreadsheet or zip file",
    b"\xd0\xcf\x11\xe0": "an old (.xls) or password-protected spreadsheet",
    b"\x1f\x8b": "compressed twice",
    b"\xfd7zXZ": "compressed with xz, not gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd, not gzip",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
}
_REMEDY = "Save it as CSV (UTF-8) or JSON Lines."


def read_text(path: Path) -> str:
    """The whole of a small file, with every line ending as a line feed."""
    return "".join(text_pieces(path))


def text_pieces(path: Path) -> Iterator[str]:
    """The file's text in pieces of no particular length, with every line ending as a line feed."""
    held, started = "", False
    for piece in _decoded(path):
        if "\0" in piece:
            raise InterpError(f"{path} is not a text file: it holds NUL bytes. {_REMEDY}")
        text = held + (piece if started else piece.lstrip("\ufeff"))
        started = started or bool(text)
        body = text.rstrip("\r\x1a")  # what these mean depends on what follows
        held = text[len(body) :]
        if len(held) > _PIECE_BYTES:
            body, held = text[:-1], text[-1:]
        yield _with_line_feeds(body)
    yield _with_line_feeds(held.removesuffix("\x1a"))


def split_lines(pieces: Iterable[str], path: Path) -> Iterator[str]:
    """Each line with its line feed. No other character ends one."""
    rest, count = "", 0
    for piece in pieces:
        *whole, last = piece.split("\n")
        for line in whole:
            yield f"{rest}{line}\n"
            rest = ""
        rest, count = rest + last, count + len(whole)
        if len(rest) > limits.ROW_CHARACTERS:
            raise limits.too_long(f"{path}, line {count + 1}")
    if rest:
        yield rest


def _with_line_feeds(text: str) -> str:
    return re.sub(r"\r+\n?", lambda run: "\n" * (1 if run[0][-1] == "\n" else len(run[0])), text)


def _byte_pieces(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            yield from iter(lambda: file.read(_PIECE_BYTES), b"")
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InterpError(f"{path} is a gzip file that is damaged or cut short ({first_line(error)}).") from None
    except OSError as error:
        raise InterpError(f"Cannot read {path}: {error.strerror}.") from error


def _decoded(path: Path) -> Iterator[str]:
    pieces = _byte_pieces(path)
    first = next(pieces, b"")
    for signature, kind in _BINARY.items():
        if first.startswith(signature):
            raise InterpError(f"{path} is {kind}. {_REMEDY}")
    encoding = next((name for bom, name in _BOMS if first.startswith(bom)), "utf-8")
    if encoding == "utf-8" and first[:2].count(0) == 1:  # UTF-16 without a BOM, starting with a Latin letter
        encoding = "utf-16-le" if first[0] else "utf-16-be"
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    for data in chain([first], pieces, [b""]):
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            bad = line + error.object[: error.start].decode(encoding, "ignore").count("\n")
            if encoding != "utf-8" or not _is_windows_1252(path):
                message = f"{path}, line {bad}: these bytes are not valid {encoding.upper()}. Save the file as UTF-8."
                raise InterpError(message) from None
            # All that came before was ASCII, which the two encodings share.
            decoder, text = codecs.getincrementaldecoder("cp1252")(), error.object.decode("cp1252")
            sample = re.findall(r"\w{0,12}[^\x00-\x7f]\w{0,12}", text)[0]
            warn(f"{path} is not UTF-8, so it was read as Windows-1252. Check that {sample!r} (line {bad}) is right.")
        line += text.count("\n")
        yield text


def _is_windows_1252(path: Path) -> bool:
    """Whether every byte is defined there, and none is a sign of UTF-8. A pipe cannot be read again to tell."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    return path.is_file() and all(
        decoder.decode(data).isascii() and not re.search(rb"[\x81\x8d\x8f\x90\x9d]", data)
        for data in _byte_pieces(path)
    )
