from xml.etree import ElementTree

import networkx
import pytest

import interp
from tests.analyzers.acc.cases import WIDE, selective

TOKEN = '<b a="&">\x00'


@pytest.fixture
def result(monkeypatch):
    model, ids = selective("llama")
    monkeypatch.setattr(type(model.vocabulary), "decode", lambda self, ids, after=(): TOKEN)
    return interp.trace(model, ids, signals=True, **WIDE)


def test_networkx_holds_every_node_and_edge(result):
    circuit, graph = result["circuits"][0], result.circuit().to_networkx()
    assert networkx.is_directed_acyclic_graph(graph)
    assert networkx.ancestors(graph, "output") == set(range(len(circuit["nodes"])))
    assert graph.number_of_edges() == len(circuit["edges"])
    for index, edge in enumerate(circuit["edges"]):
        ours = graph.edges[edge["upstream"], "output" if edge["downstream"] is None else edge["downstream"], index]
        assert (ours["weight"], ours["side"], ours["channels"]) == (edge["weight"], edge["side"], edge["channels"])


def test_graphml_reads_back_and_leaves_the_result_alone(result, tmp_path):
    before = result.to_dict()
    graph = networkx.read_graphml(result.save(tmp_path / "circuit.graphml"), force_multigraph=True)
    edges = sorted(graph.edges(keys=True, data=True), key=lambda edge: edge[2])
    assert [(int(up), data["weight"], data.get("channels", "").split()) for up, _, _, data in edges] == [
        (edge["upstream"], edge["weight"], [*map(str, edge["channels"])]) for edge in before["circuits"][0]["edges"]
    ]
    assert graph.nodes["0"]["dest_token"] == r'<b a="&">\x00'
    assert result.to_dict() == before


def test_the_svg_is_well_formed_and_can_hold_every_edge(result, tmp_path):
    assert r'<b a="&">\x00' in ElementTree.parse(result.save(tmp_path / "circuit.svg")).getroot().itertext()
    whole = ElementTree.fromstring(result.circuit().to_svg(threshold=0, biases=True))
    assert len(whole.findall(".//{*}path/{*}title")) == len(result["circuits"][0]["edges"])


def test_one_of_several_circuits_must_be_chosen(tmp_path):
    model, ids = selective("gpt2")
    result = interp.trace(model, [ids, ids[:4]], "acc")
    assert len(result.circuit(-1).tokens) == 4
    for wrong, message in [
        (lambda: result.save(tmp_path / "both.svg"), "Choose one"),
        (lambda: result.circuit(2), "0 to 1"),
        (lambda: result.circuit().save(tmp_path / "circuit.jpg"), r"\.png, \.graphml or \.html"),
        (lambda: result.circuit().beside(result), "takes a circuit"),
    ]:
        with pytest.raises(interp.InterpError, match=message):
            wrong()
