import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import interp
from interp.analyzers.counterfactual.pairs import make_pairs
from interp.analyzers.scrubbing import Claim
from interp.analyzers.scrubbing.classes import layouts
from interp.analyzers.scrubbing.hypothesis import bind
from interp.analyzers.scrubbing.scrubber import Scrubber
from interp.analyzers.scrubbing.view import ScrubbingResult
from interp.cli import main
from tests.analyzers.scrubbing.xor import parity, xor_model, xor_prompts
from tests.models import assert_near, footprint, tiny_model

MODEL, PROMPTS = xor_model(), xor_prompts()
ROWS = [[5, 9, 2, 44], [61, 7, 30, 1], [12, 12, 90, 4], [3, 80, 16, 25]]


def copies(head, position, into="v"):
    return Claim(head, parity(position), [Claim("embed", parity(position), at=position, into=into)], at=-1)


def xor_of(*parents):
    return Claim("mlp_out.0", "answer", parents, at=-1)


def scrub(hypothesis, prompts=PROMPTS, **settings):
    return interp.trace(MODEL, prompts, "scrubbing", hypothesis=hypothesis, **settings)


@pytest.mark.parametrize("metric", ["logit_diff", "prob", "kl"])
def test_the_true_circuit_recovers_every_prompt_and_its_control_nothing(metric):
    before = footprint(MODEL.module)
    result = scrub(xor_of(copies("z.0.0", 0), copies("z.0.1", 1)), metric=metric)
    assert result["recovered"]["scrubbed"] == pytest.approx({"value": 1, "low": 1, "high": 1}, abs=1e-4)
    assert max(result["absolute_changes"]["scrubbed"]) < 1e-4
    assert abs(result["recovered"]["control"]["value"]) < 0.15
    assert footprint(MODEL.module) == before


@pytest.mark.parametrize(
    "hypothesis",
    [
        xor_of(copies("z.0.0", 0)),
        xor_of(copies("z.0.0", 1), copies("z.0.1", 0)),
        xor_of(copies("z.0.0", 0), copies("z.0.1", 1, into="k")),
        Claim("mlp_out.0", "answer", at=2),
        Claim("mlp_out.0", parity(0)),
        Claim("z.1.0", "answer"),
        Claim(["z.0.0", "z.0.1"], [parity(0), parity(1)]),
    ],
    ids=["one head missing", "heads swapped", "wrong input", "wrong position", "wrong feature", "decoy", "no MLP"],
)
def test_a_false_hypothesis_recovers_nothing(hypothesis):
    result = scrub(hypothesis)
    assert abs(result["recovered"]["scrubbed"]["value"]) < 0.15
    # Half the draws flip the sign of the logit difference.
    assert result["mean_absolute_changes"]["scrubbed"]["value"] == pytest.approx(
        result["means"]["clean"]["value"], rel=0.15
    )


def test_errors_that_cancel_in_the_mean_show_in_the_absolute_change():
    prompts = [replace(prompt, answer=8, contrast=9) for prompt in PROMPTS]
    with pytest.warns(interp.InterpWarning, match="nothing to recover|no interval"):
        result = scrub(Claim("z.1.0", []), prompts)
    size = np.abs(result["values"]["clean"]).mean()
    assert abs(result["means"]["scrubbed"]["value"] - result["means"]["clean"]["value"]) < 0.15 * size
    assert result["mean_absolute_changes"]["scrubbed"]["value"] > 0.85 * size


def test_no_gap_is_reported_and_not_divided_by():
    with pytest.warns(interp.InterpWarning, match="nothing to recover"):
        result = scrub(Claim("z.1.0", []), [prompt for prompt in PROMPTS if prompt.answer == 8])
    assert result["recovered"] is None
    assert "unscrubbed" in repr(result)


def scrubbed_with_shifts(model, claims, claimed, rest):
    """Donors are the rows so many places on, so that the outcome can be computed by hand."""

    def shift(by):
        return SimpleNamespace(draw=lambda rows, _: (rows + by) % len(ROWS))

    roots = bind(model, claims)
    (layout,) = layouts(make_pairs(model, [interp.Prompt(row) for row in ROWS], needs=()).kept, roots)
    layout = replace(layout, donors=dict.fromkeys(layout.donors, shift(claimed)), anyone=shift(rest))
    rows = np.arange(len(ROWS))
    return Scrubber(model, roots, layout, None).scrubbed(rows, layout.anyone.draw(rows, None), control=False)


def test_claiming_every_path_with_the_prompt_as_its_own_donor_gives_the_model(tiny):
    before_mlp = "resid_pre.2" if tiny.weights.parallel(1) else "resid_mid.2"
    claims = [
        Claim("resid_post.0", []),
        Claim(
            ["attn_out.1", "mlp_out.1"], [], [Claim("resid_pre.1" if tiny.weights.parallel(1) else "resid_mid.1", [])]
        ),
        Claim("z.2", [], [Claim("resid_pre.2", [], into=into) for into in "qkv"]),
        Claim("mlp_out.2", [], [Claim(before_mlp, [], at=[0, 1]), Claim(before_mlp, [], at=[2, 3])]),
    ]
    logits = tiny.weights.unembedding().logits(scrubbed_with_shifts(tiny, claims, claimed=0, rest=1))
    assert_near(logits, tiny.module(torch.tensor(ROWS)).logits[:, -1])


@torch.no_grad()
def test_a_nested_claim_matches_the_raw_modules():
    model = tiny_model("llama")
    claim = Claim("z.1.3", [], [Claim("mlp_out.0", [], at=1, into="k")])
    ours = scrubbed_with_shifts(model, [claim], claimed=1, rest=2)

    first, second, third = model.module.model.layers
    seen = {}

    def run(shift):
        model.module(torch.tensor(ROWS).roll(-shift, 0))
        return dict(seen)

    attention = second.self_attn
    first.mlp.register_forward_hook(lambda _, __, out: seen.update(mlp=out))
    second.register_forward_pre_hook(lambda _, args: seen.update(stream=args[0]))
    attention.o_proj.register_forward_pre_hook(lambda _, args: seen.update(z=args[0][:, -1, 24:]))
    third.register_forward_hook(lambda _, __, out: seen.update(final=out[:, -1]))
    # The head runs for row + 1: its MLP parent comes from row + 2, and its other inputs from row + 3.
    two_on, three_on = run(2), run(3)
    keys_read = three_on["stream"].clone()
    keys_read[:, 1] += two_on["mlp"][:, 1] - three_on["mlp"][:, 1]
    attention.k_proj.register_forward_pre_hook(lambda *_: second.input_layernorm(keys_read))
    z = run(3)["z"]
    assert (z - three_on["z"]).abs().max() > 0.01
    assert_near(ours, two_on["final"] + (z - two_on["z"]) @ attention.o_proj.weight[:, 24:].T)


def test_prompts_of_other_lengths_are_scrubbed_apart_and_keep_their_order():
    prompts = [replace(prompt, text=prompt.text[: 3 + i % 2]) for i, prompt in enumerate(PROMPTS)]
    result = scrub(xor_of(copies("z.0.0", 0), copies("z.0.1", 1)), prompts, metric="prob", draws=2)
    assert result["layouts"] == 2
    assert result["values"]["scrubbed"] == pytest.approx([p.answer_prob for p in MODEL.predict(prompts)], abs=1e-4)


def test_a_class_without_a_donor_fails_loudly():
    with pytest.raises(
        interp.InterpError, match=r"Prompt 0 .* no donor for the claim about z.0.0: .* token 0, token 1"
    ):
        scrub(Claim("z.0.0", [0, 1, 2, 3]), [*PROMPTS, PROMPTS[0]])
    with pytest.raises(interp.InterpError, match=r"Prompt 96 .* has no donor\. .* its length"):
        scrub(Claim("z.0.0", []), [*PROMPTS, interp.Prompt([1, 2], 8, 9)])


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ([], "is empty"),
        ({"site": "z.0.0"}, "needs the field 'agree'"),
        ({"site": "z.0.0", "agree": 0, "parent": []}, "Did you mean 'parents'"),
        ({"site": "z.0.0", "agree": None}, "An empty list"),
        ('[{"site": "z.0.0",', "not valid JSON"),
        ("absent.json", "Cannot read"),
        (Claim("z.0.9", 0), "heads 0 to 3"),
        (Claim("pattern.0", 0), "writes to the residual"),
        (Claim("z.0.0", "IO"), "no span 'IO'"),
        (Claim("z.0.0", lambda prompt: prompt.label), "failed on prompt 0"),
        (Claim("z.0.0", lambda prompt: None), "must return a class"),
        (Claim("z.0.0", 0, into="q"), "feeds the output"),
        (Claim("z.0.0", 0, [Claim("mlp_out.0", 0)]), "never reads 'mlp_out.0'"),
        (Claim("mlp_out.1", 0, [Claim("embed", 0, into="q")]), "not all heads"),
        (Claim("embed", 0, [Claim("embed", 0)]), "has no parents"),
        ([Claim("z.0.0", 0, at=-1), Claim("attn_out.0", 1)], "same path"),
    ],
    ids=range(16),
)
def test_a_mistaken_hypothesis_is_named(hypothesis, message):
    with pytest.raises(interp.InterpError, match=message):
        scrub(hypothesis)


def test_parallel_blocks_and_active_edits_are_refused_where_they_would_mislead():
    with pytest.raises(interp.InterpError, match="never reads"):
        bind(tiny_model("gpt_neox"), [Claim("mlp_out.1", [], [Claim("z.1.0", [])])])
    with MODEL.edit(interp.Ablate("z.1.0")), pytest.raises(interp.InterpError, match="cannot run with Ablate"):
        scrub(Claim("mlp_out.0", "answer"))


def test_a_saved_result_reopens_and_its_settings_give_it_again(tmp_path):
    result = scrub(Claim("mlp_out.0", "answer", [Claim("z.0.0", 0)]), seed=3, draws=2)
    reopened = interp.open(result.save(tmp_path / "out.json"))
    assert isinstance(reopened, ScrubbingResult)
    assert reopened.to_html() == result.to_html()
    assert reopened.to_frame().equals(scrub(**reopened.settings).to_frame())


def test_gpt2s_late_heads_carry_most_of_the_answer_from_the_command_line(gpt2, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("interp.cli.options.load_model", lambda *_, **__: gpt2)
    (tmp_path / "claims.json").write_text('[{"site": ["z.9.*", "z.10.*", "z.11.*"], "agree": "answer", "at": "END"}]')
    rows = [
        {"text": f"When {a} and {b} left the {place}, {b} gave a pen to", "answer": f" {a}", "contrast": f" {b}"}
        for a, b in [("Mary", "John"), ("John", "Mary"), ("Tom", "Anna"), ("Anna", "Tom")]
        for place in ("park", "store")
    ]
    spanned = [row | {"spans": {"END": [len(row["text"]) - 2, len(row["text"])]}} for row in rows]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, spanned)))
    arguments = ["--prompts", f"{tmp_path}/in.jsonl", "--set", f"hypothesis={tmp_path}/claims.json", "--json", "-"]
    with pytest.raises(SystemExit):
        main(["trace", "--with", "scrubbing", *arguments])
    recovered = json.loads(capsys.readouterr().out)["results"][0]["recovered"]
    assert recovered["scrubbed"]["value"] > 0.5
    assert recovered["scrubbed"]["low"] > recovered["control"]["high"]
