"""Where a clean prompt's spans lie in its corrupt text."""

import re
from difflib import SequenceMatcher

from interp.engine import Model, Prompt
from interp.errors import InterpError


def carried_spans(model: Model, prompt: Prompt) -> dict[str, list[int]]:
    """The spans in the corrupt text, for those whose ends a word-by-word comparison of the texts can place."""
    spans = {name: span for name, span in prompt.spans.items() if name not in prompt.corrupt_spans}
    if not spans or not isinstance(prompt.text, str) or not isinstance(prompt.corrupt, str):
        return {}
    ours, theirs = (re.findall(r"\s*\w+|\s*\S|\s+", text) for text in (prompt.text, prompt.corrupt))
    offsets: dict[int, set[int]] = {}
    # With as many words, the nth plays the nth's role: two swapped names must not each be followed.
    same_places = [
        ("equal" if x == y else "replace", i, i + 1, i, i + 1)
        for i, (x, y) in enumerate(zip(ours, theirs, strict=False))
    ]
    blocks = same_places if len(ours) == len(theirs) else SequenceMatcher(None, ours, theirs, False).get_opcodes()
    for tag, a, b, c, d in blocks:
        start, end, their_start, their_end = (
            len("".join(w[:i])) for w, i in ((ours, a), (ours, b), (theirs, c), (theirs, d))
        )
        space = prompt.text[start : start + 1] == prompt.corrupt[their_start : their_start + 1] == " "
        shared = end - start if tag == "equal" else int(space and tag == "replace")
        for here, there in [*((start + i, their_start + i) for i in range(shared + 1)), (end, their_end)]:
            offsets.setdefault(here, set()).add(there)
    carried: dict[str, list[int]] = {}
    for name, (start, end) in spans.items():
        if start in offsets and end in offsets and (span := (max(offsets[start]), min(offsets[end])))[0] < span[1]:
            try:
                carried.update(model.tokenize([Prompt(prompt.corrupt, spans={name: span})])[0].spans)
            except InterpError:  # it cuts a token there; this matters only if the span is patched
                continue
    return carried
