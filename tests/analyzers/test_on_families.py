"""The analyzers on the families whose norms, caps, windows and sinks differ from GPT-2's and Llama's."""

import pytest
import torch

import interp
from interp.analyzers.edges.graph import EdgeGraph
from tests.analyzers.edges.cases import PAIRS, logit_diffs
from tests.models import LONG_ROW, MORE_FAMILIES, assert_near, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:The gap between")
LONG_PAIR = interp.Prompt(LONG_ROW, 3, 4, [*LONG_ROW[:2], 50, *LONG_ROW[3:]])


@pytest.mark.parametrize("family", MORE_FAMILIES)
@pytest.mark.parametrize(
    ("analyzer", "settings"),
    [
        ("activation-patching", {}),
        ("activation-patching", {"site": "k"}),
        ("activation-patching", {"site": "mlp_out", "metric": "kl"}),
        ("path-patching", {"receivers": ["q.2.1", "v.2.0"]}),
    ],
)
def test_replay_equals_one_plain_pass_for_each_patch(family, analyzer, settings):
    model = tiny_model(family)
    fast, plain = (interp.trace(model, [*PAIRS, LONG_PAIR], analyzer, plain=p, **settings) for p in (False, True))
    assert fast["why_plain"] is None
    assert_near(torch.tensor(fast["per_prompt"]["values"]), torch.tensor(plain["per_prompt"]["values"]))


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_attribution_and_the_lens_end_at_the_models_own_output(family):
    model = tiny_model(family)
    logits = model.module(torch.tensor([LONG_ROW])).logits[0, -1].detach()
    result = interp.trace(model, LONG_PAIR, "attribution")
    assert sum(result["values"][0]) == pytest.approx(float(logits[3] - logits[4]), abs=1e-4)
    assert ("soft_cap" in str(result["components"])) == (family in ("gemma2", "gemma3_text"))
    assert_near(
        model.weights.unembedding().logits(model.capture(LONG_ROW, "resid_post.2", at=-1)["resid_post.2"][0]), logits
    )


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_ablating_every_edge_gives_the_corrupt_run_and_a_senders_edges_equal_patching_it(family):
    model = tiny_model(family)
    graph, corrupt = EdgeGraph.of(model), [interp.Prompt(p.corrupt, p.answer, p.contrast) for p in PAIRS]
    edges = [f"{graph.senders[u]}->{graph.receivers[v]}" for u, v in graph.exists.nonzero().tolist()]
    with model.edit(interp.AblateEdges(edges, [pair.corrupt for pair in PAIRS])):
        ablated = logit_diffs(model, PAIRS)
    assert_near(ablated, logit_diffs(model, corrupt))
    with model.edit(interp.AblateEdges([e for e in edges if e.startswith("z.1.")], [pair.corrupt for pair in PAIRS])):
        ablated = logit_diffs(model, PAIRS)
    with model.edit(interp.Replace("z.1", model.capture(corrupt, "z.1"))):
        assert_near(ablated, logit_diffs(model, PAIRS))
