import pytest

from interp import InterpError
from interp.analyzers.edges import EdgeGraph
from tests.models import tiny_model


def test_gpt2_small_has_the_counted_senders_receivers_and_edges():
    graph = EdgeGraph(12, 12, 12, parallel=False)
    assert (len(graph.senders), len(graph.receivers), len(graph)) == (157, 445, 32491)


def test_a_parallel_mlp_does_not_read_its_own_layers_heads():
    parallel = EdgeGraph.of(tiny_model("gpt_neox"))
    serial = EdgeGraph.of(tiny_model("gpt_neox", use_parallel_residual=False))
    missing = serial.names(serial.exists & ~parallel.exists)
    assert missing == [f"z.{layer}.{head}->mlp_in.{layer}" for layer in range(3) for head in range(4)]


def test_grouped_queries_have_one_key_and_one_value_receiver_per_group():
    receivers = EdgeGraph.of(tiny_model("llama")).receivers
    assert receivers[:9] == ["q.0.0", "q.0.1", "q.0.2", "q.0.3", "k.0.0", "k.0.1", "v.0.0", "v.0.1", "mlp_in.0"]


def test_pruning_keeps_only_routes_from_the_embedding_to_the_logits():
    graph = EdgeGraph(3, 4, 2, parallel=False)
    route = ["embed->k.0.1", "z.0.3->mlp_in.1", "mlp_out.1->q.2.0", "z.2.0->logits"]
    unfed = ["z.0.0->logits", "z.1.1->v.2.0"]  # head 0.0 is in the other group than k.0.1
    unheard = ["embed->q.1.2", "z.0.2->mlp_in.2"]
    assert graph.names(graph.pruned(graph.mask(route + unfed + unheard))) == route


@pytest.mark.parametrize(
    ("edge", "message"),
    [
        ("z.0.1", "is not an edge"),
        ("z.0.9->logits", "not a sender"),
        ("embed->k.0.3", "not a receiver.*2 for k and v"),
        ("z.1.0->q.1.1", "read before z.1.0 has written"),
    ],
)
def test_a_wrong_edge_is_refused(edge, message):
    with pytest.raises(InterpError, match=message):
        EdgeGraph(3, 4, 2, parallel=False).mask([edge])
