"""SAELens's sparse autoencoders and transcoders, attached where their metadata says."""

from interp.interop.saes.attached import AttachedSAE
from interp.interop.saes.attaching import attach_sae
from interp.interop.saes.features import Features

__all__ = ["AttachedSAE", "Features", "attach_sae"]
