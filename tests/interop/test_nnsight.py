"""Expected values come from `model.edit` on a second, raw copy of the model."""

from functools import cache

import nnsight
import pytest
import torch

import interp
from interp.interop.nnsight import apply_edits
from tests.interop.peers import TEXTS, module, random_sae, raw, tokenizer
from tests.models import assert_near, footprint, random_vector

VECTOR = 3 * random_vector(32)


@cache
def wrapped(family="gpt2"):
    return nnsight.TransformersModel(module(family), tokenizer=tokenizer(), task="text-generation")


def expected_logits(family, edit, texts=TEXTS):
    model = raw(family, bos=None)
    with model.edit(edit):
        return model.capture(texts, "logits", at=-1)["logits"]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "edit",
    [
        interp.Add("resid_post.1", VECTOR),
        interp.Add("resid_mid.0", VECTOR, at=[0, -1]),
        interp.Add("embed", random_vector(3, 32), at=1),
        interp.Ablate("z.1", heads=[0, 2], at=-1),
        interp.Ablate("v.1.1", at=0),
        interp.Apply("pattern.1", lambda pattern: pattern * 2),
        interp.Apply("logits", lambda logits: logits * 2),
    ],
    ids=repr,
)
def test_an_edit_in_a_left_padded_trace_equals_ours(family, edit):
    model = wrapped(family)
    with model.trace(TEXTS):
        apply_edits(model, edit)
        logits = model.output.logits.save()
    assert (logits[:, -1] - expected_logits(family, [])).abs().max() > 0.01
    assert_near(logits[:, -1].detach(), expected_logits(family, edit))


def test_the_trace_reads_edited_values_and_its_own_edits_come_after():
    model, block = wrapped(), wrapped().transformer.h[1]
    with model.trace(TEXTS[0]):
        apply_edits(model, interp.Add("resid_post.1", VECTOR))
        seen = block.output.clone().save()
        block.output = block.output * 2
        after = model.transformer.h[2].input.save()
    plain = raw(bos=None).capture(TEXTS[0], "resid_post.1")["resid_post.1"]
    assert_near(seen.detach(), plain + VECTOR)
    assert_near(after.detach(), 2 * (plain + VECTOR))


def test_each_invoke_keeps_its_edits_to_itself():
    model = wrapped()
    first, second = interp.Add("resid_post.0", VECTOR, at=1), interp.Add("resid_post.0", random_vector(2, 32), at=-1)
    with model.trace() as tracer:
        with tracer.invoke(TEXTS[0]):
            apply_edits(model, first)
            one = model.output.logits[:, -1].save()
        with tracer.invoke(TEXTS[1]):
            two = model.output.logits[:, -1].save()
        with tracer.invoke(TEXTS[1:]):
            apply_edits(model, second)
            apply_edits(model, interp.Ablate("z.2.1"))
            three = model.output.logits[:, -1].save()
    assert_near(one.detach(), expected_logits("gpt2", first, TEXTS[:1]))
    assert_near(two.detach(), expected_logits("gpt2", [], TEXTS[1:2]))
    assert_near(three.detach(), expected_logits("gpt2", [second, interp.Ablate("z.2.1")], TEXTS[1:]))


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("where", [{}, {"tokens": "generated"}, {"tokens": "prompt"}, {"at": -1}], ids=str)
def test_an_edit_acts_on_every_step_of_generation(where, use_cache):
    model, ours, edit = wrapped(), raw(bos=None), interp.Add("resid_post.1", VECTOR, **where)
    with model.generate(TEXTS, max_new_tokens=5, do_sample=False, use_cache=use_cache) as tracer:
        apply_edits(model, edit)
        rows = nnsight.save([])
        for _ in tracer.iter[:5]:
            rows.append(model.transformer.h[2].output[:, -1])
    with ours.edit(edit):
        expected = ours.generate(TEXTS, max_new_tokens=4, capture="resid_post.2").activations["resid_post.2"]
    assert_near(torch.stack(rows[1:], 1), expected)


def test_an_object_with_edits_may_run_the_model_inside_the_trace():
    class MeanAblation:
        def edits(self, model):
            return [interp.Replace("mlp_out.1", model.capture(TEXTS[0], "mlp_out.1")["mlp_out.1"][0].mean(0))]

    model = wrapped()
    with model.trace(TEXTS):
        apply_edits(model, MeanAblation())
        logits = model.output.logits[:, -1].save()
    assert_near(logits.detach(), expected_logits("gpt2", MeanAblation()))


def test_a_transcoders_edit_works_in_a_trace():
    sae = random_sae("transcoder", "blocks.1.ln2.hook_normalized", hook_name_out="blocks.1.hook_mlp_out")
    model, edit = wrapped(), interp.attach_sae(raw(), sae).splice(error=False)
    with model.trace(TEXTS):
        apply_edits(model, edit)
        logits = model.output.logits[:, -1].save()
    assert_near(logits.detach(), expected_logits("gpt2", edit))


def test_nothing_stays_however_the_trace_ends():
    model, edits = wrapped(), [interp.Add("resid_post.0", VECTOR), interp.Ablate("pattern.1.0")]
    with model.trace(TEXTS):
        apply_edits(model, edits)
    before = footprint(model._module)
    with model.trace(TEXTS) as tracer:
        apply_edits(model, edits)
        model.transformer.h[0].output.save()
        tracer.stop()
    with pytest.raises(ZeroDivisionError), model.trace(TEXTS):
        apply_edits(model, edits, interp.Apply("resid_post.1", lambda x: 1 / 0))
    assert footprint(model._module) == before
    with model.trace(TEXTS):
        logits = model.output.logits[:, -1].save()
    assert_near(logits.detach(), expected_logits("gpt2", []))


def test_an_edit_that_cannot_act_as_asked_is_refused():
    model, edit = wrapped(), interp.Ablate("z.0.0")
    with pytest.raises(interp.InterpError, match="belongs inside"):
        apply_edits(model, edit)
    with pytest.raises(interp.InterpError, match="has started"), model.trace(TEXTS):  # noqa: PT012
        model.transformer.h[1].output.save()
        apply_edits(model, edit)
    with pytest.raises(interp.InterpError, match="another model"), model.trace(TEXTS):
        apply_edits(raw(), edit)
    with pytest.raises(interp.InterpError, match="no effect at position 40"), model.trace(TEXTS):
        apply_edits(model, interp.Ablate("z.0.0", at=40))
