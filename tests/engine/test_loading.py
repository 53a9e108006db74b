import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import interp
from tests.analyzers.probes.cases import tokenizer
from tests.models import IOI, ROWS, assert_near, tiny_module


def test_a_name_loads_in_float32_and_records_its_commit(real):
    assert real.dtype == torch.float32
    assert len(real.revision) == 40


def test_a_module_is_taken_as_it_is_and_finds_its_tokenizer(gpt2):
    model = interp.load(gpt2.module)
    assert model.module is gpt2.module
    assert model.tokenize(IOI)[0].ids == gpt2.tokenizer(IOI).input_ids
    with pytest.raises(interp.InterpError, match="never changes a module"):
        interp.load(gpt2.module, dtype="bfloat16")


def test_a_folder_loads_and_a_checkpoint_with_holes_does_not(tmp_path):
    module = tiny_module("llama")
    module.save_pretrained(tmp_path)
    model = interp.load(tmp_path, device="cpu")
    assert model.tokenizer is None
    assert torch.equal(model.capture(ROWS[0], "logits")["logits"], module(torch.tensor(ROWS[:1])).logits)
    weights = {name: weight.clone() for name, weight in load_file(tmp_path / "model.safetensors").items()}
    del weights["model.layers.1.mlp.up_proj.weight"], model
    save_file(weights, tmp_path / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(interp.InterpError, match=r"up_proj.weight, which would be random"):
        interp.load(tmp_path)


def test_a_model_without_a_head_has_no_logits():
    model = interp.load(tiny_module("gpt2").transformer)
    assert model.decompose(ROWS).vectors.shape == (3, 20, 32)
    for refused in (lambda: model.capture(ROWS, "logits"), lambda: interp.trace(model, ROWS, "lens")):
        with pytest.raises(interp.InterpError, match="no language-model head"):
            refused()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("./nowhere", {}, "no folder ./nowhere"),
        (__file__, {}, "is a file"),
        (os.path.dirname(__file__), {}, "no config.json"),
        (42, {}, "a name, a folder or a torch.nn.Module"),
        ("gpt2", {"family": "lama"}, "Did you mean 'llama'"),
        ("gpt2", {"dtype": "fp16"}, "float16"),
        ("gpt2", {"device": "gpu"}, "not available"),
    ],
    ids=range(7),
)
def test_a_mistake_in_loading_gets_a_short_message(source, options, message):
    with pytest.raises(interp.InterpError, match=message):
        interp.load(source, **options)


def _trace_from(port, tmp_path):
    environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path)}
    environment = {key: value for key, value in environment.items() if key not in ("HF_HUB_OFFLINE", "HF_TOKEN")}
    command = [sys.executable, "-m", "interp", "trace", "Hello", "--model", "someone/no-such-model"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout) == (2, "")
    assert len(done.stderr.splitlines()) == 1, done.stderr
    return done.stderr


def test_an_unknown_model_and_a_dead_network_each_get_one_line(tmp_path):
    class EmptyHub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), EmptyHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert "Check the spelling" in _trace_from(server.server_port, tmp_path)
        finally:
            server.shutdown()
        server.socket.shutdown(2)  # the port stays ours, and now refuses connections
        assert "cannot be reached" in _trace_from(server.server_port, tmp_path)


def test_a_revision_that_could_not_be_honoured_is_not_recorded(tmp_path):
    for source in (tiny_module("gpt2"), tmp_path, str(tmp_path)):
        with pytest.raises(interp.InterpError, match="commit on the Hub"):
            interp.load(source, revision="step1000")


def _logits(module):
    return module(torch.tensor(ROWS[:1])).logits.detach()


def test_torch_dtype_and_subfolder_act_as_in_transformers(tmp_path):
    tiny_module("llama").save_pretrained(tmp_path / "step-1")
    tokenizer().save_pretrained(tmp_path / "step-1")
    model = interp.load(tmp_path, subfolder="step-1", torch_dtype=torch.bfloat16, device="cpu")
    assert model.dtype == torch.bfloat16
    assert model.tokenize("the cat")[0].ids == tokenizer()("the cat").input_ids


def test_an_adapters_folder_loads_on_its_base(tmp_path):
    tiny_module("llama").save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "lora")
    model = interp.load(tmp_path / "lora", device="cpu")
    assert_near(model.capture(ROWS[0], "logits")["logits"], _logits(adapted))
    assert not torch.allclose(_logits(adapted), _logits(tiny_module("llama")), atol=1e-2)
    assert (model.describe()["adapters"], len(model.tokenizer)) == (["default"], len(tokenizer()))


@pytest.mark.parametrize("trust", [False, True])
def test_a_reward_model_keeps_its_head(tmp_path, trust):
    reward = transformers.Qwen3ForSequenceClassification(tiny_module("qwen3", num_labels=1).config).eval()
    reward.save_pretrained(tmp_path)
    model = interp.load(tmp_path, trust_remote_code=trust, device="cpu")
    assert_near(model.capture(ROWS[0], "output")["output"], _logits(reward))


def test_a_head_of_the_checkpoints_own_code_is_loaded_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    config = tiny_module("qwen3", num_labels=1, tie_word_embeddings=True).config
    reward = transformers.Qwen3ForSequenceClassification(config).eval()
    reward.save_pretrained(tmp_path / "model")
    config.architectures, config.auto_map = ["Reward"], {"AutoModelForSequenceClassification": "reward.Reward"}
    config.save_pretrained(tmp_path / "model")
    code = "import transformers\nclass Reward(transformers.Qwen3ForSequenceClassification): pass\n"
    (tmp_path / "model/reward.py").write_text(code)
    with pytest.raises(interp.InterpError, match=r"would lose 1 of its weights, such as score.*trust_remote_code"):
        interp.load(tmp_path / "model")
    monkeypatch.setattr(transformers.AutoModelForSequenceClassification, "register", lambda *_, **__: None)
    model = interp.load(tmp_path / "model", trust_remote_code=True, device="cpu")
    assert type(model.module).__name__ == "Reward"
    assert_near(model.capture(ROWS[0], "output")["output"], _logits(reward))
