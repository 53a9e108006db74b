"""Captures the unedited model on one fixed input, for self-checks and fingerprints."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from interp.engine.capture.media import frame_count
from interp.engine.capture.recording import CaptureOptions
from interp.engine.capture.tensors import capture_tensors
from interp.engine.capture.text import capture_tokens
from interp.engine.hooks.hook import Hook
from interp.engine.runner import Runner
from interp.engine.runtime.activations import Activations
from interp.engine.runtime.matmul import OneDNNMatmul
from interp.engine.sites import Site


def has_sample(model: Runner) -> bool:
    return model.modality != "tensor" or model.architecture.reads_codes


def sample_input(model: Runner, length: int) -> Any:
    """The fixed input, `length` tokens or codes long. Stored fingerprints depend on it, so it must never change."""
    return _ids(model, length) if model.architecture.reads_tokens else _tensors(model, length)


def capture_sample(model: Runner, sites: Iterable[Site], length: int, edits: Sequence[Hook] = ()) -> Activations:
    """Capture sites on the fixed input, under the given edits alone."""
    names, sample = {site: str(site) for site in sites}, sample_input(model, length)
    with (
        model.hook_set.suspended(),
        model.hook_set.attached(model.architecture, edits),
        torch.autocast(model.device.type, enabled=False),
        OneDNNMatmul(model.device),
    ):
        if model.architecture.reads_tokens:
            return capture_tokens(model, model.tokenize(sample), names, CaptureOptions(model.device))
        return capture_tensors(model, sample, names, CaptureOptions(model.device))


def _ids(model: Runner, length: int) -> list[int]:
    size, length = model.vocabulary.size or 2, min(length, model.vocabulary.context or length)
    return [(257 + 997 * step * step) % size for step in range(1, length + 1)]


def _tensors(model: Runner, length: int) -> dict[str, Tensor]:
    config: Any = model.architecture.config
    if model.architecture.reads_codes:
        codes = torch.tensor(_ids(model, length)).repeat(config.num_codebooks, 1)
        conditioned = model.architecture.family.config is not None
        return {"input_ids": codes[:1, :2] % 2, "decoder_input_ids": codes} if conditioned else {"input_ids": codes}
    if model.modality == "image":
        side = getattr(config, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else side
        # DINOv2 is configured for 518 pixels, where its attention is large, and takes any size.
        sides = (224, 224) if model.architecture.model_type == "dinov2" and min(sides) > 224 else sides
        return {"pixel_values": _waves(getattr(config, "num_channels", 3), *sides)}
    frames = frame_count(model)
    shape = (config.num_mel_bins, 2 * frames) if frames else (16000,)
    return {str(model.architecture.module.main_input_name): _waves(*shape)}


def _waves(*shape: int) -> Tensor:
    index = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return ((index / 7).sin() + (index.square() % 1009).sin()).div(2).float().view(1, *shape)
