"""Opens a source of features: a model, its name, a store, a shadow or matrices."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import StrictBool, StrictInt
from torch import Tensor

from interp.analyzers.alignment.reading.features import ItemFeatures, ShadowFindings
from interp.analyzers.alignment.reading.items import Items, read_rows
from interp.analyzers.alignment.reading.matrices import is_matrices, items_of, read_matrices
from interp.analyzers.base.artifact import Artifact
from interp.analyzers.base.data import Data, require_model
from interp.analyzers.base.resuming import depends_on
from interp.analyzers.base.settings import Names, listed
from interp.analyzers.fitting.activations import pooled_activations, vector_sites
from interp.engine import Model, Pool, load
from interp.errors import InterpError, suggest
from interp.inputs import USUAL_NAMES, Row
from interp.store import Store, is_store
from interp.store.artifacts import is_artifact

Layers = StrictBool | StrictInt | tuple[StrictInt, ...] | Names
"""All or none, or some: numbers mean `resid_post`, and names are sites."""
_BY_POSITION: dict[Any, str] = {0: "first", -1: "last"}


@dataclass(frozen=True)
class Request:
    """One model's part in a comparison, as the user gave it."""

    source: Any
    role: str
    site: str | None = None
    pool: Pool | None = None
    layers: Layers = False

    def layer_sites(self, every: Sequence[str]) -> list[str]:
        if isinstance(self.layers, bool):
            return list(every) if self.layers else []
        return [f"resid_post.{layer}" if isinstance(layer, int) else layer for layer in listed(self.layers)]


def requests_for(sources: Sequence[Any], sites: Names | None, pools: Sequence[Pool] | Pool | None) -> list[Request]:
    """For several models, with one site and one pooling for all or for each."""
    spread: list[Sequence[Any]] = []
    for name, setting in (("sites", sites), ("pools", pools)):
        given = [setting] if isinstance(setting, str) else setting
        if given is not None and len(given) not in (1, len(sources)):
            raise InterpError(
                f"`{name}` has {len(given)} entries for {len(sources)} models. Give one, or one for each."
            )
        spread.append([None] * len(sources) if given is None else list(given) * (len(sources) // len(given)))
    roles = ["source", *(f"target {number}" for number in range(1, len(sources)))]
    return [Request(*parts) for parts in zip(sources, roles, *spread, strict=True)]


def open_features(model: Model | None, data: Any, own: Request, *others: Request) -> list[ItemFeatures]:
    """The features of `data` (or of `model` on it), then those of each other source. Models read the rows of `data`."""
    data = Data.of(data)
    sources = [_own_source(model, data), *(_opened(other, model) for other in others)]
    models = [source for source in sources if isinstance(source, Model)]
    if one := next((one for one in models if one.modality not in USUAL_NAMES), None):
        raise InterpError(
            f"{one.name} takes tensors, not text, images or audio. Capture its features with `model.capture`, and "
            "give them as a matrix."
        )
    if models and not isinstance(sources[0], Model | Store):
        raise InterpError(
            f"{models[0].name} needs inputs to run on, and the data hold only features. Give it as a store or a matrix."
        )
    reading = [source.modality for source in (sources[0], *models) if isinstance(source, Model | Store)]
    rows = read_rows(data, reading) if reading else []
    found = []
    for source, request in zip(sources, (own, *others), strict=True):
        if isinstance(source, Model):
            found.append(_from_model(source, rows, request))
        elif isinstance(source, Store):
            own_rows = rows if source is data.store else read_rows(Data(source), [source.modality])
            found.append(_from_store(source, own_rows, request))
        else:
            found.append((_from_shadow if isinstance(source, Artifact) else _from_matrices)(source, request))
    return found


def _own_source(model: Model | None, data: Data) -> Any:
    if data.store is not None:
        return data.origin(model)
    saved = isinstance(data.source, str | os.PathLike) and is_artifact(data.source)
    if not (saved or isinstance(data.source, Artifact) or is_matrices(data.source)):
        return require_model(model, "to read inputs that are not in a store")
    if model is not None:
        raise InterpError(f"The data are features already, so {model.name} has nothing to read. Give no model.")
    return Artifact.open(data.source) if saved else data.source


def _opened(request: Request, beside: Model | None) -> Any:
    source = request.source
    if isinstance(source, Store | Artifact) or is_matrices(source):
        return source
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, Sequence | Mapping | int | float | None):
            raise InterpError(f"`{request.role}` is a model, a store, a shadow or a matrix, not {source!r:.60}.")
        return load(source)
    if is_store(source):
        return Store(source)
    if is_artifact(source):
        return Artifact.open(source)
    if Path(source).expanduser().is_file():
        raise InterpError(
            f"`{request.role}` is the file {source}, and features are read from .npy, .npz or .safetensors."
        )
    return load(source, device=None if beside is None else beside.device)


def _from_model(model: Model, rows: Sequence[Row], request: Request) -> ItemFeatures:
    inputs = [row.values[model.modality] for row in rows]
    if model.modality != "text" and any(isinstance(one, str) and one.startswith("sha256:") for one in inputs):
        raise InterpError(f"This store kept no {model.modality} files for {model.name} to read. Give a store of it.")
    site = _one(vector_sites(model, request.site or _usual_site(model, request.role)), request)
    named = request.layer_sites(["resid_post.*"] if model.n_layers else [])
    layers = list(dict.fromkeys([*vector_sites(model, named), site]))
    asked = request.pool or ("mean" if model.modality == "text" else "model")
    pool: Any = model.pooling if asked == "model" else asked

    def run(reader: Model, sites: list[str]) -> dict[str, Tensor]:
        return pooled_activations(reader, sites, pool, inputs)

    captured = cache(lambda: run(model, layers))
    items = Items.of(rows, model.modality)
    depends_on(model)
    depends_on(items.hashes)
    return ItemFeatures(
        model.name, items, site, layers, pool, lambda s: captured()[s], model, lambda other: run(other, [site])[site]
    )


def _usual_site(model: Model, role: str) -> str:
    """The last block's output for text and sound, and for an image what the model itself would pool."""
    if model.n_layers:
        return "final_norm" if model.modality == "image" and "final_norm" in model.sites else "resid_post.-1"
    for path in ("module:pooler", "module:*.pooler"):
        with suppress(InterpError):
            return vector_sites(model, path)[0]
    raise InterpError(f"{model.name} has no blocks and no pooler, so name the {role}'s site: a module's path.")


def _one(sites: list[str], request: Request) -> str:
    if len(sites) > 1:
        raise InterpError(f"The {request.role}'s site must be one site, and {request.site!r} names {len(sites)}.")
    return sites[0]


def _from_store(store: Store, rows: Sequence[Row], request: Request) -> ItemFeatures:
    site = store.site_name(request.site or store.sites[-1])
    named = request.layer_sites(store.sites)
    layers = list(dict.fromkeys([*vector_sites(store, named), site]))
    held = store.pool if store.at is None else _BY_POSITION.get(store.at) if isinstance(store.at, int) else None
    if store.at is not None and held is None:
        held = f"{store.pool or ('the position' if store.pooled else 'mean')} at {store.at}"
    pool = held or request.pool or ("mean" if store.modality != "image" or store.pooled else None)
    if held and request.pool not in (None, held):
        raise InterpError(f"The store {store.path} is pooled already, by {held!r}, so it cannot give {request.pool!r}.")
    if pool in (None, "model"):
        raise InterpError(
            f"The store {store.path} holds every position, and does not know how its model pools. Set the "
            f"{request.role}'s pool to 'mean', 'first' or 'last'."
        )

    def read(name: str) -> Tensor:
        return pooled_activations(store, [name], pool)[name]

    items = Items.of(rows, store.modality, Data(store).windows_of)
    return ItemFeatures(str(store.model.get("name")), items, site, layers, pool, read, store)


def _from_shadow(shadow: Artifact, request: Request) -> ItemFeatures:
    if not {"features", "hashes"} <= shadow.tensors.keys():
        raise InterpError(f"The {request.role} is an artifact of {shadow.analyzer!r}, not a shadow or a store.")
    found: ShadowFindings = shadow.found
    side, features = found.source, shadow.tensors["features"]
    if request.site not in (None, side.site) or request.pool not in (None, side.pool):
        raise InterpError(f"This shadow holds only '{side.site}', pooled by {side.pool!r}.")
    hashes = [row.tobytes().hex() for row in shadow.tensors["hashes"].numpy()] or None
    columns = {} if found.ids is None else {"id": found.ids}
    items = Items(columns, list(hashes or items_of(features, {}).copies), found.modality, hashes)
    return ItemFeatures(side.name, items, side.site, [side.site], side.pool, lambda _: features, shadow)


def _from_matrices(source: Any, request: Request) -> ItemFeatures:
    name = str(source) if isinstance(source, str | os.PathLike) else f"the {request.role} matrix"
    matrices, columns = read_matrices(source, name)
    if request.pool is not None:
        raise InterpError(f"{name} has one vector for each item, so there is nothing to pool.")
    if request.site is None and len(matrices) > 1 and name.lower().endswith(".safetensors"):
        raise InterpError(f"{name} keeps its matrices in no order, so name the site: one of {', '.join(matrices)}.")
    site = request.site or list(matrices)[-1]
    named = request.layer_sites(list(matrices))
    layers = list(dict.fromkeys([*named, site]))
    if key := next((key for key in layers if key not in matrices), None):
        raise InterpError(f"{name} has no matrix {key!r}.{suggest(key, matrices)} It has: {', '.join(matrices)}.")
    features = ItemFeatures(name, items_of(matrices[site], columns), site, layers, None, matrices.__getitem__)
    features.at()  # constant rows would otherwise be taken for copies of one item
    return features
