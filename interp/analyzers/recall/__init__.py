"""Factual recall: a synthetic study of colliding facts, and localisation in a pretrained model."""

from interp.analyzers.recall.collisions import FactTable
from interp.analyzers.recall.localisation import Localisation
from interp.analyzers.recall.study import CollisionStudy
from interp.analyzers.recall.study_view import CollisionResult
from interp.analyzers.recall.two_blocks import TwoBlocks, train

__all__ = ["CollisionResult", "CollisionStudy", "FactTable", "Localisation", "TwoBlocks", "train"]
