"""A tree of clusters over the distances that it came from, drawn by matplotlib."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from interp.report.figures import figure_url
from interp.report.text import printable

_NAMED = 10
"""The labels that can be told apart by colour."""


@dataclass(frozen=True)
class Dendrogram:
    """A tree of clusters above its distance matrix. It appears in pages only."""

    linkage: Sequence[Sequence[float]]
    """As SciPy's `linkage` returns it."""
    distances: Any
    """`[leaf, leaf]`."""
    labels: Sequence[str]
    cut: float | None = None
    """The height of a line across the tree."""
    measure: str = "distance"
    title: str = ""
    caption: str = ""
    template: ClassVar[str] = "dendrogram"

    def terminal(self) -> None:
        return None

    def data_url(self) -> str:
        return figure_url(self)

    @property
    def inches(self) -> tuple[float, float]:
        return 7.4, 7.4

    def draw(self, figure: Any) -> None:
        import matplotlib
        import numpy as np
        from matplotlib.collections import LineCollection
        from matplotlib.patches import Patch
        from scipy.cluster.hierarchy import leaves_list

        order, count = leaves_list(np.array(self.linkage, dtype=float)), len(self.labels)
        names = sorted(set(self.labels))
        palette = matplotlib.colormaps["tab10" if len(names) <= _NAMED else "tab20"]
        colours = {name: palette(index % palette.N) for index, name in enumerate(names)}
        axes = figure.subplots(3, 2, sharex="col", height_ratios=[9, 1, 20], width_ratios=[30, 1])
        (tree, legend), (strip, spare), (grid, scale) = axes
        tree.add_collection(LineCollection(self._branches(order), colors="#333333", linewidths=0.7))
        if self.cut is not None:
            tree.axhline(self.cut, color="#777777", linestyle="--", linewidth=0.8)
        lowest, highest = self.linkage[0][2], self.linkage[-1][2]
        margin = (highest - lowest) / 10 or 0.1  # the bare stems below the first merge are left out
        tree.set(ylabel=printable(self.measure), ylim=(max(lowest - margin, 0), highest + margin / 3), xticks=[])
        tree.spines[["top", "right", "bottom"]].set_visible(False)
        strip.imshow([[colours[self.labels[leaf]] for leaf in order]], aspect="auto", interpolation="none")
        shown = np.asarray(self.distances, dtype=float)[np.ix_(order, order)]
        np.fill_diagonal(shown, np.nan)  # the zeros would take up most of the colours
        image = grid.imshow(shown, cmap="Blues_r", aspect="auto", interpolation="none")
        grid.set(yticks=[], xlim=(-0.5, count - 0.5))
        for unused in (legend, strip, spare):
            unused.set_axis_off()
        figure.colorbar(image, cax=figure.add_subplot(scale.get_subplotspec()), label=printable(self.measure))
        scale.set_axis_off()
        if len(names) <= 2 * _NAMED:
            handles = [Patch(color=colours[name]) for name in names]
            shortened = [printable(name)[:24] for name in names]
            figure.legend(handles, shortened, loc="outside lower center", ncols=min(len(names), 5), frameon=False)

    def _branches(self, order: Sequence[int]) -> list[list[tuple[float, float]]]:
        """SciPy's own drawing recurses, and a long chain of merges is too deep for it."""
        tops = {int(leaf): (float(x), 0.0) for x, leaf in enumerate(order)}
        branches = []
        for first, second, height, _ in self.linkage:
            left, right = tops[int(first)], tops[int(second)]
            tops[len(tops)] = ((left[0] + right[0]) / 2, height)
            branches.append([left, (left[0], height), (right[0], height), right])
        return branches
