from functools import partial

import pytest
import torch

import interp
from interp import InterpError
from interp.analyzers.edges import AblateEdges, Circuit, EdgeGraph
from tests.analyzers.edges import reference
from tests.analyzers.edges.cases import CORRUPT, PAIRS
from tests.models import ROWS, assert_near, footprint, random_vector, tiny_model


def logits(model, *edits, rows=ROWS):
    with model.edit(*edits):
        return model.capture(rows, "logits")["logits"]


def random_mask(graph):
    drawn = torch.rand(graph.exists.shape, generator=torch.Generator().manual_seed(0))
    return drawn * (drawn > 0.6) * graph.exists


def test_an_empty_mask_gives_the_clean_logits_and_a_full_one_the_corrupt(tiny):
    before = footprint(tiny.module)
    assert torch.equal(logits(tiny, AblateEdges([], CORRUPT)), logits(tiny))
    assert_near(logits(tiny, AblateEdges(EdgeGraph.of(tiny).exists, CORRUPT)), logits(tiny, rows=CORRUPT))
    assert_near(logits(tiny, Circuit([], PAIRS)), logits(tiny, rows=CORRUPT))
    assert footprint(tiny.module) == before


def test_identical_prompts_change_nothing(tiny):
    assert_near(logits(tiny, AblateEdges(random_mask(EdgeGraph.of(tiny)), ROWS)), logits(tiny), 1e-5)


@pytest.mark.parametrize(("sender", "site"), [("z.0.1", "z.0.1"), ("mlp_out.1", "mlp_out.1"), ("embed", "resid_pre.0")])
def test_ablating_all_of_a_senders_edges_patches_its_output(tiny, sender, site):
    graph = EdgeGraph.of(tiny)
    edges = [edge for edge in graph.names(graph.exists) if edge.startswith(f"{sender}->")]
    patched = logits(tiny, interp.Replace(site, tiny.capture(CORRUPT, site)))
    assert_near(logits(tiny, AblateEdges(edges, CORRUPT)), patched)


@pytest.mark.parametrize("replacement", ["corrupt", "mean", "zero"])
def test_any_fractional_mask_agrees_with_brute_force(tiny, replacement):
    graph = EdgeGraph.of(tiny)
    mask = random_mask(graph)
    rows, corrupt = [*ROWS[1:], [3, 1, 4], [1, 5, 9, 2, 6]], [*CORRUPT[1:], [15, 92, 6], [5, 3, 58, 9, 7]]
    ours = logits(tiny, AblateEdges(mask, corrupt, replacement=replacement), rows=rows)
    outputs = [reference.run(tiny.module, ids)[1] for ids in corrupt]
    ablated = dict(zip(graph.names(mask > 0), mask[mask > 0], strict=True))
    for row, ids in enumerate(rows):
        donors = {"corrupt": [row], "mean": [i for i in range(4) if len(corrupt[i]) == len(ids)], "zero": []}[
            replacement
        ]
        values = {name: sum(outputs[i][name] / len(donors) for i in donors) for name in graph.senders}
        assert_near(ours[row, : len(ids)], reference.run(tiny.module, ids, ablated, values)[0])


def test_the_masks_gradient_matches_finite_differences(tiny):
    tiny.module.double()
    graph = EdgeGraph.of(tiny)
    mask, direction = random_mask(graph).double().requires_grad_(), random_vector(*graph.exists.shape).double()
    with tiny.edit(AblateEdges(mask, CORRUPT)):
        tiny.capture(ROWS, "logits", at=-1, grad=True)["logits"][:, 4].sum().backward()
    up, down = (logits(tiny, AblateEdges(mask.detach() + step * direction, CORRUPT)) for step in (1e-4, -1e-4))
    slope = sum((up - down)[row, len(ids) - 1, 4] for row, ids in enumerate(ROWS)) / 2e-4
    assert float((mask.grad * direction).sum()) == pytest.approx(float(slope), rel=5e-3)  # Llama's norm is float32
    assert not mask.grad[~graph.exists].any()


def test_the_users_own_left_padded_call_sees_the_circuit():
    model = tiny_model("llama")
    edit = AblateEdges(random_mask(EdgeGraph.of(model)), CORRUPT)
    ids = torch.tensor([[-1] * (7 - len(row)) + row for row in ROWS])
    with model.edit(edit), torch.no_grad():
        theirs = model.module(ids.clamp(min=0), attention_mask=(ids >= 0).long()).logits[:, -1]
        assert_near(theirs, model.capture(ROWS, "logits", at=-1)["logits"])


def test_edges_can_be_ablated_at_one_position(tiny):
    everywhere, last = (logits(tiny, AblateEdges(["z.0.1->logits"], CORRUPT, at=at))[0] for at in (None, -1))
    assert_near(last, torch.cat([logits(tiny)[0, :-1], everywhere[-1:]]))


def test_generation_with_zeroed_edges_is_the_same_with_and_without_a_cache(tiny):
    with tiny.edit(AblateEdges(random_mask(EdgeGraph.of(tiny)), replacement="zero")):
        runs = [tiny.generate(ROWS, max_new_tokens=3, capture="final_norm", use_cache=use) for use in (True, False)]
    assert_near(runs[0].activations["final_norm"], runs[1].activations["final_norm"])


def test_a_circuit_of_heads_patches_the_other_heads_and_positions(tiny):
    corrupt = tiny.capture(CORRUPT, "z.*")
    others = [
        interp.Replace("z.0", corrupt, heads=[0, 2, 3]),
        interp.Replace("z.1", corrupt),
        interp.Replace("z.2", corrupt, heads=[0, 1, 2]),
    ]
    with tiny.edit(others):
        kept = tiny.capture(ROWS, "z.2.3", at=-1)["z.2.3"]
    expected = logits(tiny, others, interp.Replace("z.2.3", corrupt), interp.Replace("z.2.3", kept, at=-1))
    assert_near(logits(tiny, Circuit([(0, 1), "2.3@-1"], CORRUPT)), expected)
    assert_near(logits(tiny, Circuit({"0.1": None, "2.3": -1}, CORRUPT)), expected)


def test_other_edits_are_honoured_or_refused_and_the_edges_are_recorded(tiny):
    steer, full = [interp.Add("q.1", random_vector(4, 8)), interp.Ablate("z.0.2")], Circuit([], CORRUPT)
    with tiny.edit(steer):
        assert_near(logits(tiny, full), logits(tiny, rows=CORRUPT))
    with tiny.edit(full):
        recorded = interp.trace(tiny, ROWS, "attribution").edits
    assert recorded[0]["ablated"] == len(EdgeGraph.of(tiny))
    with pytest.raises(InterpError, match="opened inside a set of ablated edges"):
        logits(tiny, full, interp.Ablate("z.0.1"))
    for outer in (interp.Ablate("q.1"), interp.Ablate("resid_post.0"), full):
        with pytest.raises(InterpError, match=r"rewrites a sum of several senders|opened inside"):
            logits(tiny, outer, full)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (AblateEdges([], CORRUPT[:2]), "2 corrupt prompts, but this call has 3"),
        (AblateEdges([], CORRUPT[::-1]), "Prompt 0 has 7 tokens and its corrupt prompt 5"),
        (Circuit(["0.1"], CORRUPT[::-1]), "do not line up"),
        (AblateEdges([]), "needs the corrupt prompts"),
        (AblateEdges([], CORRUPT, replacement="noise"), "'corrupt', 'mean' or 'zero'"),
        (AblateEdges(torch.ones(3, 3), CORRUPT), r"\[16, 40\], not \[3, 3\]"),
        (Circuit(["0.1", "embed->logits"], CORRUPT), "not of both"),
        (Circuit([0.1], CORRUPT), "cannot tell 10.1 from 10.10"),
        (Circuit(["3.0"], CORRUPT), "has no head 3.0"),
    ],
)
def test_what_would_not_line_up_is_refused(edit, message):
    with pytest.raises(InterpError, match=message):
        logits(tiny_model("gpt2"), edit)


def test_generated_tokens_have_no_corrupt_value():
    model = tiny_model("gpt2")
    with model.edit(Circuit([], CORRUPT)), pytest.raises(InterpError, match="tokens='prompt'"):
        model.generate(ROWS, max_new_tokens=2)
    with model.edit(Circuit([], CORRUPT, tokens="prompt")):
        first = [ids[:1] for ids in model.generate(ROWS, max_new_tokens=2).token_ids]
    assert first == model.generate(CORRUPT, max_new_tokens=1).token_ids


@pytest.mark.parametrize("edit", [partial(Circuit, ["0.0"]), partial(AblateEdges, ["z.0.0->logits"])])
def test_a_mean_over_one_prompt_is_refused(edit):
    with pytest.raises(InterpError, match="3 of 3 prompts are alone in their template"):
        tiny_model("gpt2").edit(edit(ROWS, replacement="mean"))


@pytest.mark.parametrize(
    ("kind", "members"), [(Circuit, ["0.1"]), (Circuit, ["embed->logits"]), (AblateEdges, ["embed->logits"])]
)
def test_a_result_records_the_public_name_the_replacement_and_the_donors(kind, members):
    model, records = tiny_model("gpt2"), []
    for corrupt, replacement in [(CORRUPT, "corrupt"), (CORRUPT, "corrupt"), (ROWS, "corrupt"), (None, "zero")]:
        with model.edit(kind(members, corrupt, replacement=replacement)):
            records.append(interp.trace(model, ROWS, "attribution").edits)
        assert {(edit["type"], edit["replacement"]) for edit in records[-1]} == {(kind.__name__, replacement)}
    assert records[0] == records[1] != records[2]
