import json

import pytest
import torch

import interp
from interp.analyzers.graph import grouping
from interp.engine.architecture.tiny_models import TINY_TYPES
from tests.analyzers.graph.plain_rules import contributions, linearised
from tests.models import FAMILIES, LONG_ROW, assert_near, real_model, tiny_model, tiny_module
from tests.oracles import attribution_graph, own_pass

IDS = LONG_ROW[:6]
EIFFEL = "The Eiffel Tower is in the city of"


def graph_of(model, prompt=None, **settings):
    return interp.trace(model, prompt or interp.Prompt(IDS, 5, 6), "graph", **settings).found.graphs[0]


def value_at(node, tokens, neurons):
    return tokens[node.position] if node.kind == "token" else neurons[node.layer, node.position, node.index]


def plain(family, stopped):
    return linearised(tiny_module(family, attention="eager"), IDS, stopped)


@pytest.mark.parametrize("family", FAMILIES)
def test_attributions_equal_autograd_under_the_rules(family):
    graph = graph_of(tiny_model(family), max_nodes=None, edges=False, verify=0)
    embedding, _, passed, logits = plain(family, torch.zeros(3, 1, dtype=torch.bool))
    tokens, neurons = contributions(logits[5] - logits[6], embedding, passed)
    assert_near(torch.tensor(graph.tokens), tokens)
    assert_near(torch.tensor([node.attribution for node in graph.nodes if node.kind == "neuron"]), neurons.flatten())
    assert sum(graph.tokens) + graph.rest == pytest.approx((logits[5] - logits[6]).item(), abs=1e-4)

    neurons[:, 0] = 0
    kept = [node for node in graph_of(tiny_model(family), max_nodes=20).nodes if node.kind == "neuron"]
    assert_near(
        torch.tensor([abs(node.attribution) for node in kept]).sort().values,
        neurons.abs().flatten().sort().values[-20:],
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_edges_equal_autograd_with_the_mlps_stopped(family):
    graph = graph_of(tiny_model(family), max_nodes=25, prune=False, verify=0)
    embedding, computed, passed, logits = plain(family, torch.ones(3, 1, dtype=torch.bool))
    ours, theirs = torch.zeros(2, len(graph.nodes), len(graph.nodes))
    for edge in graph.edges:
        ours[edge.downstream, edge.upstream] = edge.weight
    for row, node in enumerate(graph.nodes):
        if node.kind != "token":
            value = (
                logits[5] - logits[6] if node.kind == "logit" else computed[node.layer][0, node.position, node.index]
            )
            found = contributions(value, embedding, passed)
            theirs[row, :-1] = torch.stack([value_at(source, *found) for source in graph.nodes[:-1]])
    assert_near(ours, theirs)


@pytest.mark.parametrize("family", FAMILIES)
def test_links_equal_autograd_and_their_heads_add_up_to_them(family, monkeypatch):
    monkeypatch.setattr(grouping, "_HOPS", 10**6)
    parts, largest = [], grouping._largest
    monkeypatch.setattr(grouping, "_largest", lambda *given: parts.append(given[1]) or largest(*given))
    graph = graph_of(tiny_model(family), verify=0)
    members = [[graph.nodes[index] for index in group.nodes] for group in graph.groups]
    stopped = torch.zeros(3, len(IDS), 128 if family == "gpt2" else 48, dtype=torch.bool)
    for node in (node for nodes in members for node in nodes if node.kind == "neuron"):
        stopped[node.layer, node.position, node.index] = True
    embedding, computed, passed, logits = plain(family, stopped)
    for link in graph.links[::5]:
        value = sum(
            logits[5] - logits[6]
            if node.kind == "logit"
            else computed[node.layer][0, node.position, node.index] * node.attribution / node.activation
            for node in members[link.downstream]
        )
        found = contributions(value, embedding, passed)
        assert link.weight == pytest.approx(sum(value_at(n, *found) for n in members[link.upstream]).item(), abs=1e-4)
    split = [link.weight for link in graph.links if link.hops]
    assert len(split) == 8
    assert_near(torch.tensor([sum(own.sum() for own in one.values()) for one in parts]), torch.tensor(split))


def test_a_hop_is_what_that_head_carries_from_that_position():
    model = tiny_model("llama", num_hidden_layers=1, attention_bias=False)
    graph = graph_of(model, max_nodes=1, verify=0)
    link = next(link for link in graph.links if link.hops and graph.groups[link.downstream].kind == "logit")
    hop, module = link.hops[0], tiny_module("llama", attention="eager", num_hidden_layers=1, attention_bias=False)
    stopped, (neuron, *_) = torch.zeros(1, len(IDS), 48, dtype=torch.bool), graph.nodes
    stopped[0, neuron.position, neuron.index] = True
    own = torch.arange(32) // 8 == hop.head
    with module.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda _, z: z[0].where(own, z[0].detach())):
        embedding, _, passed, logits = linearised(module, IDS, stopped)
    tokens, _ = contributions(logits[5] - logits[6], embedding, passed)
    assert hop.weight == pytest.approx(tokens[hop.source].item(), abs=1e-5)
    assert hop.attention == pytest.approx(
        own_pass(module, IDS, output_attentions=True).attentions[0][0, hop.head, -1, hop.source].item(), abs=1e-5
    )


@pytest.mark.parametrize("kind", TINY_TYPES[: TINY_TYPES.index("musicgen_decoder")])
def test_on_every_type_it_adds_up_to_the_logit_or_is_refused(kind):
    module = tiny_module(kind)
    if kind in ("mamba", "gemma3n_text"):
        with pytest.raises(interp.InterpError, match=r"can be made linear|logits that are read from the last"):
            attribution_graph(interp.load(module), module)
    else:
        attribution_graph(interp.load(module), module)


@pytest.mark.parametrize(("kind", "site"), [("qwen3_moe", "mlp_out"), ("qwen3_5_text", "attn_out")])
def test_a_layer_outside_the_rules_is_one_node(kind, site):
    model = tiny_model(kind)
    graph, parts = graph_of(model), model.decompose(IDS)
    errors = [node for node in graph.nodes if node.kind == "error"]
    assert {node.site for node in errors} == {site}
    assert sum(node.attribution for node in errors) == pytest.approx(graph.rest_parts["errors"], abs=1e-4)
    if kind == "qwen3_moe":  # nothing lies above the last MLP, so its attribution is its direct effect
        direct = interp.trace(model, interp.Prompt(IDS, 5, 6), "attribution")["values"][0][len(parts.components) - 1]
        assert errors[-1].attribution == pytest.approx(direct, abs=1e-4)


def test_a_hook_that_the_graph_cannot_follow_is_refused():
    model = tiny_model("llama")
    graph_of(model)
    activation = model.module.model.layers[1].mlp.down_proj
    with (
        activation.register_forward_hook(lambda _, args, y: y + 1),
        pytest.raises(interp.InterpError, match="hooks of your own"),
    ):
        graph_of(model)


@pytest.mark.parametrize("factor", [0.0, 2.0])
def test_the_check_and_the_edit_equal_plain_hooks(factor):
    model = tiny_model("llama")
    result = interp.trace(model, interp.Prompt(IDS, 5, 6), "graph", verify=7)
    graph, factors = result.found.graphs[0], torch.ones(3, len(IDS), 48)
    assert graph.check.nodes == result.top(7)
    for node in (graph.nodes[index] for index in result.top(7)):
        factors[node.layer, node.position, node.index] = factor
    with model.edit(result.scale(result.top(7), factor)):
        edited = own_pass(model.module, IDS).logits[0, -1]
    for block, own in zip(model.module.model.layers, factors, strict=True):
        block.mlp.down_proj.register_forward_pre_hook(lambda _, args, own=own: args[0] * own)
    logits = own_pass(model.module, IDS).logits[0, -1]
    assert_near(edited, logits)
    if not factor:
        assert graph.check.top.logit == pytest.approx(float(logits[5] - logits[6]), abs=1e-4)
        assert graph.check.top.probability == pytest.approx(float(logits.softmax(-1)[5]), rel=1e-3)


def test_deleting_a_token_equals_the_shorter_prompt():
    model = tiny_model("gpt2")
    graph = graph_of(model)
    assert graph.token_check.positions[0] == 1 + int(torch.tensor(graph.tokens[1:]).argmax())
    for position, outcome in zip(graph.token_check.positions, graph.token_check.outcomes, strict=True):
        logits = own_pass(model.module, IDS[:position] + IDS[position + 1 :]).logits[0, -1]
        assert outcome.logit == pytest.approx(float(logits[5] - logits[6]), abs=1e-4)


@pytest.mark.parametrize(
    ("nodes", "message"), [(10**6, "has the nodes 0 to"), ([], "No node"), (-1, "not -1"), (150, "'token'")]
)
def test_what_cannot_be_edited_is_refused(nodes, message):
    with pytest.raises(interp.InterpError, match=message):
        interp.trace(tiny_model("gpt2"), IDS, "graph", verify=0).ablate(nodes)


def test_a_small_budget_gives_the_same_graph(monkeypatch):
    model = tiny_model("llama")
    whole = graph_of(model)
    monkeypatch.setattr("interp.analyzers.graph.propagation.at_once", lambda size: 2)
    split = graph_of(model)
    for key in ("edges", "links"):
        assert_near(*(torch.tensor([one.weight for one in getattr(graph, key)]) for graph in (split, whole)))


def test_the_runner_up_is_one_setting_away():
    model = tiny_model("gpt2")
    first, second = own_pass(model.module, IDS).logits[0, -1].topk(2).values
    assert graph_of(model, interp.Prompt(IDS), against="runner-up").logit == pytest.approx(
        float(first - second), abs=1e-4
    )


def test_a_prompt_of_one_token_has_a_graph():
    graph = graph_of(tiny_model("llama"), interp.Prompt([7]))
    assert graph.sinks == []
    assert graph.links


def test_the_default_analyzer_follows_the_contrast():
    model = tiny_model("gpt2")
    assert interp.trace(model, interp.Prompt(IDS, 5)).analyzer == "graph"
    assert interp.trace(model, interp.Prompt(IDS, 5, 6)).analyzer == "acc"
    assert interp.trace(model, IDS, tau=0.5).analyzer == "acc"


def test_a_real_model_names_the_tower_and_shows_the_sink_apart(tmp_path):
    result = interp.trace(real_model("smollm2"), EIFFEL)
    graph = result.found.graphs[0]
    assert (graph.rest, graph.sinks, graph.token_texts[graph.token_check.positions[0]]) == (0, [0], "iffel")
    assert sum(graph.tokens) == pytest.approx(graph.logit, abs=1e-3)
    assert all(part.position for part in (*graph.groups, *(graph.nodes[index] for index in result.top(200))))
    assert graph.attention.firings
    text = str(interp.open(result.save(tmp_path / "graph.json")))
    assert len(text.splitlines()) <= 30
    for phrase in ("Beats its control", "from the attention sink, The[0]", "iffel[2] → head", "by ACC++"):
        assert phrase in " ".join(text.split())
    viewer = json.loads(result.export(tmp_path / "tower.json").read_text())
    ids = [node["node_id"] for node in viewer["nodes"]]
    assert len(set(ids)) == len(ids)
    assert {link[end] for link in viewer["links"] for end in ("source", "target")} <= set(ids)


def test_top_examples_are_the_corpus_tokens_where_a_neuron_is_largest():
    model = real_model("gpt2")
    corpus = ["We flew to Rome and then to Paris in May.", "The recipe needs flour, eggs and a pinch of salt."]
    result = interp.trace(model, EIFFEL, "graph", corpus=corpus, max_nodes=10, verify=0)
    node = result.found.graphs[0].nodes[result.top(1)[0]]
    values = model.capture(corpus, f"mlp_post.{node.layer}")[f"mlp_post.{node.layer}"][:, 1:, node.index]
    row, position = divmod(int((values * node.activation).argmax()), values.shape[1])
    assert (node.examples[0].row, node.examples[0].position) == (row, position + 1)
    weights = model.module.transformer.h[node.layer].mlp.c_proj.weight[node.index] * node.activation
    logits = model.module.lm_head((weights - weights.mean()) * model.module.transformer.ln_f.weight)
    assert node.promotes == model.vocabulary.tokens(logits.topk(5).indices.tolist(), alone=True)
