"""How a token that holds part of a character is written, in results and in reports: `東⟨e6 9d⟩`."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

_LABEL = re.compile(r".*⟨([0-9a-f]{2}(?: [0-9a-f]{2})*)⟩", re.DOTALL)


def label_pieces(pieces: Sequence[bytes]) -> list[str]:
    """Each of these consecutive tokens' text. Part of a character is that character and the bytes: `東⟨e6 9d⟩`."""
    whole = b"".join(pieces).decode(errors="surrogateescape")
    starts = [0, *accumulate(len(character.encode(errors="surrogateescape")) for character in whole)]
    labels = []
    for piece, end in zip(pieces, accumulate(map(len, pieces)), strict=True):
        try:
            labels.append(piece.decode())
        except UnicodeDecodeError:
            touched = whole[bisect_right(starts, end - len(piece)) - 1 : bisect_left(starts, end)]
            labels.append(f"{touched.encode(errors='ignore').decode()}⟨{piece.hex(' ')}⟩")
    return labels


def join_tokens(labels: Iterable[str]) -> str:
    """The text that consecutive tokens spell, from the labels that `Vocabulary.tokens` gave them."""
    parts = (
        bytes.fromhex(found[1]) if (found := _LABEL.fullmatch(label)) else label.encode(errors="replace")
        for label in labels
    )
    return b"".join(parts).decode(errors="backslashreplace")
