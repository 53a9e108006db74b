"""Attribution graphs: `python -m benchmarks.graphs prompts`, `speed` or `large`."""

import argparse
import os
from functools import partial
from statistics import mean, median

import torch

import interp
from benchmarks.large_models import LARGE, forward
from benchmarks.timing import compare, extra_gigabytes, timed
from interp.analyzers.graph.view import beats_controls

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPTS = (
    "The capital of France is",
    "The Great Wall is located in",
    "Michael Jordan plays the sport of",
    "The largest planet in the solar system is",
    "Romeo and Juliet was written by William",
    "People in Brazil mostly speak",
    "The iPhone is made by",
    "The chemical symbol for gold is",
    "The Statue of Liberty stands in New",
    "The first president of the United States was George",
    "The opposite of hot is",
    "Monday, Tuesday, Wednesday,",
    "One, two, three, four,",
    "After January comes the month of",
    "Two plus two equals",
    "She poured herself a cup of",
    "The keys to the cabinet",
    "He locked the door and put the key in his",
    "It was raining, so I opened my",
    "The nurse said that",
    "Once upon a",
    "Thank you very",
    "To be or not to",
    "I would like a burger with french",
    "The dog wagged its",
    "import numpy as",
    "for i in",
    "def add(a, b): return a +",
    "Anna Kowalski met Tom. Later, Anna",
    "The war lasted from 1914 to",
)
"""Written by a model, before any was traced."""
TIMED = "The old bridge over the river in the city was made of"


def prompts() -> None:
    for name in MODELS:
        model = interp.load(name, device="cpu")
        graphs = interp.trace(model, list(PROMPTS), "graph").found.graphs
        with torch.no_grad():
            logits = [model.module(torch.tensor([graph.token_ids])).logits[0, -1] for graph in graphs]
        wanted = [float(own.max() - own.mean()) for own in logits]
        gaps = (abs(sum(graph.tokens) + graph.rest - own) for graph, own in zip(graphs, wanted, strict=True))
        print(f"{name}: {sum(not (graph.links and graph.edges) for graph in graphs)} empty graphs")
        print(f"  largest gap to the logit {max(gaps):.1e}, largest rest {max(abs(one.rest) for one in graphs):.2f}")
        left: dict[str, list[float]] = {"top": [], "random": [], "most active": []}
        deleting = []
        for graph in graphs:
            assert graph.check is not None
            assert graph.token_check is not None
            outcomes = [[graph.check.top], graph.check.random, [graph.check.most_active]]
            for shares, own in zip(left.values(), outcomes, strict=True):
                shares.append(mean(one.probability for one in own) / graph.prediction.top_probs[0])
            top, *others = (one.probability for one in graph.token_check.outcomes)
            deleting.append((top < others[0], graph.token_check.positions[0] == len(graph.tokens) - 1))
        print("  median share left:", ", ".join(f"{kind} {median(shares):.3f}" for kind, shares in left.items()))
        print(f"  beats both controls in {sum(map(bool, map(beats_controls, graphs)))}")
        inner = [lower for lower, last in deleting if not last]
        print(f"  deleting the top token lowers it more than a random one in {sum(lower for lower, _ in deleting)}")
        print(f"  and in {sum(inner)} of the {len(inner)} whose top token is not the last", flush=True)


def speed() -> None:
    for name in MODELS[:2]:
        model = interp.load(name, device="cpu")
        ids = model.tokenize(TIMED)[0].ids
        for label, settings, pairs in (("attributions", {"edges": False, "verify": 0}, 21), ("default graph", {}, 5)):
            ratio = compare(partial(interp.trace, model, TIMED, "graph", **settings), forward(model, ids), pairs)
            print(f"{name}, {len(ids)} tokens, {label}: {ratio}", flush=True)


def large() -> None:
    """In bfloat16. The long prompt gets a budget of 1 GB."""
    model = interp.load(LARGE, dtype="bfloat16", device="cpu")
    interp.trace(model, TIMED, "graph", edges=False, verify=0)
    long = model.tokenize(". ".join(PROMPTS))[0].ids[-200:]
    for ids in (model.tokenize(TIMED)[0].ids, long):
        seconds, peak = timed(extra_gigabytes, partial(interp.trace, model, ids, "graph"))
        print(f"{len(ids)} tokens: {seconds:.1f} s, +{peak:.2f} GB", flush=True)
        os.environ["INTERP_MEMORY_GB"] = "1"


if __name__ == "__main__":
    parts = {"prompts": prompts, "speed": speed, "large": large}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
