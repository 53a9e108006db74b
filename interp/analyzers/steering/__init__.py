"""Steers: three methods that fit an edit, with one evaluation and one export."""
