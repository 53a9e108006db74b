"""Every feature's strongest windows and a random few of its others, kept in constant memory."""

import math

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from interp.analyzers.dc_sae.sparse import Code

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
        self._slots, self._text = (slice(0, top), slice(top, None)), text
        self._generator = torch.Generator().manual_seed(seed % 2**63)
        self._keys = torch.zeros(width, top + RANDOM)
        self._places = torch.full((width, top + RANDOM, len(PLACE)), -1, dtype=torch.int32)
        self._values = torch.zeros(width, top + RANDOM, CONTEXT, dtype=torch.float16)

    def add(self, rendition: int, row: int, code: Code) -> None:
        features, own = code.latents.unique(return_inverse=True)
        values, length = Code(code.values, own).dense(len(features)).T, len(own)
        stride = 1 if self._text else min(math.ceil(length / CONTEXT), _FRAMES_IN_A_STEP)
        steps = values if stride == 1 else max_pool1d(values, stride, ceil_mode=True)
        peaks, at = steps.max(1)
        starts = (at - _BEFORE).clamp(0, max(steps.shape[1] - CONTEXT, 0))
        steps = torch.nn.functional.pad(steps, (0, CONTEXT))
        # The windows with the largest random keys are a uniform sample of those where a feature is active.
        drawn = (1 + torch.rand(len(peaks), generator=self._generator)) * (peaks > 0)
        for slots, keys in zip(self._slots, (peaks, drawn), strict=True):
            weakest, slot = self._keys[features, slots].min(1)
            if len(better := (keys > weakest).nonzero()[:, 0]):
                into = features[better], slot[better] + slots.start
                places = torch.tensor([rendition, row, 0, stride, length]).repeat(len(better), 1)
                places[:, PLACE.index("start")] = starts[better] * stride
                self._keys[into], self._places[into] = keys[better], places.int()
                self._values[into] = steps[better[:, None], starts[better, None] + torch.arange(CONTEXT)].half()

    def tensors(self) -> dict[str, Tensor]:
        return {"example_places": self._places, "example_values": self._values}
