import pytest
import torch

import interp
from tests.models import real_model
from tests.oracles import own_pass

QUICK = {"max_new_tokens": 10, "edges": False, "verify": 0}


def chat(content):
    return [{"role": "user", "content": content}]


def test_the_reply_is_the_models_own_and_its_most_dependent_token_is_explained():
    model = real_model("smollm2")
    result = interp.trace(model, chat("What is the capital of France?"), **QUICK)
    graph = result.found.graphs[0]
    asked, empty = (
        model.tokenizer.apply_chat_template(chat(text), add_generation_prompt=True)["input_ids"]
        for text in ("What is the capital of France?", "")
    )
    reply = graph.reply.token_ids
    own = model.module.generate(torch.tensor([asked]), max_new_tokens=len(reply), do_sample=False)
    assert reply == own[0, len(asked) :].tolist()
    given, without = (
        own_pass(model.module, ids + reply).logits[0, len(ids) - 1 : -1].log_softmax(-1)[range(len(reply)), reply]
        for ids in (asked, empty)
    )
    chosen = int((given - without).argmax())
    assert graph.token_ids == asked + reply[:chosen]
    assert graph.prediction.answer_ids == [[reply[chosen]]]
    assert "helpful AI" not in str(result)
    assert "helpful AI" in "".join(graph.token_texts[: graph.message_start])


def test_a_token_is_picked_by_its_text_or_number():
    model, question = real_model("smollm2"), chat("What is the capital of France?")
    by_text = interp.trace(model, question, token="Paris", **QUICK).found.graphs[0]
    assert by_text.prediction.answer == [" Paris"]
    assert (
        interp.trace(model, question, token=by_text.reply.explained, **QUICK).found.graphs[0].tokens == by_text.tokens
    )
    with pytest.raises(interp.InterpError, match="The reply has no token 'Rome'"):
        interp.trace(model, question, token="Rome", **QUICK)
    with pytest.raises(interp.InterpError, match="needs a chat"):
        interp.trace(model, "The capital of France is", token=0)
