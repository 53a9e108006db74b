"""Writes what every built-in analyzer saves, on the sample model: `python -m tests.saved.write NEW_FOLDER`.

Run it once, when a format gets a new number. The folders that exist are what users have, and are never rewritten.
"""

import shutil
import sys
import warnings
from pathlib import Path

import interp
from interp.analyzers.base.registry import _BUILT_IN, find_analyzer
from interp.analyzers.conformance import sample_data, sample_model, sample_prompts
from tests.analyzers.needs import needs

SITE = "resid_post.1"


def fit_dc_sae(checkpoint):
    rows = [{"text": row["text"], "work": i // 4, "rendition": i % 4} for i, row in enumerate(sample_data()[:12])]
    return interp.fit(sample_model(), rows, "dc-sae", latents=4, k=2, steps=2, baselines=None, checkpoint=checkpoint)


def write(folder):
    folder.mkdir()
    interp.capture(sample_model(), sample_data()[:3], SITE, out=folder / "store")
    for name in _BUILT_IN:
        settings, kind = needs(name), find_analyzer(name)
        model, data = settings.pop("model", None) or sample_model(), settings.pop("data", sample_data())
        prompts = settings.pop("prompts", sample_prompts())
        if hasattr(kind, "run"):
            interp.trace(model, prompts, name, **settings).save(folder / f"{name}.json")
        if hasattr(kind, "fit"):
            interp.fit(model, data, name, **settings).save(folder / name)
    fit_dc_sae(folder / "dc-sae-checkpoint")
    shutil.rmtree(folder / "dc-sae-checkpoint/activations")  # a store, and there is one already


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore", category=interp.InterpWarning):
        write(Path(sys.argv[1]))
