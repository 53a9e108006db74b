import copy

import pytest
import torch

import interp
from tests.models import LONG_ROW, ROWS, assert_near, tiny_model
from tests.oracles import own_pass

ROUTED = ["mixtral", "qwen3_moe", "olmoe", "gpt_oss", "qwen3_5_moe", "glm4_moe", "deepseek_v3"]


def experts_of(model, layer=1):
    return model.module.get_submodule(model.module_path(f"resid_post.{layer}")).mlp.experts


def last_logits(model, ids=LONG_ROW):
    return model.capture(ids, "logits")["logits"]


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "olmoe"])
def test_router_logits_are_those_that_transformers_returns(kind):
    model = tiny_model(kind)
    acts = model.capture(ROWS, ["router_logits.*", "experts.1", "expert_weights.1"])
    for row, ids in enumerate(ROWS):
        theirs = own_pass(model.module, ids, output_router_logits=True).router_logits
        for layer, logits in enumerate(theirs):
            assert_near(acts[f"router_logits.{layer}"][row, : len(ids)], logits)
        weights, chosen = theirs[1].softmax(-1).topk(2)
        assert acts["experts.1"][row, : len(ids)].tolist() == chosen.tolist()
        weights = weights / weights.sum(-1, keepdim=True) if kind == "mixtral" else weights
        assert_near(acts["expert_weights.1"][row, : len(ids)], weights)


@pytest.mark.parametrize("kind", [*ROUTED, "granitemoehybrid", "llama4_text"])
def test_an_edit_of_the_router_equals_the_same_change_of_its_weights(kind):
    model = tiny_model(kind)
    changed = copy.deepcopy(model.module)
    block = changed.get_submodule(model.module_path("resid_post.1"))
    with torch.no_grad():
        for name, weight in block.named_parameters():
            weight *= -1 if "router." in name or name == "mlp.gate.weight" else 1
    with model.edit(interp.Apply("router_logits.1", torch.neg)):
        assert_near(last_logits(model), own_pass(changed, LONG_ROW).logits)
        assert_near(own_pass(model.module, LONG_ROW).logits, own_pass(changed, LONG_ROW).logits)
    assert (last_logits(model) - own_pass(changed, LONG_ROW).logits).abs().max() > 1e-2


@pytest.mark.parametrize("kind", ROUTED)
def test_ablating_an_expert_equals_zeroing_its_output_weights(kind):
    model = tiny_model(kind)
    expert = int(model.capture(LONG_ROW, "experts.1")["experts.1"][0, -1, 0])
    with model.edit(interp.Ablate(f"expert_out.1.{expert}")):
        ablated = last_logits(model)
    assert (ablated - last_logits(model)).abs().max() > 1e-3
    with torch.no_grad():
        for name, weight in experts_of(model).named_parameters():
            weight[expert] *= 0 if name.startswith("down_proj") else 1
    assert_near(ablated, own_pass(model.module, LONG_ROW).logits)


def test_an_expert_that_does_not_exist_is_refused():
    model = tiny_model("mixtral")
    with pytest.raises(interp.InterpError, match="has experts 0 to 3, not 4"):
        model.capture(LONG_ROW, "expert_out.0.4")
    with model.edit(interp.Apply("experts.0", lambda x: x + 4)), pytest.raises(interp.InterpError, match="0 to 3"):
        last_logits(model)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_5_moe"])
def test_patching_by_expert_equals_plain_hooks(kind):
    model, corrupt = tiny_model(kind), LONG_ROW[::-1]
    result = interp.trace(model, interp.Prompt(LONG_ROW, 5, 6, corrupt), "activation-patching", site="expert_out")
    experts, seen = experts_of(model), []

    def alone(args, expert):
        return experts.forward(args[0], args[1], args[2] * (args[1] == expert))

    with experts.register_forward_pre_hook(lambda _, args: seen.append(args)):
        own_pass(model.module, LONG_ROW)
    expected = []
    for expert in range(4):
        with experts.register_forward_hook(lambda _, args, out, e=expert: out - alone(args, e) + alone(seen[0], e)):
            logits = own_pass(model.module, corrupt).logits[0, -1]
        expected.append(logits[5] - logits[6])
    assert_near(torch.tensor(result["values"][1]), torch.stack(expected))
