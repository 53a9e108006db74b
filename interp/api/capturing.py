"""`interp.capture`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from interp.engine import At, load
from interp.interop.ray_pool import check_workers, spreading
from interp.store import Store
from interp.store.config import StoreConfig, TooLong, storable_sites
from interp.store.writer import check_store_folder, write_store


def capture(
    model: Any,
    data: Any,
    sites: str | Sequence[str],
    *,
    out: str | os.PathLike[str],
    columns: Mapping[str, str] | None = None,
    at: At | None = None,
    pool: str | None = None,
    store_dtype: str | torch.dtype | None = None,
    max_tokens: int | None = None,
    too_long: TooLong = "refuse",
    batch_size: int | None = None,
    shard_tokens: int = 32768,
    workers: int | None = None,
    ray: str | None = None,
    announce: Callable[[str], Any] = lambda _: None,
) -> Store:
    """`interp.capture(model, "corpus.jsonl", "resid_post.6", out="acts/")` keeps a corpus's activations on disk.

    `data` is a file, a folder of images or audio, or a table; `columns={"text": "sentence"}` says which column is
    which. `at` and `pool` are those of `Model.capture`, and `store_dtype` is the one to keep. A row past `max_tokens`
    (by default the context) is refused, unless `too_long` is `"truncate"` or `"windows"`. `workers` spreads the
    work over a local Ray, or over the cluster at the address `ray`. `announce=print` tells the size beforehand.

    The same call finishes a store that was interrupted, and repairs one that is damaged.
    """
    check_workers(workers, ray)
    folder = check_store_folder(out)
    handle = load(model)
    names = storable_sites(handle, sites)
    kept_as = None if store_dtype is None else str(store_dtype).removeprefix("torch.")
    pool = handle.pooling if pool == "model" and at is None else pool  # whoever reads the store may have no model
    store_config = StoreConfig(names, at, pool, kept_as, max_tokens, too_long, batch_size, shard_tokens)
    with spreading(handle, workers, ray) as spread:
        write_store(folder, handle, data, columns, store_config, spread, announce)
    return Store(folder)
