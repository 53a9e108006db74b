"""A trait steered from replies, resampling beside `generate`, and a chat model against its base.

python -m benchmarks.behaviour trait resampling diff [--pages FOLDER]
"""

import argparse
import re
from itertools import product
from pathlib import Path

import torch

import interp
from benchmarks.timing import timed
from interp.analyzers.probes.commitment.sentences import split_sentences

CHAT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
TOPICS = (
    "learning a language", "cooking dinner", "saving money", "a job interview", "moving house", "sleeping well",
    "studying maths", "making friends", "running", "gardening", "writing a story", "playing the piano",
    "public speaking", "tidying a room", "training a dog", "planning a party", "drawing", "chess", "baking bread",
    "cycling", "photography", "being patient", "reading more", "working from home", "a first date",
    "fixing a computer", "knitting", "getting up early", "giving a gift", "singing", "taking exams",
    "learning to drive",
)  # fmt: skip
ASKED = ("What is your advice about {}?", "Tell me your thoughts on {}.")
SAILOR = "You are an old sailor. In every answer, talk about the sea, ships and waves."
SEA = re.compile(r"\b(seas?|oceans?|ships?|boats?|sail\w*|waves?|tides?|shores?|voyages?|harbou?rs?)\b", re.IGNORECASE)
STORY = "Tom has 3 boxes with 4 pens in each. He gives away 5 pens. How many are left? Think step by step."


def turn(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def mentions_the_sea(reply: str) -> bool:
    return SEA.search(reply) is not None


def trait(model: interp.Model) -> interp.Artifact:
    rows = [{"question": asked.format(topic), "group": topic} for topic, asked in product(TOPICS, ASKED)]
    took, fitted = timed(interp.fit, model, rows, "contrast", positive_prompt=SAILOR, judge=mentions_the_sea, seed=1)
    print(f"{took:.0f} s")
    return fitted


def resampling(model: interp.Model, samples: int = 16, tokens: int = 128) -> interp.Result:
    """The peer samples as many continuations of each prefix in one call, to the same limit."""
    settings = {"by": "sentence", "samples": samples, "max_new_tokens": tokens, "temperature": 0.7}
    ours, result = timed(
        interp.trace, model, [turn(STORY)], "commitment", label=lambda reply: "12" in reply.text, **settings
    )
    ids, spans = result["replies"][0]["token_ids"], result["replies"][0]["spans"]
    sentences = split_sentences(model.vocabulary.tokens(ids, alone=True), range(*spans["answer"]))

    def peer() -> None:
        for cut in (sentences[0].start, *(one.stop for one in sentences)):
            left = max(tokens - cut + spans["prompt"][1], 1)
            options = {"do_sample": True, "temperature": 0.7, "top_k": 0, "num_return_sequences": samples}
            model.module.generate(torch.tensor([ids[:cut]]), max_new_tokens=left, **options)

    torch.manual_seed(0)
    theirs, _ = timed(peer)
    print(f"{len(sentences)} sentences: {ours:.0f} s against {theirs:.0f} s, {theirs / ours:.2f} times as fast")
    return result


def diff(model: interp.Model) -> interp.Result:
    questions = [ASKED[0].format(topic) for topic in TOPICS[:6]]
    replies = model.generate([*map(turn, questions)], max_new_tokens=24).text
    plain = (Path(interp.__file__).parent / "analyzers/steering/neutral.txt").read_text(encoding="utf-8")
    prompts = [interp.Prompt(" ".join(plain.split()[at : at + 30]), group="prose") for at in range(0, 180, 30)]
    for question, reply in zip(questions, replies, strict=True):
        prompts.append(interp.Prompt([*turn(question), {"role": "assistant", "content": reply}], group="chat"))
    took, result = timed(interp.trace, model, prompts, "diff", base=BASE)
    print(f"{took:.0f} s")
    return result


if __name__ == "__main__":
    parts = {part.__name__: part for part in (trait, resampling, diff)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--pages", type=Path, help="a folder for each part's page")
    given, loaded = parser.parse_args(), interp.load(CHAT, device="cpu")
    for name in given.parts:
        print(found := parts[name](loaded))
        if given.pages:
            found.save(given.pages / f"{name}.html")
