"""Fitted summary queries: the artifact of `interp fit dash-attention`."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from interp.analyzers.base.artifact import Artifact
from interp.errors import counted
from interp.report import Block, Curve, Curves, Fold, Table, Verdict, number


@dataclass(frozen=True)
class LayerLosses:
    """The held-out routing loss of each layer."""

    layer: list[int]
    held_out_loss: list[float]
    held_out_loss_of_mean_keys: list[float]


@dataclass(frozen=True)
class RoutingLosses:
    """The same as means over the layers."""

    held_out_loss: float
    held_out_loss_of_mean_keys: float
    by_layer: LayerLosses


@dataclass(frozen=True, kw_only=True)
class SummaryQueryFindings:
    metrics: RoutingLosses
    layers: list[int]
    chunk_size: int
    prompts: int
    held_out: int
    tokens: int


class SummaryQueries(Artifact[SummaryQueryFindings]):
    """Give them to `DashAttention`, or to the analyzer, as `summary_queries`. They know their model by its keys."""

    @property
    def vectors(self) -> dict[int, Float[Tensor, "kv_head d_head"]]:
        """By layer."""
        return dict(zip(self.found.layers, self.tensors["vectors"], strict=True))

    @property
    def chunk_size(self) -> int:
        return self.found.chunk_size

    def findings(self) -> list[Block]:
        data, metrics, by_layer = self.found, self.found.metrics, self.found.metrics.by_layer
        layers, fitted, mean_keys = by_layer.layer, by_layer.held_out_loss, by_layer.held_out_loss_of_mean_keys
        better = sum(ours < theirs for ours, theirs in zip(fitted, mean_keys, strict=True))
        rows = [[str(n), number(a, ".3f"), number(b, ".3f")] for n, a, b in zip(layers, fitted, mean_keys, strict=True)]
        curves = [Curve("fitted", layers, fitted), Curve("mean keys", layers, mean_keys, control=True)]
        return [
            Verdict(
                metrics.held_out_loss < metrics.held_out_loss_of_mean_keys and 2 * better > len(layers),
                f"On {counted(data.held_out, 'held-out prompt')}, the fitted summary queries' routing loss is "
                f"{metrics.held_out_loss:.3f}, against {metrics.held_out_loss_of_mean_keys:.3f} for mean keys, "
                f"and is lower in {better} of {counted(len(layers), 'layer')}. "
                f"They are for chunks of {self.chunk_size}, from {data.prompts} prompts and {data.tokens:,} tokens.",
            ),
            Curves(curves, "layer", "held-out routing loss"),
            Fold("By layer", [Table(["layer", "fitted", "mean keys"], rows)]),
        ]
