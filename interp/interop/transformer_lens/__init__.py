"""What interp makes, in TransformerLens's forms: captures as an `ActivationCache`, and edits as hooks."""

from interp.interop.transformer_lens.cache import to_cache
from interp.interop.transformer_lens.hooks import to_hooks

__all__ = ["to_cache", "to_hooks"]
