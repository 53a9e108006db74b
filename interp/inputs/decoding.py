"""A file's bytes as text, in the encodings that editors and spreadsheets save."""

import codecs
import re
from pathlib import Path

from interp.errors import InterpError, warn

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BINARY = {b"PK\x03\x04": "a spreadsheet or zip file", b"\xd0\xcf\x11\xe0": "a spreadsheet", b"\x1f\x8b": "compressed"}


def read_text(path: Path) -> str:
    """The file's text, with every line ending as a line feed."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InterpError(f"Cannot read {path}: {error.strerror}.") from error
    for signature, kind in _BINARY.items():
        if data.startswith(signature):
            raise InterpError(f"{path} is {kind}. Save it as CSV (UTF-8) or JSON Lines.")
    text = _decode(data, path).lstrip("\ufeff").removesuffix("\x1a")
    if "\0" in text:
        raise InterpError(f"{path} is not a text file: it holds NUL bytes. Save it as CSV (UTF-8) or JSON Lines.")
    return re.sub(r"\r+\n|\r", "\n", text)


def _decode(data: bytes, path: Path) -> str:
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), "utf-8")
    if encoding == "utf-8" and data[:2].count(0) == 1:  # UTF-16 without a BOM, starting with a Latin letter
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    if encoding == "utf-8" and data.decode("utf-8", "ignore").isascii():  # no sign of UTF-8 elsewhere in it
        try:
            text = data.decode("cp1252")
        except UnicodeDecodeError:
            pass
        else:
            sample = re.findall(r"\w{0,12}[^\x00-\x7f]\w{0,12}", text)[0]
            warn(f"{path} is not UTF-8, so it was read as Windows-1252. Check that {sample!r} (line {line}) is right.")
            return text
    raise InterpError(f"{path}, line {line}: these bytes are not valid {encoding.upper()}. Save the file as UTF-8.")
