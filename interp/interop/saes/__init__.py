"""SAELens's sparse autoencoders and transcoders, attached where their metadata says."""

from interp.interop.saes.attached import AttachedSAE
from interp.interop.saes.attaching import attach_sae
from interp.interop.saes.features import FeatureActivations
from interp.interop.saes.sources import sae_ids

__all__ = ["attach_sae"]
