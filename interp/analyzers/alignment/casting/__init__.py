"""Shadow Casting: a source model runs once, and small modules on any target learn from its cached features."""
