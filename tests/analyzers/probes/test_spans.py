import pytest

import interp
from interp.analyzers.probes import replies
from interp.analyzers.probes.data.examples import Reply
from interp.analyzers.probes.data.spans import SpanFinder
from interp.analyzers.probes.data.stories import arithmetic_stories, first_result, is_wrong
from tests.analyzers.probes.cases import chat, chat_model


def parts(model, ids, spans):
    return [model.vocabulary.decode(ids[span.start : span.stop]) for span in (spans.reasoning, spans.answer)]


@pytest.mark.parametrize(
    ("opening", "reply", "reasoning", "answer"),
    [
        ("", "<think>ba de</think>fo</s>", "ba de", "fo"),
        ("", "<think>ba de", "ba de", ""),
        ("", "ba de</s>", "", "ba de"),
        ("", "ba</think>de", "ba", "de"),
        ("", "<think></think>fo", "", "fo"),
        ("", "<think>ba</think>de</think>fo", "ba", "de</think>fo"),
        ("<think>", "ba de</think>fo</s>", "ba de", "fo"),
        ("<think>", "ba de", "ba de", ""),
        ("<think>", "ba</s>", "ba", ""),
        ("<think>\n</think>", "ba de", "", "ba de"),
    ],
)
@pytest.mark.parametrize("question", ["gu ki", "why <think>", "why </think> <think>"])
def test_think_tags_split_the_reply_whatever_the_user_wrote(opening, reply, reasoning, answer, question):
    model = chat_model(opening=opening)
    prompt = model.tokenize([chat(question)])[0].ids
    ids, finder = [*prompt, *model.vocabulary.encode(reply)], SpanFinder(model)
    assert finder.find(ids, len(prompt)).prompt == range(len(prompt))
    for length in (len(prompt), None):
        assert parts(model, ids, finder.find(ids, length)) == [reasoning, answer]


def test_only_the_last_turn_counts_and_plain_text_needs_no_template():
    model = chat_model()
    ids = model.tokenize([[*chat("ba", "<think>de"), *chat("fo", "gu")]])[0].ids
    assert parts(model, ids, SpanFinder(model).find(ids)) == ["", "gu"]
    ids = model.vocabulary.encode("ba <think>de</think>fo")
    spans = SpanFinder(model).find(ids)
    assert (spans.prompt, parts(model, ids, spans)) == (range(2), ["de", "fo"])


def test_tags_in_pieces_are_found_in_ids_that_no_tokenizer_would_give(smollm2):
    encode = smollm2.vocabulary.encode
    prompt = smollm2.tokenize([chat("Is <think> a tag?")])[0].ids
    odd = [
        token
        for piece in ("<", "th", "ink", ">", "N", "o", " 🙂", "<", "/", "think", ">", "Y", "es")
        for token in encode(piece)
    ]
    assert odd != encode(smollm2.vocabulary.decode(odd))
    ids = [*prompt, *odd, smollm2.tokenizer.eos_token_id]
    for length in (len(prompt), None):
        spans = SpanFinder(smollm2).find(ids, length)
        assert (len(spans.prompt), parts(smollm2, ids, spans)) == (len(prompt), ["No 🙂", "Yes"])


def test_a_marker_or_a_function_ends_the_reasoning_before_the_answers_first_token(smollm2):
    rows = [{"text": "Tom has 20 pens. He gives away 3.", "response": "1. 🙂 So 20 - 3 = 17.\n#### 17"}]
    for setting, answer in (({"answer_marker": "####"}, "#### 17"), ({"answer_from": first_result}, "17.\n#### 17")):
        (row,) = replies(smollm2, rows, chat=True, **setting)
        reasoning = smollm2.vocabulary.decode(row["text"][slice(*row["token_spans"]["reasoning"])])
        assert (row["answer_text"], reasoning + answer) == (answer, rows[0]["response"])


def test_stories_are_distinct_and_their_sums_are_right():
    stories = arithmetic_stories(1500)
    assert len({story["text"] for story in stories}) == 1500
    assert len({story["group"] for story in stories[:702]}) == 702
    assert stories[:10] == arithmetic_stories(10)
    for story in stories:
        start, sign, change = story["group"].split()
        assert f"has {start} " in story["text"]
        assert (f"buys {change} more" if sign == "+" else f"gives away {change} ") in story["text"]
        assert int(story["answer"]) == int(start) + int(sign + change)
    with pytest.raises(interp.InterpError, match="stories"):
        arithmetic_stories(0)


@pytest.mark.parametrize(
    ("text", "finished", "wrong", "cut"),
    [
        ("20 - 10 = 10. So 10.", True, False, "20 - 10 = "),
        ("Step 1: she has 20, so 1,010 now.", True, True, "Step 1: she has 20, so "),
        ("She has 20 and keeps 20", True, True, "She has 20 and keeps "),
        ("20 - 10 = 10", False, None, "20 - 10 = "),
        ("No idea", True, None, "No idea"),
    ],
)
def test_replies_are_graded_on_their_last_number_and_cut_before_their_first_result(text, finished, wrong, cut):
    reply = Reply("She has 20 and gives away 10.", text, text, finished, {"answer": "10"})
    assert (is_wrong(reply), text[: first_result(reply)]) == (wrong, cut)
