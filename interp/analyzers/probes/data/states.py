"""The activations of examples, from a model or a store, of which only a few are in memory at once."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.base.resuming import resumable
from interp.analyzers.probes.data.examples import Example
from interp.engine import Model, OneDNNMatmul, upcast
from interp.errors import InterpError
from interp.progress import progress_bar
from interp.store import Store

_VALUES_AT_ONCE = 2**25
_TOKENS_AT_ONCE = 8192
_KEPT_BYTES = 2**28
"""Up to this, a store's states are read once and kept: reading rows at random costs more than training on them."""
Block = Float[Tensor, "token site d"]


@dataclass(frozen=True)
class States:
    """`States(source, sites, examples, spans)` reads these positions of each example, in float32 or wider."""

    source: Model | Store
    sites: Sequence[str]
    examples: Sequence[Example]
    spans: Sequence[range]

    def __post_init__(self) -> None:
        if isinstance(self.source, Store) and self.source.at is not None and not self.source.pooled:
            raise InterpError("This store holds only some positions of each text. Capture it again without `at`.")

    def __iter__(self) -> Iterator[tuple[int, Block]]:
        """Each example's index and states, in no particular order."""
        return self._read(lambda block: block)

    def reduced(self, reduce: Callable[[Block], Tensor]) -> Tensor:
        """`[example, ...]`: one function of each example's states."""
        found = None
        for index, value in self._read(reduce):
            found = value.new_empty(len(self.examples), *value.shape) if found is None else found
            found[index] = value
        assert found is not None
        return found

    @contextmanager
    def by_index(self) -> Iterator[Callable[[int], Block]]:
        """For many passes. A model's activations are kept in a temporary file meanwhile."""
        if isinstance(self.source, Store):
            size = self._stored(0)[0].nbytes * sum(map(len, self.spans))
            yield cache(self._stored) if size <= _KEPT_BYTES else self._stored
            return
        places: dict[int, tuple[int, torch.Size]] = {}
        with tempfile.TemporaryFile() as file:
            for index, block in self:
                places[index] = file.tell(), block.shape
                try:
                    file.write(block.float().contiguous().numpy().data)
                except OSError as error:
                    raise InterpError(
                        f"Cannot keep the activations in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a "
                        "larger disk, or fit from a store made by `interp capture`."
                    ) from None

            def read(index: int) -> Block:
                block = torch.empty(places[index][1], dtype=torch.float32)
                file.seek(places[index][0])
                file.readinto(block.numpy().data)
                return block

            yield read

    def _read(self, reduce: Callable[[Block], Tensor]) -> Iterator[tuple[int, Tensor]]:
        def checked(index: int, block: Block) -> tuple[int, Tensor]:
            if not block.isfinite().all():
                raise InterpError(
                    f"{self.examples[index].where}: the activations are not finite. Did half precision overflow?"
                )
            return index, reduce(block)

        if isinstance(model := self.source, Store):
            found: Iterable[tuple[int, Tensor]] = (checked(i, self._stored(i)) for i in range(len(self.examples)))
        else:
            batches = resumable(
                lambda rows: list(map(checked, rows, self._captured(model, rows))), self._batches(model)
            )
            found = chain.from_iterable(batches)
        with progress_bar(sum(span.stop for span in self.spans), "read", "token") as bar:
            for index, value in found:
                yield index, value
                bar.update(self.spans[index].stop)

    def _stored(self, index: int) -> Block:
        assert isinstance(self.source, Store)
        row, span = self.source[self.examples[index].index], self.spans[index]
        tokens = [row[site][None] if self.source.pooled else row[site][span.start : span.stop] for site in self.sites]
        return stacked(tokens, self.sites, lead=1)

    def _batches(self, model: Model) -> Iterator[list[int]]:
        budget = min(_TOKENS_AT_ONCE, _VALUES_AT_ONCE // (len(self.sites) * model.d_model))
        waiting = sorted(range(len(self.examples)), key=lambda index: -self.spans[index].stop)
        while waiting:
            count = max(budget // self.spans[waiting[0]].stop, 1)
            rows, waiting = waiting[:count], waiting[count:]
            yield rows

    def _captured(self, model: Model, rows: list[int]) -> list[Block]:
        with OneDNNMatmul():
            acts = model.capture([self.examples[i].tokenized(self.spans[i].stop) for i in rows], list(self.sites))
        blocks = stacked([acts[site].cpu() for site in self.sites], self.sites, lead=2)
        return [block[self.spans[i].start : self.spans[i].stop] for block, i in zip(blocks, rows, strict=True)]


def stacked(tensors: Sequence[Tensor], sites: Sequence[str], lead: int) -> Tensor:
    """The sites along a new axis, after the `lead` axes of rows and tokens. Heads are joined."""
    flat = [tensor.flatten(lead).to(tensors[0].device) for tensor in tensors]
    if len(widths := {tensor.shape[-1] for tensor in flat}) > 1:
        raise InterpError(f"One probe's sites must have one width, and {', '.join(sites)} have {sorted(widths)}.")
    return upcast(torch.stack(flat, lead))


def choose_sites(
    source: Model | Store, given: Sequence[str] | None, default: Callable[[int], Sequence[int]]
) -> list[str]:
    """By default all that a store holds, or the residual after the `default` blocks of a model of that depth."""
    if isinstance(source, Store):
        found = [source.site_name(name) for name in given or source.sites]
    else:
        if source.modality != "text" or (given is None and not source.n_layers):
            raise InterpError(f"Probes read the blocks of a Hugging Face text model, and {source.name} is not one.")
        names = [f"resid_post.{layer}" for layer in default(source.n_layers)] if given is None else list(given)
        found = [site.name for site in source.resolve(names)]
    for name in found:
        if name.partition(".")[0] in ("pattern", "scores", "logits"):
            raise InterpError(f"A probe reads a vector of the model's own at each token, which {name!r} is not.")
    return list(dict.fromkeys(found))
