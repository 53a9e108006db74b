"""The dual-contrastive sparse autoencoder, and steering along its variation features."""

from interp.analyzers.dc_sae.analyzer import DCSAE
from interp.analyzers.dc_sae.steering import DCSAESteering

__all__ = ["DCSAE", "DCSAESteering"]
