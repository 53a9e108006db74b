"""Capture and generation against hand-written hooks and plain `generate`: `python -m benchmarks.engine`."""

import contextlib

import torch

import interp
from benchmarks.timing import compare


class Stop(Exception):
    pass


def by_hand(module: torch.nn.Module, ids: torch.Tensor, layers: list[int]) -> dict[int, torch.Tensor]:
    """What people write: hooks that copy block outputs, and an exception to stop after the last."""
    kept = {}

    def keep(layer: int, output: torch.Tensor) -> None:
        kept[layer] = output.clone()
        if layer == max(layers):
            raise Stop

    with contextlib.ExitStack() as hooks, contextlib.suppress(Stop):
        for layer in layers:
            block = module.transformer.h[layer]
            hooks.enter_context(block.register_forward_hook(lambda _, args, out, layer=layer: keep(layer, out)))
        module(ids, use_cache=False)
    return kept


def main() -> None:
    model = interp.load("openai-community/gpt2", device="cpu")
    torch.set_grad_enabled(False)
    random = torch.Generator().manual_seed(0)
    print(f"{model.name}, {torch.get_num_threads()} threads")
    for shape, layers, pairs in (((8, 128), [5], 21), ((8, 128), list(range(12)), 15), ((1, 14), [5], 101)):
        ids, sites = torch.randint(50000, shape, generator=random), [f"resid_post.{layer}" for layer in layers]
        timing = compare(
            lambda ids=ids, sites=sites: model.capture(ids, sites),
            lambda ids=ids, layers=layers: by_hand(model.module, ids, layers),
            pairs,
        )
        print(f"capture {len(layers)} layer(s) up to {layers[-1]}, {shape[0]} x {shape[1]} tokens: {timing}")
    for batch in (1, 4):
        ids = torch.randint(50000, (batch, 14), generator=random)
        plain = {"attention_mask": torch.ones_like(ids), "eos_token_id": None, "pad_token_id": 0}
        timing = compare(
            lambda ids=ids: model.generate(ids, max_new_tokens=32, capture="resid_post.*", stop_ids=[]),
            lambda ids=ids, plain=plain: model.module.generate(ids, max_new_tokens=32, **plain),
            15,
        )
        print(f"generate 32 tokens for {batch} prompt(s), capturing 12 layers: {timing}")


if __name__ == "__main__":
    main()
