"""Displacement alignment of real models: `python -m benchmarks.alignment DATA WORK [--only PART ...]`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import interp
from benchmarks.alignment_stores import TEXT, arguments, kept, store

Stores = Callable[[str], interp.Store]
HELD_OUT = 1000
TAXONOMY = {
    "bird": "sparrow eagle owl penguin parrot duck",
    "fish": "salmon trout shark tuna cod eel",
    "insect": "ant bee moth beetle wasp cricket",
    "tree": "oak pine birch willow maple elm",
    "fruit": "apple banana cherry mango pear grape",
    "vehicle": "car truck bus bicycle tractor van",
    "furniture": "chair table sofa bed desk wardrobe",
    "clothing": "shirt coat dress skirt trousers scarf",
    "tool": "hammer screwdriver wrench drill chisel shovel",
    "sport": "tennis football golf rugby boxing hockey",
    "emotion": "anger joy fear sadness disgust envy",
    "metal": "iron copper gold silver zinc tin",
}
"""Model-written."""


def text(stores: Stores, work: Path) -> None:
    settings = {"rank": 128, "held_out": HELD_OUT}
    pair = {"target": stores("distilbert"), "untrained": stores("distilbert-untrained")}
    kept(interp.fit(None, stores("minilm"), "alignment", **pair, **settings), work, "text")
    pair = {"target": stores("minilm"), "untrained": stores("minilm-untrained")}
    brief = {"layers": False, "permutations": 0}
    kept(interp.fit(None, stores("distilbert"), "alignment", **pair, **settings, **brief), work, "text-reversed")
    own = interp.fit(None, stores("minilm"), "alignment", target=stores("minilm-untrained"), **settings, **brief)
    kept(own, work, "text-own-untrained")
    concepts = interp.fit(None, stores("minilm"), "alignment", target=stores("distilbert"), level="concept",
                          untrained=stores("distilbert-untrained"), rank=16, layers=False)  # fmt: skip
    kept(concepts, work, "text-concepts")


def vision(stores: Stores, work: Path) -> None:
    fitted = interp.fit(None, stores("dinov2"), "alignment", target=stores("resnet"), rank=32, held_out=HELD_OUT)
    kept(fitted, work, "vision")


def across(stores: Stores, work: Path) -> None:
    """Ten classes allow ranks up to 4. The default is 2."""
    for rank in (None, 3, 4):
        settings = {"level": "concept", "rank": rank, "layers": False}
        kept(
            interp.fit(None, stores("captions"), "alignment", target=stores("dinov2"), **settings),
            work,
            f"across-{rank}",
        )


def tuning(stores: Stores, work: Path) -> None:
    """The prediction is that fine-tuning lowers displacement in deep layers, and leaves pointwise similarity."""
    align = partial(interp.fit, None, stores("distilbert"), "alignment", target=stores("sst2"), held_out=HELD_OUT)
    grids = kept(align(rank=128, permutations=0), work, "tuning")["layers"]
    for kind in ("displacement", "pointwise"):
        print(kind, "by layer:", *(f"{row[layer]:.3f}" for layer, row in enumerate(grids[kind])))
    for site in ("resid_post.0", "resid_post.5"):
        kept(align(whiten=False, layers=False, permutations=0, site=site, target_site=site), work, f"raw-{site}")


def joint(stores: Stores, work: Path) -> None:
    for name, (first, *others), rank in (
        ("joint-text", ("minilm", "distilbert"), 128),
        ("joint-three", ("minilm", "distilbert", "sst2"), 128),
        ("joint-vision", ("dinov2", "resnet"), 32),
    ):
        settings = {"targets": list(map(stores, others)), "rank": rank, "held_out": HELD_OUT}
        kept(interp.fit(None, stores(first), "joint-alignment", **settings), work, name)


def hierarchy(_: Stores, work: Path) -> None:
    rows = [{"text": parent, "label": parent} for parent in TAXONOMY]
    rows += [{"text": w, "label": w, "parent": parent} for parent, words in TAXONOMY.items() for w in words.split()]
    kept(interp.fit(TEXT["minilm"], rows, "hierarchy", targets=[TEXT["distilbert"]]), work, "hierarchy")


def main() -> None:
    parts = {part.__name__: part for part in (text, vision, across, tuning, joint, hierarchy)}
    given = arguments(__doc__, *parts)
    for name in given.only:
        parts[name](partial(store, given.data, given.work), given.work)


if __name__ == "__main__":
    main()
