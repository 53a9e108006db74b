import io
from xml.etree import ElementTree

import pytest
from PIL import Image

from interp import InterpError
from interp.report import Curve, Curves, Fold, Graph, GraphEdge, GraphNode, Heatmap, Note
from interp.report.figures import figure_file, figure_of

HOSTILE = "$\\frac{<b>$"
MAP = Heatmap([[2.0, -2.0], [0.0, None]], ["a", HOSTILE], ["0", "1"], "layer \\ head", "Effect")
BLOCKS = [Note("first"), MAP, Fold("more", [Curves([Curve("loss", [0, 1], [2.0, 1.0])], "step", "nats")])]


def texts(index):
    return {text.text for text in ElementTree.fromstring(figure_file(BLOCKS, "x.svg", index)).iterfind(".//{*}text")}


def test_plots_are_counted_through_folds_and_their_text_stays_text():
    assert {"Effect", "layer", "head", HOSTILE} <= texts(0)
    assert {"step", "nats", "loss"} <= texts(1)
    with pytest.raises(InterpError, match="only 2"):
        figure_file(BLOCKS, "x.png", 2)
    with pytest.raises(InterpError, match="no heat map or curve"):
        figure_file(BLOCKS[:1], "x.png")


def test_a_saved_heat_map_has_the_pages_colours_and_greys_what_is_missing():
    image = Image.open(io.BytesIO(figure_file(BLOCKS, "x.png"))).convert("RGB")
    places = [(x, y) for y in (0.3, 0.65) for x in (0.42, 0.68)]
    found = [image.getpixel((int(x * image.width), int(y * image.height))) for x, y in places]
    expected = [(33, 102, 172), (178, 24, 43), (255, 255, 255), (204, 204, 204)]
    assert found == [pytest.approx(colour, abs=2) for colour in expected]


def test_a_figure_takes_a_title_and_a_size_and_can_be_restyled():
    assert Image.open(io.BytesIO(figure_file(BLOCKS, "x.png", size=(3, 2)))).size == (600, 400)
    figure = figure_of(BLOCKS, 0, HOSTILE, (3, 2))
    assert (figure.get_suptitle(), figure.axes[0].get_xlabel()) == (HOSTILE, "head")
    assert Image.open(io.BytesIO(figure._repr_png_())).size == (300, 200)  # which fails if text is read as maths
    assert figure_of(BLOCKS, 0, "", None).get_suptitle() == ""
    with pytest.raises(InterpError, match="in inches"):
        figure_of(BLOCKS, 0, None, 4)


def test_a_graph_is_a_figure_too():
    nodes = [GraphNode("out", 1, 1, "root"), GraphNode(HOSTILE, 0, 0)]
    graph = Graph(["The", " cat"], ["low", "high"], nodes, [GraphEdge(1, 0, 1.0, style=1)], ["query", "key"])
    drawn = figure_file([graph], "x.svg")
    labels = {text.text for text in ElementTree.fromstring(drawn).iterfind(".//{*}text")}
    assert labels == {"out", HOSTILE, "The", "cat", "low", "high", "query", "key"}
    assert (drawn.count(b"#2166ac"), drawn.count(b"#e07b00")) == (1, 2)  # the legend has both, and the edge is a key's
