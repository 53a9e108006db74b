"""The synthetic study as four tables."""

from dataclasses import dataclass

from interp.analyzers.base.result import Result
from interp.analyzers.recall.collisions import FactTable
from interp.analyzers.recall.measurements import Scrubbed
from interp.report import Block, Curve, Curves, Note, Table, Verdict, with_interval
from interp.stats import Estimate

_SHARES = {
    "strict": "product of edges, strict",
    "recomputed": "product of edges, recomputed",
    "joint": "joint",
    "joint_control": "joint, from a third subject (control)",
}


@dataclass(frozen=True)
class ProbeAccuracy:
    """A probe's held-out accuracy: balanced by class, the same with shuffled labels, and unweighted."""

    balanced: Estimate
    shuffled: Estimate
    plain: Estimate


@dataclass(frozen=True)
class ModuleEffect:
    """The effect of a module's clean output, and of its output for a third subject."""

    effect: Estimate
    control: Estimate


@dataclass(frozen=True)
class ModuleEdge:
    """An edge's effect with the later modules frozen, and with them recomputed."""

    sender: str
    receiver: str
    strict: Estimate
    recomputed: Estimate


@dataclass(frozen=True, kw_only=True)
class PatchEffects:
    """What patching finds in the two-block model."""

    total_effect: Estimate
    modules: dict[str, ModuleEffect]
    edges: list[ModuleEdge]
    chain_share: dict[str, Estimate | None]


@dataclass(frozen=True, kw_only=True)
class CollisionFindings(PatchEffects):
    table: FactTable
    accuracy: float
    probes: dict[str, ProbeAccuracy]
    probe_gaps: list[Estimate]
    """For each layer, what its MLP adds to the probe's accuracy."""
    scrubbing: list[Scrubbed]


class CollisionResult(Result[CollisionFindings]):
    """Effects are in percentage points, accuracies and shares in fractions; each is a `value`, `low` and `high`."""

    def records(self) -> list[dict[str, object]]:
        return [
            {"module": name}
            | {f"probe_{key}": estimate.value for key, estimate in vars(self.found.probes[name]).items()}
            | {f"patch_{key}": estimate.value for key, estimate in vars(patched).items()}
            for name, patched in self.found.modules.items()
        ]

    def findings(self) -> list[Block]:
        intro = (
            f"Pattern: {self.found.table.pattern}. The model knows {self.found.accuracy:.1%} of the table. The clean "
            f"subject raises its answer's probability by {with_interval(self.found.total_effect, '.1f')} points."
        )
        return [
            self._verdict(),
            Note(intro),
            self._modules(),
            self._curves(),
            self._edges(),
            self._chain(),
            self._scrubbing(),
        ]

    def _verdict(self) -> Verdict:
        chain = self.found.chain_share
        beaten = {"random donors in scrubbing": all(test.gap.at_least > 0 for test in self.found.scrubbing)}
        if joint := chain["joint"]:
            beaten["a patch from a third subject"] = joint.clears(chain["joint_control"])
        verdict, control = Verdict.over("the chain A1 → M1 → M2", beaten), {"a third subject": chain["joint_control"]}
        return verdict.comparing("The share of the effect", {"the chain A1 → M1 → M2": joint}, control)

    def _modules(self) -> Table:
        rows = [
            {
                "module": name,
                "probe": with_interval(self.found.probes[name].balanced, ".1%"),
                "shuffled labels": with_interval(self.found.probes[name].shuffled, ".1%"),
                "patch": with_interval(patched.effect, ".1f"),
                "third subject": with_interval(patched.control, ".1f"),
            }
            for name, patched in self.found.modules.items()
        ]
        first, second = (with_interval(gap, "+.1%") for gap in self.found.probe_gaps)
        caption = (
            "Probes: class-balanced accuracy on held-out facts, from the residual after the module. The probe gap is "
            f"{first} in layer 1 and {second} in layer 2. Patches: points gained from the module's clean output, "
            "beside those from its output for a third subject, which lacks the answer."
        )
        return Table.of(rows, "Probes against patching", caption)

    def _curves(self) -> Curves:
        x, probes, modules = [1, 2, 3, 4], self.found.probes.values(), self.found.modules.values()
        curves = [
            Curve.of("probe accuracy", x, [found.balanced for found in probes], scale=100),
            Curve.of("patch effect", x, [found.effect for found in modules]),
            Curve.of("patch from a third subject", x, [found.control for found in modules], control=True),
        ]
        return Curves(curves, "module: A1, M1, A2, M2", "percent, or points")

    def _edges(self) -> Table:
        rows = [
            {
                "edge": f"{edge.sender} → {edge.receiver}",
                "strict": with_interval(edge.strict, ".1f"),
                "recomputed": with_interval(edge.recomputed, ".1f"),
            }
            for edge in self.found.edges
        ]
        return Table.of(rows, "Edges", "Strict: the modules after the receiver are frozen.")

    def _chain(self) -> Table:
        rows = [[label, with_interval(self.found.chain_share[key], ".3f")] for key, label in _SHARES.items()]
        missing = None in self.found.chain_share.values()
        caption = "A dash: a module effect below 1 point is not divided by." if missing else ""
        return Table(["reading", "share"], rows, "The chain A1 → M1 → M2", caption)

    def _scrubbing(self) -> Table:
        rows = [
            [test.variant, *(with_interval(one, ".1%") for one in (test.scrubbed, test.control, test.gap))]
            for test in self.found.scrubbing
        ]
        caption = "Donors share the subject's class (A1), class and relation (M1), or the answer (M2)."
        if self.found.table.pattern != "subject":
            caption += " Here each subject is a class of its own, so M1's donor is the same fact with other fillers."
        return Table(["resampled", "accuracy", "random donors", "gap"], rows, "Scrubbing", caption)
