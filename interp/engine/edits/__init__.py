"""Changes activations: `Model.edit`."""
