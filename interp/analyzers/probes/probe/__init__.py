"""`probe`: a probe on activations, its trajectories, and live monitoring."""
