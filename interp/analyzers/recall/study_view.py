"""The synthetic study as four tables."""

from interp.analyzers.base.result import Result
from interp.report import Block, Curve, Curves, Note, Table, Verdict, with_interval
from interp.stats import clears, end_of

_SHARES = {
    "strict": "product of edges, strict",
    "recomputed": "product of edges, recomputed",
    "joint": "joint",
    "joint_control": "joint, from a third subject (control)",
}


class CollisionResult(Result):
    """Effects are in percentage points, accuracies and shares in fractions; each is a `value`, `low` and `high`."""

    def records(self) -> list[dict[str, object]]:
        return [
            {"module": name}
            | {f"probe_{key}": estimate["value"] for key, estimate in self["probes"][name].items()}
            | {f"patch_{key}": estimate["value"] for key, estimate in patched.items()}
            for name, patched in self["modules"].items()
        ]

    def findings(self) -> list[Block]:
        intro = (
            f"Pattern: {self['table']['pattern']}. The model knows {self['accuracy']:.1%} of the table. The clean "
            f"subject raises its answer's probability by {with_interval(self['total_effect'], '.1f')} points."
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
        chain = self["chain_share"]
        beaten = {"random donors in scrubbing": all(end_of(test["gap"], "low") > 0 for test in self["scrubbing"])}
        if chain["joint"]:
            beaten["a patch from a third subject"] = clears(chain["joint"], chain["joint_control"])
        return Verdict.over("the chain A1 → M1 → M2", beaten)

    def _modules(self) -> Table:
        rows = [
            [name]
            + [with_interval(self["probes"][name][key], ".1%") for key in ("balanced", "shuffled")]
            + [with_interval(patched[key], ".1f") for key in ("effect", "control")]
            for name, patched in self["modules"].items()
        ]
        first, second = (with_interval(gap, "+.1%") for gap in self["probe_gaps"])
        caption = (
            "Probes: class-balanced accuracy on held-out facts, from the residual after the module. The probe gap is "
            f"{first} in layer 1 and {second} in layer 2. Patches: points gained from the module's clean output, "
            "beside those from its output for a third subject, which lacks the answer."
        )
        columns = ["module", "probe", "shuffled labels", "patch", "third subject"]
        return Table(columns, rows, "Probes against patching", caption)

    def _curves(self) -> Curves:
        def curve(name: str, estimates: list[dict[str, float]], scale: float, control: bool = False) -> Curve:
            y, low, high = ([e[key] and scale * e[key] for e in estimates] for key in ("value", "low", "high"))
            return Curve(name, [1, 2, 3, 4], y, low, high, control)

        probes, modules = self["probes"].values(), self["modules"].values()
        curves = [
            curve("probe accuracy", [found["balanced"] for found in probes], 100),
            curve("patch effect", [found["effect"] for found in modules], 1),
            curve("patch from a third subject", [found["control"] for found in modules], 1, control=True),
        ]
        return Curves(curves, "module: A1, M1, A2, M2", "percent, or points")

    def _edges(self) -> Table:
        rows = [
            [
                f"{edge['sender']} → {edge['receiver']}",
                *(with_interval(edge[k], ".1f") for k in ("strict", "recomputed")),
            ]
            for edge in self["edges"]
        ]
        return Table(
            ["edge", "strict", "recomputed"], rows, "Edges", "Strict: the modules after the receiver are frozen."
        )

    def _chain(self) -> Table:
        rows = [[label, with_interval(self["chain_share"][key], ".3f")] for key, label in _SHARES.items()]
        missing = None in self["chain_share"].values()
        caption = "A dash: a module effect below 1 point is not divided by." if missing else ""
        return Table(["reading", "share"], rows, "The chain A1 → M1 → M2", caption)

    def _scrubbing(self) -> Table:
        rows = [
            [test["variant"], *(with_interval(test[key], ".1%") for key in ("scrubbed", "control", "gap"))]
            for test in self["scrubbing"]
        ]
        caption = "Donors share the subject's class (A1), class and relation (M1), or the answer (M2)."
        if self["table"]["pattern"] != "subject":
            caption += " Here each subject is a class of its own, so M1's donor is the same fact with other fillers."
        return Table(["resampled", "accuracy", "random donors", "gap"], rows, "Scrubbing", caption)
