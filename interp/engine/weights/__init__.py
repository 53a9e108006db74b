"""Views of a model's weights, computed on the side."""
