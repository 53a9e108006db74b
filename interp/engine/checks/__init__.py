"""Self-checks: verify a family record against the model's own activations on a few tokens."""
