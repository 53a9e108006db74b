"""`interp.open`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from interp.analyzers import Result
from interp.analyzers.base.artifact import Artifact
from interp.errors import InterpError
from interp.store import Store, is_store, read_results
from interp.store.artifacts import MANIFEST, is_artifact


def open(path: str | os.PathLike[str], *, check_model: bool = True) -> Any:
    """`interp.open("probe/")` reads a saved `Artifact`, `Store` or `Result`; a list, if a file has several results.

    A `.pt` file is read as a published Jacobian lens. With `check_model=False` an artifact accepts any model, and its
    results record that.
    """
    if not isinstance(path, str | os.PathLike):
        raise InterpError(f"`interp.open` takes the path of a file or a folder, not a {type(path).__name__}.")
    if is_artifact(path):
        return replace(Artifact.open(path), check_model=check_model)
    if Path(path).suffix.lower() in (".pt", ".pth"):
        from interp.analyzers.lens import FittedJacobianLens

        return replace(FittedJacobianLens.published(path), check_model=check_model)
    if is_store(path):
        return Store(path)
    if Path(path).expanduser().is_dir():
        raise InterpError(f"The folder {path} is neither an artifact, which has an {MANIFEST}, nor a store.")
    results = [Result.from_dict(saved) for saved in read_results(path)]
    return results[0] if len(results) == 1 else results
