"""No artifact's folder holds the texts that it was fitted on, as words, as token ids or as activations."""

import json
import re
from itertools import chain
from pathlib import Path

import pytest
import safetensors.torch
import torch

import interp
from interp.analyzers.base.registry import _BUILT_IN, find_analyzer
from interp.analyzers.conformance import sample_data, sample_model
from interp.analyzers.conformance.samples import TAG
from tests.analyzers.needs import needs

pytestmark = pytest.mark.filterwarnings("ignore::interp.errors.InterpWarning")
SAVED = Path(__file__).parents[1] / "saved/format-1"


def quotations(folder, model):
    """Where the folder has a name of the sample texts, all of which end in `TAG`, or three of their ids in a row."""
    manifest = json.loads((folder / "artifact.json").read_bytes())
    manifest["data"].pop("levels", None)  # the names of a factor's levels, which here are texts
    written = json.dumps(manifest)
    found = ["words"] * bool(re.search(f" [A-F][a-z]+{TAG}", written))
    texts = model.tokenize([row["text"] for row in sample_data()])
    runs = {tuple(text.ids[:3]) for text in texts}
    acts = model.capture(texts, "resid_post.*")
    states = acts.stack("resid_post")[:, acts.mask].flatten(0, 1)
    for name, tensor in chain.from_iterable(
        safetensors.torch.load_file(path).items() for path in folder.rglob("*.safetensors")
    ):
        written += str(tensor.flatten().tolist()) if not tensor.is_floating_point() else ""
        if tensor.is_floating_point() and tensor.shape[-1:] == (model.d_model,) and tensor.numel():
            found += [name] * bool((torch.cdist(tensor.float().view(-1, model.d_model), states) < 0.05).any())
    return found + ["ids"] * any(str(run)[1:-1] in written for run in runs)


@pytest.mark.parametrize("name", [name for name in _BUILT_IN if hasattr(find_analyzer(name), "fit")])
def test_a_folder_quotes_none_of_the_data_and_its_artifact_still_draws(name, tmp_path):
    settings = needs(name)
    model, data = settings.pop("model", None) or sample_model(), settings.pop("data", sample_data())
    fitted = interp.fit(model, data, name, **settings)
    opened = interp.open(fitted.save(tmp_path))
    assert quotations(tmp_path, sample_model()) == []
    assert opened.describe() == fitted.describe()
    assert "Settings and provenance" in opened.to_html()
    assert (
        set(fitted.export_names or ()) - {"export/control-vector.gguf"}
        <= set(fitted.exports())
        <= set(fitted.export_names or ())
    )


@pytest.mark.parametrize("name", ["probe", "gss", "dc-sae", "dc-sae-steering"])
def test_an_earlier_artifact_keeps_its_texts_only_if_asked(name, tmp_path):
    earlier, model = interp.open(SAVED / name), sample_model()
    assert quotations(earlier.save(tmp_path / "bare"), model) == []
    assert quotations(earlier.save(tmp_path / "full", keep_texts=True), model)
    assert interp.open(tmp_path / "full").to_html() == earlier.to_html()


def test_the_prompts_behind_an_active_edit_are_not_saved(tmp_path):
    model = sample_model()
    with model.edit(interp.Replace("z.0", model.capture(sample_data()[0]["text"], "z.0", at=-1), at=-1)):
        fitted = interp.fit(model, sample_data(), "shadow")
    assert quotations(fitted.save(tmp_path), model) == []
