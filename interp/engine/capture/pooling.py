"""Pools an input's positions into one vector."""

import json
from pathlib import Path
from typing import Any, Literal

from jaxtyping import Bool, Float
from torch import Tensor, float32, nn, promote_types

from interp.engine.positions import At
from interp.engine.runner import Runner
from interp.engine.sites import MAPS, Site
from interp.errors import InterpError, first_line

Pool = Literal["mean", "first", "last", "model"]
_MODES = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "first", "pooling_mode_lasttoken": "last"}
_NAMES = {"mean": "mean", "cls": "first", "lasttoken": "last"}


def resolve_pool(pool: Any, at: At | None, sites: list[Site], grad: bool) -> tuple[At | None, bool]:
    """The positions to read, and whether to average them."""
    if pool is None:
        return at, False
    if pool not in ("mean", "first", "last", "model"):
        raise InterpError(f"`pool` is 'mean', 'first', 'last' or 'model', not {pool!r}.")
    if pool != "mean" and at is not None:
        raise InterpError(f"pool={pool!r} chooses the positions itself, so it takes no `at`. Only a mean does.")
    if pool != "mean":
        return (0 if pool == "first" else -1), False
    for site in (site for site in sites if site.kind in MAPS):
        raise InterpError(f"'{site}' has a key axis, so its rows cannot be averaged over positions.")
    for site in (site for site in sites if site.kind in ("experts", "expert_weights")):
        raise InterpError(f"'{site}' lists other experts for each token, so it has no mean. Pool 'router_logits'.")
    if grad:
        raise InterpError("The pass does not go on from a mean, so it gets no gradient. Capture without `pool`.")
    return [at] if isinstance(at, int | str) else at, True


def masked_mean(
    values: Float[Tensor, "batch position *d"], chosen: Bool[Tensor, "batch position"]
) -> Float[Tensor, "batch *d"]:
    """Summed in at least float32, where half precision would overflow."""
    chosen = chosen.to(values.device).view(*chosen.shape, *[1] * (values.ndim - 2))
    total = values.masked_fill(~chosen, 0).sum(1, dtype=promote_types(values.dtype, float32))
    return (total / chosen.sum(1)).to(values.dtype)


def default_pooling(model: Runner) -> str:
    """The pooling that a Sentence Transformers checkpoint declares, or else that of the model's family."""
    if model.modality == "text" and (saved := _sentence_pooling(model)) is not None:
        return saved
    if (family := model.architecture.known_family) is not None:
        return family.pooling
    if model.architecture.causal:
        return "last"
    if isinstance(getattr(model.architecture.trunk, "pooler", None), nn.AdaptiveAvgPool1d | nn.AdaptiveAvgPool2d):
        return "mean"
    raise InterpError(f"How {model.name} pools is not known. Give pool='mean', 'first' or 'last'.")


def _sentence_pooling(model: Runner) -> str | None:
    source = getattr(model.architecture.module, "name_or_path", "")
    if not source or (model.architecture.causal and model.architecture.unembed is not None):
        return None
    if (path := _pooling_file(source, model.revision)) is None:
        return None
    settings = json.loads(path.read_bytes())
    modes = [_MODES.get(key, key) for key, used in settings.items() if key.startswith("pooling_mode_") and used]
    if named := settings.get("pooling_mode"):
        modes = [_NAMES.get(name, name) for name in ([named] if isinstance(named, str) else named)]
    if len(modes) != 1 or modes[0] not in _MODES.values():
        raise InterpError(f"{model.name} pools by {modes}, which interp does not. Give pool='mean', 'first' or 'last'.")
    return modes[0]


def _pooling_file(source: str, revision: str | None) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError

    name = "1_Pooling/config.json"
    if Path(source).is_dir():
        return Path(source, name) if Path(source, name).exists() else None
    try:
        return Path(hf_hub_download(source, name, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except (LocalEntryNotFoundError, HfHubHTTPError, ValueError) as error:
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:  # as a mirror says it
            return None
        raise InterpError(
            f"The Hub cannot be asked how {source} pools ({first_line(error)[:80]}). "
            "Give pool='mean', 'first' or 'last'."
        ) from error
