"""An edit reaches the computation that it names, and no other, or it is refused."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.generation import BaseStreamer

import interp
from tests.models import ROWS, assert_near, footprint, random_vector, tiny_model

IDS, VECTOR = torch.tensor(ROWS[:1]), random_vector(32)
GEMMA3N = {
    "head_dim": 8,
    "vocab_size_per_layer_input": 97,
    "hidden_size_per_layer_input": 8,
    "num_kv_shared_layers": 0,
    "laurel_rank": 4,
    "activation_sparsity_pattern": [0.0] * 4,
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
    "num_hidden_layers": 4,
    "pad_token_id": 0,
}


def gradients(module, loss):
    module.zero_grad()
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in module.parameters()])


def checkpointed(reentrant):
    model = tiny_model("llama")
    model.module.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def add_at_the_end(_, args, output):
    stream = (output[0] if isinstance(output, tuple) else output).clone()
    stream[:, -1] += VECTOR
    return (stream, *output[1:]) if isinstance(output, tuple) else stream


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize(
    ("site", "path"),
    [("attn_out.1", "model.layers.1.self_attn"), ("resid_post.1", "model.layers.1"), ("model.layers.1.mlp",) * 2],
)
def test_gradients_under_checkpointing_are_those_of_a_plain_hook_without_it(site, path, reentrant, backward_inside):
    model, plain = checkpointed(reentrant), tiny_model("llama").module.train()
    with plain.get_submodule(path).register_forward_hook(add_at_the_end):
        expected = gradients(plain, plain(IDS, labels=IDS).loss + plain(IDS).logits[0, -1, 3])
    before, runs = footprint(model.module)["modules"], []
    with model.module.model.layers[0].mlp.register_forward_pre_hook(lambda *_: runs.append(1)), ExitStack() as block:
        block.enter_context(model.edit(interp.Add(site, VECTOR, at=-1)))
        block.enter_context(model.watch("pattern.2"))
        runs.clear()
        loss = model.module(IDS, labels=IDS).loss + model.module(IDS).logits[0, -1, 3]
        if not backward_inside:
            block.close()
        assert_near(gradients(model.module, loss), expected)
    assert len(runs) == 4  # the other layers are still checkpointed
    assert footprint(model.module)["modules"] == before


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_edit_does_not_act_on_the_recomputation_of_an_earlier_pass(reentrant):
    model, plain = checkpointed(reentrant), tiny_model("llama").module.train()
    loss = model.module(IDS, labels=IDS).loss
    with model.edit(interp.Add("attn_out.1", VECTOR), interp.Ablate("pattern.0.1")):
        assert_near(gradients(model.module, loss), gradients(plain, plain(IDS, labels=IDS).loss))


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_edit_inside_a_checkpoint_of_the_users_own_is_refused(reentrant):
    class Network(nn.Sequential):
        def forward(self, x):
            return self[1](checkpoint(self[0], x, use_reentrant=reentrant))

    model = interp.load(Network(nn.Sequential(nn.Linear(4, 32), nn.Tanh()), nn.Linear(32, 2)))
    x = random_vector(3, 4).requires_grad_()
    with model.edit(interp.Add("0.0", VECTOR)):
        with torch.no_grad():
            assert_near(model.module(x), model.module[1]((model.module[0][0].forward(x) + VECTOR).tanh()))
        with pytest.raises(interp.InterpError, match="gradient checkpoint"):
            model.module(x)


@pytest.mark.parametrize(("family", "router"), [("mixtral", "gate"), ("qwen3_moe", "gate"), ("gpt_oss", "router")])
def test_an_edit_of_router_logits_that_the_block_ignores_is_refused(family, router):
    model, site = tiny_model(family), f"model.layers.1.mlp.{router}"
    assert model.capture(ROWS, site, at=-1)[site].shape == (3, 4)
    with pytest.raises(interp.InterpError, match="does not depend on the first"):
        model.edit(interp.Add(site, [50.0, 50.0, -50.0, -50.0])).__enter__()
    with pytest.raises(interp.InterpError, match="does not depend on the first"):
        interp.trace(model, interp.Prompt(ROWS[0], 3, 4, ROWS[0][::-1]), "activation-patching", site=site)
    with model.edit(interp.Add("model.layers.1.self_attn", VECTOR)):  # which returns two tensors as well
        ours = model.capture(IDS, "logits")["logits"]
    with model.edit(interp.Add("attn_out.1", VECTOR)):
        assert_near(ours, model.capture(IDS, "logits")["logits"])


def test_an_edit_of_a_recurrent_layers_unused_output_is_refused():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(4, 32, batch_first=True)

        def forward(self, x):
            return self.gru(x)[1][0]

    model = interp.load(Reader())
    with model.edit(interp.Add("gru", VECTOR)), pytest.raises(interp.InterpError, match="does not depend on the first"):
        model.capture(random_vector(2, 3, 4), "output")


@pytest.mark.parametrize(("prompts", "tokens"), [(4, 4), (1, 4), (3, 5)])
def test_streams_on_the_first_axis_are_not_taken_for_prompts(prompts, tokens):
    model, ids = tiny_model("gemma3n_text", **GEMMA3N), torch.arange(1, prompts * tokens + 1).view(prompts, -1)
    streams = []

    def add(_, args, output):
        output[:, :, -1] += VECTOR
        streams.append(output.clone())

    with model.module.model.layers[1].register_forward_hook(add), torch.no_grad():
        expected = model.module(ids).logits
    with model.edit(interp.Add("resid_post.1", VECTOR, at=-1)):
        acts = model.capture(ids, ["logits", "resid_post.1"])
        assert_near(model.module(ids).logits.detach(), expected)
    assert_near(acts["logits"], expected)
    assert_near(acts["resid_post.1"], streams[0].permute(1, 2, 0, 3))


@pytest.mark.parametrize("tokens", [4, 5])
def test_heads_on_the_second_axis_are_not_taken_for_positions(tokens):
    model, site = tiny_model("gemma3_text"), "model.layers.1.self_attn.q_norm"
    with model.edit(interp.Ablate(site, at=-1)), pytest.raises(interp.InterpError, match="positions are unknown"):
        model.capture(ROWS[0][:tokens], "logits")
    assert model.capture(ROWS[0][:tokens], site)[site].shape == (1, 4, tokens, 6)


def test_a_module_that_puts_the_batch_second_is_not_read_by_position():
    class Transposing(nn.Sequential):
        def forward(self, x):
            return self[0](x.transpose(0, 1)).transpose(0, 1)

    model = interp.load(Transposing(nn.Linear(4, 4)))
    with pytest.raises(interp.InterpError, match="no position axis"):
        model.capture(random_vector(3, 3, 4), "0", at=-1)


def test_another_thread_is_refused_while_an_edit_is_held(tiny):
    clean = tiny.predict(ROWS[0])
    calls = (lambda: tiny.predict(ROWS[0]), lambda: tiny.module(IDS), lambda: tiny.module.generate(IDS), tiny.unedited)
    with ThreadPoolExecutor(1) as other:
        with tiny.edit(interp.Add("resid_post.0", VECTOR, at=-1)):
            edited = tiny.predict(ROWS[0])
            for call in (*calls[:3], lambda: calls[3]().__enter__()):
                with pytest.raises(interp.InterpError, match="thread"):
                    other.submit(call).result()
            assert tiny.predict(ROWS[0]) == edited != clean
        assert other.submit(calls[0]).result() == clean


def test_a_thread_that_streams_from_generate_is_edited_to_its_end(tiny):
    begun, tokens = threading.Event(), []

    class Collector(BaseStreamer):
        def put(self, value):
            tokens.extend(value.flatten().tolist())
            begun.set()

        def end(self):
            pass

    with ThreadPoolExecutor(1) as other:
        with tiny.edit(interp.Add("resid_post.0", 6 * VECTOR, tokens="generated")):
            expected = tiny.module.generate(IDS, max_new_tokens=12)[0].tolist()
            streaming = other.submit(tiny.module.generate, IDS, max_new_tokens=12, streamer=Collector())
            assert begun.wait(60)
        streaming.result()
    assert tokens == expected != tiny.module.generate(IDS, max_new_tokens=12)[0].tolist()
