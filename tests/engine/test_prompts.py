import copy

import pytest
import torch

import interp
from interp import Prompt
from interp.engine import token_windows
from tests.models import IOI, ROWS, SHORT

TURN = [{"role": "user", "content": "Name a fruit."}]


def ids(model, inputs, **options):
    return [prompt.ids for prompt in model.tokenize(inputs, **options)]


def scored(model, text, answer, contrast=None, **options):
    answers = model.answers(model.tokenize(Prompt(text, answer, contrast, **options))[0], sequences=True)
    return [model.vocabulary.tokens(option) for option in answers.answer]


def test_a_list_of_ints_or_of_messages_is_one_prompt(smollm2):
    assert ids(smollm2, [1, 1, 5]) == ids(smollm2, torch.tensor([1, 1, 5])) == [[1, 1, 5]]
    assert len(ids(smollm2, TURN * 2)) == 1
    assert len(ids(smollm2, [TURN, SHORT, [4, 5], Prompt(IOI)])) == 4


@pytest.mark.parametrize("bos", [None, True, False])
def test_chat_ids_equal_the_templates_whatever_bos_is(smollm2, bos):
    model = interp.load(smollm2.module, tokenizer=smollm2.tokenizer, bos=bos)
    expected = smollm2.tokenizer.apply_chat_template(TURN, add_generation_prompt=True)["input_ids"]
    rendered = smollm2.tokenizer.apply_chat_template(TURN, add_generation_prompt=True, tokenize=False)
    assert ids(model, TURN) == ids(model, rendered) == [expected]
    assert model.capture(TURN, "embed").token_ids == [expected]


def test_chat_arguments_reach_the_template_and_typos_do_not_pass(smollm2):
    tokenizer = copy.deepcopy(smollm2.tokenizer)
    tokenizer.chat_template = "{{ messages[0].content }}{% if enable_thinking %}<think>{% endif %}"
    model = interp.load(smollm2.module, tokenizer=tokenizer)
    assert model.tokenize(TURN, chat={"enable_thinking": True})[0].text == "Name a fruit.<think>"
    assert model.tokenize(Prompt(TURN, chat={"enable_thinking": False}))[0].text == "Name a fruit."
    with pytest.raises(interp.InterpError, match="does not use 'enable_thinkng'"):
        model.generate(TURN, chat={"enable_thinkng": True})
    prefilled = smollm2.tokenize([*TURN, {"role": "assistant", "content": "An"}])[0]
    assert prefilled.text.endswith("assistant\nAn")


@pytest.mark.parametrize("tokenizer_adds", [False, True])
@pytest.mark.parametrize("bos", [None, True, False])
def test_bos_is_never_doubled(gpt2, bos, tokenizer_adds):
    tokenizer = type(gpt2.tokenizer).from_pretrained(gpt2.name, add_bos_token=tokenizer_adds)
    assert (tokenizer("Hello").input_ids[0] == 50256) == tokenizer_adds
    model = interp.load(gpt2.module, tokenizer=tokenizer, bos=bos)
    front = [50256] if (tokenizer_adds if bos is None else bos) else []
    assert ids(model, ["Hello", "<|endoftext|>Hello", [15496]]) == [[*front, 15496], [50256, 15496], [15496]]
    assert model.tokenize(Prompt(IOI, spans={"IO": (5, 9)}))[0].spans == {"IO": [1 + len(front)]}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("", "empty"),
        ([SHORT, ""], "empty"),
        ([], "no prompts"),
        ("word " * 1504, "1,505 tokens, but this model's context holds 1,024"),
        ([5, 60000], "outside this model's vocabulary"),
        (TURN, "chat template"),
        ([SHORT, None], "not None"),
        ({"input_ids": [[5, 6]], "token_type_ids": [[0, 1]]}, "second segment"),
        ("caf\udce9", "not valid Unicode"),
        (Prompt(IOI, spans={"IO": (5, 8)}), "cuts through a token"),
        (Prompt(SHORT, spans={"IO": (5, 80)}), "has 24 characters"),
    ],
    ids=range(11),
)
def test_an_input_that_cannot_be_run_is_refused(gpt2, inputs, message):
    with pytest.raises(interp.InterpError, match=message):
        gpt2.capture(inputs, "resid_post.0")


def test_text_without_a_tokenizer_names_the_remedy(tiny):
    with pytest.raises(interp.InterpError, match="tokenizer="):
        tiny.capture("Hello", "embed")
    assert tiny.predict(Prompt(ROWS[0], answer=3, contrast=[4, 5]))[0].logit_diff is not None


@pytest.mark.parametrize("analyzer", ["acc", "lens", "attribution"])
@pytest.mark.parametrize(
    ("text", "answer", "contrast", "message"),
    [
        (IOI, "Mary", " John", "Write ' Mary'"),
        (IOI, " Mary", "John", "Write ' John'"),
        ("Answer:", "Paris", None, "Write ' Paris'"),
        (IOI + " ", "Mary", None, "ends in a space"),
        (IOI + " ", " Mary", None, "ends in a space"),
        (IOI, " Marybeth", None, r"3 tokens: \[' Mary', 'b', 'eth'\].*score=\"first\""),
        (IOI, " Mary", [" John", " Mary"], "both be scored"),
    ],
)
def test_an_answer_that_would_score_the_wrong_token_is_refused(gpt2, analyzer, text, answer, contrast, message):
    with pytest.raises(interp.InterpError, match=message):
        interp.trace(gpt2, Prompt(text, answer, contrast), analyzer)


def test_answers_that_rightly_have_no_space_are_taken(gpt2):
    assert scored(gpt2, "from 1762 to the year 17", ["63", "00"]) == [["63"], ["00"]]
    assert scored(gpt2, 'He said, "', "I") == [["I"]]
    assert scored(gpt2, "Title\n\n", "The") == [["The"]]
    assert scored(gpt2, "It isn", "'t") == [["'t"]]
    assert scored(gpt2, IOI, "Mary", verbatim=True) == [["Mary"]]


def test_a_missing_space_that_only_the_model_can_show_is_refused(gpt2):
    with pytest.raises(interp.InterpError, match="' 2', with a space, likelier"):
        gpt2.predict(Prompt("1 + 1 =", [" two", "2"]))
    prompt = Prompt("1, 2, 3,", "4", "5", "2, 3, 4,")
    for analyzer, settings in (("lens", {}), ("activation-patching", {"site": "mlp_out.11"})):
        with pytest.raises(interp.InterpError, match="' 4', with a space, likelier"):
            interp.trace(gpt2, prompt, analyzer, **settings)
    expected = gpt2.module(torch.tensor([gpt2.tokenizer("1 + 1 =").input_ids])).logits[0, -1].softmax(-1)[17].item()
    assert gpt2.predict(Prompt("1 + 1 =", "2", verbatim=True))[0].answer_prob == pytest.approx(expected, rel=1e-3)


def test_a_number_from_a_table_is_an_id_unless_the_model_expects_the_number(gpt2):
    assert gpt2.predict(interp.prompts([{"text": IOI, "answer": 5335}]))[0].answer_rank == 1
    year = {
        "text": "The Second World War ended in the year",
        "answer": 1945,
        "corrupt": "The First World War ended in the year",
    }
    for analyzer, settings in (("lens", {}), ("activation-patching", {"metric": "prob", "site": "mlp_out.11"})):
        with pytest.raises(interp.InterpError, match="expects a number"):
            interp.trace(gpt2, interp.prompts([year]), analyzer, **settings)
    with pytest.raises(interp.InterpError, match="number one of the 'choices'"):
        interp.prompts([{"question": "Which?", "choices": ["a", "b"], "answer": 1}])


def test_a_rows_system_prompt_and_mask_are_applied():
    (chat,) = interp.prompts([{"system": "Be brief.", "messages": TURN}])
    assert chat.text == [{"role": "system", "content": "Be brief."}, *TURN]
    assert interp.prompts([{"input_ids": [5, 6, 0], "mask": [1, 1, 0]}])[0].text == [5, 6]


def test_a_vector_for_each_prompt_is_not_spread_over_a_sequences_options(gpt2):
    prompts = [Prompt(text, " green apples", " red wine", score="sequence") for text in ("I like", "You want")]
    with (
        gpt2.edit(interp.Add("resid_post.1", torch.ones(2, 768))),
        pytest.raises(interp.InterpError, match="counts prompts"),
    ):
        gpt2.predict(prompts)


def test_first_scores_one_token_if_the_first_tokens_differ(gpt2):
    assert scored(gpt2, IOI, " Marybeth", " John", score="first") == [[" Mary"]]
    with pytest.raises(interp.InterpError, match="both be scored"):
        scored(gpt2, IOI, " Marybeth", " Mary Ann", score="first")


def test_sequence_scores_the_whole_answer(gpt2):
    def log_prob(continuation):
        tokens = torch.tensor([gpt2.tokenizer(IOI + continuation).input_ids])
        with torch.no_grad():
            return gpt2.module(tokens).logits[0, 13:-1].log_softmax(-1).gather(1, tokens[0, 14:, None]).sum().item()

    prompt = Prompt(IOI, " Marybeth", " Mary Ann")
    expected = log_prob(" Marybeth") - log_prob(" Mary Ann")
    lens = interp.trace(gpt2, prompt, "lens", score="sequence")["lenses"][0]
    assert lens["prediction"]["logit_diff"] == pytest.approx(expected, abs=1e-3)
    assert lens["layers"][-1]["logit_diff"] == pytest.approx(expected, abs=1e-3)
    with pytest.raises(interp.InterpError, match="explains one token"):
        interp.trace(gpt2, prompt, "acc", score="sequence")


def test_an_edit_at_the_last_token_stays_there_when_a_sequence_is_scored(tiny):
    (prompt,) = tiny.tokenize([ROWS[1]])
    with tiny.edit(interp.Ablate("mlp_out.0", at=-1)):
        acts = tiny.capture(prompt.continued([8, 9]), "mlp_out.0")
    assert acts["mlp_out.0"][0].any(-1).tolist() == [True, True, False, True, True]


def test_token_windows_cover_a_text_with_or_without_its_short_end():
    assert list(token_windows(range(5), 2)) == [(0, [0, 1]), (2, [2, 3]), (4, [4])]
    assert list(token_windows(range(5), 3, stride=2, whole=True)) == [(0, [0, 1, 2]), (2, [2, 3, 4])]
