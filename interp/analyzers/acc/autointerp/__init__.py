"""What the signals of a circuit respond to."""
