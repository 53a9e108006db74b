from base64 import b64decode
from contextlib import ExitStack
from dataclasses import replace
from itertools import combinations
from random import Random
from xml.etree import ElementTree

import networkx
import pytest

import interp
from interp.analyzers.acc.circuit import AttentionRow, CircuitNode, PromptCircuit, SignalEdge
from interp.analyzers.acc.traced import TracedCircuit, network
from interp.store import from_plain
from tests.models import IOI
from tests.report.browser import launch, only_in_chromium, opened

pytestmark = pytest.mark.browser
HOSTILE = ["</script><b>", "<img src=x onerror=alert(1)>", "'\"><svg>", "<!--", "{{7*7}}", "\x1b[31m\u202e", "&amp;"]
# As Jupyter shows an output: the HTML is parsed, and then each script is replaced by a live copy.
SHOW_CELL = """html => {
    const cell = document.body.appendChild(document.createElement("div"));
    cell.innerHTML = html;
    for (const old of cell.querySelectorAll("script")) {
        old.replaceWith(Object.assign(document.createElement("script"), {textContent: old.textContent}));
    }
}"""


@pytest.fixture(scope="module")
def browser():
    with launch() as launched:
        yield launched


@pytest.fixture
def visit(browser, tmp_path):
    def visit(html):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        return pages.enter_context(opened(browser, tmp_path / "page.html"))

    with ExitStack() as pages:
        yield visit


def made_up(edges=60, tokens=("The", " cat", " sat", " on", " the", " mat"), seed=0):
    """A circuit of that many edges, grown down from three seeds. One upstream node in eight is a bias."""
    random, last = Random(seed), len(tokens) - 1
    nodes, found = {(11, "head", head, last, 1): head for head in range(3)}, {}
    while len(found) < edges - 3:
        target = random.choice([node for node in nodes if node[1] == "head" and node[0] > 0])
        side, layer = random.choice(["dest", "src"]), random.randrange(target[0])
        at, kind = target[3 + (side == "src")], random.choice(["head"] * 4 + ["mlp"] * 3 + ["attn_bias"])
        source = (layer, kind, random.randrange(12), at, at // 2) if kind == "head" else (layer, kind, None, at, at)
        found[nodes.setdefault(source, len(nodes)), nodes[target], side] = random.random() ** 3
    found |= {(seed, None, "dest"): 1.0 + seed for seed in range(3)}
    graph = PromptCircuit(
        nodes=[CircuitNode(*node, attention=None) for node in nodes],
        edges=[SignalEdge(*ends, weight, [] if ends[1] is None else [7], None) for ends, weight in found.items()],
        token_ids=[*range(len(tokens))],
        prediction=None,
        seeding="linear",
        seed_total=6.0,
        firings=[],
        rows=[],
        control=None,
        notes=[],
    )
    return TracedCircuit(graph, list(tokens), "".join(tokens), tokens[0])


def expected_edges(circuit, threshold, biases):
    """By a search of the exported graph."""
    graph = circuit.to_networkx()
    light = [
        (up, down, key)
        for up, down, key, weight in graph.edges(keys=True, data="weight")
        if weight / (6 if down == "output" else 1) < threshold
        or (graph.nodes[up]["kind"] == "attn_bias" and not biases)
    ]
    graph.remove_edges_from(light)
    return graph.subgraph(networkx.ancestors(graph, "output") | {"output"}).number_of_edges()


def slide(view, share):
    slider = view.locator("input[type=range]")
    slider.fill(str(round(share * int(slider.get_attribute("max")))))


def boxes(view):
    return view.locator(".node rect").evaluate_all("all => all.map(one => one.getBoundingClientRect().toJSON())")


def assert_none_overlap(view):
    for a, b in combinations(boxes(view), 2):
        assert a["right"] <= b["left"] or b["right"] <= a["left"] or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]


def test_tokens_run_across_and_layers_up(visit):
    circuit = made_up()
    page = visit(circuit.to_html())
    drawn = page.locator(".node").evaluate_all("all => all.map(one => one.dataset.node - 1)")
    placed = [(circuit.nodes[index], box) for index, box in zip(drawn, boxes(page), strict=True) if index >= 0]
    assert len(placed) > 20
    for (a, at), (b, bt) in ((x, y) for x in placed for y in placed):
        assert a["layer"] <= b["layer"] or at["y"] < bt["y"]
        assert a["dest"] <= b["dest"] or at["x"] > bt["x"]


def test_the_threshold_and_the_bias_switch_draw_the_edges_that_still_reach_the_output(visit):
    circuit = made_up(200)
    page = visit(circuit.to_html())
    steps, counts = sorted({0.0, *network(circuit).reach}), set()
    assert page.locator("path").count() == expected_edges(circuit, network(circuit).first_threshold, False) <= 70
    for biases in (False, True):
        page.get_by_label("bias nodes").set_checked(biases)
        for step in (0, len(steps) // 2, len(steps) - 1):
            page.locator("input[type=range]").fill(str(step))
            counts.add(count := page.locator("path").count())
            assert count == expected_edges(circuit, steps[step], biases)
            assert page.locator(".count").inner_text().startswith(f"{count} of 200 edges")
    assert len(counts) >= 5
    assert 200 in counts


def test_a_click_on_a_head_shows_its_attention_row_its_edges_and_their_signals(visit, gpt2):
    traced = interp.trace(gpt2, prompt := interp.Prompt(IOI, " Mary", " John"))
    edges = [i for i in traced.circuit().main_edges() if " of head 9.9 " in traced.circuit().edge_name(i)]
    result = interp.trace(gpt2, prompt, "signals", circuit=traced, edges=edges)
    circuit, page = result["circuits"][0], visit(result.to_html())
    page.locator("summary", has_text="Details").click()
    page.locator(".node", has_text="9.9→Mary").click()
    row = gpt2.capture(IOI, "pattern.9.9", at=-1)["pattern.9.9"][0].tolist()
    assert [*map(float, page.locator(".attention small").all_inner_texts())] == pytest.approx(row, abs=0.006)
    assert page.locator(".attention .marked").inner_text().startswith("Mary")
    node = next(i for i, n in enumerate(circuit["nodes"]) if (n["layer"], n["head"]) == (9, 9))
    signals = [one for one in result["signals"] if circuit["edges"][one["edge"]]["downstream"] == node]
    assert page.locator(".entry").count() == len(signals) + 1  # and its own edge to the output
    for signal in signals:
        entry = page.locator(".entry", has_text=f"edge {signal['edge']},").inner_text()
        assert " ".join(map(str, circuit["edges"][signal["edge"]]["channels"])) in entry
        assert signal["vocabulary"]["signal"]["tokens"][0] in entry
    page.locator(".panel button", has_text="head 8.10").click()
    assert page.locator(".panel h4").inner_text().startswith("head 8.10")


def test_side_by_side_layers_line_up_and_what_only_one_circuit_has_is_marked(visit):
    circuits = made_up(), made_up(seed=1)
    page = visit(circuits[0].beside(circuits[1]).to_html())
    panes = page.locator(".pane").all()
    parts = [[(n["layer"], n["kind"], n["head"]) for n in circuit.nodes] for circuit in circuits]
    for pane, ours, theirs in zip(panes, parts, parts[::-1], strict=True):
        marked = pane.locator(".own").evaluate_all("all => all.map(one => one.dataset.node - 1)")
        assert {ours[index] for index in marked} == {part for part in ours if part[1] != "attn_bias"} - set(theirs)
    left, right = (pane.locator(".level", has_text="layer 2").bounding_box() for pane in panes)
    assert left["x"] + 500 < right["x"]
    assert left["y"] == pytest.approx(right["y"], abs=2)
    panes[0].locator(".node", has_text="11.2→").click()
    assert panes[1].locator(".chosen text").text_content().startswith("11.2→")
    page.get_by_label("side by side").uncheck()
    page.locator("select").select_option(index=1)
    assert page.locator("path").count() == expected_edges(circuits[1], 0, False)


def test_a_circuit_of_2000_edges_opens_small_and_can_be_drawn_and_clicked_whole(visit):
    circuit = made_up(2000, [f" word{index}" for index in range(40)])
    page = visit(circuit.to_html())
    assert 20 < page.locator("path").count() <= 70
    assert_none_overlap(page)
    slide(page, 0)
    page.get_by_label("bias nodes").check()
    assert page.locator("path").count() == 2000
    assert_none_overlap(page)
    page.locator(".node[data-node='1']").click()
    touching = sum(0 in (edge["upstream"], edge["downstream"]) for edge in circuit.edges)
    assert page.locator("path.near").count() == page.locator(".entry").count() == touching


def test_two_views_in_one_notebook_do_not_interfere(visit):
    page, circuit = visit("<!DOCTYPE html><body><svg id=other><text>x</text></svg>"), made_up(200)
    look = "() => [Object.keys(window), getComputedStyle(document.querySelector('#other text')).font]"
    before = page.evaluate(look)
    page.evaluate(SHOW_CELL, circuit._repr_html_())
    first = page.locator(".explorer").first
    first.locator(".node", has_text="11.0→").click()
    state = first.inner_html()
    page.evaluate(SHOW_CELL, circuit._repr_html_())
    second = page.locator(".explorer").last
    assert second.locator(".chosen").count() == 0
    slide(second, 0)
    second.get_by_label("bias nodes").check()
    second.locator(".node", has_text="11.1→").click()
    assert second.locator("path").count() == 200
    assert first.inner_html() == state
    assert page.evaluate(look) == before


def test_without_scripts_the_same_picture_stays(visit):
    circuit = made_up(200)
    live = visit(circuit.to_html())
    still = visit("<!DOCTYPE html><body>")
    still.evaluate("html => document.body.innerHTML = html", circuit._repr_html_())
    assert still.locator(".controls").count() == 0
    assert still.locator("svg").count() == 0  # which JupyterLab would strip, and leave its text
    assert still.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") > 400
    image = ElementTree.fromstring(b64decode(still.locator("img").get_attribute("src").partition(",")[2]))
    edges = [title.text for title in image.iterfind(".//{*}path/{*}title")]
    assert sorted(edges) == sorted(live.locator("path title").all_text_contents())


@pytest.mark.parametrize("where", ["page", "notebook"])
def test_hostile_tokens_stay_text_in_every_part_and_in_the_saved_picture(visit, where):
    plain = made_up(tokens=HOSTILE)
    rows = [{"layer": 11, "head": 0, "dest": 6, "weights": [1 / 7] * 7}]
    details = {index: [(HOSTILE[0], HOSTILE[1])] for index in range(len(plain.edges))}
    circuit = replace(plain, graph=replace(plain.graph, rows=from_plain(list[AttentionRow], rows)), details=details)
    both = circuit.beside(circuit)
    page = visit(both.to_html() if where == "page" else "<!DOCTYPE html><body>")
    if where == "notebook":  # where no policy would stop a script
        page.evaluate(SHOW_CELL, both._repr_html_())
    page.locator(".node[data-node='1']").first.click()
    cells = page.locator(".attention").first.locator("span").all_text_contents()
    assert [cell.removesuffix("0.14") for cell in cells] == [*HOSTILE[:5], r"\x1b[31m\u202e", "&amp;"]
    assert HOSTILE[0] + HOSTILE[1] in page.locator(".fact").all_text_contents()
    assert [page.locator(tag).count() for tag in ("img", "svg", "script")] == [0, 2, 1]
    only_in_chromium("downloads")
    with page.expect_download() as download:
        page.get_by_text("Save SVG").first.click()
    picture = ElementTree.parse(download.value.path()).getroot()
    assert {part.tag.partition("}")[2] for part in picture.iter()} == {"svg", "rect", "text", "path", "g", "title"}
    assert {HOSTILE[0], "into a query"} <= set(picture.itertext())
    assert len(picture.findall("{*}path")) == page.locator(".pane").first.locator("path").count()


@pytest.mark.real
def test_an_attribution_graph_opens_with_its_groups_and_names_their_heads(visit, smollm2):
    result = interp.trace(smollm2, "The Eiffel Tower is in the city of")
    graph, page = result.found.graphs[0], visit(result.to_html())
    hop = next(link.hops[0] for link in graph.links if link.hops)
    assert 15 <= page.locator(".explorer .node").count() <= 25
    assert f"head {hop.layer}.{hop.head}" in page.locator(".explorer .label").all_text_contents()
    assert "its query reads" in page.locator(".panel").inner_text()
    page.locator(".node.strong").first.click()
    assert "promotes" in page.locator(".panel").inner_text()
