"""The report of a probe that was moved from another model."""

from dataclasses import dataclass

from interp.analyzers.probes.evaluation.tables import control_name, scoreboard, sizes_note
from interp.analyzers.probes.probe.fitted import FittedProbe
from interp.report import Block, Curve, Curves, Note, Table, Verdict, number


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedTransfer(FittedProbe):
    """A linear probe on the target, which traces and monitors like any other."""

    def findings(self) -> list[Block]:
        metrics, origin, reads = self.metrics, self.data["source"], self.data["reads"]
        maps = {"the moved probe": metrics} | {
            control_name(name): floor for name, floor in metrics["map_controls"].items()
        }
        rows = [[name, number(figures["coverage"]), number(figures["r2"])] for name, figures in maps.items()]
        caption = (
            "Coverage is the share of the probe that the bank can see, in whitened coordinates. R² is between the "
            f"source's scores and the moved ones, on {metrics['sizes']['test']:,} held-out texts."
        )
        pairs = [point["pairs"] for point in metrics["by_pairs"]]
        curves = [
            Curve("the moved probe", pairs, [point["r2"] for point in metrics["by_pairs"]]),
            Curve(
                "shuffled pairs", pairs, [metrics["map_controls"]["shuffled_pairs"]["r2"]] * len(pairs), control=True
            ),
        ]
        floors = {name: metrics["map_controls"][name]["r2"] for name in ("shuffled_pairs", "random_basis")}
        beaten = {control_name(name): metrics["r2"] > max(r2, 0) for name, r2 in floors.items()}
        unlabelled = Verdict.over("the moved probe's R²", beaten)
        return [
            Note(
                f"From {origin['site']} of {origin['model']['name']} to {reads['sites'][0]}, through a quotient of "
                f"rank {metrics['rank']}, on {pairs[-1]:,} paired {reads['pool']} states and no labels."
            ),
            Table(["map", "coverage", "R²"], rows, caption=caption),
            *([sizes_note(metrics), *scoreboard(metrics, "the moved probe")] if "auroc" in metrics else [unlabelled]),
            Curves(curves, "paired texts", "held-out R²", "How many pairs it needs", log_x=True),
        ]
