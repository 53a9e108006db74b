"""The part of `Model` that capturing, editing and generating are built on."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from interp.engine.architecture.architecture import Architecture, setting
from interp.engine.architecture.family import Family
from interp.engine.hooks.call_arguments import parameter_names
from interp.engine.hooks.hook_set import HookSet
from interp.engine.inference.lookup import find_architecture
from interp.engine.prompts.tokenization import Tokenized, Vocabulary
from interp.engine.runtime.float32 import Compute, float32_arithmetic, prefers_float32, quantised_layers
from interp.engine.runtime.footprint import Footprint
from interp.engine.runtime.matmul import HALF
from interp.engine.runtime.passes import evaluating, is_repacked
from interp.errors import InterpError


class Runner:
    """A module with its architecture, vocabulary and hooks, which are kept up to date if the module changes."""

    _architecture: Architecture
    _vocabulary: Vocabulary
    _hook_set: HookSet

    def __init__(
        self,
        module: nn.Module,
        *,
        tokenizer: Any = None,
        processor: Any = None,
        family: str | Family | None = None,
        bos: bool | None = None,
        name: str | None = None,
        revision: str | None = None,
        compute: Compute | None = None,
    ) -> None:
        self.compute = compute
        """The arithmetic of all our passes. None is float32 in `trace` and `predict`, and the model's own elsewhere."""
        self.module, self.tokenizer, self.processor = module, tokenizer, processor
        self._family, self._bos = family, bos
        architecture = self._find_architecture()
        self.name = name or getattr(architecture.module, "name_or_path", "") or type(module).__name__
        self.revision = revision
        """The commit that the weights came from, if interp fetched them."""
        self.reload: Callable[[], nn.Module] | None = None
        """Loads the same checkpoint again, in any process, if interp loaded it."""
        self._bind(architecture)

    @property
    def architecture(self) -> Architecture:
        """The module's current architecture. Its parts may have been replaced since `load`."""
        self._follow_module()
        return self._architecture

    @property
    def hook_set(self) -> HookSet:
        self._follow_module()
        return self._hook_set

    @property
    def vocabulary(self) -> Vocabulary:
        architecture = self.architecture
        if self._vocabulary.tokenizer is not self.tokenizer:
            self._vocabulary = self._read_vocabulary(architecture)
        return self._vocabulary

    def tokenize(self, inputs: Any, *, chat: Mapping[str, Any] | None = None) -> list[Tokenized]:
        """Each prompt as the ids that the model is fed."""
        if not self.architecture.reads_tokens:
            raise InterpError(f"{self.name} is not a Hugging Face text model, so it takes no prompts.")
        return self.vocabulary.tokenize(inputs, chat)

    @property
    def edits(self) -> list[Any]:
        """The edits now active, outermost first."""
        return self.hook_set.edits

    @property
    def modality(self) -> str:
        """The kind of input that the model takes: `text`, `image`, `audio` or `tensor`."""
        return self.architecture.modality

    @property
    def processed(self) -> bool:
        """Whether TransformerLens's compatibility mode has folded and centred its weights."""
        if not self.architecture.bridged:
            return False
        return bool(
            getattr(self.module, "_weights_processed", getattr(self.architecture.blocks[0], "compatibility_mode", 0))
        )

    @property
    def n_layers(self) -> int:
        return len(self.architecture.blocks)

    @property
    def n_heads(self) -> int:
        return self.architecture.n_heads

    @property
    def n_kv_heads(self) -> int:
        return self.architecture.n_kv_heads

    @property
    def d_model(self) -> int:
        return self.architecture.d_model

    @property
    def d_head(self) -> int:
        return self.architecture.d_head

    @property
    def device(self) -> torch.device:
        """Where inputs go, and where captures and weight views are gathered if the model is spread over several."""
        return self.architecture.device

    @property
    def dtype(self) -> torch.dtype:
        return self.architecture.dtype

    @property
    def in_float32(self) -> bool:
        """Whether our passes now compute in at least float32, whatever the dtype of the weights."""
        return self.compute == "float32" or (self.compute is None and prefers_float32())

    @property
    def activation_dtype(self) -> torch.dtype:
        """The dtype of the residual stream in our passes."""
        return torch.promote_types(self.dtype, torch.float32) if self.in_float32 else self.dtype

    @property
    def precision(self) -> torch.dtype:
        """The coarsest dtype that our passes compute a product in, which autocast or a quantised kernel may lower."""
        device, module = self.device.type, self.architecture.module
        if device == "cpu" and is_repacked(module):
            return torch.bfloat16
        if self.in_float32:
            return self.dtype if self.dtype not in HALF or quantised_layers(module) else torch.float32
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.dtype

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.architecture, self.activation_dtype.itemsize)

    @contextmanager
    def running(self, grad: bool = False) -> Iterator[None]:
        """The setting of our own passes: eval mode, and the arithmetic that `compute` asks for."""
        module = self.architecture.module
        with evaluating(module, grad), ExitStack() as arithmetic:
            if self.in_float32:
                arithmetic.enter_context(torch.autocast(self.device.type, enabled=False))
                arithmetic.enter_context(float32_arithmetic(module, self.dtype))
            yield

    @contextmanager
    def computing(self, compute: Compute) -> Iterator[None]:
        """Another choice of `compute`, for the length of the block."""
        chosen, self.compute = self.compute, compute
        try:
            yield
        finally:
            self.compute = chosen

    def accepted(self, **arguments: Any) -> dict[str, Any]:
        """The keyword arguments, among these, that the module's `forward` accepts."""
        return {name: value for name, value in arguments.items() if name in self._parameters}

    def _find_architecture(self) -> Architecture:
        return find_architecture(self.module, self._family)

    def _follow_module(self) -> None:
        if self._architecture.given is not self.module or self._architecture.outdated:
            self._bind(self._find_architecture())

    def _bind(self, architecture: Architecture) -> None:
        """Adopt a new architecture, with its vocabulary and hooks."""
        earlier = vars(self).copy()
        try:
            self._architecture, self._vocabulary = architecture, self._read_vocabulary(architecture)
            self._hook_set, self._parameters = HookSet.of(architecture), parameter_names(architecture.module)
            self._check_architecture()
        except BaseException:  # an architecture whose checks were interrupted must not pass for a checked one
            vars(self).update(earlier)
            raise

    def _read_vocabulary(self, architecture: Architecture) -> Vocabulary:
        size, context = (setting(architecture.config, name) for name in ("vocab_size", "max_position_embeddings"))
        if context and architecture.model_type in ("roberta", "xlm-roberta"):
            context -= 2  # their positions start after the padding index
        return Vocabulary(self.tokenizer, self._bos, size, context if context and context > 0 else None)

    def _check_architecture(self) -> None:
        """Called with each new architecture, before it is used."""
