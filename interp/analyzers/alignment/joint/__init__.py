"""Many models in one space, and the parts of it that they share and do not."""
