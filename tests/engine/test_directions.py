"""Capping, and ablation at every layer, beside plain hooks."""

from contextlib import ExitStack

import pytest
import torch

import interp
from tests.models import ROWS, assert_near, random_vector, tiny_model

DIRECTION = 3 * random_vector(32)
UNIT = DIRECTION / DIRECTION.norm()


def test_a_cap_lowers_only_what_is_above_it():
    model = tiny_model("llama")
    before = model.capture(ROWS[0], "resid_post.1")["resid_post.1"][0]
    threshold = float((before @ UNIT).median())
    with model.edit(interp.Cap("resid_post.1", DIRECTION, threshold)):
        after = model.capture(ROWS[0], "resid_post.1")["resid_post.1"][0]
    assert_near(after @ UNIT, (before @ UNIT).clamp(max=threshold))
    assert_near(after - torch.outer(after @ UNIT, UNIT), before - torch.outer(before @ UNIT, UNIT))
    with pytest.raises(interp.InterpError, match="does not fit"), model.edit(interp.Cap("z.0", DIRECTION, 0)):
        model.predict(ROWS[0])


def test_ablation_everywhere_equals_hooks_on_every_block():
    model = tiny_model("llama")

    def removed(x):
        return x - (x @ UNIT)[..., None] * UNIT

    with ExitStack() as hooks, torch.no_grad():
        for block in model.module.model.layers:
            hooks.enter_context(block.register_forward_pre_hook(lambda _, args: (removed(args[0]), *args[1:])))
            hooks.enter_context(block.self_attn.register_forward_hook(lambda _, __, out: (removed(out[0]), *out[1:])))
            hooks.enter_context(block.mlp.register_forward_hook(lambda _, __, out: removed(out)))
        expected = model.module(torch.tensor([ROWS[0]])).logits
    with model.edit(interp.AblateEverywhere(DIRECTION)):
        acts = model.capture(ROWS[0], ["logits", "resid_mid.*"])
    assert_near(acts["logits"], expected)
    assert (acts.stack("resid_mid") @ UNIT).abs().max() < 1e-4
