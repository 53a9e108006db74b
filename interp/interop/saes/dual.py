"""The DC-SAE as a SAELens architecture. Importing this module registers it, since SAELens has no plug-in discovery.

from interp.interop.saes.dual import DualTopKSAE
sae = DualTopKSAE.load_from_disk("dcsae/")
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from sae_lens import TopKSAE, TopKSAEConfig, register_sae_class
from sae_lens.registry import SAE_CLASS_REGISTRY
from sae_lens.saes.sae import SAEMetadata
from sae_lens.saes.topk_sae import TopK
from torch import Tensor, nn

from interp.engine import Site
from interp.engine.sites import NUMBERED, UNNUMBERED
from interp.interop.transformer_lens.names import hook_name

__all__ = ["DualTopKSAE", "DualTopKSAEConfig"]

ARCHITECTURE = "dc_sae"


@dataclass
class DualTopKSAEConfig(TopKSAEConfig):
    """`d_sae` and `k` count both branches. The identity branch's latents come first."""

    d_identity: int = 0
    k_identity: int = 0

    @classmethod
    def architecture(cls) -> str:
        return ARCHITECTURE


class BranchTopK(nn.Module):
    def __init__(self, d_identity: int, k_identity: int, k_variation: int) -> None:
        super().__init__()
        self.d_identity, self.identity, self.variation = d_identity, TopK(k_identity), TopK(k_variation)

    def forward(self, pre: Tensor) -> Tensor:
        return torch.cat([self.identity(pre[..., : self.d_identity]), self.variation(pre[..., self.d_identity :])], -1)


class DualTopKSAE(TopKSAE):
    """A TopK SAE that takes its top k within each of two branches."""

    cfg: DualTopKSAEConfig

    def get_activation_fn(self) -> BranchTopK:
        return BranchTopK(self.cfg.d_identity, self.cfg.k_identity, self.cfg.k - self.cfg.k_identity)


if ARCHITECTURE not in SAE_CLASS_REGISTRY:
    register_sae_class(ARCHITECTURE, DualTopKSAE, DualTopKSAEConfig)


def build_sae(weights: Mapping[str, Tensor], k: int, site: str, branch: int | None, **metadata: Any) -> TopKSAE:
    """From the weights of two equal branches with `k` active in each: the whole, or one as a stock TopK SAE."""
    d_sae, d_in = weights["W_dec"].shape
    own = slice(None) if branch is None else slice(branch * d_sae // 2, (branch + 1) * d_sae // 2)
    shared: dict[str, Any] = {"d_in": d_in, "device": "meta", **site_config(site, **metadata)}
    sae: TopKSAE
    if branch is None:
        sae = DualTopKSAE(DualTopKSAEConfig(d_sae=d_sae, k=2 * k, d_identity=d_sae // 2, k_identity=k, **shared))
    else:
        sae = TopKSAE(TopKSAEConfig(d_sae=d_sae // 2, k=k, **shared))
    parts = {"W_enc": weights["W_enc"][:, own], "b_enc": weights["b_enc"][own], "W_dec": weights["W_dec"][own]}
    parts["b_dec"] = weights["b_dec"]
    sae.load_state_dict({name: part.contiguous().clone() for name, part in parts.items()}, assign=True)
    sae.cfg.device = "cpu"
    return sae.to("cpu")


def site_config(site: str, output_site: str | None = None, **metadata: Any) -> dict[str, Any]:
    """The part of an SAE's config that says where it belongs, from a store's names of sites."""
    found, output = _site(site), None if output_site is None else _site(output_site)
    metadata |= {} if output is None else {"hook_name_out": hook_name(output), "hook_head_index_out": output.head}
    metadata |= {} if found.path is None else {"model_class_name": "AutoModelForCausalLM"}
    return {
        "reshape_activations": "hook_z" if found == Site("z", found.layer) and output is None else "none",
        "metadata": SAEMetadata(
            hook_name=hook_name(found), hook_head_index=found.head, model_from_pretrained_kwargs={}, **metadata
        ),
    }


def _site(stored: str) -> Site:
    kind, *numbers = stored.split(".")
    if kind in (*NUMBERED, *UNNUMBERED):
        return Site(kind, *map(int, numbers))  # type: ignore[arg-type]
    return Site("module", path=stored.removeprefix("module:"))


def sae_files(sae: TopKSAE) -> dict[str, bytes]:
    """What `save_model` writes, by name."""
    with TemporaryDirectory() as folder:
        return {Path(path).name: Path(path).read_bytes() for path in sae.save_model(folder)}
