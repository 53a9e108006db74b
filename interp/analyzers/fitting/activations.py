"""Reads activations from a model or from a store alike, with only a few inputs in memory at once."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.base.resuming import resumable
from interp.engine import Model, OneDNNMatmul, Tokenized, at_once, longest_first, slices, token_budget, upcast
from interp.errors import InterpError
from interp.progress import progress_bar
from interp.store import Store

Source = Model | Store
TokenVectors = Float[Tensor, "token site d"]

_STEP_PASSES, _STEP_INPUTS = 4, 512
"""How much is one resumable step: of tokens, in forward passes, and of pooled inputs."""


def vector_sites(source: Source, names: Sequence[str] | str) -> list[str]:
    """The sites that these names or wildcards mean, each of which must give one vector for each token."""
    found = []
    for name in [names] if isinstance(names, str) else names:
        if isinstance(source, Store):
            matching = [site for site in source.sites if name.endswith("*") and site.startswith(name[:-1])]
            found += matching or [source.site_name(name)]
        else:
            found += [site.name for site in source.resolve(name)]
    if keyed := [name for name in found if name.partition(".")[0] in ("pattern", "scores")]:
        raise InterpError(f"{keyed[0]!r} has a key axis, so it gives no one vector for each token.")
    return list(dict.fromkeys(found))


@dataclass(frozen=True)
class Stretch:
    """The positions of one text that are read."""

    prompt: Tokenized
    """What a model is fed, up to the last of them."""
    row: int
    """The text's row in a store."""
    positions: range
    where: str
    """For messages."""


@dataclass(frozen=True)
class TokenActivations:
    """`for index, vectors in TokenActivations(source, sites, stretches):` reads in float32 or wider."""

    source: Source
    sites: Sequence[str]
    stretches: Sequence[Stretch]

    def __post_init__(self) -> None:
        if isinstance(self.source, Store) and self.source.at is not None and not self.source.pooled:
            raise InterpError("This store holds only some positions of each text. Capture it again without `at`.")

    def __iter__(self) -> Iterator[tuple[int, TokenVectors]]:
        """Each stretch's index and activations, in no particular order."""
        return self._read(lambda vectors: vectors)

    def reduced(self, reduce: Callable[[TokenVectors], Tensor]) -> Tensor:
        """`[stretch, ...]`: one function of each stretch's activations."""
        return _gathered(len(self.stretches), self._read(reduce))

    @contextmanager
    def by_index(self) -> Iterator[Callable[[int], TokenVectors]]:
        """For many passes. A model's activations are kept in a temporary file meanwhile."""
        if isinstance(self.source, Store):
            # Reading rows at random costs more than training on them, so they are kept if they fit.
            tokens = sum(len(stretch.positions) for stretch in self.stretches)
            yield cache(self._stored) if tokens <= at_once(2 * self._stored(0)[0].nbytes) else self._stored
            return
        places: dict[int, tuple[int, torch.Size]] = {}
        with tempfile.TemporaryFile() as file:
            for index, vectors in self:
                places[index] = file.tell(), vectors.shape
                try:
                    file.write(vectors.float().contiguous().numpy().data)
                except OSError as error:
                    raise InterpError(
                        f"Cannot keep the activations in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a "
                        "larger disk, or fit from a store made by `interp capture`."
                    ) from None

            def read(index: int) -> TokenVectors:
                vectors = torch.empty(places[index][1], dtype=torch.float32)
                file.seek(places[index][0])
                file.readinto(vectors.numpy().data)
                return vectors

            yield read

    def _read(self, reduce: Callable[[TokenVectors], Tensor]) -> Iterator[tuple[int, Tensor]]:
        def checked(index: int, vectors: TokenVectors) -> tuple[int, Tensor]:
            if not vectors.isfinite().all():
                raise InterpError(
                    f"{self.stretches[index].where}: the activations are not finite. Did half precision overflow?"
                )
            return index, reduce(vectors)

        lengths = [stretch.positions.stop for stretch in self.stretches]
        if isinstance(model := self.source, Store):
            found: Iterable[tuple[int, Tensor]] = (checked(i, self._stored(i)) for i in range(len(lengths)))
        else:
            tokens = at_once(16 * len(self.sites) * model.d_model, _STEP_PASSES * token_budget(model.device))
            batches = longest_first(lengths, lambda length: max(tokens // length, 1))
            steps = resumable(lambda rows: list(map(checked, rows, self._captured(model, rows))), batches)
            found = chain.from_iterable(steps)
        with progress_bar(sum(lengths), "read", "token") as bar:
            for index, value in found:
                yield index, value
                bar.update(lengths[index])

    def _stored(self, index: int) -> TokenVectors:
        assert isinstance(self.source, Store)
        row, span = self.source[self.stretches[index].row], self.stretches[index].positions
        tokens = [row[site][None] if self.source.pooled else row[site][span.start : span.stop] for site in self.sites]
        return stacked(tokens, self.sites, lead=1)

    def _captured(self, model: Model, rows: list[int]) -> list[TokenVectors]:
        stretches = [self.stretches[row] for row in rows]
        with OneDNNMatmul(model.device):
            acts = model.capture([stretch.prompt for stretch in stretches], list(self.sites))
        batch = stacked([acts[site].cpu() for site in self.sites], self.sites, lead=2)
        return [own[one.positions.start : one.positions.stop] for own, one in zip(batch, stretches, strict=True)]


def stacked(tensors: Sequence[Tensor], sites: Sequence[str], lead: int) -> Tensor:
    """The sites along a new axis, after the `lead` axes of rows and tokens. Heads are joined."""
    flat = [tensor.flatten(lead).to(tensors[0].device) for tensor in tensors]
    if len(widths := {tensor.shape[-1] for tensor in flat}) > 1:
        raise InterpError(
            f"Sites that are read together must have one width; {', '.join(sites)} have {sorted(widths)}."
        )
    return upcast(torch.stack(flat, lead))


def pooled_activations(
    source: Source, sites: Sequence[str], pool: Any, inputs: Sequence[Any] = ()
) -> dict[str, Float[Tensor, "input d"]]:
    """One vector for each of a model's `inputs`, of any modality, or for each row of a store."""
    if isinstance(source, Store):
        return {site: _pooled_store(source, site, pool) for site in sites}
    model, found = source, dict[str, Tensor]()
    given = model.tokenize(inputs) if model.modality == "text" else inputs

    def pooled(rows: slice) -> dict[str, Tensor]:
        with OneDNNMatmul(model.device):
            acts = model.capture(given[rows], list(sites), pool=pool, to="cpu")
        return {site: acts[site].flatten(1) for site in sites}

    steps = slices(len(given), _STEP_INPUTS)
    with progress_bar(len(given) if steps[1:] else 1, "features", " items") as bar:
        for rows, step in zip(steps, resumable(pooled, steps), strict=True):
            for site, part in step.items():
                found[site] = found[site] if rows.start else part.new_empty(len(given), part.shape[1])
                found[site][rows] = part
            bar.update(rows.stop - rows.start)
    return found


def _pooled_store(store: Store, site: str, pool: str | None) -> Float[Tensor, "row d"]:
    if not store.manifest.sites[site].positions:
        values = store.read(site)
        return values.float().mean((2, 3)) if values.ndim == 4 else values.flatten(1)  # a convolutional map
    rows = (upcast(row[site]) for row in store)
    pooled = (one[0] if pool == "first" else one[-1] if pool == "last" else one.mean(0) for one in rows)
    return _gathered(len(store), enumerate(pooled)).flatten(1)


def _gathered(count: int, values: Iterable[tuple[int, Tensor]]) -> Tensor:
    found = None
    for index, value in values:
        found = value.new_empty(count, *value.shape) if found is None else found
        found[index] = value
    assert found is not None
    return found
