import pytest
import torch

import interp
from benchmarks.dash_generation import Control
from tests.analyzers.edges.cases import PAIRS
from tests.findings import assert_same_findings
from tests.models import LONG_ROW, ROWS, assert_near, random_vector, tiny_model, tiny_module
from tests.pretend_devices import MPS, TWO, CountingWaits, PretendDevices, spread

pytestmark = pytest.mark.filterwarnings("ignore::interp.errors.InterpWarning")


def test_pretended_devices_refuse_what_real_ones_do():
    with PretendDevices():
        there, here = torch.ones(2).to(TWO[0]), torch.ones(2)
        assert (2 * there[torch.tensor([1])]).device == torch.device(TWO[0])
        for wrong in (lambda: there + here, there.numpy, lambda: here[there > 0], here.to(MPS[0]).double):
            with pytest.raises((RuntimeError, TypeError)):
                wrong()


@pytest.mark.parametrize("devices", [TWO, MPS])
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3"])
def test_the_engine_works_wherever_the_layers_are(family, devices):
    def use(model):
        donor = model.capture(ROWS, ["z.1", "pattern.2"], to="cpu")
        edits = [
            interp.Add("resid_post.1", random_vector(3, 32), at=-1),
            interp.Ablate("mlp_out.0", random_vector(32)),
            *(interp.Replace(site, donor, heads=[1], tokens="prompt") for site in donor),
        ]
        with model.edit(edits):
            acts = model.capture(ROWS, [site for site in model.sites if "scores" not in site], to="cpu")
            out = model.generate(ROWS, max_new_tokens=3, capture="z.2", temperature=1.0, seed=0, to="cpu")
        with model.edit(edits[1]), model.watch("resid_post.2") as seen:
            model.module(torch.tensor(ROWS[:1], device=model.device))
        assert {tensor.device.type for tensor in (*acts.values(), acts.mask, out.activations["z.2"])} == {"cpu"}
        edges = ["z.0.1->q.2.1", "z.1.0->mlp_in.2", "mlp_out.1->logits"]
        with model.edit(interp.AblateEdges(edges, [row[::-1] for row in ROWS])):
            pooled = model.capture(ROWS, "resid_post.2", pool="mean")["resid_post.2"]
        traced = model.capture(ROWS, ["z.0", "logits"], grad=True)
        traced["logits"].square().sum().backward()
        return [*acts.values(), out.activations["z.2"], seen["resid_post.2"], pooled, traced["z.0"].grad]

    with PretendDevices():
        model = interp.load(spread(tiny_module(family), *devices))
        assert [str(check) for check in model.check() if not check.passed] == []
        found = use(model)
        assert found[-2].device == model.device == torch.device(devices[0])
        results = [interp.trace(model, PAIRS, name) for name in ("acc", "attribution", "path-patching")]
    here = tiny_model(family)
    for ours, theirs in zip(found, use(here), strict=True):
        assert_near(ours, theirs)
    for result in results:
        assert_same_findings(result, interp.trace(here, PAIRS, result.analyzer))


def test_layers_offloaded_to_disk_give_the_same_results(tmp_path):
    here = tiny_model("llama")
    here.module.save_pretrained(tmp_path / "model")
    places = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.layers.0": "cpu"}
    places |= dict.fromkeys(("model.layers.1", "model.layers.2", "model.norm", "lm_head"), "disk")
    model = interp.load(tmp_path / "model", device_map=places, offload_folder=tmp_path / "offloaded")
    for name in ("acc", "attribution", "lens", "path-patching", "eap"):
        assert_same_findings(*(interp.trace(one, PAIRS, name) for one in (model, here)))
    assert model.generate(ROWS, max_new_tokens=3).token_ids == here.generate(ROWS, max_new_tokens=3).token_ids
    assert model.module.lm_head.weight.is_meta


def quantised(tmp_path, dtype=None, **settings):
    import transformers

    pytest.importorskip("bitsandbytes")
    tiny_module("llama", hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    return interp.load(
        tmp_path, dtype=dtype, quantization_config=transformers.BitsAndBytesConfig(**settings), device_map="cpu"
    )


def test_weights_in_four_bits_are_seen_dequantised(tmp_path):
    model, plain = quantised(tmp_path, load_in_4bit=True), quantised(tmp_path, load_in_4bit=True).module.dequantize()
    assert model.module.model.layers[0].self_attn.q_proj.weight.dtype == torch.uint8
    for name in ("acc", "path-patching"):
        assert_same_findings(*(interp.trace(one, PAIRS, name) for one in (model, plain.float())))


def test_our_passes_never_move_four_bit_weights_to_the_bfloat16_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("bitsandbytes").nn.modules, "has_avx512bf16", lambda: True)
    test_weights_in_four_bits_are_seen_dequantised(tmp_path)
    model = quantised(tmp_path, load_in_4bit=True)
    model.generate(LONG_ROW, max_new_tokens=2)
    layer = model.module.model.layers[0].mlp.up_proj
    assert (layer.support_avx512bf16_for_cpu, layer.weight.quant_state.absmax.dtype) == (True, torch.float32)
    assert model.precision == torch.float32
    layer.weight.quant_state.packing_format_for_cpu = True  # as a call of the user's own leaves it
    assert model.precision == torch.bfloat16


def test_a_model_that_rounds_its_activations_is_edited_but_not_taken_apart(tmp_path):
    model = quantised(tmp_path, load_in_8bit=True)
    vector, layer = random_vector(64), model.module.model.layers[1]
    with model.edit(interp.Add("resid_post.1", vector)):
        ours = model.capture(LONG_ROW, "logits")["logits"]
    with layer.register_forward_hook(lambda _, args, output: output + vector):
        assert_near(ours, model.module(torch.tensor([LONG_ROW])).logits.detach())
    with pytest.raises(interp.InterpError, match="cannot be taken apart"):
        interp.trace(model, LONG_ROW, "acc")


@pytest.mark.parametrize("padding", [0, 2])
def test_an_attention_edit_with_its_own_cache_adds_no_wait_to_a_token_of_the_users_generate(padding):
    def waits_for_a_token(*edits):
        counts = []
        with CountingWaits() as mode:
            model = interp.load(spread(tiny_module("llama"), "xpu:0", "xpu:0"))
            ids = torch.tensor([LONG_ROW, LONG_ROW], device="xpu:0")
            mask = (torch.arange(len(LONG_ROW)) >= torch.tensor([[0], [padding]])).long().to("xpu:0")
            note = [lambda _, scores: counts.append(mode.waits) or scores]
            with model.edit(*edits):
                model.module.generate(ids, attention_mask=mask, max_new_tokens=6, pad_token_id=0, logits_processor=note)
        return counts[-1] - counts[-2]

    assert 0 < waits_for_a_token(Control("z.*", attends=True)) <= waits_for_a_token()


def waits_of(work, **sizes):
    """After a first call, which runs the self-checks."""
    with CountingWaits() as mode:
        model = interp.load(spread(tiny_module("llama", **sizes), "xpu:0", "xpu:0"))
        work(model)
        mode.waits = 0
        work(model)
    return mode.waits


def test_waits_are_counted_for_reads_copies_and_indexes_from_the_host():
    with CountingWaits() as mode:
        there = torch.ones(3).to("xpu:0")
        there[torch.tensor([0])], there[there > 0], there.sum().item(), there[:1], there + 1
    assert mode.waits == 4


@pytest.mark.parametrize(
    ("name", "settings"), [("activation-patching", {}), ("path-patching", {"metric": "kl"}), ("eap", {"verify": 2})]
)
def test_no_wait_is_added_for_a_head(name, settings):
    few, many = (
        waits_of(lambda model: interp.trace(model, PAIRS, name, **settings), num_attention_heads=heads)
        for heads in (2, 8)
    )
    assert many <= few + 2  # other edges are verified


def test_eap_waits_no_more_for_more_layers_or_prompts():
    def eap(prompts):
        return lambda model: interp.trace(model, prompts, "eap", verify=0)

    assert waits_of(eap(4 * PAIRS), num_hidden_layers=6) == waits_of(eap(PAIRS), num_hidden_layers=2)


@pytest.mark.parametrize("home", ["cpu", "xpu:0"])
def test_steering_and_sampling_add_no_wait_to_a_token(home):
    def generating(tokens, edited):
        def work(model):
            one, several = random_vector(32).to(home), random_vector(2, 32).to(home)
            edits = [
                interp.Add("resid_post.*", one, tokens="generated"),
                interp.Ablate("resid_post.*", one),
                interp.Ablate("mlp_out.*", several),
            ]
            with model.edit(edits if edited else []):
                model.generate(ROWS, max_new_tokens=tokens, stop_ids=[], temperature=1.0 if edited else None, seed=0)

        return waits_of(work)

    assert generating(7, True) - generating(3, True) == generating(7, False) - generating(3, False) > 0


def test_several_directions_on_a_device_follow_a_change_in_place():
    with PretendDevices():
        model, directions = (
            interp.load(spread(tiny_module("llama"), "xpu:0", "xpu:0")),
            random_vector(2, 32).to("xpu:0"),
        )
        with model.edit(interp.Ablate("resid_post.1", directions)):
            model.capture(ROWS, "resid_post.1")
            directions.copy_(random_vector(2, 32, seed=1))
            left = model.capture(ROWS, "resid_post.1")["resid_post.1"] @ directions.T
    assert left.abs().max() < 1e-3
