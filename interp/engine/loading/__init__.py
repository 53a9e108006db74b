"""Makes a `Model`: from a checkpoint, from the user's module, or with random weights."""
