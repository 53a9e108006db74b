"""MusicGen hears a sound as EnCodec's codes, laid out as they are when it continues that sound."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from interp.engine.running import evaluating
from interp.errors import InterpError

if TYPE_CHECKING:
    from interp.engine.model import Model


def longest_sound(model: "Model") -> int:
    """In samples. One position goes to the start token."""
    whole: Any = model.anatomy.module
    return (model.anatomy.config.max_position_embeddings - 1) * int(
        np.prod(whole.config.audio_encoder.upsampling_ratios)
    )


def sound_as_codes(model: "Model", samples: NDArray[np.float32]) -> dict[str, Tensor]:
    """One sound's arguments: a start token, then each codebook one step behind the last, and no text."""
    whole: Any = model.anatomy.module
    config, codec = model.anatomy.config, whole.audio_encoder
    if len(samples) > (longest := longest_sound(model)):
        rate = codec.config.sampling_rate
        raise InterpError(
            f"A sound lasts {len(samples) / rate:.1f} s, but this model hears {longest / rate:.1f} s. Cut it into "
            "pieces: interp never truncates."
        )
    with evaluating(codec, False):
        codes = codec.encode(torch.as_tensor(samples).to(codec.device, codec.dtype)[None, None]).audio_codes[0, 0].cpu()
    if len(codes) * config.audio_channels != config.num_codebooks:
        raise InterpError(f"This model's EnCodec gives {len(codes)} codebooks, and it reads {config.num_codebooks}.")
    delayed = torch.full((len(codes), codes.shape[1] + 1), config.pad_token_id)
    for book, own in enumerate(codes):
        delayed[book, book + 1 :] = own[: max(len(own) - book, 0)]
    # A text that is all masked is the null condition of `get_unconditional_inputs`.
    nothing = torch.zeros(1, dtype=torch.long)
    return {
        "input_ids": nothing,
        "attention_mask": nothing,
        "decoder_input_ids": delayed.repeat_interleave(config.audio_channels, 0),
    }
