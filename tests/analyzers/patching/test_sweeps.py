import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import interp
from interp import Prompt
from interp.analyzers.counterfactual.pairs import make_pairs
from interp.analyzers.patching import ActivationPatching
from tests.models import IOI, ROWS, footprint, random_vector, tiny_model, tiny_module

pytestmark = pytest.mark.filterwarnings("ignore:The gap between:interp.errors.InterpWarning")
CORRUPT = [[5, 9, 2, 44, 70, 3, 8], [20, 7, 30], [12, 12, 90, 4, 1]]
PAIRS = [Prompt(a, 3, 4, b, {"first": (0, 1), "rest": (1, 3)}) for a, b in zip(ROWS, CORRUPT, strict=True)]
RECEIVERS = ["q.2.1", "k.1.1", "v.2.0", "mlp_in.1", "mlp_in.2"]


def per_prompt(model, analyzer="activation-patching", prompts=PAIRS, **settings):
    return np.array(interp.trace(model, prompts, analyzer, **settings)["per_prompt"]["values"])


def logit_diffs(model, rows):
    logits = model.capture(rows, "logits", at=-1)["logits"]
    return (logits[:, 3] - logits[:, 4]).numpy()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    "settings",
    [
        *({"site": site} for site in ("z", "q", "k", "v", "resid_pre", "resid_post", "attn_out", "mlp_in", "mlp_post")),
        {"site": "mlp_out", "direction": "noising", "metric": "kl"},
        {"site": "mlp_pre", "metric": "prob", "at": [-1, 0]},
        {"site": "resid_pre", "by": "span"},
        {"replacement": "zero", "at": 1},
        {"replacement": "mean", "mean_over": "both", "memory_gb": 1e-9},
    ],
    ids=str,
)
def test_activation_patching_equals_the_plain_path(tiny, attention, settings):
    tiny.module.set_attn_implementation(attention)
    before = footprint(tiny.module)
    shared = interp.trace(tiny, PAIRS, "activation-patching", **settings)
    assert shared["why_plain"] is None
    assert np.array(shared["per_prompt"]["values"]) == pytest.approx(per_prompt(tiny, plain=True, **settings), abs=1e-4)
    assert footprint(tiny.module) == before


@pytest.mark.parametrize("through_mlps", [True, False])
@pytest.mark.parametrize("site", ["z", "mlp_out"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"receivers": RECEIVERS},
        {"receivers": "v.2", "direction": "denoising", "by": "span"},
        {"receivers": "k.2.0", "replacement": "zero"},
    ],
    ids=str,
)
def test_path_patching_equals_the_plain_path(tiny, site, through_mlps, settings):
    settings = {"site": site, "through_mlps": through_mlps, **settings}
    shared = per_prompt(tiny, "path-patching", **settings)
    assert shared == pytest.approx(per_prompt(tiny, "path-patching", plain=True, **settings), abs=1e-4)
    assert np.ptp(shared[1]) > 1e-3


def test_a_sliding_window_is_honoured():
    model = interp.load(tiny_module("mistral", sliding_window=3), family="llama")
    assert interp.trace(model, PAIRS, "activation-patching")["why_plain"] is None
    assert per_prompt(model) == pytest.approx(per_prompt(model, plain=True), abs=1e-4)


def test_each_replacement_is_the_edit_that_it_names(tiny):
    donor = tiny.capture(CORRUPT, "z.1.2")
    cases = [
        ({"direction": "noising"}, interp.Replace("z.1.2", donor)),
        ({"replacement": "zero"}, interp.Ablate("z.1.2")),
    ]
    for settings, edit in cases:
        swept = per_prompt(tiny, **settings)[:, 1, 2]
        with tiny.edit(edit):
            assert swept == pytest.approx(logit_diffs(tiny, ROWS), abs=1e-4)


def test_the_mean_is_by_position_and_needs_no_corrupt_prompt(tiny):
    rows = [ROWS[0], CORRUPT[0], ROWS[0][::-1]]
    result = interp.trace(
        tiny, [Prompt(row, 3, 4) for row in rows], "activation-patching", site="mlp_out", replacement="mean"
    )
    assert (result["corrupt"], result["effects"], result["mean_over"]) == (None, None, ["clean"])
    with tiny.edit(interp.Replace("mlp_out.0", tiny.capture(rows, "mlp_out.0")["mlp_out.0"].mean(0, keepdim=True))):
        assert result["values"][0] == pytest.approx(logit_diffs(tiny, rows).mean(), abs=1e-4)


def test_the_whole_stream_restores_everything_and_identical_prompts_nothing(tiny):
    assert interp.trace(tiny, PAIRS, "activation-patching", site="resid_pre")["effects"] == pytest.approx(
        [1] * 3, abs=1e-3
    )
    same = [Prompt(row, 3, 4, row) for row in ROWS]
    for analyzer in ("activation-patching", "path-patching"):
        with pytest.warns(interp.InterpWarning, match="no gap to divide by"):
            result = interp.trace(tiny, same, analyzer)
        assert result["effects"] is None
        assert not np.any(result["changes"])


def test_a_strictly_direct_path_is_the_senders_change_in_the_final_stream(tiny):
    ours, theirs = (tiny.decompose(rows) for rows in (ROWS, CORRUPT))
    index = [str(component) for component in ours.components].index("head 0.3")
    with tiny.edit(interp.Add("resid_post.2", (theirs.vectors - ours.vectors)[:, index], at=-1)):
        expected = logit_diffs(tiny, ROWS)
    assert per_prompt(tiny, "path-patching", through_mlps=False)[:, 0, 3] == pytest.approx(expected, abs=1e-4)


def test_by_position_finds_the_token_that_differs(tiny):
    result = interp.trace(tiny, PAIRS[0], "activation-patching", site="resid_pre", by="position")
    assert result["axes"] == ["layer", "position"]
    assert result["effects"][0] == pytest.approx([0, 0, 0, 0, 1, 0, 0], abs=1e-3)
    with pytest.raises(interp.InterpError, match="prompts of one length"):
        interp.trace(tiny, PAIRS, "activation-patching", by="position")


def test_metrics_equal_their_formulas(tiny):
    def own(logits, answers):
        return torch.stack(
            [row[given.answer_ids[0]] - row[given.contrast_ids[0]] for row, given in zip(logits, answers, strict=True)]
        )

    assert per_prompt(tiny, metric=own) == pytest.approx(per_prompt(tiny), abs=1e-4)
    clean, corrupt = (tiny.capture(rows, "logits", at=-1)["logits"].softmax(-1) for rows in (ROWS, CORRUPT))
    kl, prob = (interp.trace(tiny, PAIRS, "path-patching", metric=metric) for metric in ("kl", "prob"))
    assert (kl["clean"], kl["corrupt"]) == pytest.approx(
        (0, (clean * (clean / corrupt).log()).sum(1).mean().item()), abs=1e-4
    )
    assert prob["per_prompt"]["corrupt"] == pytest.approx(corrupt[:, 3].tolist(), rel=1e-3)
    with pytest.raises(interp.InterpError, match="one number for each prompt"):
        per_prompt(tiny, metric=lambda logits, answers: logits.mean())


def test_intervals_and_both_aggregates_come_from_the_prompts_own_scores():
    model = tiny_model("llama")
    rows = torch.randint(97, (200, 5), generator=torch.Generator().manual_seed(0))
    order = logit_diffs(model, rows).argsort()
    prompts = [Prompt(rows[a], 3, 4, rows[b]) for a, b in zip(order[-40:], order[:40], strict=True)]
    result = interp.trace(model, prompts, "activation-patching", site="mlp_out")
    scores = {name: np.array(values) for name, values in result["per_prompt"].items()}
    change, gap = scores["values"][:, 0] - scores["corrupt"], scores["clean"] - scores["corrupt"]
    ratio = change.mean() / gap.mean()
    error = (change - ratio * gap).std() / gap.mean() / 40**0.5  # the delta method
    ends = [result["effects_interval"][end][0] for end in ("low", "high")]
    assert ends == pytest.approx([ratio - 1.96 * error, ratio + 1.96 * error], abs=0.3 * error)
    each = interp.trace(model, prompts, "activation-patching", site="mlp_out", aggregate="mean of ratios")
    assert each["effects"][0] == pytest.approx((change / gap).mean())


def test_late_patches_cost_a_fraction_of_whole_passes():
    model = tiny_model("llama", num_hidden_layers=6)
    model.check()
    prompt = Prompt(list(range(20)), 3, 4, [*range(17), 50, 18, 19])
    counts = []
    for plain in (False, True):
        with FlopCounterMode(display=False) as counter:
            per_prompt(model, prompts=prompt, plain=plain)
        counts.append(counter.get_total_flops())
    assert counts[0] < counts[1] / 5


def test_what_cannot_be_shared_falls_back_and_says_why(tiny):
    with tiny.edit(interp.Add("resid_post.0", random_vector(32), at=-1)):
        edited = interp.trace(tiny, PAIRS, "activation-patching")
        assert edited["clean"] == pytest.approx(logit_diffs(tiny, ROWS).mean(), abs=1e-5)
    assert (edited["why_plain"], len(edited["edits"])) == ("edits are active", 1)

    def steer_last(_, args, output):
        return torch.cat([output[:, :-1], output[:, -1:] + random_vector(32)], dim=1)

    for hooked in (tiny.architecture.blocks[1], tiny.architecture.blocks[1].mlp):
        with hooked.register_forward_hook(steer_last):
            assert "hooks of your own" in interp.trace(tiny, [PAIRS[0]] * 2, "activation-patching")["why_plain"]
    attention = tiny.architecture.part(tiny.architecture.family.attn, 1)
    with attention.register_forward_hook(lambda _, args, output: (output[0] + random_vector(32), *output[1:])):
        assert per_prompt(tiny) == pytest.approx(per_prompt(tiny, plain=True), abs=1e-4)
    with tiny.architecture.blocks[1].mlp.register_forward_hook(lambda *_: None):
        assert interp.trace(tiny, PAIRS, "activation-patching")["why_plain"] is None


def test_blocks_that_fail_their_check_are_swept_by_block_or_by_module_path():
    unknown, known = (interp.load(tiny_module("granite"), family=family) for family in ("llama", None))
    assert per_prompt(unknown, site="resid_post", at=-1) == pytest.approx(
        per_prompt(known, site="resid_post", at=-1), abs=1e-4
    )
    assert per_prompt(unknown, site="model.layers.*.mlp") == pytest.approx(per_prompt(known, site="mlp_out"), abs=1e-4)
    with pytest.raises(interp.InterpError, match="add up to the residual stream failed"):
        per_prompt(unknown, site="mlp_out")


def test_an_interrupted_sweep_resumes_where_it_was(tmp_path):
    model, path = tiny_model("gpt2"), tmp_path / "sweep.safetensors"

    class Counting:
        def __init__(self, limit=None):
            self.calls, self.limit = 0, limit

        def __call__(self, logits, answers):
            self.calls += 1
            if self.calls == self.limit:
                raise KeyboardInterrupt
            return logits[:, 3] - logits[:, 4]

    with pytest.raises(KeyboardInterrupt):
        per_prompt(model, metric=Counting(limit=10), checkpoint=path)
    resumed = Counting()
    assert per_prompt(model, metric=resumed, checkpoint=path) == pytest.approx(per_prompt(model), abs=1e-4)
    assert resumed.calls == 2 + 12 - 7  # the baselines, and the heads that were left

    saved = path.read_bytes()
    others = [
        (model, {"site": "q"}, "differs in its settings"),
        (model, {"prompts": PAIRS[::-1]}, "differs in its prompts"),
        (tiny_model("gpt2", seed=1), {}, "the model or the metric has changed"),
    ]
    for other, settings, message in others:
        with pytest.raises(interp.InterpError, match=message):
            per_prompt(other, metric=Counting(), checkpoint=path, **settings)
    assert path.read_bytes() == saved
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(interp.InterpError, match="not a checkpoint"):
        per_prompt(model, checkpoint=tmp_path / "notes.txt")


@dataclass(frozen=True, kw_only=True)
class WithAnotherSetting(ActivationPatching):
    added_later: int = 0


@pytest.mark.parametrize("analyzer", [ActivationPatching, WithAnotherSetting])
def test_a_checkpoint_of_format_1_resumes_also_when_a_setting_has_been_added(analyzer, tmp_path):
    """The file holds the baselines and the first layer, whose first head was then set to 99."""
    model, path = tiny_model("gpt2"), tmp_path / "sweep.safetensors"
    path.write_bytes((Path(__file__).parent / "golden" / "checkpoint.safetensors").read_bytes())
    expected = per_prompt(model)
    expected[:, 0, 0] = 99
    assert per_prompt(model, analyzer(checkpoint=path)) == pytest.approx(expected, abs=1e-4)


UNEQUAL = Prompt(
    IOI, " Mary", " John", IOI.replace(", John", ", Johnathan"), {"IO": (5, 9), "S2": (38, 42), "verb": (43, 47)}
)


def test_unequal_pairs_are_refused_with_both_tokenisations(gpt2):
    for settings in ({}, {"at": 3}, {"at": -2}):
        with pytest.raises(
            interp.InterpError, match=r"(?s)14 tokens and the corrupt one 15.*' John', ' gave'.*'athan'"
        ):
            per_prompt(gpt2, prompts=UNEQUAL, **settings)
    with pytest.raises(interp.InterpError, match=r"1 token in the clean prompt and 2.*'S2\[-1\]'"):
        per_prompt(gpt2, prompts=UNEQUAL, at="S2")


@pytest.mark.parametrize(("at", "ours", "theirs"), [(-1, 13, 14), ("verb", 10, 11), ("S2[-1]", 9, 10), ("IO", 1, 1)])
def test_unequal_pairs_are_patched_at_the_last_token_or_a_span(gpt2, at, ours, theirs):
    swept = per_prompt(gpt2, prompts=UNEQUAL, site="resid_pre.4", direction="noising", at=at)
    with gpt2.edit(interp.Replace("resid_pre.4", gpt2.capture(UNEQUAL.corrupt, "resid_pre.4", at=theirs), at=ours)):
        assert swept.item() == pytest.approx(gpt2.predict(UNEQUAL)[0].logit_diff, abs=1e-3)


def test_a_span_follows_its_word_when_the_lengths_are_equal_by_chance(gpt2):
    texts = "Then Tom gave the ball to Annabel and", "Then Annabel gave the ball to Tom and"
    prompt = Prompt(texts[0], " he", " she", texts[1], {"object": (18, 22), "giver": (5, 8)})
    (pair,) = make_pairs(gpt2, [prompt], at="object").kept
    spelt = {
        name: gpt2.vocabulary.decode([pair.corrupt.ids[i] for i in span]) for name, span in pair.corrupt.spans.items()
    }
    assert spelt == {"object": " ball", "giver": " Annabel"}
    with pytest.raises(interp.InterpError, match="do not line up"):
        per_prompt(gpt2, prompts=prompt)


def test_bad_rows_are_dropped_on_request_and_listed(tiny):
    prompts = [PAIRS[0], Prompt(ROWS[1], 3, 4, ROWS[2]), Prompt(ROWS[1], 3, 4), PAIRS[2]]
    with pytest.raises(interp.InterpError, match=r"(?s)Prompt 1: .*2 of 4 prompts.*drop_bad"):
        per_prompt(tiny, prompts=prompts)
    with pytest.warns(interp.InterpWarning, match=r"Dropped 2 of 4 prompts \(1, 2\)|The gap"):
        result = interp.trace(tiny, prompts, "activation-patching", drop_bad=True)
    assert [row["index"] for row in result["dropped"]] == [1, 2]
    assert "has no `corrupt`" in repr(result)
    assert np.array(result["per_prompt"]["values"]) == pytest.approx(per_prompt(tiny)[[0, 2]], abs=1e-4)


def test_an_answer_of_several_tokens_is_patched_as_a_sequence(gpt2):
    prompt = Prompt(IOI, " Marybeth", " John Smith", IOI.replace(", John", ", Sam"), score="sequence")
    settings = {"prompts": prompt, "site": "z.8.6", "direction": "noising"}
    assert per_prompt(gpt2, **settings) == pytest.approx(per_prompt(gpt2, plain=True, **settings), abs=1e-3)
    swept = per_prompt(gpt2, at=-1, **settings)
    with gpt2.edit(interp.Replace("z.8.6", gpt2.capture(prompt.corrupt, "z.8.6", at=-1)["z.8.6"][0], at=-1)):
        assert swept.item() == pytest.approx(gpt2.predict(prompt)[0].logit_diff, abs=1e-3)


@pytest.mark.parametrize(
    "settings", [{}, {"site": "mlp_out"}, {"by": "span"}, {"replacement": "zero", "metric": "prob"}], ids=str
)
def test_a_sweep_reopens_and_tabulates(tiny, tmp_path, settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", interp.InterpWarning)
        result = interp.trace(tiny, PAIRS, "path-patching", **settings)
    reopened = interp.open(result.save(tmp_path / "sweep.json"))
    assert (reopened, reopened.to_html()) == (result, result.to_html())
    assert result.to_frame()["value"].tolist() == np.ravel(result["values"]).tolist()


@pytest.mark.parametrize(
    ("analyzer", "settings", "message"),
    [
        ("activation-patching", {"site": "resid_psot"}, "Did you mean"),
        ("activation-patching", {"site": "pattern"}, "key axis"),
        ("activation-patching", {"replacement": "zero", "direction": "denoising"}, "needs direction='noising'"),
        ("path-patching", {"site": "resid_pre"}, "senders of path patching"),
        ("path-patching", {"receivers": ["logits", "q.2.0"]}, "'logits' alone"),
        ("path-patching", {"receivers": "z.2.0"}, "cannot be a receiver"),
    ],
)
def test_wrong_settings_are_refused(analyzer, settings, message):
    with pytest.raises(interp.InterpError, match=message):
        per_prompt(tiny_model("gpt2"), analyzer, **settings)


def test_a_metric_that_is_not_finite_before_any_patch_is_refused():
    with pytest.raises(interp.InterpError, match="NaN or infinite"):
        per_prompt(tiny_model("gpt2"), site="mlp_out", metric=lambda logits, _: logits[:, 3] / 0)
