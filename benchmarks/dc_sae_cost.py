"""A DC-SAE's training step against SAELens's TopK, and a fit's memory against the size of its corpus.

python -m benchmarks.dc_sae_cost step
python -m benchmarks.dc_sae_cost memory    # writes 3 GB to a temporary folder
"""

import argparse
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

import interp
from benchmarks.timing import compare, peak_gigabytes
from interp.analyzers.dc_sae.catalogue import Rendition, RenditionWindow
from interp.analyzers.dc_sae.sampling import BatchSampler
from interp.analyzers.dc_sae.settings import DictionarySettings
from interp.analyzers.dc_sae.training import DictionaryTrainer
from interp.engine import tiny_module

D, TOKENS = 768, 32
SIZES = [(1024, 32, 8, 21), (8192, 64, 16, 7), (65536, 100, 8, 3)]
"""Latents and actives in all, positions in each of a batch's 50 windows, and pairs of timings."""


def step(width: int, active: int, positions: int, pairs: int) -> None:
    """Ours draws its batch, encodes a second view and has both contrastive losses. The peer is handed the anchors."""
    from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    windows, mean = torch.randn(100, TOKENS, D) / D**0.5, torch.zeros(D)
    renditions = [Rendition(str(row // 5), str(row), [RenditionWindow(row, 0, None)]) for row in range(len(windows))]
    settings = DictionarySettings(
        latents=width // 2, k=active // 2, positions=positions, warm_up=0, ramp=0, view="resample"
    )
    sampler, trainer = (
        BatchSampler(renditions, windows.__getitem__, settings, "resample"),
        DictionaryTrainer(settings, D, mean.device),
    )
    x = sampler.batch(0, mean, 1.0).anchors.flatten(0, 1)
    for sparse in (False, True):
        sizes = {"d_in": D, "d_sae": width, "k": active, "rescale_acts_by_decoder_norm": False}
        sae = TopKTrainingSAE(TopKTrainingSAEConfig(**sizes, use_sparse_activations=sparse))
        peer = SAETrainer(SAETrainerConfig(10**9, len(x), lr_end=3e-5), sae, iter(()))
        timing = compare(lambda: trainer.step(sampler.batch(trainer.done, mean, 1.0)), partial(peer.step, x), pairs)
        print(f"{width} latents, {active} active, {len(x)} tokens, {'sparse' if sparse else 'dense'} peer: {timing}")


def capture(folder: Path, rows: int) -> None:
    model = interp.load(tiny_module("gpt2", hidden_size=D, num_hidden_layers=1))
    ids = np.random.default_rng(0).integers(97, size=(rows, TOKENS)).tolist()
    data = [{"text": text, "work": row // 10, "rendition": row % 10} for row, text in enumerate(ids)]
    interp.capture(model, data, "embed", out=folder)


def fit(folder: Path) -> float:
    with warnings.catch_warnings(action="ignore", category=interp.InterpWarning):
        interp.fit(None, folder, "dc-sae", steps=50, evaluated=500, baselines=None)
    return peak_gigabytes()


def memory() -> None:
    """Each in a new process. Both stores are larger than the 0.5 GB that a store keeps mapped."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for rows in (6_000, 30_000):
            with tempfile.TemporaryDirectory() as folder:
                pool.submit(capture, Path(folder), rows).result()
                peak = pool.submit(fit, Path(folder)).result()
            print(f"{rows:,} rows, {rows * TOKENS * D * 4 / 1e9:.1f} GB of activations: peak {peak:.2f} GB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["step", "memory"])
    if parser.parse_args().what == "memory":
        memory()
    else:
        for size in SIZES:
            step(*size)
