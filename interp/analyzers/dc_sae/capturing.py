"""From a file of texts or sounds to a store of their windows."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from interp.analyzers.base.data import Data
from interp.analyzers.base.resuming import resumable
from interp.analyzers.dc_sae import clips
from interp.analyzers.dc_sae.catalogue import LABELS, is_perturbed
from interp.engine import Audio, Model, audio_limits
from interp.errors import InterpError, located
from interp.inputs import USUAL_NAMES, Row, read_name
from interp.store import Store
from interp.store.config import StoreConfig, storable_sites
from interp.store.writer import check_store_folder, write_store

_SHARD_TOKENS = 32768


@dataclass(frozen=True)
class Source:
    """The rows that go into the store. It can be read again and again, and holds one sound at a time."""

    model: Model
    data: Data
    seconds: float
    perturbs: bool = False
    """Whether each window of a sound is followed by a perturbed copy."""

    def __post_init__(self) -> None:
        if self.model.modality not in ("text", "audio"):
            raise InterpError(
                f"A DC-SAE is fitted on a model that reads text or audio, not {self.model.name}. If that is the "
                "decoder of a music model, load the whole, whose codec turns sound into codes."
            )

    def rows(self) -> Iterator[Row]:
        return self.data.rows({self.model.modality: USUAL_NAMES[self.model.modality], **LABELS})

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for number, row in enumerate(self.rows()):
            labels = {name: read_name(row.values.get(name)) for name in LABELS} | {"perturbed": is_perturbed(row)}
            if self.model.modality == "text":
                yield {"text": row.values["text"], **labels}
                continue
            rate, most = audio_limits(self.model)
            most = max(min(round(self.seconds * rate), most or round(self.seconds * rate)), 1)
            with located(row.where):
                for samples, place in clips.windows(row.values["audio"], rate, most):
                    yield {"audio": Audio(samples, rate), **labels, **place}
                    if self.perturbs:
                        yield {"audio": Audio(clips.perturb(samples, number), rate), **labels, "perturbed": True}

    def width(self, site: str) -> int:
        short = [0] if self.model.modality == "text" else next(iter(self))["audio"]
        return self.model.capture([short], site)[site][0, 0].numel()

    def sounds(self, rows: set[int]) -> dict[int, Audio]:
        """These rows of the store, made again."""
        return {row: one["audio"] for row, one in enumerate(islice(self, max(rows, default=-1) + 1)) if row in rows}

    def capture(self, site: str, max_tokens: int, folder: Path, lasting: bool) -> Store:
        """A store that is there already is checked, finished and used. The shards of one that is not `lasting` are
        saved as steps."""
        model = self.model
        text = model.modality == "text"
        limit = min(max_tokens, model.vocabulary.context or max_tokens) if text else None
        store_config = StoreConfig(
            [site], None, None, None, limit, "windows" if text else "refuse", None, _SHARD_TOKENS
        )
        write_store(
            check_store_folder(folder), model, self, None, store_config, map if lasting else resumable, lambda _: None
        )
        return Store(folder)


def choose_site(model: Model, site: str | None) -> str:
    """By default the residual halfway up."""
    if site is None and not model.n_layers:
        raise InterpError(f"{model.name} has no blocks that interp knows, so name a module with `site`.")
    first, *others = storable_sites(model, site or f"resid_post.{(model.n_layers - 1) // 2}")
    if others:
        raise InterpError(f"A DC-SAE is fitted on one site, but {site!r} names {1 + len(others)}.")
    return first
