"""Sounds cut into windows, perturbed for a second view, and cut again to be played."""

import io
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from interp.engine import read_audio

Samples = NDArray[np.float32]
_TILT, _GAIN_DB, _NOISE_DB = 0.5, 6.0, (25.0, 40.0)
_PLAYED_RATE = 32000


def windows(given: Any, rate: int, most: int) -> Iterator[tuple[Samples, dict[str, Any]]]:
    """Equal parts of at most so many samples, so that none is a sliver, each with columns that say where it is."""
    samples = read_audio(given, rate)
    path = {"clip": str(Path(given).expanduser().absolute())} if isinstance(given, str | os.PathLike) else {}
    start = 0
    for part in np.array_split(samples, math.ceil(len(samples) / most)):
        yield part, {**path, "clip_start": start / rate, "clip_end": (start + len(part)) / rate}
        start += len(part)


def perturb(samples: Samples, seed: int) -> Samples:
    """A random spectral tilt, gain and white noise, which change the recording and not the performance."""
    random = np.random.default_rng(seed)
    tilted = samples - random.uniform(-_TILT, _TILT) * np.r_[0, samples[:-1]]
    noise = random.standard_normal(len(samples)) * tilted.std() * 10 ** (-random.uniform(*_NOISE_DB) / 20)
    return np.clip((tilted + noise) * 10 ** (random.uniform(-_GAIN_DB, _GAIN_DB) / 20), -1, 1).astype(np.float32)


def excerpt(sound: Any, start: float, end: float | None, shares: tuple[float, float]) -> tuple[bytes, float, float]:
    """As MP3: the part between two `shares` of the window from `start` to `end`, and its own start and end."""
    import soundfile

    samples = read_audio(sound, _PLAYED_RATE)
    end = len(samples) / _PLAYED_RATE if end is None else end
    first, last = (start + share * (end - start) for share in shares)
    file = io.BytesIO()
    part = samples[int(first * _PLAYED_RATE) : math.ceil(last * _PLAYED_RATE)]
    soundfile.write(file, part.clip(-1, 1), _PLAYED_RATE, format="MP3")
    return file.getvalue(), first, last
