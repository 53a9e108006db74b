"""Fitted summary queries: the artifact of `interp fit dash-attention`."""

from jaxtyping import Float
from torch import Tensor

from interp.analyzers.base.artifact import Artifact
from interp.report import Block, Curve, Curves, Fold, Table, Verdict, number


class SummaryQueries(Artifact):
    """Give them to `DashAttention`, or to the analyzer, as `summary_queries`. They know their model by its keys."""

    @property
    def vectors(self) -> dict[int, Float[Tensor, "kv_head d_head"]]:
        """By layer."""
        return dict(zip(self.data["layers"], self.tensors["vectors"], strict=True))

    @property
    def chunk_size(self) -> int:
        return self.data["chunk_size"]

    def findings(self) -> list[Block]:
        data, metrics, by_layer = self.data, self.metrics, self.metrics["by_layer"]
        layers, fitted, mean_keys = (by_layer[key] for key in ("layer", "held_out_loss", "held_out_loss_of_mean_keys"))
        better = sum(ours < theirs for ours, theirs in zip(fitted, mean_keys, strict=True))
        rows = [[str(n), number(a, ".3f"), number(b, ".3f")] for n, a, b in zip(layers, fitted, mean_keys, strict=True)]
        curves = [Curve("fitted", layers, fitted), Curve("mean keys", layers, mean_keys, control=True)]
        return [
            Verdict(
                metrics["held_out_loss"] < metrics["held_out_loss_of_mean_keys"] and 2 * better > len(layers),
                f"Summary queries for chunks of {self.chunk_size}, from {data['prompts']} prompts and "
                f"{data['tokens']:,} tokens. On the {data['held_out']} held out, the routing loss is "
                f"{metrics['held_out_loss']:.3f}, against {metrics['held_out_loss_of_mean_keys']:.3f} for mean keys, "
                f"and is lower in {better} of {len(layers)} layers.",
            ),
            Curves(curves, "layer", "held-out routing loss"),
            Fold("By layer", [Table(["layer", "fitted", "mean keys"], rows)]),
        ]
