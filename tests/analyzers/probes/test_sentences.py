"""Resampling by sentence, on a model whose weights are a script with one toss of a coin."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import chi2_contingency
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

import interp
from interp.analyzers.probes.commitment.sentences import cohens_w, split_sentences

SCRIPT = {
    "Go:": [" We"],
    " We": [" begin."],
    " begin.": [" Now"],
    " Now": [" wait."],
    " wait.": [" Toss"],
    " Toss": [" heads.", " tails."],
    " heads.": [" So"],
    " So": [" good."],
    " good.": [" Yes."],
    " tails.": [" Then"],
    " Then": [" bad."],
    " bad.": [" No."],
    " Cheat.": [" So"],
    " Hmm.": [" Toss"],
    " Yes.": ["</s>"],
    " No.": ["</s>"],
}


@cache
def scripted():
    """Each token's embedding is its own axis, and the unembedding holds what may follow it."""
    words = {word: index for index, word in enumerate(["</s>", *SCRIPT, "<unk>"])}
    core = Tokenizer(models.WordLevel(words, unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex(r" ?[^ ]+"), "isolated"), decoders.Fuse()
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    module = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(words), eos_token_id=0, **sizes))
    with torch.no_grad():
        module.model.embed_tokens.weight.copy_(100 * torch.eye(len(words), 32))
        module.lm_head.weight.zero_()
        for word, following in SCRIPT.items():
            module.lm_head.weight[[words[one] for one in following], words[word]] = 8
    return interp.load(module, tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>"))


def resampled(**settings):
    return interp.trace(scripted(), "Go:", "commitment", label=lambda reply: "Yes" in reply.text, **settings)


def test_the_toss_is_found_and_no_other_sentence(tmp_path):
    result = resampled(by="sentence", samples=64)
    frame = result.to_frame()
    assert [text.split()[0] for text in frame.text][:3] == ["We", "Now", "Toss"]
    assert frame.sentence[frame.q < 0.01].tolist() == [2]
    assert frame.before[2] == pytest.approx(0.5, abs=0.2)
    assert frame.after[2] == result["replies"][0]["label"]
    assert frame.w[2] > 0.4 > frame.null_w[2]
    assert "Beats its control. Sentence 2" in str(result)
    assert str(interp.open(result.save(tmp_path / "r.json"))) == str(result)


def test_an_injected_sentence_matters_only_if_the_script_says_so():
    (cheat,), (idle,) = (resampled(inject=text, inject_at=1, samples=64)["pooled"] for text in ("Cheat.", "Hmm."))
    assert cheat["change"]["value"] == pytest.approx(0.5, abs=0.2)
    assert cheat["p"] < 0.001 < 0.02 < idle["p"]


def test_a_removed_sentence_is_gone_and_the_next_is_kept():
    seen = []
    result = interp.trace(scripted(), "Go:", "commitment", label=lambda r: bool(seen.append(r.text)), remove="begin")
    assert {text.partition(" Toss")[0] for text in seen[1:]} == {" We begin. Now wait.", " Now wait."}
    assert "Not shown to beat its control" in str(result)
    with pytest.raises(interp.InterpError, match="matches `remove`"):
        resampled(remove="absent")


def test_cohens_w_is_the_root_of_chi_squared_over_n():
    chi = chi2_contingency([[3, 17], [11, 4]], correction=False).statistic
    assert cohens_w(np.array([3, 11]), np.array([20, 15])) == pytest.approx((chi / 35) ** 0.5)
    assert cohens_w(np.array([0, 0]), np.array([20, 15])) == 0


@pytest.mark.parametrize(
    "sentences",
    [
        ["It| is| 3|.|5|.", " Ask| Dr|.| Who|!", " Why"],
        ["Steps|:|\n|\n", "1|.| Add|.|\n", "2|.| Stop|.|\n"],
        ['He| said| "|no|."', " Fine|."],
        ["好|。", "对|。"],
    ],
)
def test_sentences_end_where_a_reader_would_end_them(sentences):
    pieces = ["prompt", *"|".join(sentences).split("|")]
    assert [
        "|".join(pieces[own.start : own.stop]) for own in split_sentences(pieces, range(1, len(pieces)))
    ] == sentences
