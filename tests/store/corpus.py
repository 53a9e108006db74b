"""A small corpus of token ids, and a store's files."""

import random

from tests.models import VOCAB

_DRAW = random.Random(0)
CORPUS = [
    {"text": [_DRAW.randrange(VOCAB) for _ in range(_DRAW.randint(2, 30))], "label": i % 2, "note": f"row {i}"}
    for i in range(40)
]
SITES = ["resid_post.1", "z.0"]
SMALL = {"shard_tokens": 120}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}
