import copy

import pytest
import torch

import interp
from tests.analyzers.edges.cases import PAIRS
from tests.interop.peers import bridge_of
from tests.models import IOI, LONG_ROW, REAL, ROWS, assert_near, footprint, random_vector, tiny_model, tiny_module

pytestmark = pytest.mark.filterwarnings("ignore:The gap between")
MARY = interp.Prompt(IOI, " Mary", " John", IOI.replace("John gave", "Paul gave"))


def edges_of(result):
    (circuit,) = result["circuits"]
    nodes = [tuple(node[key] for key in ("layer", "kind", "head", "dest", "src")) for node in circuit["nodes"]]
    return {
        (nodes[e["upstream"]], None if e["downstream"] is None else nodes[e["downstream"]], e["side"]): e["weight"]
        for e in circuit["edges"]
    }


@pytest.mark.real
def test_a_name_a_module_a_bridge_and_nnsight_give_the_same_circuit_and_matrix(gpt2):
    import nnsight
    from transformer_lens.model_bridge import TransformerBridge
    from transformers import AutoModelForCausalLM

    def findings(model):
        matrix = interp.trace(model, MARY, "activation-patching", site="z.9")["values"]
        return edges_of(interp.trace(model, MARY, "acc")), torch.tensor(matrix)

    def check(source):
        edges, matrix = findings(interp.load(source))
        assert edges == pytest.approx(expected[0], abs=1e-3)
        torch.testing.assert_close(matrix, expected[1], atol=1e-3, rtol=0)

    expected, name = findings(gpt2), REAL["gpt2"]
    check(AutoModelForCausalLM.from_pretrained(name))
    check(wrapped := nnsight.TransformersModel(name, task="text-generation", tokenizer=copy.deepcopy(gpt2.tokenizer)))
    with wrapped.trace(IOI):
        logits = wrapped.output.logits.save()
    assert_near(logits[0, -1].detach(), gpt2.capture(IOI, "logits", at=-1)["logits"][0])
    check(bridge := TransformerBridge.boot_transformers(name, device="cpu"))
    bridge.enable_compatibility_mode(disable_warnings=True)
    check(bridge)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "qwen3", "gemma2", "phi3", "olmo2", "gpt_oss"])
def test_a_bridge_has_the_same_sites_edits_and_generations(family):
    raw = tiny_model(family)
    model = interp.load(bridge := bridge_of(raw.module))
    bridge(torch.tensor([LONG_ROW]))  # a bridge notes things on itself in its first call
    before = footprint(bridge.original_model)
    assert model.module is bridge
    assert model.sites == raw.sites
    assert all(check.passed for check in model.check())
    ours, theirs = (one.capture(ROWS, [s for s in raw.sites if "scores" not in s]) for one in (model, raw))
    for site in theirs:
        assert_near(ours[site], theirs[site])
    for site in (site for site in raw.sites if site.endswith(".1")):
        edit = interp.Ablate(site, at=[1, 4])
        with model.edit(edit), raw.edit(edit):
            expected = raw.capture(LONG_ROW, "logits")["logits"]
            assert_near(bridge(torch.tensor([LONG_ROW])).detach(), expected)
            if site.startswith(("rot_k", "pattern")):
                ours, theirs = (m.generate(ROWS, max_new_tokens=3, capture="z.2", stop_ids=[]) for m in (model, raw))
                assert_near(ours.activations["z.2"], theirs.activations["z.2"])
    assert footprint(bridge.original_model) == before


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("compatible", [False, True])
def test_compatibility_mode_does_not_change_what_is_found(family, compatible):
    raw = tiny_model(family)
    model = interp.load(bridge_of(raw.module, compatible))
    assert model.processed == compatible
    for analyzer, key, settings in (
        ("activation-patching", "values", {}),
        ("path-patching", "values", {"receivers": ["q.2.1", "mlp_in.1"]}),
        ("attribution", "values", {}),
    ):
        ours, theirs = (torch.tensor(interp.trace(one, PAIRS, analyzer, **settings)[key]) for one in (model, raw))
        assert_near(ours, theirs, 1e-3)
    ours, theirs = (edges_of(interp.trace(one, LONG_ROW, "acc", tau=1.0)) for one in (model, raw))
    assert ours == pytest.approx(theirs, abs=1e-3)


def test_a_bridges_own_hooks_count_as_the_users():
    bridge = bridge_of(tiny_module("gpt2"))
    model = interp.load(bridge)
    with bridge.hooks([("blocks.1.hook_resid_pre", lambda x, hook: x + 1 + x.flip(-1))]):
        assert_near(model.capture(ROWS[0], "logits")["logits"], bridge(torch.tensor(ROWS[:1])).detach())
        with pytest.raises(interp.InterpError, match="Hooks of your own"):
            interp.trace(model, ROWS[0], "acc")
    assert interp.trace(model, ROWS[0], "acc")["circuits"]
    result = "blocks.0.attn.hook_result"
    with pytest.raises(interp.InterpError, match="never came through"), model.edit(interp.Ablate(result)):
        bridge(torch.tensor(ROWS[:1]))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_an_nnsight_model_shares_edits_with_its_own_traces(family):
    import nnsight

    raw = tiny_model(family)
    wrapped = nnsight.NNsight(copy.deepcopy(raw.module))
    model, edit = interp.load(wrapped), interp.Ablate("pattern.1.2", at=3)
    with model.edit(edit), raw.edit(edit):
        expected = raw.capture(ROWS[0], "logits")["logits"]
        assert_near(model.capture(ROWS[0], "logits")["logits"], expected)
        with wrapped.trace(torch.tensor(ROWS[:1])):
            logits = wrapped.output.logits.save()
    assert_near(logits.detach(), expected)
    with wrapped.edit(inplace=True):
        wrapped.lm_head.output = wrapped.lm_head.output * 0
    with pytest.raises(interp.InterpError, match="edits of its own"):
        interp.load(wrapped)


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
@pytest.mark.parametrize("dora", [False, True])
def test_a_lora_model_equals_its_merged_copy(family, dora):
    import peft

    torch.manual_seed(0)
    options = {"init_lora_weights": False, "use_dora": dora, "lora_dropout": 0.5, "fan_in_fan_out": family == "gpt2"}
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=1, target_modules="all-linear", **options)
    adapted = peft.get_peft_model(tiny_module(family), config).train()
    model, merged = interp.load(adapted), interp.load(copy.deepcopy(adapted).merge_and_unload().eval())
    assert model.module is adapted
    ours, theirs = (edges_of(interp.trace(one, LONG_ROW, "acc", tau=1.0)) for one in (model, merged))
    assert ours == pytest.approx(theirs, abs=1e-3)
    ours, theirs = (torch.tensor(interp.trace(one, PAIRS, "activation-patching")["values"]) for one in (model, merged))
    assert_near(ours, theirs)
    edits = [interp.Add("resid_post.0", random_vector(32), tokens="generated"), interp.Ablate("logits", at=0)]
    with model.edit(edits), merged.edit(edits):
        ids, options = torch.tensor(ROWS[:1]), {"max_new_tokens": 4, "pad_token_id": 0}
        assert_near(adapted.eval()(ids).logits.detach(), merged.module(ids).logits.detach())
        assert torch.equal(adapted.generate(ids, **options), merged.module.generate(ids, **options))


def test_wrappers_that_would_be_bypassed_are_refused():
    import peft

    prompted = peft.get_peft_model(
        tiny_module("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(interp.InterpError, match="PROMPT_TUNING"):
        interp.load(prompted)
    with pytest.raises(interp.InterpError, match="_orig_mod"):
        interp.load(torch.compile(tiny_module("llama"), backend="eager"))
