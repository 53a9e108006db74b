"""Where a model keeps its parts: family records, one bound to a module, and the names of its sites."""
