"""DC-SAE and its controls over three seeds: spoken digits through whisper-tiny, and ten translations through GPT-2.

python -m benchmarks.dc_sae DATA STORES digits        # DATA holds spoken-digits-1500.npz
python -m benchmarks.dc_sae DATA STORES verses        # and verses-10-translations.jsonl.gz
python -m benchmarks.dc_sae DATA STORES steering      # after verses

Each corpus is captured once, into STORES. `--tuning` uses other rows, on which settings may be chosen with `--set`.
"""

import argparse
import gzip
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import interp

GPT2, WHISPER = "openai-community/gpt2", "openai/whisper-tiny"
CHAPTERS, TUNING_CHAPTERS, VERSES, TOKENS = 40, 24, 8, 32
TARGETS = ("YLT", "BBE", "OEB")
"""One for each seed."""


def short_whisper() -> interp.Model:
    """Its first second of positions. The whole would spend 30 times the work on the silence that pads a digit."""
    module = transformers.WhisperModel.from_pretrained(WHISPER).eval()
    encoder, module.config.max_source_positions = module.encoder, 50
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:50].clone())
    return interp.load(module, processor=transformers.WhisperFeatureExtractor(chunk_length=1))


def digits(data: Path, tuning: bool) -> list[dict[str, Any]]:
    """Takes 0 to 9 are the test. Tuning sees only the others, and holds out takes 10 to 14."""
    held = dict(np.load(data / "spoken-digits-1500.npz"))
    clips = np.split(held["audio"], held["offsets"][1:-1])
    return [
        {
            "audio": interp.Audio(clip, int(held["sample_rate"])),
            "work": int(digit),
            "rendition": index,
            "performer": str(speaker),
            "split": "test" if take < (15 if tuning else 10) else "train",
        }
        for index, (clip, digit, speaker, take) in enumerate(
            zip(clips, held["digit"], held["speaker"], held["take"], strict=True)
        )
        if not (tuning and take < 10)
    ]


def verses(data: Path, tuning: bool, model: interp.Model) -> list[dict[str, Any]]:
    """The first tokens of the first verses of chapters drawn at random. Tuning has other chapters."""
    chapters = defaultdict(list)
    with gzip.open(data / "verses-10-translations.jsonl.gz", "rt", encoding="utf-8") as file:
        for verse in map(json.loads, file):
            chapters[f"{verse['book']} {verse['chapter']}"].append(verse)
    names = np.random.default_rng(0).permutation(list(chapters)).tolist()
    words = model.vocabulary
    return [
        {"text": words.decode(words.encode(text)[:TOKENS]), "work": name, "key": verse["verse"]}
        | {"rendition": translation, "performer": translation}
        for name in (names[CHAPTERS:][:TUNING_CHAPTERS] if tuning else names[:CHAPTERS])
        for verse in chapters[name][:VERSES]
        for translation, text in verse["en"].items()
    ]


def fit(corpus: str, data: Path, folder: Path, tuning: bool, **settings: Any) -> interp.Artifact:
    if (folder / "manifest.json").exists() and not (folder / "finished.jsonl").exists():
        return interp.fit(None, folder, "dc-sae", **settings)
    if corpus == "digits":
        return interp.fit(
            short_whisper(), digits(data, tuning), "dc-sae", site="resid_post.2", store=folder, **settings
        )
    model = interp.load(GPT2, device="cpu")
    return interp.fit(model, verses(data, tuning, model), "dc-sae", site="resid_post.3", store=folder, **settings)


def figures(metrics: Any, prefix: str = "") -> dict[str, float]:
    if isinstance(metrics, dict) and "value" not in metrics:
        return {key: x for name, part in metrics.items() for key, x in figures(part, f"{prefix}.{name}").items()}
    return {} if metrics is None else {prefix[1:]: metrics["value"] if isinstance(metrics, dict) else metrics}


def summarise(runs: list[dict[str, float]]) -> None:
    for name in runs[0]:
        values = np.array([run[name] for run in runs if name in run])
        spread = values.std(ddof=1) if len(values) > 1 else np.nan
        print(f"{name:48} {values.mean():.3f} ± {spread:.3f}   {np.round(values, 3).tolist()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("stores", type=Path)
    parser.add_argument("corpus", choices=["digits", "verses", "steering"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--set", type=json.loads, default={}, metavar="JSON")
    given = parser.parse_args()
    steering, runs = given.corpus == "steering", []
    store = given.stores / f"{'verses' if steering else given.corpus}{'-tuning' * given.tuning}"
    model = interp.load(GPT2, device="cpu") if steering else None
    for seed in given.seeds:
        saved = Path(f"{store}-{seed}")
        if steering:
            toward = TARGETS[seed % len(TARGETS)]
            fitted = interp.fit(model, store, "dc-sae-steering", sae=saved, toward=toward, seed=seed, **given.set)
        else:
            fewer = {"baselines": ["plain", "alpha-0"]} if runs else {}  # shuffled works for the first seed alone
            fitted = fit(given.corpus, given.data, store, given.tuning, seed=seed, **fewer | given.set)
        fitted.save(f"{saved}{'-steer' * steering}")
        print(fitted, flush=True)
        runs.append(figures(fitted.metrics))
    summarise(runs)


if __name__ == "__main__":
    main()
