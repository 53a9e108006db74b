"""What fine-tuning changed: a model against its base."""

from interp.analyzers.diff.analyzer import Diff

__all__ = ["Diff"]
