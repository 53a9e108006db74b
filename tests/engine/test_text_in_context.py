"""Answers, replies, spans and labels are read from the tokens of the whole text."""

import copy
import datetime
from string import ascii_lowercase, digits

import pytest
import torch
import transformers

import interp
from interp import Prompt
from interp.analyzers.probes import replies
from interp.analyzers.probes.data.spans import SpanFinder
from interp.report import join_tokens
from tests.analyzers.probes.cases import chat, chat_model, planted
from tests.models import tiny_module

HARMONY = (
    "{% for m in messages %}{% if m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>{% else %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|return|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
CHANNELS = (  # it drops a finished turn's reasoning, as Gemma 4's does
    "{% for m in messages %}<|turn>{{ 'user' if m.role == 'user' else 'model' }}\n"
    "{{ m.content.split('<channel|>')[-1] }}<turn|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)
OPENED = (
    "{% for m in messages %}[{{ m.role }}]{% if m.reasoning_content %}[PLAN]{{ m.reasoning_content }}[/PLAN]{% endif %}"
    "{{ m.content }}[end]{% endfor %}{% if add_generation_prompt %}[assistant][PLAN]{% endif %}"
)


def with_template(model, template):
    tokenizer = copy.copy(model.tokenizer)
    tokenizer.chat_template = template
    return interp.load(
        tiny_module("llama", vocab_size=len(tokenizer), max_position_embeddings=256), tokenizer=tokenizer
    )


@pytest.fixture
def sentencepiece():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *ascii_lowercase, *digits]
    pieces += ["+", "=", "▁a", "▁4"]
    tokenizer = transformers.LlamaTokenizer(dict(zip(pieces, range(999), strict=False)), [("▁", "a"), ("▁", "4")])
    return interp.load(tiny_module("llama", vocab_size=len(pieces)), tokenizer=tokenizer)


def test_a_digit_after_a_trailing_space_is_refused_only_where_they_make_one_token(gpt2, smollm2):
    counting = Prompt("1, 2, 3, 4, 5, 6, ", "7", "9")
    with pytest.raises(interp.InterpError, match=r"ends in a space.*as ' 7'"):
        gpt2.predict(counting)
    *ids, seven = smollm2.tokenizer(counting.text + "7").input_ids
    expected = smollm2.module(torch.tensor([ids])).logits[0, -1].softmax(-1)[seven].item()
    assert smollm2.predict(counting)[0].answer_prob == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("text", "answer"), [("print(", ")"), ("Wait.", "."), ("One\n", "\n")])
def test_an_answer_that_would_join_the_prompts_last_token_is_refused(gpt2, text, answer):
    with pytest.raises(interp.InterpError, match="Written together"):
        gpt2.predict(Prompt(text, answer))
    (typed,) = gpt2.tokenize(Prompt(text, answer, verbatim=True))
    assert gpt2.answers(typed).answer == [gpt2.tokenizer(answer).input_ids]


def test_a_response_has_the_ids_of_the_joined_text(sentencepiece, gpt2):
    for model, text, response in ((sentencepiece, "2+2=", "4"), (gpt2, "It is ", "fine"), (gpt2, "Title\n\n", "The")):
        (row,) = replies(model, [{"text": text, "response": response}])
        assert row["text"] == model.tokenizer(text + response).input_ids
        assert row["token_spans"]["answer"] == [len(row["text"]) - 1, len(row["text"])]


@pytest.mark.parametrize("message", ["assistant", "user", "  start ", "\n"])
def test_a_span_lies_in_the_message_whatever_the_template_says(smollm2, message):
    word = message.strip() or message
    start = message.index(word)
    (prompt,) = smollm2.tokenize(Prompt(chat(message), spans={"word": (start, start + len(word))}))
    turn_ends = [place for place, token in enumerate(prompt.ids) if token == smollm2.tokenizer.eos_token_id]
    assert turn_ends[-1] - 3 <= prompt.spans["word"][0] < turn_ends[-1]
    assert word in smollm2.tokenizer.decode([prompt.ids[place] for place in prompt.spans["word"]])


def test_a_span_follows_a_message_that_the_template_trims(gpt2):
    model = with_template(gpt2, "cat: {{ messages[-1].content | trim }} cat")
    assert model.tokenize(Prompt(chat("  the cat "), spans={"cat": (6, 9)}))[0].spans == {"cat": [3]}


def test_a_template_is_told_one_date_which_is_recorded(gpt2):
    source = (
        "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y, %B %-d') }}{% endif %} {{ messages[0].content }}"
    )
    model, day = with_template(gpt2, source), datetime.date(2025, 1, 1)
    assert model.tokenize(chat("Hi"))[0].text == f"{day:%d %b %Y, %B} 1 Hi"
    assert interp.trace(model, chat("Hi"), "lens").model["date"] == day.isoformat()
    assert model.tokenize(chat("Hi"), chat={"today": "2026-03-09"})[0].text == "09 Mar 2026, March 9 Hi"
    assert "date" not in gpt2.describe()


@pytest.mark.parametrize(
    ("template", "reply", "reasoning", "answer"),
    [
        (
            HARMONY,
            "<|channel|>analysis<|message|>Add it<|end|><|start|>assistant<|channel|>final<|message|>Four",
            "Add it",
            "Four",
        ),
        (HARMONY, "<|channel|>final<|message|>Four", "", "Four"),
        (HARMONY, "<|channel|>analysis<|message|>Add it", "Add it", ""),
        (CHANNELS, "<|channel>thought\nAdd it\n<channel|>Four", "\nAdd it\n", "Four"),
        (OPENED, "Add it[/PLAN]Four", "Add it", "Four"),
    ],
    ids=range(5),
)
def test_reasoning_is_found_by_the_tags_of_the_models_template(gpt2, template, reply, reasoning, answer):
    model = with_template(gpt2, template)
    (prompt,) = model.tokenize(chat("Sum?"))
    ids = prompt.ids + [token for character in reply for token in model.tokenizer(character).input_ids]
    for length in (len(prompt), None)[: 1 + (template != OPENED)]:
        spans = SpanFinder(model).find(ids, length)
        found = [model.tokenizer.decode(ids[span.start : span.stop]) for span in (spans.reasoning, spans.answer)]
        assert (len(spans.prompt), found) == (len(prompt), [reasoning, answer])


def test_until_answer_is_refused_where_no_reply_has_reasoning():
    rows = [row | {"text": "why", "response": row["text"]} for row in planted(40)]
    with pytest.raises(interp.InterpError, match="finds no reasoning"):
        interp.fit(chat_model(), rows, "probe", chat=True, until_answer=True)


@pytest.mark.parametrize("text", ["東京 is in", "I ❤️ 🙂", "a\ufffdb"])
def test_labels_tell_their_character_and_bytes_and_the_prompt_is_printed_as_typed(gpt2, sentencepiece, text):
    for model in (gpt2, sentencepiece):
        result = interp.trace(model, text, "lens")
        labels = result.prompts[0]["tokens"]
        assert join_tokens(labels).removeprefix("<s>").strip() == text
        if "\ufffd" not in text:
            assert text in str(result)
            assert text in result.to_html()
            assert "\ufffd" not in "".join(labels)


def test_a_label_names_its_character_only_among_consecutive_tokens(gpt2):
    ids = gpt2.tokenizer("東京").input_ids
    assert "東京".encode().hex(" ") == "e6 9d b1 e4 ba ac"
    assert gpt2.vocabulary.tokens(ids) == ["東⟨e6 9d⟩", "東⟨b1⟩", "京⟨e4 ba⟩", "京⟨ac⟩"]
    assert gpt2.vocabulary.tokens(ids[:2], alone=True) == ["⟨e6 9d⟩", "⟨b1⟩"]


def test_spans_need_no_offsets_from_the_tokenizer():
    model = interp.load(tiny_module("llama", vocab_size=384), tokenizer=transformers.ByT5Tokenizer())
    (prompt,) = model.tokenize(Prompt("né à Lyon", spans={"verb": (0, 2), "town": (5, 9)}))
    assert prompt.spans == {"verb": [0, 1, 2], "town": [7, 8, 9, 10]}


def test_a_tokenizer_that_builds_chats_in_code_gives_its_own_ids():
    class Programmed(transformers.ByT5Tokenizer):
        """As mistral-common's does, it has no Jinja template, and its chats cannot be had from their text."""

        def apply_chat_template(self, conversation, add_generation_prompt, continue_final_message, **_):
            return [2, *self.encode(conversation[0]["content"], add_special_tokens=False), 2]

    model = interp.load(tiny_module("llama", vocab_size=384), tokenizer=Programmed())
    (prompt,) = model.tokenize(Prompt(chat("a b"), spans={"b": (2, 3)}))
    assert (prompt.ids, prompt.spans) == ([2, 100, 35, 101, 2], {"b": [3]})
