"""Hooks a model that the user already has. These names are all that an analyzer may use of it."""

from interp.engine.activations import Activations
from interp.engine.answers import Answers
from interp.engine.audio import Audio, read_audio
from interp.engine.checks import Check, relative_gap, tolerance
from interp.engine.editing import EditSource
from interp.engine.edits import Ablate, Add, Apply, Attend, Edit, Replace
from interp.engine.families import family, register_family
from interp.engine.family_record import Family
from interp.engine.feed import Feed
from interp.engine.fingerprint import Fingerprint
from interp.engine.generation import Generation
from interp.engine.loading import load
from interp.engine.media import hearing
from interp.engine.miniatures import miniature
from interp.engine.model import Model
from interp.engine.monitors import Monitor
from interp.engine.norms import HeadNorm, Norm
from interp.engine.pooling import Pool
from interp.engine.positions import At, checked_at, locate
from interp.engine.prediction import Prediction, score_sequences, spacing_doubts, summarise, unspaced
from interp.engine.products import FastProducts, product
from interp.engine.projections import Projection, widened
from interp.engine.prompts import Prompt, Score, as_prompts
from interp.engine.replay import Replay
from interp.engine.residual import Component, Decomposition
from interp.engine.rotary import Rotary
from interp.engine.sites import Site
from interp.engine.softmax import Softmax, capped
from interp.engine.tokens import Tokenized, Vocabulary
from interp.engine.untrained import untrained_copy
from interp.engine.variants import Patch, Variant
from interp.engine.watching import Watch
from interp.engine.weights import AttentionWeights, MLPWeights, Unembedding, Weights

__all__ = [
    "Ablate",
    "Activations",
    "Add",
    "Answers",
    "Apply",
    "At",
    "Attend",
    "AttentionWeights",
    "Audio",
    "Check",
    "Component",
    "Decomposition",
    "Edit",
    "EditSource",
    "Family",
    "FastProducts",
    "Feed",
    "Fingerprint",
    "Generation",
    "HeadNorm",
    "MLPWeights",
    "Model",
    "Monitor",
    "Norm",
    "Patch",
    "Pool",
    "Prediction",
    "Projection",
    "Prompt",
    "Replace",
    "Replay",
    "Rotary",
    "Score",
    "Site",
    "Softmax",
    "Tokenized",
    "Unembedding",
    "Variant",
    "Vocabulary",
    "Watch",
    "Weights",
    "as_prompts",
    "capped",
    "checked_at",
    "family",
    "hearing",
    "load",
    "locate",
    "miniature",
    "product",
    "read_audio",
    "register_family",
    "relative_gap",
    "score_sequences",
    "spacing_doubts",
    "summarise",
    "tolerance",
    "unspaced",
    "untrained_copy",
    "widened",
]
