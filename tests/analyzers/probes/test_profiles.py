import copy
from dataclasses import replace

import pytest
import torch

import interp
from interp.analyzers.probes.attention_profile.profiles import cluster_layers, role_masks
from tests.analyzers.probes.cases import chat, chat_model, planted

PROMPTS = [
    interp.Prompt("ba the cat, of de fo?", spans={"setup": (0, 6), "setup.2": (18, 20)}),
    interp.Prompt("gu ki."),
]
POSITIONS = [[[0, 1, 2, 11], [5, 12], [2, 7]], [[], [3], []]]
"""Of the setup, the punctuation and the function words."""


def by_the_formula(model, ids, roles, clusters):
    """Seven greedy steps, each a whole eager pass over one prompt."""
    module, steps = copy.deepcopy(model.module), []
    module.set_attn_implementation("eager")
    for _ in range(7):
        with torch.no_grad():
            out = module(torch.tensor([ids]), output_attentions=True)
        steps.append(torch.stack([layer[0, :, -1].max(0).values for layer in out.attentions]))
        ids = [*ids, int(out.logits[0, -1].argmax())]
    return [
        float(torch.stack([steps[t][layers][:, role] for t in phase]).mean()) if role else 0
        for layers in clusters
        for phase in ((0, 1, 2), (3, 4), (5, 6))
        for role in roles
    ]


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_a_padded_batch_gives_the_vectors_of_eager_attention(family):
    model = chat_model(family=family)
    clusters = [[0], list(range(1, model.n_layers))]
    result = interp.trace(model, PROMPTS, "attention-profile", steps=7, clusters=clusters)
    assert result["features"][:4] == [
        *(f"cluster0.early.{role}" for role in ("setup", "punctuation", "function_word")),
        "cluster0.middle.setup",
    ]
    assert result["present"] == [[True] * 3, [False, True, False]]
    for prompt, roles, vector in zip(result.prompts, POSITIONS, result["vectors"], strict=True):
        assert vector == pytest.approx(by_the_formula(model, prompt["token_ids"], roles, clusters), abs=1e-5)


def test_a_chat_templates_tokens_have_no_role(smollm2):
    (prompt,) = smollm2.tokenize([chat("Is it a theatre, or not?")])
    masks, tokens = (
        role_masks(smollm2, prompt, ["punctuation", "function_word"], {}),
        smollm2.vocabulary.tokens(prompt.ids),
    )
    found = ["".join(token for token, has in zip(tokens, mask, strict=True) if has) for mask in masks.T]
    assert found == [",?", "Is it a or not"]


def test_layers_with_like_profiles_are_clustered():
    assert cluster_layers(torch.tensor([0.0, 5, 0.1, 5.2, 9]).view(1, 5, 1, 1), 3) == [[0, 2], [1, 3], [4]]


def test_a_probe_that_only_sees_whether_a_role_is_there_is_matched_by_its_baseline(tmp_path):
    model, rows = chat_model(), [row | {"text": row["text"] + "."} for row in planted(40)]
    settings = {"steps": 3, "clusters": 2, "folds": 2, "permutations": 1, "rules": {"animal": "cat"}}
    fitted = interp.fit(model, rows, "attention-profile", **settings)
    assert fitted["auroc"]["value"] > 0.95
    assert fitted["controls"]["counts"]["auroc"]["value"] == 1
    assert "is not shown to beat: length and role counts" in fitted.to_html()
    result = interp.trace(model, [row["text"] for row in rows[:2]], interp.open(fitted.save(tmp_path / "profile")))
    torch.testing.assert_close(torch.tensor(result["vectors"]), fitted["vectors"][:2])
    assert result["probabilities"][0] < 0.5 < result["probabilities"][1]
    with pytest.raises(interp.InterpError, match="fitted on chats"):
        interp.trace(model, rows[0]["text"], replace(fitted, settings=fitted.settings | {"chat": True}))
