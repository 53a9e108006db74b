"""Two models: the map between them, how well it holds on held-out items, and its controls."""
