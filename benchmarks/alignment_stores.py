"""The stores that the alignment and Shadow Casting benchmarks share. Each model runs once, and WORK keeps them."""

import argparse
import gzip
import json
from pathlib import Path

import numpy as np
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import interp
from interp.engine import untrained_copy

TEXT = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased",
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
_SIDE = 112
_RESIZED = {"size": {"shortest_edge": _SIDE}}
VISION = {
    "dinov2": ("facebook/dinov2-small", ["resid_post.*", "final_norm"], {"crop_size": _SIDE}),
    "resnet": ("microsoft/resnet-50", ["resnet.encoder.stages.*"], {"crop_pct": 1.0}),
}
_CAPTIONS = ("{}", "a {}", "a photo of a {}", "a {} for sale", "a small grey picture of a {}")


def arguments(description: str, *parts: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="a folder with banking77.jsonl.gz and fashion-mnist-4000.npz")
    parser.add_argument("work", type=Path, help="where the stores and the pages are kept")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    return parser.parse_args()


def queries(data: Path) -> list[dict]:
    """The 3,080 test queries of Banking77."""
    with gzip.open(data / "banking77.jsonl.gz", "rt", encoding="utf-8") as file:
        return [{"text": row["text"], "label": row["label"]} for row in map(json.loads, file) if row["split"] == "test"]


def pictures(data: Path) -> list[dict]:
    """The first 200 of each class of Fashion-MNIST."""
    with np.load(data / "fashion-mnist-4000.npz") as file:
        images, labels, names = file["images"], file["labels"], file["class_names"]
    chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:200] for label in range(len(names))]))
    return [{"image": images[index], "label": str(names[labels[index]])} for index in chosen]


def store(data: Path, work: Path, key: str) -> interp.Store:
    """`key` is one of TEXT or VISION, a text model with `-untrained`, or `captions`: MiniLM on the classes' names."""
    try:
        return interp.Store(work / key)
    except interp.InterpError:  # not made yet, or not finished
        pass
    if key in VISION:
        name, sites, options = VISION[key]
        model = interp.load(
            name, device="cpu", processor=AutoImageProcessor.from_pretrained(name, **_RESIZED, **options)
        )
        return interp.capture(model, pictures(data), sites, pool="model", out=work / key)
    if key == "captions":
        names = sorted({row["label"] for row in pictures(data)})
        rows = [{"text": caption.format(name.lower()), "label": name} for name in names for caption in _CAPTIONS]
    else:
        rows = queries(data)
    model = interp.load(TEXT["minilm" if key == "captions" else key.removesuffix("-untrained")], device="cpu")
    model = untrained_copy(model) if key.endswith("-untrained") else model
    return interp.capture(model, rows, "resid_post.*", pool="mean", out=work / key)


def kept(fitted: interp.Artifact, work: Path, name: str) -> interp.Artifact:
    """Printed, and saved in WORK with its page."""
    print(f"\n== {name}\n{fitted}", flush=True)
    (fitted.save(work / "fitted" / name) / "report.html").write_text(fitted.to_html(), encoding="utf-8")
    return fitted
