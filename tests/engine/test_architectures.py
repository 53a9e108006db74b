"""Inferred architectures, against transformers' own outputs and plain hooks."""

import copy

import pytest
import torch

import interp
from interp.engine.architecture.tiny_models import TINY_TYPES
from tests import oracles
from tests.models import LONG_ROW, assert_near, footprint, tiny_model, tiny_module

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")  # the prompts are nonsense
_NOT_CAUSAL = ("musicgen_decoder", "musicgen", "bert", "roberta", "distilbert", "vit", "dinov2", "whisper")
CAUSAL = [kind for kind in TINY_TYPES if kind not in _NOT_CAUSAL]
UNUSUAL = (
    "granite", "cohere2", "smollm3", "llama4_text", "deepseek_v3", "bloom", "gpt_neo", "qwen3_5_moe", "nemotron_h",
    "falcon_h1", "mamba", "gemma4_text",
)  # fmt: skip
"""One for each way of departing from Llama. `benchmarks.architectures` puts every type to every oracle."""
REFUSED = {
    "deepseek_v3": {"acc"},
    "bloom": {"acc"},
    "qwen3_5_moe": {"acc"},
    "gemma4_text": {"acc"},
    "falcon_h1": {"acc", "path_patching"},
    "mamba": {"acc", "patterns", "path_patching"},
}


@pytest.mark.parametrize("kind", CAUSAL)
def test_every_type_passes_its_checks_and_equals_its_own_outputs(kind):
    module = tiny_module(kind)
    before, model = footprint(module), interp.load(module)
    assert all(check.passed for check in model.check())
    for oracle in oracles.ORACLES[: 2 if kind == "gemma3n_text" else 4]:
        oracle(model, module)
    assert footprint(module) == before


@pytest.mark.parametrize("oracle", oracles.ORACLES[4:9], ids=lambda oracle: oracle.__name__)
@pytest.mark.parametrize("kind", UNUSUAL)
def test_analyses_equal_plain_passes_or_are_refused(kind, oracle):
    module = tiny_module(kind)
    if oracle.__name__ in REFUSED.get(kind, ()):
        with pytest.raises(interp.InterpError):
            oracle(interp.load(module), module)
    else:
        oracle(interp.load(module), module)


def test_a_graph_adds_up_where_a_gate_is_one_number_for_each_head():
    module = tiny_module("lfm3")
    oracles.attribution_graph(interp.load(module), module)


@pytest.mark.parametrize("kind", ["qwen3_5_moe", "gemma4_text", "granitemoehybrid", "bloom", "deepseek_v3"])
def test_half_precision_weights_give_the_float32_numbers(kind):
    half = tiny_module(kind).bfloat16()
    model, wide = interp.load(half, compute="float32"), copy.deepcopy(half).float()
    for oracle in (*oracles.ORACLES[:5], oracles.eap):
        oracle(model, wide)


_MIXERS = ("self_attn", "linear_attn", "conv", "mamba", "mixer", "attn", "self_attention", "attention")
_MLPS = ("mlp", "feed_forward", "block_sparse_moe", "shared_mlp", "fc2")
_POST_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")


def plain_branches(kind, block, config):
    """The modules whose outputs a block adds, with multipliers, as transformers' modelling files have them."""
    found = {name: part for name, part in block.named_children()}  # noqa: C416
    mixers, mlps = ([(found[name], 1.0) for name in names if name in found] for names in (_MIXERS, _MLPS))
    if "post_feedforward_layernorm" in found:
        mixers, mlps = ([(found[name], 1.0)] for name in _POST_NORMS)
    if kind == "glm4":
        mixers, mlps = [(block.post_self_attn_layernorm, 1.0)], [(block.post_mlp_layernorm, 1.0)]
    if kind == "nemotron_h" and block.block_type == "mlp":
        mixers, mlps = [], mixers
    if kind == "falcon_h1":
        mixers = [(block.mamba, config.ssm_out_multiplier), (block.self_attn, config.attention_out_multiplier)]
    if kind == "bloom":  # its modules add the stream themselves
        mixers, mlps = [(block.self_attention.dense, 1.0)], [(block.mlp.dense_4h_to_h, 1.0)]
    multiplier = getattr(config, "residual_multiplier", 1.0)
    return {"attn_out": [(part, scale * multiplier) for part, scale in mixers]} | {
        "mlp_out": [(part, scale * multiplier) for part, scale in mlps]
    }


@pytest.mark.parametrize("kind", [kind for kind in CAUSAL if kind != "gemma3n_text"])
def test_branches_and_their_ablations_equal_plain_hooks(kind):
    model = tiny_model(kind)
    for layer in (0, 1, 2):
        block = model.module.get_submodule(model.module_path(f"resid_post.{layer}"))
        for branch, parts in plain_branches(kind, block, model.module.config).items():
            assert (layer in model.layers_with(branch)) == bool(parts)
            if not parts:
                continue
            terms, site = [], f"{branch}.{layer}"

            def zero(part, args, output, terms=terms, scales=dict(parts)):  # noqa: B006
                value = output if torch.is_tensor(output) else output[0]
                terms.append(scales[part] * value.reshape(1, len(LONG_ROW), -1))
                return value * 0 if torch.is_tensor(output) else (value * 0, *output[1:])

            handles = [part.register_forward_hook(zero) for part, _ in parts]
            ablated = oracles.own_pass(model.module, LONG_ROW).logits
            for handle in handles:
                handle.remove()
            assert_near(model.capture(LONG_ROW, site)[site], sum(terms))
            with model.edit(interp.Ablate(site)):
                assert_near(model.capture(LONG_ROW, "logits")["logits"], ablated)


def test_a_site_that_a_layer_lacks_names_the_cause_and_the_layers_that_have_it():
    model = tiny_model("qwen3_5_text")
    with pytest.raises(interp.InterpError, match=r"its mixer has no attention heads.*These layers have it: 1, 3"):
        model.capture(LONG_ROW, "z.0")
    assert list(model.capture(LONG_ROW, "z.*")) == ["z.1", "z.3"]


def test_blocks_that_are_not_understood_keep_the_lens():
    module = tiny_module("doge")
    model = interp.load(module)
    assert not model.layers_with("attn_out")
    oracles.lens(model, module)


def test_several_streams_leave_the_blocks_and_say_why():
    with pytest.raises(interp.InterpError, match="several residual streams"):
        tiny_model("gemma3n_text").capture(LONG_ROW, "attn_out.1")


@pytest.mark.parametrize("kind", ["qwen3_5", "lfm2", "nemotron_h", "mamba"])
def test_steering_a_mixer_without_heads_equals_a_plain_hook_in_the_users_generate(kind):
    model, vector = tiny_model(kind), 3 * torch.randn(32, generator=torch.Generator().manual_seed(0))
    block = model.module.get_submodule(model.module_path("resid_post.0"))
    ((mixer, _),) = plain_branches(kind, block, model.module.config)["attn_out"]

    def generate():
        return model.module.generate(torch.tensor([LONG_ROW]), max_new_tokens=6, pad_token_id=0, eos_token_id=None)

    unsteered = generate()
    with mixer.register_forward_hook(lambda _, args, output: output + vector):
        expected = generate()
    with model.edit(interp.Add("attn_out.0", vector)):
        assert generate().tolist() == expected.tolist() != unsteered.tolist()
        assert model.generate(LONG_ROW, max_new_tokens=6, stop_ids=[]).token_ids[0] == expected[0, -6:].tolist()
