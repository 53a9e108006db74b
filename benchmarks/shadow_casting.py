"""Shadow Casting between real models: `python -m benchmarks.shadow_casting DATA WORK [--only PART ...]`."""

from functools import partial
from pathlib import Path

import numpy as np

import interp
from benchmarks.alignment import HELD_OUT, Stores
from benchmarks.alignment_stores import arguments, kept, store


def shadow_of(stores: Stores, work: Path, key: str) -> Path:
    return interp.fit(None, stores(key), "shadow").save(work / "fitted" / f"shadow-{key}")


def text(stores: Stores, work: Path) -> None:
    settings = {"shadow": shadow_of(stores, work, "minilm"), "held_out": HELD_OUT}
    kept(interp.fit(None, stores("distilbert"), "cast", **settings), work, "cast-text")
    kept(interp.fit(None, stores("distilbert"), "cast", **settings, whiten_source=False), work, "cast-text-centred")


def outside(stores: Stores, work: Path) -> None:
    """The test queries are not in the shadow at all."""
    target, source = stores("distilbert"), stores("minilm")
    ids = np.arange(len(source))
    cached = np.random.default_rng(0).permutation(ids)[HELD_OUT:]
    shadow = interp.fit(None, {"id": cached, "minilm": source.read("resid_post.5")[cached]}, "shadow")
    data = {"id": ids, "label": list(target.rows["label"]), "distilbert": target.read("resid_post.5")}
    kept(interp.fit(None, data, "cast", shadow=shadow), work, "cast-outside")


def fusion(stores: Stores, work: Path) -> None:
    settings = {"shadow": shadow_of(stores, work, "minilm"), "held_out": HELD_OUT, "method": "fusion"}
    kept(interp.fit(None, stores("distilbert"), "cast", **settings), work, "cast-fusion")


def vision(stores: Stores, work: Path) -> None:
    settings = {"shadow": shadow_of(stores, work, "dinov2"), "held_out": HELD_OUT, "hidden": 1024}
    kept(interp.fit(None, stores("resnet"), "cast", **settings), work, "cast-vision")


def main() -> None:
    parts = {part.__name__: part for part in (text, outside, fusion, vision)}
    given = arguments(__doc__, *parts)
    for name in given.only:
        parts[name](partial(store, given.data, given.work), given.work)


if __name__ == "__main__":
    main()
