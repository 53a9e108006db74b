"""Captures and edits the activations of a model that the user already has.

Analyzers import only from here. The names in `__all__` are promised to users; the others may change.
"""

from interp.engine.architecture.families import register_family
from interp.engine.architecture.family import Family
from interp.engine.architecture.tiny_models import tiny_module
from interp.engine.capture.media import audio_limits
from interp.engine.capture.pooling import Pool
from interp.engine.checks.gaps import relative_gap, tolerance
from interp.engine.checks.running import Check
from interp.engine.edits.edit import Ablate, AblateEverywhere, Add, Apply, Attend, CachedAttend, Cap, Edit, Replace
from interp.engine.fingerprint import Fingerprint
from interp.engine.frozen.freezing import FrozenBlock, FrozenPass, freeze
from interp.engine.frozen.maps import Biases, Chain, FrozenMLP, FrozenNorm, Linear, Units
from interp.engine.generation.decoding import Generation
from interp.engine.generation.monitors import Monitor
from interp.engine.inference.lookup import family
from interp.engine.loading.load import load
from interp.engine.loading.untrained import untrained_copy
from interp.engine.model import Model
from interp.engine.noise import NOISE
from interp.engine.positions import At, checked_at, locate
from interp.engine.prediction import (
    Prediction,
    doubtful_answers,
    refuse_mistyped,
    score_sequences,
    score_tokens,
    summarise,
)
from interp.engine.prompts.answers import Answers
from interp.engine.prompts.audio import Audio, read_audio
from interp.engine.prompts.prompt import AssumedId, Prompt, Score, as_prompts
from interp.engine.prompts.tokenization import Tokenized, Vocabulary, token_windows
from interp.engine.replay.replay import Replay
from interp.engine.replay.variants import Knockout, Patch, Variant
from interp.engine.residual import Component
from interp.engine.runtime.activations import Activations
from interp.engine.runtime.feed import Feed
from interp.engine.runtime.float32 import preferring_float32, prefers_float32
from interp.engine.runtime.matmul import HALF, OneDNNMatmul, batched_product, product
from interp.engine.runtime.memory import (
    Budget,
    at_once,
    is_out_of_memory,
    longest_first,
    memory_limit,
    release_memory,
    require_memory,
    slices,
    spending,
    trim_heap,
)
from interp.engine.runtime.passes import token_budget
from interp.engine.runtime.softmax import Softmax, capped
from interp.engine.runtime.transfers import indexes_for, pick, upload, widest
from interp.engine.sites import NUMBERED, PER_NEURON, Site
from interp.engine.versions import WeightChanges, without_adapters
from interp.engine.weights.norms import Norm
from interp.engine.weights.projections import Projection, upcast
from interp.engine.weights.rotary import Rotary
from interp.engine.weights.views import AttentionWeights, Unembedding, Weights

__all__ = [
    "Ablate",
    "Activations",
    "Add",
    "Apply",
    "At",
    "Attend",
    "Audio",
    "CachedAttend",
    "Check",
    "Edit",
    "Family",
    "Feed",
    "Generation",
    "Model",
    "Monitor",
    "Prompt",
    "Replace",
    "Replay",
    "Site",
    "family",
    "load",
    "register_family",
    "untrained_copy",
]
