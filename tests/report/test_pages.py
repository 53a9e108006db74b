"""Pages in a browser: narrow and wide, in print, in the dark, and by keyboard."""

from contextlib import ExitStack
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

import interp
from interp.report import Heatmap, html_page
from tests.manual import ROOT
from tests.report.browser import launch, only_in_chromium, opened
from tests.report.test_explorer import made_up

pytestmark = pytest.mark.browser
NAMES = (
    "acc.json",
    "lens.json",
    "activation-patching.json",
    "eap.json",
    "gss",
    "probe",
    "dc-sae",
    "heads.json",
    "diff.json",
)
CUT = """() => [document.documentElement, ...document.querySelectorAll(".scroll, .canvas")]
    .filter(one => one.scrollWidth > one.clientWidth + 2)
    .map(one => one.parentElement?.innerText.slice(0, 60) ?? "page")"""


@pytest.fixture(scope="module")
def browser():
    with launch() as launched:
        yield launched


@pytest.fixture
def visit(browser, tmp_path):
    def visit(html, **options):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        return pages.enter_context(opened(browser, tmp_path / "page.html", **options))

    with ExitStack() as pages:
        yield visit


def saved(name):
    return interp.open(next(ROOT.glob(f"tests/saved/*/{name}")))


def wide_map():
    return html_page("", [Heatmap(np.linspace(-1, 1, 96).reshape(3, 32), range(3), range(32), "layer\\head")])


def luminance(colour):
    parts = np.array(colour[:3]) / 255
    return np.where(parts > 0.04045, ((parts + 0.055) / 1.055) ** 2.4, parts / 12.92) @ [0.2126, 0.7152, 0.0722]


@pytest.mark.parametrize("name", [*NAMES, None])
def test_nothing_is_cut_at_any_width_or_on_paper_and_the_finding_is_on_the_first_screen(visit, name):
    page = visit(saved(name).to_html() if name else wide_map())
    page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    for width, media in ((390, "screen"), (1366, "screen"), (1920, "screen"), (718, "print")):
        page.set_viewport_size({"width": width, "height": 768})
        page.emulate_media(media=media)
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        assert page.evaluate(CUT) == [], width
        assert not name or (box := page.locator(".verdict p").first.bounding_box())["y"] + box["height"] < 768


def test_print_has_the_details_and_the_colours(visit):
    only_in_chromium("print")
    page = visit(saved("activation-patching.json").to_html())
    largest = page.locator("h3", has_text="Largest")
    assert not largest.evaluate("one => one.checkVisibility()")
    page.emulate_media(media="print", color_scheme="dark")
    assert largest.evaluate("one => one.checkVisibility()")
    style = page.locator(".heat td").first.evaluate("one => getComputedStyle(one).printColorAdjust")
    assert (style, page.locator(".interp").evaluate("one => getComputedStyle(one).colorScheme")) == ("exact", "light")


@pytest.mark.parametrize("name", ["acc.json", "lens.json", "activation-patching.json"])
def test_a_dark_page_has_no_white_areas(visit, name):
    only_in_chromium("colour schemes")
    page = visit(saved(name).to_html())
    for scheme, is_light in (("light", True), ("dark", False)):
        page.emulate_media(color_scheme=scheme)
        light = (np.array(Image.open(BytesIO(page.screenshot())).convert("L")) > 200).mean()
        assert light > 0.8 if is_light else light < 0.05


@pytest.mark.parametrize(("columns", "upright"), [([], True), (range(12), True), (range(32), False), (["Mary"], False)])
def test_only_a_few_short_column_names_stay_upright(columns, upright):
    page = html_page("", [Heatmap([[0.0] * len(columns)], ["a"], columns)])
    assert ('data-upright="true"' in page) == upright


def test_text_on_every_shade_has_enough_contrast():
    grid = Heatmap([[1]], ["a"], ["b"])
    for value in np.linspace(-1, 1, 201):
        dark, light = sorted(luminance([*bytes.fromhex(colour[1:])]) for colour in grid.colours(value))
        assert (light + 0.05) / (dark + 0.05) >= 4.5


def test_a_cell_gives_its_value_and_interval_to_mouse_touch_and_keyboard(visit):
    result = saved("activation-patching.json")
    page, name = visit(result.to_html(), has_touch=True), "effect" if result["effects"] else "change"
    frame, cells = result.to_frame().set_index(["layer", "head"]), page.locator(".heat").first.locator("td")

    def assert_reads(layer, head):
        row, said = frame.loc[layer, head], page.locator(".readout").first.inner_text()
        assert said.startswith(f"layer {layer}, head {head}: {row[name]:.4g}")
        assert np.isnan(row[f"{name}_low"]) or f"interval {row[f'{name}_low']:.3g} to {row[f'{name}_high']:.3g}" in said

    page.keyboard.press("Tab")
    assert_reads(0, 0)
    for key in ("ArrowDown", "ArrowRight", "ArrowRight", "ArrowUp", "ArrowUp", "ArrowDown"):
        page.keyboard.press(key)
    assert_reads(1, 2)
    cells.nth(3).hover()
    assert_reads(0, 3)
    only_in_chromium("touch")
    cells.nth(9).tap()
    assert_reads(2, 1)


def test_the_tables_and_the_threshold_follow_the_chosen_prompt_and_the_menu_keeps_the_focus(visit):
    result = saved("acc.json")
    page = visit(result.to_html())
    page.locator("summary", has_text="Details").click()
    page.locator("input[type=range]").evaluate("one => { one.value = one.max; one.dispatchEvent(new Event('input')); }")
    page.locator("select").focus()
    page.keyboard.press("ArrowDown")
    chosen = int(page.locator("select option:checked").inner_text().partition(":")[0])
    assert chosen > 0
    assert page.locator("details[data-prompt][open]").get_attribute("data-prompt") == str(chosen)
    assert page.locator("select").evaluate("one => one === document.activeElement")
    assert page.locator(".count").inner_text() == visit(result.circuit(chosen).to_html()).locator(".count").inner_text()


def test_the_explorer_reads_on_the_first_screen_and_its_panel_gives_way(visit):
    page = visit(made_up(tokens=("The", " cat", " sat", " on", " the", " cat")).to_html())
    page.set_viewport_size({"width": 1366, "height": 768})
    assert all(one.bounding_box()["y"] < 300 for one in page.locator(".token.above").all())
    assert {"[1]", "[5]"} & {text[-3:] for text in page.locator(".node text").all_text_contents()}
    page.set_viewport_size({"width": 700, "height": 500})
    page.wait_for_selector(".pane.narrow")
    (node := page.locator(".node.strong").last).focus()
    page.keyboard.press(" ")
    assert node.bounding_box()["y"] + node.bounding_box()["height"] <= page.locator(".panel").bounding_box()["y"]
    page.keyboard.press("Escape")
    assert page.locator(".chosen").count() == 0
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Close").click()
    assert page.locator(".chosen").count() == 0
