"""The example windows that an artifact keeps for every feature."""

import math

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from interp.analyzers.dc_sae.dictionary import Code
from interp.analyzers.fitting.examples import TopExamples

CONTEXT, _BEFORE = 16, 10
"""An example is this many steps, of which up to so many come before its peak."""
_FRAMES_IN_A_STEP = 10
"""At most. At Whisper's and MusicGen's 50 frames a second, an example of a sound is then 3.2 s."""
RANDOM = 2
PLACE = ("rendition", "row", "start", "stride", "length")
"""The last axis of `example_places`: whose window it is, where the steps lie in it, and its number of positions."""


class FeatureExamples:
    """Example windows for every feature: its `top` strongest, and then `RANDOM` others."""

    def __init__(self, width: int, top: int, text: bool, seed: int) -> None:
        self._text = text
        self._kept = TopExamples(width, top, RANDOM, place=len(PLACE), context=CONTEXT, dtype=torch.float16, seed=seed)

    def add(self, rendition: int, row: int, code: Code) -> None:
        features, own = code.latents.unique(return_inverse=True)
        values, length = Code(code.values, own).dense(len(features)).T, len(own)
        stride = 1 if self._text else min(math.ceil(length / CONTEXT), _FRAMES_IN_A_STEP)
        steps = values if stride == 1 else max_pool1d(values, stride, ceil_mode=True)
        peaks, at = steps.max(1)
        starts = (at - _BEFORE).clamp(0, max(steps.shape[1] - CONTEXT, 0))
        steps = torch.nn.functional.pad(steps, (0, CONTEXT))

        def windows(kept: Tensor) -> tuple[Tensor, Tensor]:
            places = torch.tensor([rendition, row, 0, stride, length]).repeat(len(kept), 1)
            places[:, PLACE.index("start")] = starts[kept] * stride
            return places, steps[kept[:, None], starts[kept, None] + torch.arange(CONTEXT)]

        self._kept.top.offer(features, peaks, windows)
        self._kept.random.offer(features, self._kept.random_keys(len(peaks), torch.float32) * (peaks > 0), windows)

    def tensors(self) -> dict[str, Tensor]:
        top, random = self._kept.top, self._kept.random
        return {
            "example_places": torch.cat([top.places, random.places], 1),
            "example_values": torch.cat([top.values, random.values], 1),
        }
