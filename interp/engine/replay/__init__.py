"""Reruns the same prompts under many patches, recomputing only what a patch can change."""
