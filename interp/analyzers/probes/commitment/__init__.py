"""`commitment`: how early in its reasoning a model's outcome is settled."""
