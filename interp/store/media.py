"""A row's picture or sound, which a store knows by its checksum and does not keep."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from interp.engine import Audio, Model
from interp.engine.capture.media import Inputs
from interp.engine.prompts.audio import read_audio
from interp.engine.prompts.images import read_image
from interp.errors import InterpError
from interp.inputs import Row
from interp.store.manifest import FileChecksum

MEDIA_TOKENS = 256
"""What one counts as in filling a shard: about a vision transformer's patches."""


def medium(model: Model, row: Row) -> Any:
    """What the model is given. A path is made absolute, since a worker may start in another folder."""
    given = row.values[model.modality]
    return Path(given).expanduser().absolute() if isinstance(given, str | os.PathLike) else given


def extent(model: Model, given: Any) -> int:
    """A sound's samples, or 1 for a picture. It is decoded, so that a bad file is found before any work is done."""
    if model.modality == "image":
        read_image(given)
        return 1
    rate = getattr(model.processor, "feature_extractor", model.processor).sampling_rate
    samples = read_audio(given, rate)
    Inputs(model, [Audio(samples, rate)])  # refuses one that is longer than the model hears
    return len(samples)


def checksum(given: Any, where: str) -> str:
    """Of the content, so that moving a folder makes no other data."""
    if isinstance(given, Path):
        try:
            return FileChecksum.of(given).sha256
        except OSError as error:
            raise InterpError(f"{where}: cannot read {given}: {error.strerror}.") from None
    given = Audio(given.get("array"), given.get("sampling_rate", 0)) if isinstance(given, Mapping) else given
    values, rate = (np.asarray(given.samples), given.rate) if isinstance(given, Audio) else (np.asarray(given), 0)
    return hashlib.sha256(f"{values.shape}{rate}".encode() + values.tobytes()).hexdigest()
