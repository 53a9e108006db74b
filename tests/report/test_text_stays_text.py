import base64
import io
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from rich.console import Console

import interp
from interp.report import Curve, Curves, Heatmap, html_page, plain_text, print_blocks
from interp.report.page import page_script
from tests.models import LONG_ROW, tiny_model

HOSTILE = ["<script>alert(1)</script>", "[bold]", "[/]", '"onload="x', "\x1b[31m", "{{7*7}}", ":smile:", "\u202e"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.fixture(params=["acc", "lens", "attribution"])
def result(request, monkeypatch):
    """Every token of the vocabulary is something that markup or a terminal could act on."""
    model = tiny_model("gpt_neox")
    monkeypatch.setattr(
        type(model.vocabulary), "decode", lambda self, ids, after=(): "".join(HOSTILE[i % len(HOSTILE)] for i in ids)
    )
    model.name = "<script>name</script>"
    settings = {"acc": {"tau": 1.0}, "lens": {"last": 8}, "attribution": {}}[request.param]
    return interp.trace(model, [*range(8), *LONG_ROW], request.param, **settings)


def test_tokens_stay_text_in_the_page_which_needs_no_network(result):
    for html in (result.to_html(), result._repr_html_()):
        page = Page(html.replace(f"<script>{page_script(result.view(paged=True))}</script>", ""))
        assert not page.tags & {"script", "link", "iframe", "a"}
        assert not [name for name, _ in page.attributes if name.startswith("on") or name == "href"]
        assert all(value.startswith("data:") for name, value in page.attributes if name == "src")
        assert "url(" not in html
        assert all(token in page.text for token in HOSTILE if token.isprintable())


def test_tokens_stay_text_in_the_terminal(result):
    console = Console(file=io.StringIO(), force_terminal=True, width=300, color_system="truecolor")
    print_blocks(result.view(), console)
    printed = re.sub(r"\x1b\[[0-9;]*m", "", console.file.getvalue())
    assert all(token in printed for token in HOSTILE if token.isprintable())
    assert r"\x1b[31m" in printed
    assert "\x1b" not in repr(result)
    assert "\u202e" not in printed


def test_a_plots_labels_are_not_read_as_mathematics():
    curves = Curves([Curve(r"$\bad{$ <b>", [0, 1], [0.0, None])], "x", "y")
    svg = ElementTree.fromstring(base64.b64decode(curves.data_url().partition(",")[2]))
    assert r"$\bad{$ <b>" in "".join(svg.itertext())
    assert "img" in Page(html_page("", [curves])).tags


def test_a_narrow_terminal_wraps_a_heat_map_without_cutting_a_number():
    values = [[-10.25 - column for column in range(12)]]
    text = plain_text([Heatmap(values, ["row"], list("abcdefghijkl"))], width=30)
    assert [float(found) for found in re.findall(r"-\d+\.\d+", text)] == values[0]
