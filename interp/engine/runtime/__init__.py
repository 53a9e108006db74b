"""What every forward pass needs: token positions, eval mode, batches, matrix products and captured tensors."""
