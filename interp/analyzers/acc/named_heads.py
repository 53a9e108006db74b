"""Starts a circuit from heads that the user names, whatever they write."""

import re

from interp.analyzers.acc.circuit import Node
from interp.analyzers.acc.stream import Stream
from interp.engine import Model, Tokenized, locate
from interp.errors import InterpError

_NAME = re.compile(r"(?:z\.)?(-?\d+)\.(\d+)(?:@(.+?)(?:->(.+))?)?")
_ALSO = 0.5
"""Without a source, those that get at least this share of the largest weight are explained, the attention sink
only if it is the only one."""


def named_firings(model: Model, stream: Stream, prompt: Tokenized, names: list[str]) -> dict[Node, float]:
    """The messages that `9.1`, `9.1@DEST` or `9.1@DEST->SOURCE` stand for, with their attention weights."""
    nodes = {}
    for name in names:
        if (match := _NAME.fullmatch(name.strip())) is None:
            raise InterpError(f"acc.head is written '9.1', '9.1@DEST' or '9.1@DEST->SOURCE', not {name!r}.")
        (site,) = model.resolve(f"z.{match[1]}.{match[2]}")
        assert site.layer is not None
        assert site.head is not None
        for dest in _positions(prompt, match[3] or "-1"):
            (row,) = stream.rows([(site.layer, site.head, dest)])
            strong = [source for source, weight in enumerate(row) if weight >= _ALSO * max(row)]
            strong = [source for source in strong if source] or strong
            for source in strong if match[4] is None else _positions(prompt, match[4]):
                if source > dest:
                    raise InterpError(f"In acc.head={name!r}, the source lies after the destination.")
                nodes[Node(site.layer, "head", site.head, dest, source)] = row[source]
    return nodes


def _positions(prompt: Tokenized, place: str) -> list[int]:
    at = int(place) if re.fullmatch(r"-?\d+", place) else place
    return list(locate(at, len(prompt), prompt.spans, f"the prompt {prompt}"))
