"""The Jacobian lens: reads a layer through the mean Jacobian of the last residual, here and at later positions."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from jaxtyping import Float
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from interp.analyzers.base.resuming import resumable_loop
from interp.analyzers.base.settings import checked
from interp.analyzers.lens.analyzer import site_after
from interp.analyzers.lens.fitted import FittedLens, LensFit, chosen_layers, held_out_kl, split_windows
from interp.analyzers.lens.view import LensResult
from interp.engine import Edit, Feed, Model, OneDNNMatmul, Prompt, Site, at_once, require_memory, slices, upcast, upload
from interp.errors import InterpError, first_line
from interp.progress import progress_bar
from interp.store import Store

_MOST_ROWS = 64


@dataclass(frozen=True, eq=False, repr=False)
class AddToward(Edit):
    """Adds a unit direction, times `strength` and the length of each token's own residual."""

    direction: Tensor
    strength: float

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        lengths = upcast(value).norm(dim=-1, keepdim=True)
        return value + (self.strength * lengths * upload(self.direction, value.device)).to(value.dtype)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedJacobianLens(FittedLens):
    """`with model.edit(lens.steer(model, " Paris", layers=6)):` also steers towards a token."""

    remark: ClassVar[str] = (
        "It shows what a state would come to say, at any later token, and is not trained for this KL."
    )

    @classmethod
    def published(cls, path: str | os.PathLike[str]) -> Self:
        """From a `.pt` file of `anthropics/jacobian-lens` or TransformerLens. Only tensors and plain data are read."""
        try:
            saved = torch.load(Path(path).expanduser(), map_location="cpu", weights_only=True)
        except Exception as error:  # torch raises many kinds for a damaged or unsafe file
            raise InterpError(f"Cannot read {path} as tensors and plain data: {first_line(error)}") from None
        try:
            by_layer = {int(layer): matrix.float() for layer, matrix in saved["J"].items()}
            matrices, count = (
                torch.stack([by_layer[layer] for layer in sorted(by_layer)]),
                int(saved.get("n_prompts", 0)),
            )
            about = dict(saved.get("metadata") or {})
            if matrices.shape[1:] != (saved["d_model"],) * 2 or not matrices.isfinite().all():
                raise ValueError
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError):
            raise InterpError(f"{path} is not a Jacobian lens, which has a square `J` for each layer.") from None
        data = {"layers": sorted(by_layer), "texts": count, "held_out": None}
        model = {"name": str(about.get("model_name") or "an unnamed model"), "named": "model_name" in about}
        return cls(analyzer=JacobianLens.name, settings={}, model=model, data=data, tensors={"matrices": matrices})

    def check(self, source: Model | Store) -> None:
        super().check(source)
        if isinstance(source, Store):
            return
        width, top = self.tensors["matrices"].shape[-1], self.found.layers[-1]
        if width != source.d_model or top >= source.n_layers - 1:
            raise InterpError(
                f"This lens is for a width of {width} and over {top + 1} layers, which {source.name} lacks."
            )
        names = {str(name).rpartition("/")[2].lower() for name in (self.model["name"], source.name)}
        if self.check_model and self.model.get("named") and len(names) > 1:
            raise InterpError(f"This lens is for {self.model['name']}, not {source.name}. Or set check_model=False.")

    def direction(self, model: Model, token: str | int, layer: int) -> Float[Tensor, "d_model"]:
        """The unit direction after this layer that raises a token most: its row of `W_U J`."""
        self.check(model)
        if len(ids := [token] if isinstance(token, int) else model.vocabulary.encode_apart(token)) != 1:
            raise InterpError(f"{token!r} is {len(ids)} tokens, {model.vocabulary.tokens(ids)}. Choose one.")
        model.vocabulary.check_ids(ids)
        if (layer := model.layer(layer)) not in (layers := self.found.layers):
            raise InterpError(f"This lens has the layers {layers}, not {layer}.")
        column = model.weights.unembedding().folded(ids).weight[:, 0].cpu().float()
        return torch.nn.functional.normalize(column @ self.tensors["matrices"][layers.index(layer)], dim=0)

    def steer(
        self, model: Model, token: str | int, layers: int | Sequence[int], strength: float = 0.5, **where: Any
    ) -> list[Edit]:
        """`strength` is a share of each residual's own length. `at` and `tokens` are as for any edit."""
        numbers = [layers] if isinstance(layers, int) else layers
        return [AddToward(f"resid_post.{i}", self.direction(model, token, i), strength, **where) for i in numbers]


@checked
@dataclass(frozen=True, kw_only=True)
class JacobianLens:
    """Jacobian lens: what a layer's state would come to say, by its mean effect on the last residual."""

    layers: int | list[int] | None = None
    """By default all but the last. Higher ones are faster."""
    texts: PositiveInt = 100
    """At most so many windows. Each takes one backward pass for each dimension of the stream."""
    length: PositiveInt = 128
    """Of a window, in tokens."""
    skip: NonNegativeInt = 16
    """The first positions, which are left out."""
    test_windows: NonNegativeInt = 16
    """Held out for the comparison with the logit lens. With 0, every text is fitted on."""
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "jacobian-lens"
    artifact_type: ClassVar[type] = FittedJacobianLens
    result_type: ClassVar[type] = LensResult

    def fit(self, model: Model | None, data: Any) -> FittedJacobianLens:
        counts = self.texts, self.test_windows
        model, windows, held = split_windows(model, data, self.length, self.skip + 2, counts, self.seed)
        layers, width = chosen_layers(model, self.layers, first=0), model.d_model
        require_memory(8 * len(layers) * width**2, model.device, f"A lens of {len(layers)} layers", "Choose fewer.")
        total = torch.zeros(len(layers), width, width, device=model.device)

        def add(ids: list[int]) -> None:
            total.add_(self._jacobians(model, layers, ids, bar.update))

        with progress_bar(len(windows) * width, "jacobian-lens", " rows") as bar, OneDNNMatmul(model.device):
            resumable_loop(add, windows, [total])
            matrices = total / len(windows)
            tested = held_out_kl(model, layers, matrices, torch.zeros(len(layers), width), held) if held else None
        return FittedJacobianLens.of(self, model, LensFit(layers, len(windows), tested), tensors={"matrices": matrices})

    def _jacobians(
        self, model: Model, layers: list[int], ids: list[int], advance: Any
    ) -> Float[Tensor, "layer out in"]:
        """Copies of one text go forward once, and each backward pass gives one row for each copy."""
        sites, width, counted = [*map(site_after, layers)], model.d_model, slice(self.skip, len(ids) - 1)
        copies = at_once(1.4 * (model.n_layers - layers[0]) * model.footprint.layer(len(ids)), min(width, _MOST_ROWS))
        with torch.enable_grad():
            acts = model.capture([Prompt(ids[:-1])] * copies, [*sites, "resid_post.-1"], grad=True)
        last, rows = acts["resid_post.-1"], []
        for some in slices(width, copies):
            seed = torch.zeros(last.shape)
            seed[range(some.stop - some.start), counted, range(some.start, some.stop)] = 1
            seed = upload(seed, last.device, last.dtype)
            gradients = torch.autograd.grad(last, [acts[site] for site in sites], seed, retain_graph=True)
            rows.append(torch.stack([one[: some.stop - some.start, counted].float().mean(1) for one in gradients]))
            advance(some.stop - some.start)
        return torch.cat(rows, dim=1)
