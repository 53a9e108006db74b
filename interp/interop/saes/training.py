"""Feeds a store to SAELens's trainer."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from interp.errors import InterpError
from interp.store import Store
from interp.version import versions

_SAMPLE = 8192
"""Tokens on which means, scales and a transcoder's threshold are measured."""


def train_sae(
    store: Store | str | os.PathLike[str],
    site: str,
    *,
    output_site: str | None = None,
    features: int | None = None,
    k: int = 32,
    steps: int = 2000,
    batch_size: int = 1024,
    learning_rate: float = 1e-3,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
) -> Any:
    """`interp.train_sae(store, "resid_post.6", out="sae/")` trains a TopK SAE, with `k` active features.

    With an `output_site` it is a transcoder that predicts that site, trained as BatchTopK and returned as JumpReLU.
    By default there are 8 features for each dimension. Each row's first token, an attention sink, is left out.
    It returns a SAELens object, which `attach_sae` takes, as it does the new folder `out`.
    """
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    store = store if isinstance(store, Store) else Store(store)
    sites = [store.site_name(name) for name in (site, output_site) if name is not None]
    if out is not None and (folder := Path(out).expanduser()).exists() and (folder.is_file() or any(folder.iterdir())):
        raise InterpError(f"{out} exists already. Name a new folder.")
    skip = int(store.modality == "text" and not store.pooled and store.at is None)
    sample = next(_batches(store, sites, _SAMPLE, seed, skip))
    width = sample[0].shape[1]
    features = features or 8 * width
    if not (0 < k <= features and steps > 0 and learning_rate > 0):
        raise InterpError(f"`steps` and `learning_rate` must be positive, and `k` from 1 to the {features} features.")
    if sample[-1].shape[1] != width:
        raise InterpError(f"A transcoder is trained between sites of one width, not {width} and {sample[1].shape[1]}.")
    means, scales = [one.mean(0) for one in sample], [one.var(0).mean().sqrt() for one in sample]
    if not all(scale > 0 for scale in scales):
        raise InterpError(
            f"{' or '.join(sites)} is the same for every token of this store, so there is nothing to learn."
        )

    def standardised(batch: list[Tensor]) -> Tensor:
        return torch.cat([(one - mean) / scale for one, mean, scale in zip(batch, means, scales, strict=True)], dim=1)

    config = SAETrainerConfig(
        total_training_samples=steps * batch_size,
        train_batch_size_samples=batch_size,
        lr=learning_rate,
        lr_end=learning_rate / 10,
        lr_decay_steps=steps // 5,
        device="cuda" if torch.cuda.is_available() else "cpu",
        dead_feature_window=max(steps // 10, 10),
    )
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(seed)
        student = _student(width, features, k, transcodes=output_site is not None)
        SAETrainer(config, student, map(standardised, _batches(store, sites, batch_size, seed, skip))).fit()
    with torch.no_grad():
        student.cpu().fold_W_dec_norm()
        encoder = student.W_enc * scales[-1] / scales[0]
        weights = {"W_enc": encoder, "b_enc": student.b_enc * scales[-1] - means[0] @ encoder}
        weights |= {"W_dec": student.W_dec, "b_dec": student.b_dec * scales[-1] + means[-1]}
        sae = _finished(store, sites, weights, k, skip, sample[0])
    if out is not None:
        sae.save_model(folder)
    return sae


def _batches(store: Store, sites: list[str], size: int, seed: int, skip: int) -> Iterator[list[Tensor]]:
    """Without end. One seed gives every site the same order of tokens."""
    for epoch in count():
        batch = None
        for batch in zip(*(store.token_batches(s, size, seed=seed + epoch, skip=skip) for s in sites), strict=True):
            yield [one.reshape(len(one), -1).float() for one in batch]
        if batch is None:
            raise InterpError("This store has no token but the first of each row.")


def _student(width: int, features: int, k: int, transcodes: bool) -> Any:
    import sae_lens

    sizes = {"d_in": width, "d_sae": features, "k": k, "apply_b_dec_to_input": False}
    if not transcodes:
        return sae_lens.TopKTrainingSAE(sae_lens.TopKTrainingSAEConfig(**sizes))

    class Transcoding(sae_lens.BatchTopKTrainingSAE):
        """SAELens trains only autoencoders. This one is given its target as the input, and encodes another."""

        def training_forward_pass(self, step_input: Any) -> Any:
            self.read, target = step_input.sae_in.chunk(2, dim=1)
            return super().training_forward_pass(replace(step_input, sae_in=target))

        def process_sae_in(self, _: Tensor) -> Tensor:
            return self.read

    return Transcoding(sae_lens.BatchTopKTrainingSAEConfig(**sizes))


def _finished(store: Store, sites: list[str], weights: dict[str, Tensor], k: int, skip: int, sample: Tensor) -> Any:
    import sae_lens

    from interp.interop.saes.dual import site_config

    width, features = weights["W_enc"].shape
    origin = {"model_name": store.model["name"], "prepend_bos": store.model.get("adds_bos")}
    origin |= {"seqpos_slice": [skip or None, None], "trained_by": f"interp {versions()['interp']}"}
    config = {"d_in": width, "d_sae": features, "apply_b_dec_to_input": False, **site_config(*sites, **origin)}
    if len(sites) == 1:
        sae = sae_lens.TopKSAE(sae_lens.TopKSAEConfig(k=k, **config))
    else:
        sample = sample[: max(2**26 // features, 1)]
        least = (
            (sample @ weights["W_enc"] + weights["b_enc"]).flatten().topk(k * len(sample), sorted=False).values.min()
        )
        weights["threshold"] = least.clamp(min=0).repeat(features)
        sae = sae_lens.JumpReLUTranscoder(sae_lens.JumpReLUTranscoderConfig(d_out=width, **config))
    sae.load_state_dict(weights)
    return sae.eval()
