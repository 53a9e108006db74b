"""Attaches hooks to a model's sites, and tells each one which tokens a pass holds."""
