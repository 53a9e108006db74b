"""The dual-contrastive sparse autoencoder, and steering along its variation features."""

from interp.analyzers.dc_sae.analyzer import DCSAE
from interp.analyzers.dc_sae.fitted import FittedDCSAE
from interp.analyzers.dc_sae.steering import DCSAESteering, FittedDCSAESteering
from interp.analyzers.dc_sae.tracing import DCSAEResult

__all__ = ["DCSAE", "DCSAEResult", "DCSAESteering", "FittedDCSAE", "FittedDCSAESteering"]
