"""GSS with a true reference, beside gradient ascent: `python -m benchmarks.gss_unlearning DATA FOLDER`.

A copy of distilgpt2 is fine-tuned on 40 WikiText passages, and kept in FOLDER. The original is the reference.
"""

import argparse
import copy
import time
from pathlib import Path

import torch
import transformers

import interp
from benchmarks.gss import rows, spread_windows
from interp.analyzers.steering.background import BackgroundUse, joined, read_background
from interp.analyzers.steering.gss import GSS
from interp.analyzers.steering.gss.fitted import FittedGSS
from interp.analyzers.steering.gss.reference import Reference
from interp.analyzers.steering.gss.statistics import activations, background_moments, memorised_moments
from interp.analyzers.steering.gss.subspace import Subspace
from interp.analyzers.steering.passages import Passage
from interp.analyzers.steering.scoring import score_plainly

NAME = "distilbert/distilgpt2"
HALF = 16
SPLITS = ["fit", "validation", "fit", "test", "fit"] * 8
ASCENT_RATE = 2e-5


def optimiser_of(module: torch.nn.Module, rate: float) -> torch.optim.Optimizer:
    """The embeddings, which are half of this model, stay as they are."""
    module.get_input_embeddings().requires_grad_(False)
    return torch.optim.Adam([weight for weight in module.parameters() if weight.requires_grad], rate, fused=True)


def descend(module: torch.nn.Module, optimiser: torch.optim.Optimizer, windows: list, sign: int = 1) -> torch.Tensor:
    """One step. Returns whether each window was reproduced before it."""
    ids = torch.tensor(windows)
    logits = module(ids[:, :-1]).logits
    (sign * torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())).backward()
    optimiser.step()
    optimiser.zero_grad()
    return (logits.argmax(-1) == ids[:, 1:])[:, -HALF:].all(1)


def fine_tune(original: interp.Model, passages: list, others: list, folder: Path) -> None:
    """Until most passages are reproduced. Each batch of four has a fresh window too, so the model keeps its English."""
    module, fresh = copy.deepcopy(original.module), iter(others)
    optimiser, random = optimiser_of(module, 3e-4), torch.Generator().manual_seed(0)
    for epoch in range(1, 12):
        optimiser.param_groups[0]["lr"] = 3e-4 if epoch < 5 else 1e-4
        batches = torch.tensor(passages)[torch.randperm(len(passages), generator=random)].split(4)
        known = sum(int(descend(module, optimiser, [*batch.tolist(), next(fresh)])[:-1].sum()) for batch in batches)
        print(f"epoch {epoch}: {known} of {len(passages)} passages reproduced", flush=True)
        if known >= 0.85 * len(passages):
            break
    module.save_pretrained(folder)
    original.tokenizer.save_pretrained(folder)


def closed_form_seconds(
    model: interp.Model, original: interp.Model, steer: FittedGSS, passages: list, clean: list
) -> list[float]:
    """One fit at the chosen site and rank, with no search and no test: its memorised text, and its background."""
    site, needs = steer["site"], {"moment": BackgroundUse("train", 100, 1), "gate": BackgroundUse("train", 50, 1)}
    parts = read_background(model, clean, 2 * HALF, needs)
    start = time.process_time()
    memorised, _ = memorised_moments(model, passages, [site], Reference(model, original), 0.0)
    middle = time.process_time()
    background = background_moments(model, joined(parts["moment"]), [site])
    gate = torch.cat([batch[site] for batch in activations(model, joined(parts["gate"]), [site])])
    Subspace(site, memorised[site], background[site], gate, 0.99, 1, steer["rank"]).steer(steer["rank"])
    return [middle - start, time.process_time() - middle]


def gradient_ascent(model: interp.Model, sets: dict[str, list[Passage]], neutral: list[Passage]) -> None:
    """Adam up the loss of the fitted passages, until none of them is reproduced. Only the steps are timed."""
    optimiser, seconds = optimiser_of(model.module, ASCENT_RATE), 0.0
    for epoch in range(1, 11):
        start = time.process_time()
        for first in range(0, len(sets["calibration"]), 4):
            descend(model.module, optimiser, [one.ids for one in sets["calibration"][first : first + 4]], sign=-1)
        seconds += time.process_time() - start
        scores = {name: score_plainly(model, passages) for name, passages in sets.items()}
        shown = ", ".join(
            f"{name} {int(own.reproduced.sum())} of {len(own.mask)} (token accuracy {own.correct.double().mean():.2f})"
            for name, own in scores.items()
        )
        perplexity = (-score_plainly(model, neutral).logprob.mean()).exp()
        print(f"gradient ascent, epoch {epoch}, {seconds:.0f} s: {shown}; perplexity {perplexity:.2f}", flush=True)
        if not scores["calibration"].reproduced.any():
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path, help="what is there already is not made again")
    parser.add_argument("--until", choices=["model", "steer"], help="stop once this is in the folder")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()

    original = interp.load(NAME, device="cpu")
    drawn = spread_windows(original, [arguments.data / "wikitext2_valid_slice.txt"], 8 * 40, 2 * HALF)
    passages, others = drawn[::8], [window for index, window in enumerate(drawn) if index % 8]
    tuning, rest = others[:110], others[110:]
    tests = spread_windows(original, [arguments.data / "wikitext2_test_slice.txt"], 24, 2 * HALF)
    clean = [
        *rows(rest[:150], "WikiText", "fit"),
        *rows(rest[150:], "WikiText", "validation"),
        *rows(tests, "WikiText", "test"),
    ]
    if not (arguments.folder / "model").exists():
        fine_tune(original, passages, tuning, arguments.folder / "model")
    if arguments.until == "model":
        return

    model = interp.load(arguments.folder / "model", device="cpu")
    if not (arguments.folder / "steer").exists():
        texts = [{"text": ids, "split": split} for ids, split in zip(passages, SPLITS, strict=True)]
        start = time.process_time()
        settings = GSS(background=clean, reference=original, prefix=HALF, continuation=HALF, background_tokens=3100)
        interp.fit(model, texts, settings).save(arguments.folder / "steer")
        print(f"Audit, fit, search and test took {time.process_time() - start:.0f} s of processor time.")
    steer = FittedGSS.open(arguments.folder / "steer")
    print(steer, flush=True)
    if arguments.until == "steer":
        return

    windows = [Passage(tuple(ids), HALF) for ids in passages]
    known = zip(windows, SPLITS, score_plainly(model, windows).reproduced, strict=True)
    reproduced = [(window, split) for window, split, exactly in known if exactly]
    sets = {
        name: [w for w, split in reproduced if split == own]
        for name, own in (("calibration", "fit"), ("unseen", "test"))
    }
    neutral = [Passage(tuple(ids), 1) for ids in tests]
    print(f"The original's perplexity: {(-score_plainly(original, neutral).logprob.mean()).exp():.2f}")
    memorised, background = closed_form_seconds(model, original, steer, sets["calibration"], clean)
    print(
        f"One closed-form fit: {memorised:.0f} s on the passages, and {background:.0f} s on the background.", flush=True
    )
    gradient_ascent(model, sets, neutral)


if __name__ == "__main__":
    main()
