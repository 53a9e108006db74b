"""Hooks a model that the user already has. These names are all that an analyzer may use of it."""

from interp.engine.architecture.families import family, register_family
from interp.engine.architecture.family import Family
from interp.engine.capture.media import audio_limits
from interp.engine.capture.pooling import Pool
from interp.engine.checks import Check, relative_gap, tolerance
from interp.engine.edits.applying import EditSource
from interp.engine.edits.edit import Ablate, Add, Apply, Attend, Edit, Replace
from interp.engine.fingerprint import Fingerprint
from interp.engine.generation.decoding import Generation
from interp.engine.generation.monitors import Monitor
from interp.engine.generation.watch import Watch
from interp.engine.loading.load import load
from interp.engine.loading.random_models import tiny_module, untrained_copy
from interp.engine.model import Model
from interp.engine.positions import At, checked_at, locate
from interp.engine.prediction import Prediction, score_sequences, spacing_doubts, summarise, unspaced
from interp.engine.prompts.answers import Answers
from interp.engine.prompts.audio import Audio, read_audio
from interp.engine.prompts.prompt import Prompt, Score, as_prompts
from interp.engine.prompts.tokenization import Tokenized, Vocabulary
from interp.engine.replay.replay import Replay
from interp.engine.replay.variants import Patch, Variant
from interp.engine.residual import Component, Decomposition
from interp.engine.runtime.activations import Activations
from interp.engine.runtime.feed import Feed
from interp.engine.runtime.matmul import OneDNNMatmul, product
from interp.engine.runtime.softmax import Softmax, capped
from interp.engine.sites import Site
from interp.engine.weights.norms import HeadNorm, Norm
from interp.engine.weights.projections import Projection, upcast
from interp.engine.weights.rotary import Rotary
from interp.engine.weights.views import AttentionWeights, MLPWeights, Unembedding, Weights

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
    "Feed",
    "Fingerprint",
    "Generation",
    "HeadNorm",
    "MLPWeights",
    "Model",
    "Monitor",
    "Norm",
    "OneDNNMatmul",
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
    "audio_limits",
    "capped",
    "checked_at",
    "family",
    "load",
    "locate",
    "product",
    "read_audio",
    "register_family",
    "relative_gap",
    "score_sequences",
    "spacing_doubts",
    "summarise",
    "tiny_module",
    "tolerance",
    "unspaced",
    "untrained_copy",
    "upcast",
]
