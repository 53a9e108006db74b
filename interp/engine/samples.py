"""The bare model on one fixed input, for self-checks and fingerprints."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from interp.engine.activations import Activations
from interp.engine.capturing import capture_tokens
from interp.engine.capturing_tensors import capture_tensors
from interp.engine.media import frame_count
from interp.engine.products import FastProducts
from interp.engine.recording import Wish
from interp.engine.sites import Site
from interp.engine.wiring import Listener

if TYPE_CHECKING:
    from interp.engine.model import Model


def has_sample(model: "Model") -> bool:
    return model.modality != "tensor" or model.anatomy.reads_codes


def sample_input(model: "Model", length: int) -> Any:
    """Stored fingerprints depend on this input: it must never change. `length` counts tokens or codes."""
    return _ids(model, length) if model.anatomy.reads_tokens else _tensors(model, length)


def capture_sample(model: "Model", sites: Iterable[Site], length: int, edits: Sequence[Listener] = ()) -> Activations:
    """No edit acts on it but those that are given."""
    names, sample = {site: str(site) for site in sites}, sample_input(model, length)
    with (
        model.wiring.suspended(),
        model.wiring.attached(model.anatomy, edits),
        torch.autocast(model.device.type, enabled=False),
        FastProducts(),
    ):
        if model.anatomy.reads_tokens:
            return capture_tokens(model, model.tokenize(sample), names, Wish(model.device))
        return capture_tensors(model, sample, names, Wish(model.device))


def _ids(model: "Model", length: int) -> list[int]:
    size, length = model.vocabulary.size or 2, min(length, model.vocabulary.context or length)
    return [(257 + 997 * step * step) % size for step in range(1, length + 1)]


def _tensors(model: "Model", length: int) -> dict[str, Tensor]:
    config: Any = model.anatomy.config
    if model.anatomy.reads_codes:
        codes = torch.tensor(_ids(model, length)).repeat(config.num_codebooks, 1)
        conditioned = model.anatomy.family.config is not None
        return {"input_ids": codes[:1, :2] % 2, "decoder_input_ids": codes} if conditioned else {"input_ids": codes}
    if model.modality == "image":
        side = getattr(config, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else side
        # DINOv2 is configured for 518 pixels, where its attention is large, and takes any size.
        sides = (224, 224) if model.anatomy.model_type == "dinov2" and min(sides) > 224 else sides
        return {"pixel_values": _waves(getattr(config, "num_channels", 3), *sides)}
    frames = frame_count(model)
    shape = (config.num_mel_bins, 2 * frames) if frames else (16000,)
    return {str(model.anatomy.module.main_input_name): _waves(*shape)}


def _waves(*shape: int) -> Tensor:
    index = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return ((index / 7).sin() + (index.square() % 1009).sin()).div(2).float().view(1, *shape)
