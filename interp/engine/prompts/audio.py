"""Reads a sound from a file or an array, as one channel at the processor's sampling rate."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from interp.errors import InterpError, first_line


@dataclass(frozen=True, eq=False)
class Audio:
    """`Audio(samples, 8000)`: a waveform `[sample]` or `[sample, channel]`, with its samples per second."""

    samples: Any
    rate: int

    def describe(self) -> dict[str, Any]:
        return {"samples": self.samples, "rate": self.rate}


def read_audio(given: Any, rate: int) -> NDArray[np.float32]:
    """A file, an `Audio`, or a `{"array", "sampling_rate"}` as data sets have, resampled to `rate`."""
    from scipy.signal import resample_poly

    if isinstance(given, str | os.PathLike):
        given = _from_file(given)
    elif isinstance(given, Mapping) and given.keys() >= {"array", "sampling_rate"}:
        given = Audio(given["array"], given["sampling_rate"])
    elif hasattr(given, "__array__"):
        raise InterpError(
            "An array of samples does not say how many make a second. Give interp.Audio(samples, rate), or a column "
            f"'sampling_rate' beside it. It is then resampled to the {rate} that this model hears."
        )
    if not isinstance(given, Audio):
        raise InterpError(f"A sound is a file or an interp.Audio(samples, rate), not {given!r:.60}.")
    if not (isinstance(given.rate, Real) and given.rate >= 1) or given.rate != int(given.rate):
        raise InterpError(f"The rate of a sound is a whole number of samples a second, not {given.rate!r}.")
    common = math.gcd(rate, int(given.rate))
    return resample_poly(_mono(np.asarray(given.samples)), rate // common, int(given.rate) // common).astype(np.float32)


def _from_file(path: str | os.PathLike[str]) -> Audio:
    import soundfile

    try:
        with Path(path).expanduser().open("rb") as file:
            return Audio(*soundfile.read(file, dtype="float32"))
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or getattr(error, "error_string", None) or first_line(error)
        raise InterpError(
            f"Cannot read the sound {str(path)!r:.200}: {reason.rstrip('.')}. WAV, FLAC, Ogg and MP3 files work."
        ) from error


def _mono(samples: NDArray[Any]) -> NDArray[np.float64]:
    if samples.ndim not in (1, 2) or not samples.size or (samples.ndim == 2 and min(samples.shape) > 8):
        raise InterpError(f"A sound has shape [sample] or [sample, channel], not {list(samples.shape)}.")
    if samples.dtype in (np.int16, np.int32):
        samples = samples / -float(np.iinfo(samples.dtype).min)
    if samples.dtype.kind != "f" or not np.abs(samples).max() <= 16:
        raise InterpError(f"Samples are int16, int32, or floats from -1 to 1; these {samples.dtype} ones are not.")
    return samples.astype(np.float64).mean(int(np.argmin(samples.shape))) if samples.ndim == 2 else samples
