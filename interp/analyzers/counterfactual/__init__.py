"""What patching and ablation share: clean and corrupt pairs, metrics, templates and mean activations."""
