import io
from xml.etree import ElementTree

import pytest
from PIL import Image

from interp import InterpError
from interp.report import Curve, Curves, Fold, Heatmap, Note
from interp.report.figures import figure_file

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
