"""A probe that was moved from another model: its findings and their report."""

from dataclasses import dataclass
from typing import Any

from interp.analyzers.probes.evaluation.cross_validation import HeldOutMetrics
from interp.analyzers.probes.evaluation.tables import control_name, scoreboard, sizes_note
from interp.analyzers.probes.probe.findings import ProbeFindings
from interp.analyzers.probes.probe.fitted import FittedProbe
from interp.report import Block, Curve, Curves, Note, Table, Verdict, number


@dataclass(frozen=True, kw_only=True)
class MapScore:
    """How much of the probe a map's bank covers, and the held-out R² of the moved scores against the source's."""

    coverage: float
    r2: float


@dataclass(frozen=True)
class PairsScore:
    """The R² of a map that is fitted on so many pairs."""

    pairs: int
    r2: float


@dataclass(frozen=True, kw_only=True)
class TransferMetrics(MapScore):
    rank: int
    penalty: float
    map_controls: dict[str, MapScore]
    by_pairs: list[PairsScore]
    sizes: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class LabelledTransferMetrics(TransferMetrics, HeldOutMetrics):
    """The same with the moved probe's scoreboard, where the texts have labels."""


@dataclass(frozen=True)
class ProbeOrigin:
    """The model and the site that the probe was fitted on."""

    model: dict[str, Any]
    site: str


@dataclass(frozen=True, kw_only=True)
class TransferFindings(ProbeFindings):
    metrics: LabelledTransferMetrics | TransferMetrics  # type: ignore[assignment]
    source: ProbeOrigin


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedTransfer(FittedProbe[TransferFindings]):
    """A linear probe on the target, which traces and monitors like any other."""

    def findings(self) -> list[Block]:
        metrics, origin, reads = self.found.metrics, self.found.source, self.found.reads
        floors = metrics.map_controls
        maps = [("the moved probe", metrics), *((control_name(name), floor) for name, floor in floors.items())]
        rows = [{"map": name, "coverage": number(one.coverage), "R²": number(one.r2)} for name, one in maps]
        caption = (
            "Coverage is the share of the probe that the bank can see, in whitened coordinates. R² is between the "
            f"source's scores and the moved ones, on {metrics.sizes['test']:,} held-out texts."
        )
        pairs = [point.pairs for point in metrics.by_pairs]
        curves = [
            Curve("the moved probe", pairs, [point.r2 for point in metrics.by_pairs]),
            Curve("shuffled pairs", pairs, [floors["shuffled_pairs"].r2] * len(pairs), control=True),
        ]
        if isinstance(metrics, LabelledTransferMetrics):
            scores = [sizes_note(metrics), *scoreboard(metrics, "the moved probe")]
        else:
            beaten = {
                control_name(key): metrics.r2 > max(floors[key].r2, 0) for key in ("shuffled_pairs", "random_basis")
            }
            controls = {control_name(key): floors[key].r2 for key in ("shuffled_pairs", "random_basis")}
            verdict = Verdict.over("the moved probe's R²", beaten)
            scores = [
                verdict.comparing("Held-out R² with the source's scores", {"the moved probe": metrics.r2}, controls)
            ]
        return [
            Note(
                f"From {origin.site} of {origin.model['name']} to {reads.sites[0]}, through a quotient of "
                f"rank {metrics.rank}, on {pairs[-1]:,} paired {reads.pool} states and no labels."
            ),
            Table.of(rows, caption=caption),
            *scores,
            Curves(curves, "paired texts", "held-out R²", "How many pairs it needs", log_x=True),
        ]
