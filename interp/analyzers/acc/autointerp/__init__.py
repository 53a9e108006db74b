"""Automatic interpretation of a circuit's signals: their top token pairs, and a scored description."""
