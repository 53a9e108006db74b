"""An SAELens `SAE` from an object, a folder, or a release and an id."""

import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

from interp.errors import InterpError, first_line, suggest

_FILES = ("cfg.json", "sae_weights.safetensors")


class LoadedSAE(NamedTuple):
    """A SAELens SAE, and where it came from."""

    sae: Any
    source: str | None = None
    """Where it came from, for results."""
    release: Any = None
    """Its entry in SAELens's table, if it was loaded through that."""


def open_sae(source: Any, sae_id: str | None, device: torch.device) -> LoadedSAE:
    """An object is used as it is, on its own device."""
    from sae_lens import SAE

    import interp.interop.saes.dual  # noqa: F401  (registers the DC-SAE's architecture)

    if callable(getattr(source, "to_sae_lens", None)):  # a fitted DC-SAE, of which `sae_id` names a branch
        return LoadedSAE(source.to_sae_lens(sae_id).to(device))
    if not isinstance(source, SAE | str | os.PathLike):
        raise InterpError(f"An SAE is an SAELens `SAE`, a folder or a release's name, not a {type(source).__name__}.")
    if isinstance(source, SAE):
        if sae_id is not None:
            raise InterpError("`sae_id` picks an SAE out of a release or a folder, but this one is loaded already.")
        return LoadedSAE(source)
    with warnings.catch_warnings():
        # This asks the user to process the model's weights, which attaching makes needless.
        warnings.filterwarnings("ignore", r"\s*This SAE has non-empty model_from_pretrained_kwargs")
        if isinstance(source, os.PathLike) or Path(source).expanduser().exists():
            folder = Path(source).expanduser() / (sae_id or "")
            return LoadedSAE(_from_folder(folder, device), str(folder))
        return _from_release(source, sae_id, device)._replace(source=f"{source} {sae_id}")


def sae_ids(source: str | os.PathLike[str]) -> list[str]:
    """Those in a folder of SAEs, or in one of SAELens's releases."""
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    if (folder := Path(source).expanduser()).is_dir():
        return sorted(str(path.parent.relative_to(folder)) for path in folder.rglob(_FILES[0]))
    if source not in (releases := get_pretrained_saes_directory()):
        raise InterpError(
            f"{str(source)!r} is neither a folder nor one of SAELens's releases.{suggest(str(source), releases, 0.8)}"
        )
    return list(releases[str(source)].saes_map)


def _from_folder(folder: Path, device: torch.device) -> Any:
    from sae_lens import SAE

    if missing := [name for name in _FILES if not (folder / name).is_file()]:
        inside = sorted(path.parent.name for path in folder.glob(f"*/{_FILES[0]}"))
        hint = (
            f"Choose one inside it, as in sae_id={inside[0]!r}." if inside else "`sae.save_model(folder)` writes one."
        )
        raise InterpError(f"{folder} is not an SAE's folder: it has no {missing[0]}. {hint}")
    try:
        return SAE.load_from_disk(folder, device=str(device))
    except KeyError as error:
        raise InterpError(
            f"SAELens cannot open {folder}: it does not know {error}. If that is the SAE's architecture, import the "
            "package that defines it first; a training checkpoint must be saved with `save_inference_model`."
        ) from error
    except Exception as error:  # damaged files fail in json, safetensors or torch, each in its own way
        raise InterpError(f"SAELens cannot open {folder}: {first_line(error)}") from error


def _from_release(release: str, sae_id: str | None, device: torch.device) -> LoadedSAE:
    from sae_lens import SAE
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    releases = get_pretrained_saes_directory()
    if release not in releases and (sae_id is None or release.count("/") != 1):
        raise InterpError(
            f"{release!r} is neither a folder nor one of SAELens's releases.{suggest(release, releases, 0.8)} "
            "A Hub repository needs `sae_id`, the folder within it."
        )
    if release not in releases:
        # Only the release table says, for instance, that GPT-2's residual SAEs expect a centred stream.
        listed = (
            (name, known)
            for name, entry in releases.items()
            for known, folder in entry.saes_map.items()
            if (entry.repo_id, folder) == (release, sae_id)
        )
        release, sae_id = next(listed, (release, sae_id))
    elif sae_id not in (ids := list(releases[release].saes_map)):
        raise InterpError(
            f"The release {release!r} needs an `sae_id` out of its {len(ids)}, such as {ids[0]!r}"
            + ("." if sae_id is None else f", not {sae_id!r}.{suggest(sae_id, ids)}")
        )
    try:
        return LoadedSAE(SAE.from_pretrained(release, str(sae_id), device=str(device)), release=releases.get(release))
    except Exception as error:  # the Hub's errors, or any of some twenty converters'
        raise InterpError(f"SAELens could not fetch {sae_id!r} of {release!r}: {first_line(error)}") from error
