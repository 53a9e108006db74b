"""ACC++ against a plain forward pass: `python -m benchmarks.acc [--model NAME]`."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import interp
from benchmarks.timing import compare, peak_gigabytes, timed

PROMPTS = [
    interp.Prompt("When Mary and John went to the store, John gave a drink to", " Mary", " John"),
    interp.Prompt("When Tom and Alice went to the market, Tom handed a basket to", " Alice", " Tom"),
    interp.Prompt("When Mary and John went to the store, John gave a drink to", " Mary"),
]
FILLER = (
    "The town had been quiet all winter, and the river stayed frozen until March. Shops opened late and closed "
    "early, the school bus crawled over the hill, and nobody spoke of anything but the price of coal. "
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    name = parser.parse_args().model
    module, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    torch.set_grad_enabled(False)
    module(**tokenizer(PROMPTS[0].text, return_tensors="pt"))  # the weights are read from disk on first use

    load, trace = interp.load, interp.trace  # imported now, outside the timings
    loading, model = timed(load, module, tokenizer=tokenizer)
    setup = loading + timed(trace, model, PROMPTS[0])[0]
    print(f"{name}, {torch.get_num_threads()} threads")
    print(f"set-up (self-checks, SVDs) and the first trace: {setup:.2f} s")
    for prompt in PROMPTS:
        ids = tokenizer(prompt.text, return_tensors="pt").input_ids
        (circuit,) = trace(model, prompt, "acc")["circuits"]
        timing = compare(lambda prompt=prompt: trace(model, prompt, "acc"), lambda ids=ids: module(ids))
        print(f"{ids.shape[1]} tokens, {circuit['seeding']}, {len(circuit['edges'])} edges: {timing}")

    torch.backends.mkldnn.enabled = False
    ids = tokenizer(PROMPTS[0].text, return_tensors="pt").input_ids
    print(f"the first again, without oneDNN: {compare(lambda: trace(model, PROMPTS[0]), lambda: module(ids))}")
    torch.backends.mkldnn.enabled = True

    ids = tokenizer(FILLER * 6 + PROMPTS[0].text).input_ids[-200:]
    for contrast in (" John", None):
        took, result = timed(trace, model, interp.Prompt(ids, " Mary", contrast), "acc")
        (circuit,) = result["circuits"]
        print(
            f"200 tokens, {circuit['seeding']}, {len(circuit['edges'])} edges: {took:.1f} s, {peak_gigabytes():.2f} GB"
        )


if __name__ == "__main__":
    main()
