"""Labelled examples for probes: from rows to tokens, spans, splits and activations."""
