"""A graph over a prompt: tokens across, layers up."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul
from typing import Any, ClassVar

from interp.report.text import printable

_CHARACTER, _CHIP_HEIGHT, _GAP, _ROW_GAP, _MARGIN = 6.7, 18, 5, 20, 64
_PER_LINE = 3
_LONGEST_LABEL = 22
_ALONG = (0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8)


@dataclass(frozen=True)
class GraphNode:
    label: str
    position: int
    level: int
    """An index into the graph's `levels`."""
    style: str = "plain"
    """`plain`, `strong` or `root`."""
    tooltip: str = ""


@dataclass(frozen=True)
class GraphEdge:
    source: int
    target: int
    strength: float
    """From 0 to 1."""
    style: int = 0
    """An index into the graph's `legend`."""
    tooltip: str = ""
    label: str = ""

    @property
    def width(self) -> float:
        return round(0.8 + 3.2 * self.strength, 2)

    @property
    def opacity(self) -> float:
        return round(0.22 + 0.65 * self.strength, 2)


@dataclass(frozen=True)
class Chip:
    label: str
    x: float
    y: float
    width: float


@dataclass(frozen=True)
class GraphLayout:
    """The pixel positions of a graph's nodes and labels."""

    chips: list[Chip]
    """One for each node; `x` and `y` are its centre."""
    columns: list[Chip]
    rows: list[Chip]
    width: float
    height: float
    padded: bool = False

    def curve(self, edge: GraphEdge) -> list[tuple[float, float]]:
        """The four points of a cubic Bézier curve, from the top of the source to the bottom of the target."""
        a, b, half = self.chips[edge.source], self.chips[edge.target], _CHIP_HEIGHT / 2
        middle = [(a.x, (a.y + b.y) / 2), (b.x, (a.y + b.y) / 2)]
        if abs(a.x - b.x) < 30 and a.y - b.y > 70:  # behind the nodes stacked between, they would read as a chain
            bow = min(34 + (a.y - b.y) / 12, 80)
            middle = [(a.x - bow, a.y - 20), (b.x - bow, b.y + 20)]
        elif self.padded and b.x - a.x > 60 and a.y - b.y > 70:  # it arrives from the side, clear of that stack
            middle = [(a.x + (b.x - a.x) / 4, (a.y + b.y) / 2), ((a.x + b.x) / 2, b.y + half)]
        return [(round(x, 1), round(y, 1)) for x, y in ((a.x, a.y - half), *middle, (b.x, b.y + half))]

    def labels(self, edges: Sequence[GraphEdge]) -> list[Chip]:
        """Each on its edge, as near the middle as it fits. One that would cover something is left out."""
        placed: list[Chip] = []
        for edge in sorted((edge for edge in edges if edge.label), key=lambda edge: -edge.strength):
            points, label = self.curve(edge), printable(edge.label)
            for t in _ALONG:
                weights = ((1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t * t * (1 - t), t**3)
                x, y = (round(sum(map(mul, weights, axis)), 1) for axis in zip(*points, strict=True))
                width = _width(label) - 10
                if all(abs(x - o.x) > (width + o.width) / 2 or abs(y - o.y) > 14 for o in (*self.chips, *placed)):
                    placed.append(Chip(label, x, y, width))
                    break
        return placed


@dataclass(frozen=True)
class Graph:
    """A static graph with tokens across and layers up."""

    tokens: Sequence[str]
    levels: Sequence[str]
    """The names of the rows, from the bottom."""
    nodes: Sequence[GraphNode]
    edges: Sequence[GraphEdge]
    legend: Sequence[str]
    title: str = ""
    caption: str = ""
    padding: int = 0
    template: ClassVar[str] = "graph"

    def terminal(self) -> None:
        return None

    @property
    def inches(self) -> tuple[float, float]:
        layout = self.layout()
        return max(layout.width, 400) / 96, layout.height / 96 + 0.6

    def draw(self, figure: Any) -> None:
        _draw(self, figure)

    def layout(self) -> GraphLayout:
        """Nodes of one token and level share a cell. Empty levels are dropped, and long empty stretches cut."""
        labels = [_shortened(node.label) for node in self.nodes]
        cells: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        for index, node in enumerate(self.nodes):
            cells[node.level, node.position].append(index)
        lines = {
            cell: [members[i : i + _PER_LINE] for i in range(0, len(members), _PER_LINE)]
            for cell, members in cells.items()
        }

        def span(line: list[int]) -> float:
            return sum(_width(labels[index]) + _GAP for index in line)

        columns: dict[int, Chip] = {}
        right = float(_MARGIN)
        for position, label in self._column_labels().items():
            spans = [span(line) for (_, at), found in lines.items() if at == position for line in found]
            width = max([_width(label) - 4, *spans]) + self.padding * bool(spans)
            columns[position] = Chip(label, right + width / 2, 0, width)
            right += width

        chips: dict[int, Chip] = {}
        rows, top = [], 8.0
        for level in sorted({node.level for node in self.nodes}, reverse=True):
            here = {position: found for (at, position), found in lines.items() if at == level}
            for position, found in here.items():
                for depth, line in enumerate(found):
                    x, y = columns[position].x - (span(line) - _GAP) / 2, top + depth * (_CHIP_HEIGHT + _GAP)
                    for index in line:
                        width = _width(labels[index])
                        chips[index] = Chip(labels[index], x + width / 2, y + _CHIP_HEIGHT / 2, width)
                        x += width + _GAP
            rows.append(Chip(self.levels[level], _MARGIN - 8, top + _CHIP_HEIGHT / 2, 0))
            top += max(map(len, here.values())) * (_CHIP_HEIGHT + _GAP) + _ROW_GAP + self.padding * bool(level)
        ordered = [chips[i] for i in range(len(labels))]
        return GraphLayout(ordered, list(columns.values()), rows, right + 8, top + 22, bool(self.padding))

    def _column_labels(self) -> dict[int, str]:
        used = {node.position for node in self.nodes}
        labels = {}
        for position, token in enumerate(self.tokens):
            if len(self.tokens) <= 24 or position in used:
                labels[position] = _shortened(token.strip(" ") or '" "')
            elif position == 0 or position - 1 in used:
                labels[position] = "…"
        return labels


def _shortened(label: str) -> str:
    label = printable(label)
    return label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…"


def _width(label: str) -> float:
    return len(label) * _CHARACTER + 10


_LINES = ("#2166ac", "#e07b00", "#333333")
_CHIPS = {"plain": ("#f1f1ec", "#b5b5aa"), "strong": ("#e3edf8", "#2166ac"), "root": ("#1c1c1c", "#1c1c1c")}
"""Face and rim."""
_MARGINS = (0.1, 0.6)
"""Inches across and up that the title and the legend may take."""


def _draw(graph: Graph, figure: Any) -> None:
    """In matplotlib, for PDF and PNG, with the colours of graph.css."""
    from matplotlib.lines import Line2D
    from matplotlib.patches import FancyBboxPatch, PathPatch
    from matplotlib.path import Path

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
    for chip in layout.labels(graph.edges):
        halo = {"boxstyle": "round,pad=0.1", "fc": "#ffffff", "ec": "none", "alpha": 0.85}
        axes.text(chip.x, chip.y, chip.label, ha="center", va="center", size=9.5 * points, bbox=halo, in_layout=False)
    keys = [
        Line2D([], [], color=colour, label=printable(name)) for colour, name in zip(_LINES, graph.legend, strict=False)
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(_LINES), frameon=False, fontsize=12 * points)
