"""Causal tracing and the ranking of neurons beside the hook loops that people write, and the fitted lenses.

python -m benchmarks.everyday tracing neurons
python -m benchmarks.everyday lenses --text FILE
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import interp
from benchmarks.timing import compare, timed
from interp.engine import OneDNNMatmul

FACT = interp.Prompt("Steve Jobs was the founder of", " Apple", spans={"subject": "Steve Jobs"})
DRAWS = 10


@torch.no_grad()
def hook_loop(module: nn.Module, ids: list[int], subject: int, answer: int, noise: Tensor) -> Tensor:
    """As in ROME's code: for each position and layer, one batch of the clean run and the noisy ones."""
    batch, blocks = torch.tensor([ids] * (len(noise) + 1)), module.transformer.h

    def corrupt(_: nn.Module, args: object, output: Tensor) -> None:
        output[1:, :subject] += noise

    def restore(at: int, _: nn.Module, args: object, output: Tensor) -> None:
        output[1:, at] = output[0, at]

    found = torch.zeros(len(blocks), len(ids))
    with module.transformer.wte.register_forward_hook(corrupt):
        for layer, at in np.ndindex(found.shape):
            with blocks[layer].register_forward_hook(partial(restore, at)):
                found[layer, at] = module(batch, logits_to_keep=1).logits[1:, -1].softmax(-1)[:, answer].mean()
    return found


def tracing(model: interp.Model) -> None:
    ours = partial(interp.trace, model, FACT, "activation-patching", replacement="noise", draws=DRAWS)
    result, (tokens,) = ours(), model.tokenize(FACT)
    shape = len(tokens.spans["subject"]), model.d_model
    noise = np.array([np.random.default_rng([0, 0, i]).normal(0, result["noise_std"], shape) for i in range(DRAWS)])
    answer = model.answers(tokens).answer[0][0]
    peer = partial(hook_loop, model.module, list(tokens.ids), shape[0], answer, torch.tensor(noise).float())
    print(f"Causal tracing differs from the hook loop by {np.abs(peer().numpy() - result['values']).max():.1e}.")
    print(f"The whole map: {compare(ours, peer, 3)}")


def neurons(model: interp.Model) -> None:
    pairs = interp.task(model, "ioi", n=16, templates=1)
    batch = torch.tensor([prompt.ids for prompt in model.tokenize(pairs)])
    ours = partial(interp.trace, model, pairs, "attribution-patching", site="mlp_post", verify=0)
    with torch.no_grad():
        print(f"Every neuron, against one pass: {compare(ours, lambda: model.module(batch), 9)}")

    def lean() -> None:
        with torch.no_grad(), OneDNNMatmul(model.device):
            model.module(batch, logits_to_keep=1)

    print(f"Against a pass with our products and one position's logits: {compare(ours, lean, 9)}")


def lenses(model: interp.Model, text: Path) -> None:
    rows = [line for line in text.read_text(encoding="utf-8").splitlines() if len(line) > 300]
    for name, settings in (("tuned-lens", {}), ("jacobian-lens", {"layers": [8, 10], "texts": 2, "length": 48})):
        took, lens = timed(interp.fit, model, rows, name, **settings)
        print(f"{name}: {took:.0f} s\n{lens}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["tracing", "neurons", "lenses"])
    parser.add_argument("--text", type=Path, help="plain text, a paragraph to a line")
    given, gpt2 = parser.parse_args(), interp.load("openai-community/gpt2", device="cpu")
    for part in given.parts:
        {"tracing": tracing, "neurons": neurons, "lenses": partial(lenses, text=given.text)}[part](gpt2)
