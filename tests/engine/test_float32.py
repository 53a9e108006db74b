"""Float32 arithmetic over half-precision weights. The oracle is always the same module after `.float()`."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import interp
from interp.analyzers.base.registry import _BUILT_IN, find_analyzer
from interp.analyzers.conformance import sample_model
from interp.engine.runtime import matmul
from tests.analyzers.edges.cases import PAIRS
from tests.analyzers.needs import needs, run_small
from tests.engine.test_devices import quantised
from tests.findings import assert_same_findings, numbers
from tests.interop.peers import bridge_of
from tests.models import FAMILIES, LONG_ROW, MORE_FAMILIES, ROWS, assert_near, footprint, random_vector, tiny_module

pytestmark = pytest.mark.filterwarnings("ignore:The gap between clean and corrupt")
HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    """So that tiny weights take the paths of large ones."""
    monkeypatch.setattr(matmul, "_SLAB", 300)


def both(module, dtype=torch.bfloat16, **options):
    half = module.to(dtype)
    return interp.load(half, **options), interp.load(copy.deepcopy(half).float(), **options)


def logits(model, rows=ROWS):
    return model.capture(rows, "logits")["logits"]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("family", [*FAMILIES, *MORE_FAMILIES])
def test_logits_and_gradients_are_those_of_the_float32_model(family, dtype):
    half, full = both(tiny_module(family), dtype, compute="float32")
    before, found = footprint(half.module), []
    for model in (half, full):
        acts = model.capture(ROWS, ["resid_pre.0", "logits"], grad=True)
        acts["logits"].square().sum().backward()
        found.append((acts["logits"].detach(), acts["resid_pre.0"].grad))
    for ours, theirs in zip(*found, strict=True):
        assert ours.dtype == torch.float32
        assert_near(ours, theirs, 2e-5)
    assert footprint(half.module) == before
    assert {weight.dtype for weight in half.module.parameters()} == {dtype}


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma2", "qwen3_moe"])
def test_trace_and_predict_are_exact_by_default_and_say_so(family):
    half, full = both(tiny_module(family))
    for name in ("acc", "lens", "attribution", "activation-patching", "path-patching", "eap"):
        ours, theirs = (interp.trace(one, PAIRS, name) for one in (half, full))
        assert_same_findings(ours, theirs, 2e-4)
        assert (ours.model["dtype"], ours.model["compute"], ours.cautions) == ("bfloat16", "float32", theirs.cautions)
    assert "bfloat16, computed in float32" in ours.to_html()
    assert [p.logit_diff for p in half.predict(PAIRS)] == pytest.approx(
        [p.logit_diff for p in full.predict(PAIRS)], abs=1e-4
    )


@pytest.mark.filterwarnings("ignore::interp.errors.InterpWarning")
@pytest.mark.parametrize("name", _BUILT_IN)
def test_every_analyzer_finds_what_it_does_in_float32(name):
    sample = sample_model()
    compute = "float32" if hasattr(find_analyzer(name), "fit") else None
    half, full = both(sample.module, tokenizer=sample.tokenizer, compute=compute)
    given = needs(name, full)
    assert_same_findings(run_small(name, half, given), run_small(name, full, given), 2e-3)


def test_other_calls_stay_in_the_models_dtype():
    half, _ = both(tiny_module("llama"))
    own = half.module(torch.tensor([LONG_ROW])).logits.detach()
    half.predict(LONG_ROW)
    assert torch.equal(logits(half, LONG_ROW), own)
    assert half.generate(ROWS, max_new_tokens=2, capture="z.1").activations["z.1"].dtype == torch.bfloat16
    exact = interp.load(half.module, compute="float32")
    assert exact.generate(ROWS, max_new_tokens=2, capture="z.1").activations["z.1"].dtype == torch.float32
    with exact.watch("z.1") as seen:
        assert torch.equal(exact.module(torch.tensor([LONG_ROW])).logits, own)
    assert seen["z.1"].dtype == torch.bfloat16


def test_native_arithmetic_is_recorded_with_its_measured_noise():
    half, full = both(tiny_module("llama"), compute="native")
    result = interp.trace(half, LONG_ROW, "lens")
    ours, theirs = (logits(one, LONG_ROW)[0, -1].double().log_softmax(0) for one in (half, full))
    moved = (ours - theirs)[theirs.topk(20).indices].abs().max()
    assert result.model["compute"] == "native"
    assert f"by up to {moved:.2g} on" in result.cautions[0]
    with pytest.raises(interp.InterpError, match="'float32' or 'native'"):
        interp.load(half.module, compute="bfloat16")


def test_autocast_around_a_trace_does_not_round_it():
    model = interp.load(tiny_module("llama"))
    with torch.autocast("cpu", torch.bfloat16):
        ours = interp.trace(model, PAIRS, "attribution")
    assert_same_findings(ours, interp.trace(model, PAIRS, "attribution"), 1e-6)


class Largest(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype in (torch.float32, torch.float64):
            self.entries = max(self.entries, result.numel())
        return result


@pytest.mark.parametrize(
    ("name", "settings"),
    [("acc", {}), ("attribution", {}), ("path-patching", {"metric": "kl"}), ("eap", {"metric": "kl"})],
)
def test_the_unembedding_is_never_widened_whole(name, settings, monkeypatch):
    monkeypatch.setattr(matmul, "_SLAB", 2**14)
    half, _ = both(tiny_module("llama", vocab_size=4000, hidden_size=256))
    with Largest() as largest:
        interp.trace(half, PAIRS[0], name, **settings)
    assert largest.entries < 4000 * 256 / 2


@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral"])
def test_the_graph_holds_no_wide_copy_of_a_weight(family):
    half, saved = both(tiny_module(family), compute="float32")[0], []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        half.capture([5, 9], ["resid_pre.0", "logits"], grad=True)
    assert {tensor.dtype for tensor in saved if tensor.numel() >= 32 * 16} == {torch.bfloat16}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_the_split_product_is_as_exact_as_float32_at_any_scale(dtype, size, monkeypatch):
    def tensor_cores(x, weight):
        assert x.dtype == weight.dtype == dtype
        return x.float() @ weight.float()

    monkeypatch.setattr(matmul, "_half_product", tensor_cores)
    monkeypatch.setattr(matmul, "_SPLIT_OUTPUTS", 100)
    x, weight = size * random_vector(7, 64) * torch.logspace(-3, 3, 64), random_vector(64, 40, seed=1).to(dtype)
    x[2] = 0
    exact = x.double() @ weight.double()
    assert (matmul.split_product(x, weight) - exact).abs().max() < 1e-6 * exact.abs().max()


def test_torch_takes_the_call_that_tensor_cores_get():
    x = torch.empty(3, 8, dtype=torch.bfloat16, device="meta")
    assert matmul.split_product(x.float(), x.T).dtype == torch.float32


def test_an_adapter_a_bridge_and_offloaded_layers_are_exact_too(tmp_path):
    import peft

    tiny_module("llama").save_pretrained(tmp_path / "model")
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0"), "cpu")
    places |= dict.fromkeys(("model.layers.1", "model.layers.2", "model.norm", "lm_head"), "disk")
    offloaded = interp.load(tmp_path / "model", dtype="bfloat16", device_map=places, offload_folder=tmp_path / "disk")
    full = interp.load(interp.load(tmp_path / "model", dtype="bfloat16").module.float())
    lora = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    half, wide = both(tiny_module("gpt2"))
    for ours, theirs in [
        (offloaded, full),
        both(peft.get_peft_model(tiny_module("llama"), lora)),
        (bridge_of(half.module), wide),
    ]:
        assert_same_findings(*(interp.trace(one, PAIRS, "eap") for one in (ours, theirs)), 2e-4)
    assert {weight.dtype for weight in offloaded.module.parameters()} == {torch.bfloat16}


def test_a_module_of_ones_own_is_exact():
    torch.manual_seed(0)
    layers = [
        torch.nn.Conv1d(4, 4, 3, padding=1),
        torch.nn.BatchNorm1d(4),
        torch.nn.Linear(6, 32),
        torch.nn.TransformerEncoderLayer(32, 4, 16, batch_first=True),
    ]
    half, full = both(torch.nn.Sequential(*layers), compute="float32")
    x = list(random_vector(3, 4, 6))
    assert_near(half.capture(x, "output")["output"], full.capture(x, "output")["output"], 1e-5)


def test_flash_attention_which_takes_no_float32_is_left_for_the_trace(monkeypatch):
    from transformers import AttentionInterface

    half, full = both(tiny_module("llama"))
    sdpa = AttentionInterface()["sdpa"]

    def flash(module, query, key, value, mask, **options):
        assert query.dtype == torch.bfloat16
        return sdpa(module, query, key, value, None, **options)

    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", flash)
    half.module.config._attn_implementation_internal = "flash_attention_2"
    assert_same_findings(*(interp.trace(one, PAIRS, "activation-patching") for one in (half, full)), 2e-4)
    assert half.module.config._attn_implementation == "flash_attention_2"


def test_quantised_layers_have_their_noise_beside_the_finding(tmp_path):
    model = quantised(tmp_path, "bfloat16", load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16")
    plain = (
        quantised(tmp_path, "bfloat16", load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16")
        .module.dequantize()
        .float()
    )
    with pytest.warns(interp.InterpWarning, match="Rounding in its quantised layers"):
        result, ours = interp.trace(model, ROWS, "lens"), model.predict(ROWS)
    stated = float(result.cautions[0].split("up to ")[1].split()[0])
    theirs = interp.load(plain).capture(ROWS, "logits", at=-1)["logits"].log_softmax(-1)
    moved = max(
        (torch.tensor(p.top_probs).log() - row[p.top_ids]).abs().max() for p, row in zip(ours, theirs, strict=True)
    )
    assert stated / 5 < moved < 2 * stated
    assert ours[0].cautions == result.cautions


def test_a_sweep_begun_in_native_arithmetic_is_not_finished_in_float32(tmp_path):
    native, _ = both(tiny_module("llama"), compute="native")
    interp.trace(native, PAIRS, "path-patching", checkpoint=tmp_path / "sweep")
    with pytest.raises(interp.InterpError, match="model"):
        interp.trace(native.module, PAIRS, "path-patching", checkpoint=tmp_path / "sweep")


@pytest.mark.real
@pytest.mark.filterwarnings("ignore::interp.errors.InterpWarning")
@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [("HuggingFaceTB/SmolLM2-135M", "bfloat16", 5e-3), ("EleutherAI/pythia-160m", "float16", 2e-2)],
)
def test_real_models_give_the_numbers_of_their_float32_loads(name, dtype, tolerance, monkeypatch):
    monkeypatch.undo()
    half, full = (interp.load(name, dtype=one, device="cpu") for one in (dtype, "float32"))
    prompts = interp.task(full, "ioi", n=2)
    for analyzer, key, settings in [
        ("attribution", "values", {}),
        ("path-patching", "values", {}),
        ("eap", "scores", {"steps": 1, "verify": 0}),
    ]:
        ours, theirs = (numbers(interp.trace(one, prompts, analyzer, **settings)[key]) for one in (half, full))
        assert max(abs(a - b) for a, b in zip(ours, theirs, strict=True)) < tolerance
