"""Families of circuits: who counts, the tree, its tests, the medoids, and the merged graph."""

from typing import Any

from interp.analyzers.acc.circuit import SIDE_NAMES
from interp.analyzers.acc.families.findings import CircuitFamily, FamiliesFindings, GrainClusters
from interp.analyzers.acc.families.grains import GRAINS, Grain, jaccard_distances
from interp.analyzers.acc.families.similarity import GroupCosines
from interp.analyzers.acc.traced import TracedCircuit, explorer, head_label
from interp.analyzers.acc.view import traced
from interp.analyzers.base.result import Result
from interp.errors import InterpError, counted
from interp.report import Block, Dendrogram, Fold, Heatmap, Table, Verdict, between, join_tokens, number
from interp.stats import ALPHA, Floats

_FIRINGS = 12
_CORRECT = {"top": "the answer is the top prediction", "contrast": "the answer beats its contrast"}


class CircuitFamiliesResult(Result[FamiliesFindings]):
    """`counted` lists the prompts that everything else is about, and `to_frame()` has one row for each prompt."""

    def distances(self, grain: Grain | None = None) -> Floats:
        """Jaccard distances `[counted, counted]`; by default at the grain of the clusters."""
        if (grain := grain or self.settings["grain"]) not in GRAINS:
            raise InterpError(f"A grain is {', '.join(map(repr, GRAINS))}, not {grain!r}.")
        return jaccard_distances(self.found.grains[grain].sets)

    def medoid(self, cluster: int = 0) -> TracedCircuit:
        """The circuit nearest to the rest of its cluster."""
        found = self._cluster(cluster)
        label = f"cluster {cluster}, {self.found.labels[found.medoid]}: "
        return traced(found.circuit, self.tokens(found.medoid), label)

    def merged(self, cluster: int | None = None) -> TracedCircuit:
        """The graph of the whole task, or of one cluster, over the roles of the tokens."""
        graph = self.found.merged if cluster is None else self._cluster(cluster).merged
        title = f"all {len(self.found.counted)} circuits" if cluster is None else f"cluster {cluster}"
        return TracedCircuit(graph, graph.roles, f"{title}, merged", "the answer")

    def records(self) -> list[dict[str, Any]]:
        clusters = dict(zip(self.found.counted, self._tree.clusters.tolist(), strict=True))
        medoids = {cluster.medoid for cluster in self.found.clusters}
        return [
            {
                "prompt": index,
                "text": join_tokens(prompt["tokens"]),
                "label": label,
                "counted": index in clusters,
                "cluster": clusters.get(index),
                "medoid": index in medoids,
            }
            for index, (prompt, label) in enumerate(zip(self.prompts, self.found.labels, strict=True))
        ]

    def findings(self) -> list[Block]:
        clusters = range(len(self.found.clusters))
        medoids = [self.medoid(cluster) for cluster in clusters]
        merged = [self.merged(), *(self.merged(cluster) for cluster in clusters)]
        shares = self.found.head_shares
        rows, columns = map(range, shares.shape)
        return [
            self._counts(),
            *self._tests(),
            self._dendrogram(),
            self._clusters(),
            *self._overlaps(),
            self._cosines([f"cluster {cluster}" for cluster in clusters]),
            explorer(medoids, 1 if len(medoids) > 1 else None, "The medoids"),
            *self._firings(medoids),
            explorer(merged, title="Merged by the roles of the tokens, with mean weights"),
            Fold("How many circuits use each head", [Heatmap(shares, rows, columns, "layer \\ head", limit=1)]),
        ]

    @property
    def _tree(self) -> GrainClusters:
        return self.found.grains[self.settings["grain"]]

    def _cluster(self, cluster: int) -> CircuitFamily:
        if cluster not in range(count := len(self.found.clusters)):
            raise InterpError(f"The clusters are 0 to {count - 1}, not {cluster!r}.")
        return self.found.clusters[cluster]

    def _counts(self) -> Table:
        rule = _CORRECT.get(self.settings["correct"])
        caption = f"Correct: {rule}. " if rule else "Wrong answers were not left out. "
        title = f"{len(self.found.counted)} of {len(self.prompts)} prompts count"
        return Table.of(
            map(vars, self.found.counts), title, caption + "Counted: those whose circuit has a head or an MLP."
        )

    def _tests(self) -> list[Block]:
        if (tests := self._tree.tests) is None:
            return [
                Verdict(None, "The clusters are not compared with anything: that needs two `labels`, one repeated.")
            ]

        names = {"ari": "ARI at the cut", "best_ari": "ARI at the best cut", "separation": "gap"}
        rows = []
        for grain in GRAINS:
            for key, name in names.items():
                test, spec = (self.found.grains[grain].tests or tests)[key], ".3f" if key == "separation" else ".2f"
                null = between(float(test.control.low), float(test.control.high), spec)
                rows.append([grain * (key == "ari"), name, number(test.value, spec), null, number(test.p, ".3f")])
        caption = (
            "ARI: the adjusted Rand index of the clusters and the labels. The cut is chosen without the labels, and "
            "the best cut with them. Gap: the mean distance between labels minus that within them. Shuffled: the "
            f"middle 95% over {self.settings['permutations']:,} permutations of the labels, each with its own best cut."
        )
        p = (gap := tests["separation"]).p
        return [
            Verdict(
                p <= ALPHA,
                f"Circuits with different labels lie {number(gap.value, '.3f')} further apart than those with the "
                f"same, against at most {number(float(gap.control.high), '.3f')} for 97.5% of shuffled labels (p = "
                f"{p:.3f}).",
            ),
            Table(["grain", "measure", "value", "shuffled", "p"], rows, "Do the circuits follow the labels?", caption),
        ]

    def _dendrogram(self) -> Dendrogram:
        labels, title = [self.found.labels[index] for index in self.found.counted], f"By their {self.settings['grain']}"
        caption = (
            "Average linkage, with the cut dashed. Below it are each prompt's label, and the distances in that order."
        )
        return Dendrogram(
            self._tree.linkage.tolist(), self.distances(), labels, self._tree.cut, "Jaccard distance", title, caption
        )

    def _clusters(self) -> Table:
        rows = [
            {
                "cluster": index,
                "prompts": cluster.size,
                "labels": ", ".join(f"{count} {label}" for label, count in cluster.labels.items()),
                "medoid": f"{cluster.medoid}: {''.join(self.tokens(cluster.medoid))[-100:]}",
            }
            for index, cluster in enumerate(self.found.clusters)
        ]
        strays = len(self.found.counted) - sum(cluster.size for cluster in self.found.clusters)
        caption = f"{counted(strays, 'more prompt', 'lies/lie')} on branches with under 5% of them." if strays else ""
        return Table.of(rows, "Clusters", caption)

    def _overlaps(self) -> list[Block]:
        names, signals = self.found.label_names, self.found.similarity.labels
        if signals is None:
            return []
        rows = [
            {"labels": name}
            | {grain: number(1 - self.found.grains[grain].label_distances[a, b]) for grain in GRAINS}
            | _cosine_cells(signals, a, b)
            for name, a, b in _pairs(names)
        ]
        caption = (
            "The first three are the mean Jaccard overlap of two circuits, which is 1 minus their distance. The last "
            f"two are the mean cosine of the signals into one head, and into different heads, in each label's "
            f"{self.settings['members']} most central circuits."
        )
        return [Table.of(rows, "Overlap within and between labels", caption)]

    def _cosines(self, names: list[str]) -> Table:
        rows = [{"": name, **_cosine_cells(self.found.similarity.clusters, a, b)} for name, a, b in _pairs(names)]
        caption = "The mean cosine of the summed signals into two firings, in each cluster's most central circuits."
        return Table.of(rows, "Signals within and between clusters", caption)

    def _firings(self, medoids: list[TracedCircuit]) -> list[Block]:
        maps: list[Block] = []
        for side, table in (self.found.similarity.medoids or {}).items():
            rows, columns = (
                [node for node in medoid.main_firings() if node in compared][:_FIRINGS]
                for medoid, compared in zip(medoids, (table.rows, table.columns), strict=False)
            )
            rows, columns = sorted(rows), sorted(columns)
            values = [[table.cosines[table.rows.index(r)][table.columns.index(c)] for c in columns] for r in rows]
            ours = [medoids[0].node_name(node).removeprefix("head ") for node in rows]
            theirs = [head_label(medoids[1], node) for node in columns]
            if rows and columns:
                maps.append(Heatmap(values, ours, theirs, "0 \\ 1", f"Into the {SIDE_NAMES[side]}", limit=1))
        return [Fold("Cosines between the signals of the first two medoids' main firings", maps)] if maps else []


def _pairs(names: list[str]) -> list[tuple[str, int, int]]:
    within = [(f"within {name}", a, a) for a, name in enumerate(names)]
    return within + [(f"{names[a]} and {names[b]}", a, b) for a in range(len(names)) for b in range(a + 1, len(names))]


def _cosine_cells(cosines: GroupCosines, a: int, b: int) -> dict[str, str]:
    return {"same head": number(cosines.same_head[a][b]), "other heads": number(cosines.other_heads[a][b])}
