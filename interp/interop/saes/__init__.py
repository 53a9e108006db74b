"""SAELens's sparse autoencoders and transcoders, attached where their metadata says."""

from interp.interop.saes.attached import AttachedSAE
from interp.interop.saes.attaching import attach_sae, given_sae
from interp.interop.saes.edits import FEATURES, require_editable
from interp.interop.saes.features import FeatureActivations, pull_back
from interp.interop.saes.sources import sae_ids
from interp.interop.saes.training import train_sae

__all__ = ["attach_sae", "train_sae"]
