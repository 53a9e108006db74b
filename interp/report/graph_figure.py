"""A graph in matplotlib, for PDF and PNG. Its colours are those of graph.css."""

from typing import TYPE_CHECKING

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, PathPatch
from matplotlib.path import Path

from interp.report.text import printable

if TYPE_CHECKING:
    from interp.report.graph import Graph

_LINES = ("#2166ac", "#e07b00", "#333333")
_CHIPS = {"plain": ("#f1f1ec", "#b5b5aa"), "strong": ("#e3edf8", "#2166ac"), "root": ("#1c1c1c", "#1c1c1c")}
"""Face and rim."""
_MARGINS = (0.1, 0.6)
"""Inches across and up that the title and the legend may take."""


def draw_graph(graph: "Graph", figure: Figure) -> None:
    layout, (across, up) = graph.layout(), figure.get_size_inches() - _MARGINS
    points = 72 * min(across / layout.width, up / layout.height)  # for one pixel of the layout
    axes = figure.add_subplot(xlim=(0, layout.width), ylim=(layout.height, 0))
    axes.set_axis_off()

    def write(x: float, y: float, text: str, ha: str = "center", color: str = "#1c1c1c") -> None:
        axes.text(x, y, text, ha=ha, va="center", color=color, size=10.5 * points, family="monospace", in_layout=False)

    for index, column in enumerate(layout.columns):
        if index % 2:
            axes.axvspan(column.x - column.width / 2, column.x + column.width / 2, color="#f6f7f9", linewidth=0)
        write(column.x, layout.height - 14, column.label)
    for row in layout.rows:
        write(row.x, row.y, printable(row.label), "right", "#777777")
    for edge in sorted(graph.edges, key=lambda edge: edge.strength):
        curve = Path(layout.curve(edge), [Path.MOVETO, *[Path.CURVE4] * 3])
        axes.add_patch(PathPatch(curve, fill=False, ec=_LINES[edge.style], lw=edge.width * points, alpha=edge.opacity))
    for node, chip in zip(graph.nodes, layout.chips, strict=True):
        (face, rim), corner = _CHIPS[node.style], (chip.x - chip.width / 2, chip.y - 9)
        axes.add_patch(
            FancyBboxPatch(corner, chip.width, 18, "round,pad=0,rounding_size=4", fc=face, ec=rim, lw=points)
        )
        write(chip.x, chip.y, chip.label, color="#ffffff" if node.style == "root" else "#1c1c1c")
    keys = [
        Line2D([], [], color=colour, label=printable(name)) for colour, name in zip(_LINES, graph.legend, strict=False)
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(_LINES), frameon=False, fontsize=12 * points)
