"""A token's bytes, which may be only part of a character, and its place in a text."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

from interp.errors import InterpError


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    """The text of these tokens, special ones included."""
    core = _mistral_core(tokenizer)
    if core is None or hasattr(core, "id_to_byte_piece"):
        return tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    # With SentencePiece, mistral-common keeps special tokens only by leaving every piece undecoded.
    pieces = (core.id_to_piece(int(token)) for token in ids)
    return b"".join(_fallback_byte(piece) or piece.replace("▁", " ").encode() for piece in pieces).decode(
        errors="replace"
    )


def token_bytes(tokenizer: Any, token: int, text: str) -> bytes:
    """Of a token that decodes to `text`."""
    if "\ufffd" not in text and text:
        return text.encode()
    if text and hasattr(core := _mistral_core(tokenizer), "id_to_byte_piece"):
        return core.id_to_byte_piece(token)
    piece = tokenizer.convert_ids_to_tokens(token) or ""
    if byte := _fallback_byte(piece):
        return byte
    if not text:  # ByT5 decodes a lone byte to nothing
        return piece.encode("latin-1") if len(piece) == 1 and 127 < ord(piece) < 256 else b""
    return bytes(map(_byte_alphabet().__getitem__, piece)) if set(piece) <= _byte_alphabet().keys() else text.encode()


def align_pieces(text: str, pieces: Sequence[bytes], special: Sequence[bool]) -> list[tuple[int, int]]:
    """Each token's range of characters in `text`, for a tokenizer that gives none. An added token's is empty."""
    raw, starts = text.encode(), [0, *accumulate(len(character.encode()) for character in text)]
    ranges, done = [], 0
    for piece, may_be_added in zip(pieces, special, strict=True):
        # A tokenizer may put a space before a text, and after a special token; or leave one out.
        gap = len(raw) - done - len(raw[done:].lstrip())
        tries = ((0, piece), (gap, piece.lstrip()))
        found = next(((skip, part) for skip, part in tries if raw.startswith(part, done + skip)), None)
        if found is None and not may_be_added:
            raise InterpError(
                "Characters cannot be matched to tokens: this tokenizer gives no offsets, and its tokens do not spell "
                f"the text ({piece!r} for {raw[done : done + 20]!r}). Give token ids, whose spans count tokens."
            )
        skip, part = found or (0, b"")
        start, done = done + skip, done + skip + len(part)
        ranges.append((bisect_right(starts, start) - 1, bisect_left(starts, done)))
    return ranges


def _mistral_core(tokenizer: Any) -> Any:
    """The tokenizer of mistral-common's own inside transformers' wrapper; None for any other."""
    return getattr(getattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer", None), "tokenizer", None)


def _fallback_byte(piece: str) -> bytes:
    """SentencePiece spells a character that it lacks with pieces such as `<0xE6>`."""
    return bytes.fromhex(piece[3:5]) if re.fullmatch(r"<0x[0-9A-F]{2}>", piece) else b""


@cache
def _byte_alphabet() -> dict[str, int]:
    """The characters that stand for bytes in GPT-2's vocabulary, and in those built like it."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}
