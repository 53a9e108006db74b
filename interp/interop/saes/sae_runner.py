"""Runs an SAE by its own `forward`, so that every architecture and normalisation is SAELens's arithmetic."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine import upcast
from interp.engine.runtime.passes import evaluating
from interp.errors import InterpError

_UNFOLDED = {
    "expected_average_only_in": "sae.fold_activation_norm_scaling_factor(factor)",
    "covariance_whitening": "sae.fold_activation_whitening(...)",
}
_PER_TOKEN = ("constant_norm_rescale", "layer_norm")
_LARGEST_CODE = 2**24
"""Entries of dense features to hold at once: 64 MiB in float32."""


class SAERunner:
    """Encodes and decodes with a SAELens SAE."""

    def __init__(self, sae: Any, heads: int) -> None:
        """`heads` is how many the site has side by side."""
        from sae_lens import TemporalSAE, Transcoder
        from sae_lens.saes.batchtopk_sae import BatchTopK

        mode = sae.cfg.normalize_activations
        if mode in _UNFOLDED:
            raise InterpError(
                f"This SAE was trained on inputs scaled by {mode!r}, and does not hold that scaling, so its features "
                f"would be wrong. Load it by its release's name, or call {_UNFOLDED[mode]} with the training's values."
            )
        if isinstance(getattr(sae, "activation_fn", None), BatchTopK):
            raise InterpError(
                "A BatchTopK SAE in training picks features across the batch, so a token's would depend on the other "
                "prompts. Attach the folder that `sae.save_inference_model(folder)` writes."
            )
        self.sae, self._heads = sae, heads
        self.transcodes = isinstance(sae, Transcoder)
        self.d_in, self.d_sae = sae.cfg.d_in, sae.cfg.d_sae
        self.d_out = sae.cfg.d_out if self.transcodes else self.d_in
        self.reads_context = isinstance(sae, TemporalSAE)
        """Whether a token's features depend on the tokens before it."""
        self.scales_each_token = mode in _PER_TOKEN and not self.transcodes
        self.tokens_at_once = max(_LARGEST_CODE // self.d_sae, 1)

    def run(
        self, x: Float[Tensor, "batch column d_in"], change: Callable[[Tensor], Tensor] | None = None
    ) -> tuple[Float[Tensor, "batch column d_sae"], Float[Tensor, "batch column d_out"]]:
        """The features, after any `change`, and what the SAE makes of them."""
        sae, seen = self.sae, []
        if x.shape[-1] != self.d_in:
            raise InterpError(f"This SAE reads vectors of width {self.d_in}, but its site gives {x.shape[-1]}.")

        def visit(_: Any, args: Any, features: Tensor) -> Tensor:
            features = features.to_dense()
            seen.append(features if change is None else change(features))
            return seen[-1]

        by_head = sae.hook_z_reshaping_mode and not self.transcodes
        given = (x.unflatten(-1, (self._heads, -1)) if by_head else x).to(sae.W_dec)
        keeps_error, sae._use_error_term = sae._use_error_term, False
        try:
            with evaluating(sae, torch.is_grad_enabled()), sae.hook_sae_acts_post.register_forward_hook(visit):
                output = sae(given)
        finally:
            sae._use_error_term = keeps_error
        if len(seen) != 1:
            raise InterpError(f"{type(sae).__name__} does not pass its features through `hook_sae_acts_post` once.")
        return seen[0].to(x), output.flatten(2).to(x)

    def direction(self, feature: int) -> Float[Tensor, "d_out"]:
        """What one unit of a feature adds to the output, with any scaling that the decoder applies."""
        rescale = getattr(self.sae.cfg, "rescale_acts_by_decoder_norm", False)
        row = self.sae.W_dec[feature].detach()
        row = upcast(row)
        if self.sae.cfg.normalize_activations == "constant_scalar_rescale":
            return row / self.sae.cfg.activation_normalization_factor
        return row / row.norm() if rescale else row.clone()
