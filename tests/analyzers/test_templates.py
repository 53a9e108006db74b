"""One mean in every analyzer and edit, and no position pooled over prompts whose roles differ."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import interp
from interp import AblateEdges, Circuit, Prompt
from interp.analyzers.acc.families.merging import roles_of
from tests.models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::interp.errors.InterpWarning")
IDS = torch.randint(10, 97, (2, 9, 6), generator=torch.Generator().manual_seed(0)).tolist()
TEMPLATES = [(6, (1, 2)), (6, (3, 4)), (4, (1, 2))]
"""Each one's length and span. The first two differ only in the span."""
PAIRS = [
    Prompt(clean[:length], 3, 4, corrupt[:length], {"name": span})
    for clean, corrupt, (length, span) in zip(*IDS, TEMPLATES * 3, strict=True)
]


def with_mean_by_hooks(module, rows, donors, positions=slice(None)):
    """The logits of each row, with head 1.2 set to its mean over the donors."""
    projection, head, seen = module.transformer.h[1].attn.c_proj, slice(16, 24), []
    with torch.no_grad(), projection.register_forward_pre_hook(lambda _, z: seen.append(z[0].double())):
        module(torch.tensor(donors))

    def ablate(_, z):
        z[0][:, positions, head] = seen[0].mean(0)[positions, head].float()

    with torch.no_grad(), projection.register_forward_pre_hook(ablate):
        return module(torch.tensor(rows)).logits


@pytest.mark.parametrize("side", ["text", "corrupt"])
def test_patching_edges_and_circuits_all_take_the_mean_of_each_template(side):
    model = tiny_model("gpt2")
    prompts = PAIRS if side == "corrupt" else [replace(pair, corrupt=None) for pair in PAIRS]
    expected, at_last = np.empty((2, 9))
    for first in range(3):
        rows, donors = ([getattr(pair, name) for pair in PAIRS[first::3]] for name in ("text", side))
        for found, positions in ((expected, slice(None)), (at_last, -1)):
            logits = with_mean_by_hooks(model.module, rows, donors, positions)[:, -1]
            found[first::3] = logits[:, 3] - logits[:, 4]
    for at, wanted in ((None, expected), (-1, at_last)):
        swept = interp.trace(model, prompts, "activation-patching", site="z.1.2", replacement="mean", at=at)
        assert np.ravel(swept["per_prompt"]["values"]) == pytest.approx(wanted, abs=1e-4)
    assert "same template (3 templates, of 3 prompts)" in " ".join(repr(swept).split())
    scored = interp.trace(
        model, prompts, "faithfulness", circuit=["1.2"], knockout=True, replacement="mean", controls=2
    )
    assert scored["value"] == pytest.approx(expected.mean(), abs=1e-4)
    graph = interp.analyzers.edges.EdgeGraph.of(model)
    sent = [edge for edge in graph.names(graph.exists) if edge.startswith("z.1.2->")]
    others = [(layer, head) for layer in range(3) for head in range(4) if (layer, head) != (1, 2)]
    for edit in (AblateEdges(sent, prompts, replacement="mean"), Circuit(others, prompts, replacement="mean")):
        with model.edit(edit):
            assert [one.logit_diff for one in model.predict(prompts)] == pytest.approx(expected, abs=1e-4)


def test_a_sweep_refuses_or_drops_a_prompt_that_would_be_its_own_mean():
    model, prompts = tiny_model("gpt2"), [replace(pair, corrupt=None) for pair in PAIRS[:4]]
    with pytest.raises(interp.InterpError, match=r"Prompt 1: .*its own mean"):
        interp.trace(model, prompts, "activation-patching", replacement="mean")
    kept = interp.trace(model, prompts, "activation-patching", site="z.1", replacement="mean", drop_bad=True)
    assert [row["index"] for row in kept["dropped"]] == [1, 2]


def test_a_prompt_with_more_answers_counts_once_in_the_mean(gpt2):
    texts = ["Then Tom went to", "Then Ann ran to"]
    prompts = [
        Prompt(texts[0], [" the shop", " a park", " his bed"], score="sequence"),
        Prompt(texts[1], " the sea", score="sequence"),
    ]
    settings = {"site": "mlp_out.0", "replacement": "mean", "metric": "prob"}
    swept = interp.trace(gpt2, prompts, "activation-patching", at=1, **settings)["per_prompt"]["values"]
    with gpt2.edit(interp.Replace("mlp_out.0", gpt2.capture(texts, "mlp_out.0", at=1)["mlp_out.0"].mean(0), at=1)):
        assert np.ravel(swept) == pytest.approx([gpt2.predict(one)[0].answer_prob for one in prompts], rel=1e-3)
    longer = [prompts[0], replace(prompts[1], answer=" the deep blue sea")]
    with pytest.raises(interp.InterpError, match="Prompt 1 has the longest answer"):
        interp.trace(gpt2, longer, "activation-patching", **settings)


@pytest.mark.parametrize(
    ("prompts", "settings", "role"),
    [
        (PAIRS[:2], {}, r"the span 'name' is at \[1\] in prompt 0 and at \[3\] in prompt 1"),
        (PAIRS[:2], {"at": [0, 3]}, "the span 'name'"),
        ([Prompt([9, 3, 8, 4, 7], 3, 4), Prompt([9, 4, 8, 3, 7], 3, 4)], {"replacement": "zero"}, "the answer"),
        ([Prompt([9, 5, 8], 3, 4, [9, 6, 8]), Prompt([5, 9, 8], 3, 4, [6, 9, 8])], {}, "the corruption"),
        ([Prompt([1, 7, 8, 9, 2], 3, 4), Prompt([5, 6, 7, 8, 9], 3, 4)], {"replacement": "zero"}, "the same wording"),
    ],
)
def test_by_position_refuses_two_templates_of_one_length(prompts, settings, role):
    with pytest.raises(interp.InterpError, match=f"{role}.*by='span'"):
        interp.trace(tiny_model("gpt2"), prompts, "activation-patching", site="mlp_out", by="position", **settings)


def test_by_position_takes_one_template_with_any_fillers_and_positions_outside_the_spans():
    swapped = [Prompt([9, 3, 8, 4, 7], 3, 4, [9, 5, 8, 6, 7]), Prompt([9, 4, 8, 3, 7], 4, 3, [9, 4, 8, 6, 7])]
    for prompts, at, count in ((swapped, None, 5), (PAIRS[:2], [0, 2, -1], 3)):
        swept = interp.trace(tiny_model("gpt2"), prompts, "activation-patching", site="mlp_out.0", by="position", at=at)
        assert len(swept["labels"]["position"]) == count


def test_circuits_are_merged_by_position_only_if_their_prompts_line_up():
    model = tiny_model("gpt2")
    assert roles_of(model.tokenize([[1, 7, 8, 9, 2], [5, 7, 8, 9, 6]]))[0] == ["[0]", "[1]", "[2]", "[3]", "[4]"]
    assert roles_of(model.tokenize([[1, 7, 8, 9, 2], [5, 6, 7, 8, 9]]))[0] == ["first", *["other"] * 3, "END"]
