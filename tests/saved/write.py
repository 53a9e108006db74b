"""Writes what every built-in analyzer saves, on the sample model: `python -m tests.saved.write NEW_FOLDER`.

Run it when there are new kinds of file. The folders that exist are what users have, and are never rewritten.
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
    """Only what no other folder has a sample of."""
    have = {path.name for path in Path(__file__).parent.glob("*/*")}
    folder.mkdir()
    for file, made in samples().items():
        if file not in have:
            made(folder / file)


def samples():
    def analyzed(name, verb, **more):
        def saved(path):
            settings = needs(name) | more
            model, data = settings.pop("model", None) or sample_model(), settings.pop("data", sample_data())
            prompts = settings.pop("prompts", sample_prompts())
            verb(model, prompts if verb is interp.trace else data, name, **settings).save(path)

        return saved

    def checkpoint(path):
        fit_dc_sae(path)
        shutil.rmtree(path / "activations")  # a store, and there is one already

    kinds = {name: find_analyzer(name) for name in _BUILT_IN}
    tracing = {"replacement": "noise", "draws": 2, "site": "mlp_out"}
    replies = {"data": sample_data(), "factors": None, "judge": len, "controls": 1, "max_new_tokens": 3}
    return {
        "store": lambda path: interp.capture(sample_model(), sample_data()[:3], SITE, out=path),
        "dc-sae-checkpoint": checkpoint,
        **{f"{name}.json": analyzed(name, interp.trace) for name, kind in kinds.items() if hasattr(kind, "run")},
        **{name: analyzed(name, interp.fit) for name, kind in kinds.items() if hasattr(kind, "fit")},
        "causal-tracing.json": analyzed("activation-patching", interp.trace, **tracing),
        "commitment-by-sentence.json": analyzed("commitment", interp.trace, by="sentence", inject=" it met."),
        "contrast-from-replies": analyzed("contrast", interp.fit, **replies),
        "series.json": lambda path: interp.series(
            [sample_model(0), sample_model(1)], sample_prompts()[:1], "lens"
        ).save(path),
    }


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore", category=interp.InterpWarning):
        write(Path(sys.argv[1]))
