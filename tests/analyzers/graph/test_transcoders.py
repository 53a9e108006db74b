from functools import cache
from pathlib import Path

import pytest
import sae_lens
import torch
from sae_lens.saes.sae import SAEMetadata
from safetensors.torch import load_file

import interp
from tests.interop.peers import random_sae
from tests.models import LONG_ROW, assert_near, random_vector, real_model, tiny_model
from tests.oracles import own_pass

GOLDEN = Path(__file__).parent / "golden"
IDS = LONG_ROW[:6]


def transcoder(layer, width, size, name, kind="Transcoder", reads="mlp.hook_in"):
    metadata = SAEMetadata(
        model_name=name, hook_name=f"blocks.{layer}.{reads}", hook_name_out=f"blocks.{layer}.hook_mlp_out"
    )
    config = getattr(sae_lens, f"{kind}Config")(width, size, d_out=width, apply_b_dec_to_input=False, metadata=metadata)
    made = getattr(sae_lens, kind)(config)
    with torch.no_grad():
        for seed, weight in enumerate(made.parameters()):
            weight.copy_(0.2 * random_vector(*weight.shape, seed=10 * layer + seed))
    return made


def tiny_transcoders(model, *options):
    return [
        interp.attach_sae(model, transcoder(layer, 32, 24, None, *options), check_model=False) for layer in range(3)
    ]


@cache
def golden_transcoders():
    weights, made = load_file(GOLDEN / "transcoders.safetensors"), [transcoder(i, 768, 16, "gpt2") for i in range(12)]
    for layer, one in enumerate(made):
        own = {name: weights[f"{layer}.{name}"].float() for name in ("W_enc", "W_dec", "b_enc", "b_dec")}
        one.load_state_dict(own | {"W_enc": own["W_enc"].T})
    return made


def traced(**settings):
    golden = load_file(GOLDEN / "gpt2_capital.safetensors")
    settings = {"transcoders": golden_transcoders(), "max_nodes": None, "verify": 0} | settings
    return golden, interp.trace(real_model("gpt2"), golden["token_ids"], "graph", **settings).found.graphs[0]


def adjacency(graph):
    matrix = torch.zeros(len(graph.nodes), len(graph.nodes))
    for edge in graph.edges:
        matrix[edge.downstream, edge.upstream] = edge.weight
    return matrix


def place(node):
    return node.kind, node.layer, node.position, node.index


def test_the_whole_graph_equals_circuit_tracers():
    golden, graph = traced(prune=False)
    features = [node for node in graph.nodes if node.kind == "feature"]
    assert [list(place(node)[1:]) for node in features] == golden["features"].tolist()
    assert_near(torch.tensor([node.activation for node in features]), golden["activations"])
    assert [node.index for node in graph.nodes if node.kind == "logit"] == golden["logit_ids"].tolist()
    assert (adjacency(graph) - golden["adjacency"]).abs().max() < 1e-3
    assert [graph.scores.replacement, graph.scores.completeness] == pytest.approx(golden["scores"].tolist(), abs=1e-4)


def test_pruning_keeps_what_circuit_tracer_keeps():
    (golden, whole), (_, graph) = traced(prune=False), traced()
    kept = golden["kept_nodes"]
    assert [*map(place, graph.nodes)] == [place(whole.nodes[index]) for index in kept.nonzero()[:, 0]]
    assert torch.equal(adjacency(graph) != 0, golden["kept_edges"][kept][:, kept])


def test_under_a_cap_the_most_influential_features_are_expanded():
    (golden, whole), (_, graph) = traced(prune=False), traced(prune=False, max_nodes=64)
    kept = [[*map(place, whole.nodes)].index(place(node)) for node in graph.nodes]
    assert (adjacency(graph) - golden["adjacency"][kept][:, kept]).abs().max() < 1e-3
    assert sum(node.kind == "feature" for node in graph.nodes) == 64
    assert set(sorted(range(130), key=lambda index: whole.nodes[index].influence)[:20]) <= set(kept)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma2"])
@pytest.mark.parametrize(
    "options", [("Transcoder", "ln2.hook_normalized"), ("JumpReLUSkipTranscoder",), ("Transcoder", "hook_mlp_in")]
)
def test_attributions_are_the_sums_over_paths_and_the_check_equals_ablating_features(family, options):
    model, prompt = tiny_model(family), interp.Prompt(IDS, 5, 6)
    transcoders = tiny_transcoders(model, *options)
    settings = {"prune": False, "verify": 1, "corpus": [{"text": LONG_ROW}]}
    result = interp.trace(model, prompt, "graph", transcoders=transcoders, **settings)
    graph, logits = result.found.graphs[0], own_pass(model.module, IDS).logits[0, -1]
    assert sum(graph.tokens) + graph.rest == pytest.approx(float(logits[5] - logits[6]), abs=1e-4)
    sizes = torch.tensor([node.activation if node.kind == "feature" else 1.0 for node in graph.nodes])
    paths = torch.linalg.inv(torch.eye(len(sizes)) - adjacency(graph) / sizes)[-1] * sizes
    assert_near(torch.tensor([node.attribution for node in graph.nodes[:-1]]), paths[:-1], 1e-3)

    top = graph.nodes[graph.check.nodes[0]]
    written = top.activation * transcoders[top.layer].sae.W_dec[top.index].detach()
    with model.edit(interp.Add(f"mlp_out.{top.layer}", -written, at=top.position)):
        expected = model.predict(prompt)[0].logit_diff
    with model.edit(result.ablate(graph.check.nodes, transcoders=transcoders)):
        assert [model.predict(prompt)[0].logit_diff, graph.check.top.logit] == pytest.approx([expected] * 2, abs=1e-4)


def test_a_folder_holds_one_for_each_layer(tmp_path):
    for layer, one in enumerate(golden_transcoders()):
        one.save_model(tmp_path / f"layer_{layer}")
    (_, graph), (_, listed) = traced(transcoders=tmp_path), traced()
    assert graph.edges == listed.edges
    golden_transcoders()[0].save_model(tmp_path / "another")
    with pytest.raises(interp.InterpError, match="holds 13 dictionaries"):
        traced(transcoders=tmp_path)
    assert traced(transcoders=tmp_path, sae_id="layer_{layer}")[1].edges == listed.edges


def test_what_is_no_set_of_transcoders_is_refused():
    model = tiny_model("gpt2")
    first, *_ = transcoders = tiny_transcoders(model)
    plain = interp.attach_sae(model, random_sae(model_name=None), check_model=False)
    for given, message in (([first, first], "same layer"), ([plain], "needs transcoders"), (first, "is a list")):
        with pytest.raises(interp.InterpError, match=message):
            interp.trace(model, IDS, "graph", transcoders=given)
    result = interp.trace(model, IDS, "graph", transcoders=transcoders, prune=False)
    with pytest.raises(interp.InterpError, match="give `transcoders` again"):
        model.edit(result.ablate(result.top(1)))
