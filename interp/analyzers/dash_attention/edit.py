"""The edit that swaps layers of a model to DashAttention."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any, Literal, TypeVar

import torch
from interp_kernels import Backend, KernelError, Routing, SummaryCache, dash_attention, dash_routing
from jaxtyping import Bool, Int
from torch import Tensor

from interp.analyzers.dash_attention.summary_queries import SummaryQueries
from interp.engine import CachedAttend, Feed, Model, Site
from interp.errors import InterpError, counted

T = TypeVar("T")


@dataclass(frozen=True)
class DashAttention:
    """`with model.edit(DashAttention(gamma=2.0, layers=range(2, 30))):` makes those layers skip chunks of keys.

    It acts on interp's calls and on the user's own, `generate` included. Chunks count from each prompt's first
    real token, so padding changes nothing. The settings are those of `interp_kernels.dash_attention`.
    """

    gamma: float | Sequence[float] | Mapping[int, float] = 1.0
    """Larger is sparser, and 0 is dense. One number, a list that goes with `layers`, or `{layer: gamma}`."""
    _: KW_ONLY
    layers: Sequence[int] | int | None = None
    """By default those that have a gamma of their own, or else all that have no sliding window."""
    summary_queries: SummaryQueries | None = None
    """From `interp.fit(model, texts, "dash-attention")`. Without them a chunk's summary is its mean key."""
    chunk_size: int = 64
    alpha: float = 1.5
    prior: Literal["centered", "raw"] = "centered"
    sigma: float = 1e6
    backend: Backend = "auto"
    check_model: bool = True
    """Whether to refuse summary queries that were fitted on another model."""

    def __post_init__(self) -> None:
        if not isinstance(self.summary_queries, SummaryQueries | None):
            raise InterpError(
                f"`summary_queries` come from `interp.fit` or `interp.open`, and are not a "
                f"{type(self.summary_queries).__name__}."
            )
        if self.summary_queries is not None and self.summary_queries.chunk_size != self.chunk_size:
            raise InterpError(
                f"These summary queries were fitted for chunk_size={self.summary_queries.chunk_size}, not "
                f"{self.chunk_size}. Pass that chunk size, or fit them again."
            )
        nothing = torch.zeros(0, 1, 1, 1)  # the kernel checks its settings, and then has no work
        given: Any = list(self.gamma.values()) if isinstance(self.gamma, Mapping) else self.gamma
        with _as_interp_error():
            for gamma in given if isinstance(given, list | tuple) else [given]:
                dash_attention(nothing, nothing, nothing, torch.zeros(1, 1), gamma=gamma, **self._kernel_settings())

    def edits(self, model: Model) -> list["DashLayer"]:
        gammas = self._gammas(model)
        layers = layer_numbers(model, list(gammas) if self.layers is None else self.layers)
        if self.summary_queries is None:
            vectors = dict.fromkeys(layers, torch.zeros(model.n_kv_heads, model.d_head))
        else:
            vectors = self.summary_queries.vectors
            if self.check_model:
                self.summary_queries.check(model)
        for name, known in (("gamma", gammas), ("summary query", vectors)):
            if missing := [layer for layer in layers if layer not in known]:
                raise InterpError(f"There is no {name} for layer {missing[0]}, only for {list(known)}. Set `layers`.")
        settings = self._kernel_settings()
        checked = self.check_model and (self.summary_queries is None or self.summary_queries.check_model)
        return [DashLayer(f"z.{n}", gammas[n], vectors[n], settings, checked) for n in sorted(layers)]

    def _gammas(self, model: Model) -> dict[int, float]:
        if isinstance(self.gamma, Mapping):
            layers = layer_numbers(model, list(self.gamma), "`gamma` by layer")
            return dict(zip(layers, self.gamma.values(), strict=True))
        layers = layer_numbers(model, self.layers)
        if not isinstance(self.gamma, Sequence):
            return dict.fromkeys(layers, self.gamma)
        if len(self.gamma) != len(layers):
            raise InterpError(
                f"`gamma` lists {counted(len(self.gamma), 'number')} for {counted(len(layers), 'layer')}. Give the "
                "`layers` that it goes with."
            )
        return dict(zip(layers, self.gamma, strict=True))

    def _kernel_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("chunk_size", "alpha", "prior", "sigma", "backend")}


def layer_numbers(model: Model, layers: Sequence[int] | int | None, setting: str = "`layers`") -> list[int]:
    """Counted from 0; a negative one counts from the end, and None means all that have no sliding window."""
    attending = [site.layer or 0 for site in model.resolve("z.*")]
    whole = [layer for layer in attending if model.window(layer) is None]
    if model.n_layers and not whole:
        raise InterpError(f"Every layer of {model.name} has a sliding window, so DashAttention can replace none.")
    if layers is None:
        return whole
    count, layers = model.n_layers, [layers] if isinstance(layers, int) else layers
    if (
        not isinstance(layers, Sequence)
        or not layers
        or not all(type(n) is int and -count <= n < count for n in layers)
    ):
        raise InterpError(f"{setting} takes layer numbers from 0 to {count - 1} for {model.name}, not {layers!r}.")
    numbers = [layer % count for layer in layers]
    if len(set(numbers)) < len(numbers):
        raise InterpError(f"{setting} names a layer twice: {layers!r}.")
    if sliding := [layer for layer in numbers if layer not in whole]:
        raise InterpError(f"Layer {sliding[0]} has a sliding window, and stays dense. {setting} takes any of {whole}.")
    return numbers


@dataclass(frozen=True, eq=False, repr=False)
class DashLayer(CachedAttend):
    """One layer of a `DashAttention`."""

    gamma: float
    summary_query: Tensor
    settings: dict[str, Any]
    check_model: bool = True
    """Only recorded, in results."""

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["_placed"] = {}  # the summary query by device; not a field, since no caller gives it

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, site: Site, feed: Feed) -> Tensor:
        return self.attend_with(self.gamma, query, key, value, scale, feed)

    def attend_with(self, gamma: float, query: Tensor, key: Tensor, value: Tensor, scale: float, feed: Feed) -> Tensor:
        keys, valid = _filled(feed)
        # Under autocast the rotation leaves queries and keys wider than the values.
        tensors = query.to(value), key[:, :, :keys].to(value), value[:, :, :keys]
        return self._run(dash_attention, tensors, gamma, scale, valid=valid).transpose(1, 2).contiguous()

    def new_cache(self) -> SummaryCache:
        return SummaryCache()

    def append(
        self, cache: SummaryCache, query: Tensor, key: Tensor, value: Tensor, scale: float, site: Site, feed: Feed
    ) -> Tensor:
        real, starts = _padding(feed.key_positions)
        options = {"valid": None if starts is not None and starts == cache.starts else real, "cache": cache}
        out = self._run(dash_attention, (query.to(value), key, value), self.gamma, scale, **options, append=True)
        return out.transpose(1, 2).contiguous()

    def describe(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("site", "gamma", "summary_query", "check_model")}
        return {"type": "DashAttention", **own, **self.settings}

    def routing(self, gamma: float, query: Tensor, key: Tensor, scale: float, feed: Feed) -> Routing:
        keys, valid = _filled(feed)
        return self._run(dash_routing, (query, key[:, :, :keys]), gamma, scale, valid=valid)

    def _run(self, kernel: Callable[..., T], tensors: Sequence[Tensor], gamma: float, scale: float, **more: Any) -> T:
        placed, device = vars(self)["_placed"], tensors[0].device
        if device not in placed:
            with torch.inference_mode(False):
                placed[device] = self.summary_query.to(device)
        with _as_interp_error():
            return kernel(*tensors, placed[device], gamma=gamma, scale=scale, grid="sequence", **self.settings, **more)


@lru_cache(maxsize=1)  # every layer of a pass asks, and the answer takes time in proportion to the context
def _padding(key_positions: Int[Tensor, "batch key"]) -> tuple[Bool[Tensor, "batch key"], list[int] | None]:
    """Which keys are not padding, and where each row starts if all its padding is on the left."""
    real = key_positions >= 0
    starts = real.to(torch.uint8).argmax(1)
    return real, starts.tolist() if torch.equal(starts + real.sum(1), torch.full_like(starts, real.shape[1])) else None


def _filled(feed: Feed) -> tuple[int, Bool[Tensor, "batch key"] | None]:
    """How many keys there are up to the last query, since a static cache has spares, and which are not padding."""
    real, keys = _padding(feed.key_positions)[0], feed.key_positions.shape[1]
    if not real[:, -1].any() and feed.real.any():
        row, column = feed.real.nonzero()[0].tolist()
        as_key = int((feed.key_positions[row] == feed.positions[row, column]).nonzero())
        keys = as_key - column + feed.positions.shape[1]
    return keys, None if real[:, :keys].all() else real[:, :keys]


@contextmanager
def _as_interp_error() -> Iterator[None]:
    try:
        yield
    except KernelError as error:
        raise InterpError(f"DashAttention: {str(error).replace('`valid`', 'the attention mask')}") from None
