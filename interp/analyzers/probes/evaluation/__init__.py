"""Scores a predictor beside its controls, and shows them."""
