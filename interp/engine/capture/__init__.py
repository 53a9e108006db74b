"""Reads activations: `Model.capture`."""
