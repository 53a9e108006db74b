"""What analyzers that learn from data share: corpus windows, the training step and adjustable steers."""
