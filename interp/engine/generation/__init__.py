"""Follows a model token by token: `Model.generate` and `Model.watch`."""
