"""What calibration and fitting cost: `python -m benchmarks.alignment_costs [permutations | scaling]`.

The features are random, with a shared part, since neither cost depends on their values.
"""

import argparse
import subprocess
import sys

import torch

import interp
from benchmarks.timing import peak_gigabytes, timed
from interp.analyzers.alignment.similarity import calibrated, prepared

LAYERS, ITEMS, WIDTH, PERMUTATIONS, K = 12, 1024, 768, 200, 10
SIZES = (12_500, 25_000, 50_000, 100_000)


def features(count: int, width: int, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    shared = torch.randn(count, 32, generator=torch.Generator().manual_seed(0))
    noise = torch.randn(count, width, generator=generator).mul_(4)
    return noise.addmm_(shared, torch.randn(32, width, generator=generator))


def layer(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Its neighbours, and its centred and U-centred Gram matrices at unit norm."""
    gram, count = x @ x.T, len(x)
    centred = gram - gram.mean(0) - gram.mean(1, keepdim=True) + gram.mean()
    sums = gram.fill_diagonal_(0).sum(0)
    unbiased = (gram - (sums + sums[:, None]) / (count - 2) + sums.sum() / (count - 1) / (count - 2)).fill_diagonal_(0)
    near = gram.fill_diagonal_(-torch.inf).topk(K).indices
    return near, centred.flatten() / centred.norm(), unbiased.flatten() / unbiased.norm()


def cell(ours: tuple[torch.Tensor, ...], theirs: tuple[torch.Tensor, ...]) -> list[float]:
    shared = (ours[0][:, :, None] == theirs[0][:, None]).any(2).double().mean()
    return [float(shared), float(ours[1] @ theirs[1]), float(ours[2] @ theirs[2])]


def permutations() -> None:
    """The peers are timed on a few permutations and scaled to 200, as each costs the same."""
    ours, theirs = ([features(ITEMS, WIDTH, 1 + side + 2 * i) for i in range(LAYERS)] for side in (0, 1))
    xs, ys = ([prepared(x) for x in side] for side in (ours, theirs))

    def by_pair(order: torch.Tensor) -> list:
        return [[cell(layer(x), layer(y[order])) for y in ys] for x in xs]

    def by_layer(order: torch.Tensor) -> list:
        own, other = [layer(x) for x in xs], [layer(y[order]) for y in ys]
        return [[cell(x, y) for y in other] for x in own]

    seconds, found = timed(calibrated, ours, theirs, (0, 0), PERMUTATIONS, 0)
    expected = torch.tensor(by_layer(torch.arange(ITEMS)), dtype=torch.float64)
    grids = torch.stack([torch.as_tensor(one.grid) for one in (found.mutual_knn, found.cka, found.unbiased_cka)], -1)
    print(f"interp, with its set-up: {seconds:.1f} s; the grids agree to {(grids - expected).abs().max():.0e}")
    for name, peer, count in (("each layer once a permutation", by_layer, 5), ("each pair afresh", by_pair, 1)):
        each = sum(timed(peer, torch.randperm(ITEMS))[0] for _ in range(count)) / count
        print(f"recomputing {name}: {each:.2f} s a permutation, so {each * PERMUTATIONS / seconds:.0f}x")


def one_size(count: int) -> None:
    x, y = features(count, 384, 1), features(count, 768, 2)
    interp.fit(None, x[:500], "alignment", target=y[:500], permutations=19)  # the imports
    before = peak_gigabytes()
    seconds, fitted = timed(interp.fit, None, x, "alignment", target=y, rank=128, held_out=2500)
    print(
        f"{count:>7,} items: {seconds:.1f} s, peak {peak_gigabytes():.2f} GB ({before:.2f} GB with the features and "
        f"libraries alone; n x n would be {8 * count**2 / 1e9:.1f} GB); displacement {fitted['displacement']:.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("permutations", "scaling"))
    parser.add_argument("--items", type=int, help="fit this many, in this process")
    given = parser.parse_args()
    if given.items:
        one_size(given.items)
        return
    if given.part != "scaling":
        permutations()
    for count in SIZES if given.part != "permutations" else ():
        subprocess.run([sys.executable, "-m", "benchmarks.alignment_costs", "--items", str(count)], check=True)


if __name__ == "__main__":
    main()
