"""A store through SAELens's trainer, and the result back on the model."""

import pytest
import torch

import interp
from tests.models import tiny_model


def rows(seed, count):
    return torch.randint(97, (count, 16), generator=torch.Generator().manual_seed(seed)).tolist()


@pytest.mark.parametrize(("site", "output_site"), [("resid_post.1", None), ("mlp_in.1", "mlp_out.1")])
def test_what_is_trained_explains_other_activations(site, output_site, tmp_path):
    model = tiny_model("gpt2")
    store = interp.capture(
        model, [{"input_ids": row} for row in rows(0, 200)], [site, output_site or site], out=tmp_path / "store"
    )
    settings = {"features": 128, "k": 16, "steps": 300, "batch_size": 128, "learning_rate": 5e-3}
    sae = interp.train_sae(store, site, output_site=output_site, out=tmp_path / "sae", **settings)
    acts = model.capture(rows(1, 20), [site, output_site or site])
    target, made = acts[output_site or site][:, 1:].flatten(0, 1), sae(acts[site][:, 1:].flatten(0, 1)).detach()
    explained = float(1 - (made - target).square().sum() / (target - target.mean(0)).square().sum())
    assert explained > 0.6
    for given in (sae, tmp_path / "sae"):
        found = interp.attach_sae(model, given).capture(rows(1, 20))
        assert found.explained_variance == pytest.approx(explained, abs=1e-3)
        assert found.active[:, 1:].float().mean() == pytest.approx(16, rel=0.1)
    with pytest.raises(interp.InterpError, match="exists already"):
        interp.train_sae(store, site, out=tmp_path / "sae")
