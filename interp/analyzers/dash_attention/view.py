"""Loss against sparsity as a table and a plot, and a routing map for each layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from interp.analyzers.base.result import Result
from interp.analyzers.dash_attention.measuring import SparseLoss, SparsityPoint
from interp.report import Block, Curve, Curves, Fold, Note, Table, Verdict, figure_url, number, with_interval
from interp.stats import Estimate


@dataclass(frozen=True)
class RoutingFindings:
    chunk_size: int
    layers: list[int]
    tokens: int
    dense_loss: float
    points: list[SparsityPoint]


class DashRoutingResult(Result[RoutingFindings]):
    """Each of `points` scores `dash` and `top_k` at one target sparsity. Its `gammas` and `maps` go with `layers`."""

    def records(self) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [
            {"method": "dense", "target": 0.0, "sparsity": 0.0, "loss": self.found.dense_loss}
        ]
        rows += [
            {"method": method, "target": point.target, "sparsity": own.sparsity, "loss": own.loss}
            | {"over_dense_low": own.over_dense.low, "over_dense_high": own.over_dense.high}
            for point in self.found.points
            for method, own in (("dash", point.dash), ("top_k", point.top_k))
        ]
        return [row | {"perplexity": _perplexity(row["loss"])} for row in rows]

    def findings(self) -> list[Block]:
        summaries = "mean keys" if self.settings["summary_queries"] is None else "fitted summary queries"
        note = (
            f"{len(self.found.layers)} sparse layers, chunks of {self.found.chunk_size}, {summaries}, "
            f"{self.found.tokens:,} tokens scored. The model was not adapted to sparse attention, whereas the method's "
            "authors train theirs further."
        )
        *others, sparsest = self.found.points
        folded = [Fold(f"Routing at {point.dash.sparsity:.1%} sparsity", [self._maps(point)]) for point in others]
        beaten = {
            f"top-k blocks at {point.dash.sparsity:.0%} sparsity": point.dash_over_top_k.at_most < 0
            for point in self.found.points
        }
        return [
            Verdict.over("DashAttention", beaten)
            .comparing(
                f"The loss at {sparsest.dash.sparsity:.0%} sparsity",
                {"DashAttention": sparsest.dash.loss},
                {"top-k blocks": sparsest.top_k.loss},
                ".3f",
                lower_is_better=True,
            )
            .showing(curves := self._curves()),
            Note(note),
            self._table(),
            curves,
            self._maps(sparsest),
            *folded,
            self._gammas(),
        ]

    def _table(self) -> Table:
        def scores(loss: float) -> list[str]:
            return [number(loss, ".4f"), number(_perplexity(loss), ".2f")]

        rows = [["dense", "0.0%", *scores(self.found.dense_loss), "", ""]]
        for point in self.found.points:
            versus = with_interval(point.dash_over_top_k, "+.3f")
            for name, own, last in (("DashAttention", point.dash, versus), ("top-k blocks", point.top_k, "")):
                rows.append(
                    [name, f"{own.sparsity:.1%}", *scores(own.loss), with_interval(own.over_dense, "+.3f"), last]
                )
        caption = (
            "Sparsity is the measured share of visible chunks skipped in the sparse layers. Top-k reads as many chunks "
            "in each layer, ranked by the same summaries. Loss is in nats per token, and the 95% intervals "
            "resample runs of tokens."
        )
        return Table(
            ["attention", "sparsity", "loss", "perplexity", "minus dense", "minus top-k"], rows, caption=caption
        )

    def _curves(self) -> Curves:
        def curve(name: str, found: list[SparseLoss], control: bool) -> Curve:
            x = [0.0, *(100 * one.sparsity for one in found)]
            return Curve.of(name, x, [Estimate(0.0, 0.0, 0.0), *(one.over_dense for one in found)], control)

        curves = [
            curve("DashAttention", [point.dash for point in self.found.points], control=False),
            curve("top-k blocks", [point.top_k for point in self.found.points], control=True),
        ]
        return Curves(curves, "chunks skipped (%)", "loss above dense (nats per token)", "Loss against sparsity")

    def _maps(self, point: SparsityPoint) -> "RoutingMaps":
        return RoutingMaps(
            point.maps,
            self.found.layers,
            max(len(prompt["token_ids"]) for prompt in self.prompts),
            f"Routing by layer at {point.dash.sparsity:.1%} sparsity",
            "The longest prompt, averaged over KV heads. A token's own chunk, on the diagonal, is always read.",
        )

    def _gammas(self) -> Fold:
        columns = ["layer", *(f"gamma, sparsity for {point.target:.0%}" for point in self.found.points)]
        rows = [
            [
                str(layer),
                *(f"{p.gammas[i]:.3g}, {p.dash.sparsity_by_layer[i]:.1%}" for p in self.found.points),
            ]
            for i, layer in enumerate(self.found.layers)
        ]
        return Fold("Calibration by layer", [Table(columns, rows)])


@dataclass(frozen=True)
class RoutingMaps:
    """A small picture for each layer. It appears in pages only, through the template of any other plot."""

    maps: Sequence[Sequence[Sequence[float]]]
    layers: Sequence[int]
    tokens: int
    title: str
    caption: str
    x_label: ClassVar[str] = "key position"
    y_label: ClassVar[str] = "query position"
    template: ClassVar[str] = "curves"

    def terminal(self) -> None:
        return None

    def data_url(self) -> str:
        return figure_url(self)

    @property
    def style(self) -> dict[str, Any]:
        return {"font.size": 8}

    @property
    def inches(self) -> tuple[float, float]:
        rows, columns = self._panels
        return 1.4 * columns + 1.4, 1.45 * rows + 0.6

    @property
    def _panels(self) -> tuple[int, int]:
        columns = min(len(self.maps), 6)
        return -(-len(self.maps) // columns), columns

    def draw(self, figure: Any) -> None:
        rows, columns = self._panels
        grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
        for axes in grid.flat[len(self.maps) :]:
            axes.set_visible(False)
        for axes, layer, triangle in zip(grid.flat, self.layers, self.maps, strict=False):
            square = np.array([[*row, *[np.nan] * (len(triangle) - len(row))] for row in triangle], dtype=float)
            extent = (0, self.tokens, self.tokens, 0)
            picture = axes.imshow(square, cmap="Blues", vmin=0, vmax=1, extent=extent, interpolation="nearest")
            axes.text(0.97, 0.97, f"layer {layer}", transform=axes.transAxes, ha="right", va="top")
            axes.spines[["top", "right"]].set_visible(False)
        figure.supxlabel(self.x_label)
        figure.supylabel(self.y_label)
        figure.colorbar(picture, ax=grid, label="share of tokens that read the chunk", shrink=min(2 / rows, 1))


def _perplexity(loss: float) -> float | None:
    return math.exp(loss) if loss <= 700 else None
