"""Can a wrong answer be foreseen? `python -m benchmarks.probe_study WORK STEP...`, with the steps in their order.

SmolLM2 answers arithmetic stories, no two with the same sum, and each reply is cut before its first result. 45% of
them fit the probe; the classifier is cross-validated on the others. Each step keeps what it made in WORK.
"""

import argparse
import json
from collections import defaultdict
from os.path import commonprefix
from pathlib import Path
from statistics import median
from typing import Any

import torch

import interp
from interp.analyzers.probes import arithmetic_stories, first_result, is_wrong, replies
from interp.engine import OneDNNMatmul
from interp.report import with_interval
from interp.stats.ranking import Ranking
from interp.stats.splits import split_groups

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORIES, BATCH, MAX_NEW_TOKENS = 520, 160, 128
LAYERS, POOLS = (14, 19, 24), ("max", "mean", "last")
PARTS = {"train": 0.34, "validation": 0.07, "test": 0.04, "outcome": 0.55}
Rows = list[dict[str, Any]]


@torch.no_grad()
def greedy(model: interp.Model, prompts: list[list[int]]) -> Rows:
    """Replies to prompts of one length, with their log-probabilities. They are those of `model.generate`, but the
    system prompt is run once, and no second pass is needed for the log-probabilities."""
    shared = len(commonprefix(prompts)[: len(prompts[0]) - 1])  # noqa: RUF071  (token ids, not paths)
    cache = model.module(torch.tensor([prompts[0][:shared]]), logits_to_keep=1).past_key_values
    cache.batch_repeat_interleave(len(prompts))
    found: Rows = [{"response": [], "logprobs": []} for _ in prompts]
    rows, fed = torch.arange(len(prompts)), torch.tensor(prompts)[:, shared:]
    for _ in range(MAX_NEW_TOKENS):
        best = model.module(fed, past_key_values=cache, logits_to_keep=1).logits[:, -1].log_softmax(-1).max(-1)
        for row, token, logprob in zip(rows.tolist(), best.indices.tolist(), best.values.tolist(), strict=True):
            found[row]["response"].append(token)
            found[row]["logprobs"].append(logprob)
        going = (~torch.isin(best.indices, torch.tensor(model.stop_ids))).nonzero()[:, 0]
        if not len(going):
            break
        if len(going) < len(rows):
            cache.batch_select_indices(going)
        rows, fed = rows[going], best.indices[going, None]
    return found


def answers(work: Path) -> None:
    model, by_length = interp.load(MODEL), defaultdict(list)
    for story in arithmetic_stories(STORIES):
        (prompt,) = model.tokenize([[{"role": "user", "content": story["text"]}]])
        by_length[len(prompt)].append((story, prompt.ids))
    for length, waiting in by_length.items():
        for start in range(0, len(waiting), BATCH):
            if not (path := work / f"replies-{length}-{start}.json").exists():
                stories, prompts = zip(*waiting[start : start + BATCH], strict=True)
                with OneDNNMatmul(model.device):
                    rows = [story | reply for story, reply in zip(stories, greedy(model, list(prompts)), strict=True)]
                path.write_text(json.dumps(rows), encoding="utf-8")
                print(f"{path.name}: {len(rows)} replies", flush=True)


def states(work: Path) -> None:
    model = interp.load(MODEL)
    rows = [row for path in sorted(work.glob("replies-*.json")) for row in json.loads(path.read_text("utf-8"))]
    rows = [row | {"finished": row["response"][-1] in model.stop_ids} for row in rows]
    graded = replies(model, rows, chat=True, label=is_wrong, answer_from=first_result)
    reasoning = median(len(range(*row["token_spans"]["reasoning"])) for row in graded)
    print(f"{len(graded)} of {len(rows)} finished, {sum(row['label'] for row in graded)} wrongly.")
    print(f"The median reasoning has {reasoning} tokens.", flush=True)

    parts = split_groups([row["group"] for row in graded], list(PARTS.values()), 0, [row["label"] for row in graded])
    for row, part in zip(graded, parts, strict=True):  # the answer never reaches a store
        end = row["token_spans"]["reasoning"][1]
        row["text"], row["token_spans"]["answer"], row["part"] = row["text"][:end], [end, end], list(PARTS)[part]
    sites = [f"resid_post.{layer}" for layer in LAYERS]
    fitting = [row | {"split": row["part"]} for row in graded if row["part"] != "outcome"]
    interp.capture(model, fitting, sites, out=work / "probe-states")
    others = [row for row in graded if row["part"] == "outcome"]
    interp.capture(model, others, [*sites, "resid_post.-1"], out=work / "outcome-states")


def outcomes(work: Path) -> None:
    studies = {}
    for pool in POOLS:
        if not (folder := work / f"outcome-{pool}").exists():
            probe = interp.fit(None, work / "probe-states", "probe", pool=pool, until_answer=True, permutations=1)
            probe.save(work / f"probe-{pool}")
            options = {
                "folds": 5,
                "trees": 200,
                "percentages": (),
                "baseline_columns": ("operation", "start", "change"),
            }
            interp.fit(None, work / "outcome-states", "outcome", probe=probe, **options).save(folder)
        studies[pool] = interp.open(folder)
        show(studies[pool], work / f"outcome-{pool}.html")
    first = studies["max"]
    ranking = Ranking(first["test.labels"], first["test.groups"].tolist())
    for pool in POOLS[1:]:
        gain = ranking.gain(studies[pool]["test.static"], first["test.static"])
        print(f"The static probe with {pool} pooling, less that with max: {with_interval(gain, '+.3f')}")


def first_token(work: Path) -> None:
    show(interp.fit(None, work / "outcome-states", "first-token", within="operation"), work / "first-token.html")


def commitment(work: Path) -> None:
    chats = [interp.Prompt([{"role": "user", "content": row["text"]}], row["answer"]) for row in arithmetic_stories(6)]
    options = {"percentages": (0, 100), "samples": 4, "first_samples": 4, "temperature": 0.6, "max_new_tokens": 96}
    result = interp.trace(MODEL, chats, "commitment", label=is_wrong, answer_from=first_result, **options)
    show(result, work / "commitment.html")


def show(found: interp.Artifact | interp.Result, page: Path) -> None:
    page.write_text(found.to_html(), encoding="utf-8")
    print(found, flush=True)


def main() -> None:
    steps = {step.__name__: step for step in (answers, states, outcomes, first_token, commitment)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("steps", nargs="+", choices=steps)
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    for name in given.steps:
        steps[name](given.work)


if __name__ == "__main__":
    main()
