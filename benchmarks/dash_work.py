"""How much the Triton prefill computes on a real model's queries, beside what they select. It needs no GPU.

    python -m benchmarks.dash_work DATA [--save recorded.safetensors]

DATA is a folder with wikitext2_test_slice.txt. `--save` keeps three layers' queries and keys for `make gpu`.
"""

import argparse
import math
from pathlib import Path

import torch
from interp_kernels import dash_routing
from interp_kernels._dash_attention.triton_tiles import HOPPER, OTHER, Tiles
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad

import interp
from benchmarks.dash_attention import windows
from benchmarks.kernel_inputs import SPARSITIES, gamma_for

_SAVED = (4, 14, 24)


def rows_computed(selected: Tensor, group: int, chunk_size: int, tiles: Tiles) -> tuple[int, int]:
    """The rows that meet a chunk in shared tiles, and in gathered ones, with each tile counted whole.

    `selected` is `[kv_head, token, chunk]`, of a prefill that is one slab.
    """
    tokens, size = selected.shape[1], max(tiles.shared.rows // group, 1)
    first, chunk = torch.arange(0, tokens, size)[:, None], torch.arange(selected.shape[2])
    earlier = chunk < first // chunk_size
    inside = ~earlier & (chunk <= (first + size - 1).clamp_max(tokens - 1) // chunk_size)
    popular = _in_runs(selected, size) >= math.ceil(tiles.popular * size)
    gathered = selected & (earlier & ~popular).repeat_interleave(size, 1)[:, :tokens]
    lists = _in_runs(gathered, math.ceil(tokens / math.ceil(tokens * group / tiles.segment))) * group
    height = tiles.gathered.rows
    return int((inside | (earlier & popular)).sum()) * tiles.shared.rows, int(-(-lists // height).sum()) * height


def _in_runs(chosen: Tensor, length: int) -> Tensor:
    """How many tokens of each run chose each chunk."""
    return pad(chosen, (0, 0, 0, -chosen.shape[1] % length)).unflatten(1, (-1, length)).sum(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--save", type=Path)
    options = parser.parse_args()

    model = interp.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    captured = model.capture(windows(model, options.data / "wikitext2_test_slice.txt", 8000, 1), ["rot_q.*", "rot_k.*"])
    layers = [[captured[f"rot_{kind}.{layer}"].transpose(1, 2) for kind in "qk"] for layer in range(model.n_layers)]
    if options.save:
        kept = {
            f"{kind}.{n}": one.bfloat16().contiguous()
            for n in _SAVED
            for kind, one in zip("qk", layers[n], strict=True)
        }
        save_file(kept, options.save)
    u, group = torch.zeros(model.n_kv_heads, model.d_head), model.n_heads // model.n_kv_heads
    for target in SPARSITIES:
        chosen = [dash_routing(q, k, u, gamma=gamma_for(q, k, u, target)[0]).selected[0] for q, k in layers]
        wanted = torch.stack([selected.sum() * group for selected in chosen])
        for name, tiles in (
            ("Hopper", HOPPER),
            ("other cards", OTHER),
            ("the union of 64 rows", OTHER._replace(popular=1e-9)),
        ):
            computed = torch.tensor([sum(rows_computed(selected, group, 64, tiles)) for selected in chosen])
            ratio, worst = computed.sum() / wanted.sum(), (computed / wanted).max()
            print(f"{target:.2%} sparse, {name}: {ratio:.2f} times the selected, and {worst:.2f} in the worst layer")


if __name__ == "__main__":
    main()
