"""Head scores and composition against TransformerLens, and the circuits against the model's own output."""

import numpy as np
import pytest
import torch
from transformer_lens import head_detector

import interp
from tests.interop.peers import TEXTS, bridge, raw
from tests.models import IOI, ROWS, tiny_model


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_scores_equal_the_head_detectors(family):
    result = interp.trace(raw(family), TEXTS[0], "heads", length=7, draws=1)
    tokens = torch.tensor(result["sequences"])
    cache = bridge(family).run_with_cache(tokens, remove_batch_dim=True)[1]
    for kind, scores in result["scores"].items():
        detection = getattr(head_detector, f"get_{kind}_head_detection_pattern")(tokens)
        detection[:, 0] = 0
        options = {"exclude_bos": False, "exclude_current_token": False, "error_measure": "mul"}
        theirs = [
            [
                head_detector.compute_head_attention_similarity_score(pattern, detection, **options)
                for pattern in cache[f"blocks.{layer}.attn.hook_pattern"]
            ]
            for layer in range(len(scores))
        ]
        # It divides by all the queries, and we by those that have such a key.
        assert np.array(scores) == pytest.approx(np.array(theirs) * 15 / float(detection.sum()), abs=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_composition_equals_transformerlens(family):
    (head,) = interp.trace(raw(family), TEXTS[0], "heads", heads="2.3", length=4)["heads"]
    for kind, ours in head["composition"].items():
        theirs = bridge(family, compatible=True).all_composition_scores(kind.upper()).scores[:2, :, 2, 3]
        assert np.array(ours[:2]) == pytest.approx(theirs.detach().numpy(), abs=1e-4)


def test_what_a_head_writes_is_its_direct_effect_when_it_attends_there_alone(tiny):
    (head,) = interp.trace(tiny, ROWS[0], "heads", heads="2.1", length=4)["heads"]
    one, unembedding = head["ov"][0], tiny.weights.unembedding()
    only = torch.eye(len(ROWS[0]))[one["position"]]
    with tiny.edit(interp.Replace("pattern.2.1", only, at=-1)):
        parts = tiny.decompose([ROWS[0]], at=-1, folded=True)
    index = [(part.layer, part.head) for part in parts.components].index((2, 1))
    stream = tiny.capture([ROWS[0]], "resid_post.-1", at=-1)["resid_post.-1"][0]
    logits = parts.vectors[0, index] / unembedding.norm.scale(stream) @ unembedding.folded(range(97)).weight
    assert one["logits"] == pytest.approx((logits - logits.mean()).topk(5).values.tolist(), abs=1e-4)


def test_the_qk_circuit_gives_the_first_layers_own_scores():
    model = tiny_model("llama")
    (head,) = interp.trace(model, ROWS[0], "heads", heads="0.3", length=4)["heads"]
    acts = model.capture([ROWS[0]], ["q.0.3", "k.0.1"])
    assert np.array(head["qk"]) == pytest.approx((acts["q.0.3"][0] @ acts["k.0.1"][0].T / 8**0.5).numpy(), abs=1e-4)


def test_gpt2_has_its_known_heads(gpt2):
    result = interp.trace(gpt2, IOI, "heads", heads=["9.9"])
    frame = result.to_frame().set_index("site")
    assert frame["previous_token"].idxmax() == "z.4.11"
    assert {"z.5.1", "z.5.5", "z.6.9", "z.7.10"} <= set(frame["induction"].nlargest(5).index)
    assert frame["induction_control"].max() < 0.1
    assert (result["heads"][0]["ov"][0]["promotes"][0], result["heads"][0]["ov"][0]["own_rank"]) == (" Mary", 1)


def test_a_neurons_examples_are_where_it_is_largest():
    model, corpus = raw("llama"), [" it met a bird", " to it and then", " a b c d"]
    (neuron,) = interp.trace(model, TEXTS[1], "neurons", neurons="mlp_post.1.5", corpus=corpus, examples=2)["neurons"]
    values = [model.capture(text, "mlp_post.1")["mlp_post.1"][0, :, 5] for text in (TEXTS[1], *corpus)]
    assert neuron["activations"][0] == pytest.approx(values[0].tolist(), abs=1e-5)
    assert neuron["top"][0]["activation"] == pytest.approx(max(float(own[1:].max()) for own in values[1:]), abs=1e-5)
    module = model.module
    logits = module.lm_head.weight @ (module.model.norm.weight * module.model.layers[1].mlp.down_proj.weight[:, 5])
    assert neuron["promotes"][0] == model.vocabulary.tokens([int(logits.argmax())], alone=True)[0]
