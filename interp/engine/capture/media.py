"""Images, sounds and tensors as batches of a model's arguments."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from interp.engine.prompts.audio import read_audio
from interp.engine.prompts.images import read_image, split_images
from interp.engine.prompts.prompt import Prompt
from interp.engine.runner import Runner
from interp.engine.runtime.feed import Feed
from interp.engine.runtime.passes import evaluating
from interp.errors import InterpError

_BATCH_SIZES = {"image": 16, "audio": 4, "tensor": 64}


@dataclass(frozen=True)
class Frames:
    """The audio frames of a model that pads every clip to one duration."""

    count: int
    seconds: float
    """From one frame to the next."""
    real: list[int]
    """How many frames each clip of the call fills."""


@dataclass(frozen=True)
class TensorBatch:
    """The arguments of one forward pass over images, sounds or tensors."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rows: range | None = None
    """Which inputs of the call these are; None if the user made the batch."""
    total: int = 0
    frames: Frames | None = None

    def layout(self, batch: int, columns: int) -> Feed | None:
        """The silence after a clip is attended to, so it is fed and edited; but `at` counts the clip's own frames."""
        if self.rows is None:
            return Feed.unpadded(batch, columns)
        if batch != len(self.rows) or (self.frames and columns not in (0, self.frames.count)):
            return None
        lengths = self.frames.real if self.frames else [columns] * self.total
        positions = torch.arange(columns).expand(batch, -1)
        own = torch.tensor(lengths[self.rows.start : self.rows.stop])
        return Feed(positions, positions, own, torch.tensor(self.rows), max_new_tokens=0, lengths=lengths)


def is_ready(inputs: Any) -> bool:
    """Whether these are the very arguments of one call: a tensor, a tuple of them, or keywords."""
    if isinstance(inputs, Mapping):
        return not inputs.keys() >= {"array", "sampling_rate"}
    return isinstance(inputs, Tensor) or (isinstance(inputs, tuple) and any(isinstance(x, Tensor) for x in inputs))


def split_inputs(modality: str, inputs: Any) -> list[Any]:
    """Each input by itself."""
    if isinstance(inputs, Prompt):
        return [inputs]
    if modality == "image":
        items = split_images(inputs)
    elif isinstance(inputs, np.ndarray | Tensor):
        items = list(inputs) if inputs.ndim > 1 else [inputs]
    else:
        numbers = isinstance(inputs, list) and bool(inputs) and isinstance(inputs[0], int | float)
        items = list(inputs) if isinstance(inputs, list | tuple) and not numbers else [inputs]
    if not items:
        raise InterpError("There are no inputs: the list is empty.")
    return items


class Inputs:
    """The inputs of one call to a model that does not read text."""

    def __init__(self, model: Runner, inputs: Any) -> None:
        self._model = model
        raw_media = isinstance(inputs, Tensor) and not _is_processed(model.modality, inputs, batched=True)
        self._ready = inputs if is_ready(inputs) and not raw_media else None
        items = [] if self._ready is not None else split_inputs(model.modality, inputs)
        self._items = [item.text if isinstance(item, Prompt) else item for item in items]
        self.frames: Frames | None = None
        if model.modality == "audio" and self._items:
            self._items = [
                read_audio(item, _processor(model, "feature_extractor").sampling_rate) for item in self._items
            ]
            self.frames = self._frames()

    def __len__(self) -> int:
        return len(self._items) or 1

    def batches(self, size: int | None) -> Iterator[TensorBatch]:
        """Consecutive inputs of one shape go together, so nothing is padded that the processor does not pad."""
        if (ready := self._ready) is not None:
            args = () if isinstance(ready, Mapping) else ready if isinstance(ready, tuple) else (ready,)
            kwargs = dict(ready) if isinstance(ready, Mapping) else {}
            yield TensorBatch(tuple(map(self._placed, args)), {k: self._placed(v) for k, v in kwargs.items()})
            return
        size, first = size or _BATCH_SIZES[self._model.modality], 0
        for start in range(0, len(self), size):
            encoded = map(self._encode, self._items[start : start + size])
            for _, group in groupby(encoded, key=lambda one: {key: value.shape for key, value in one.items()}):
                alike = list(group)
                stacked = {key: self._placed(torch.stack([one[key] for one in alike])) for key in alike[0]}
                args = tuple(stacked.pop(key) for key in list(stacked) if isinstance(key, int))
                yield TensorBatch(args, stacked, range(first, first + len(alike)), len(self), self.frames)
                first += len(alike)

    def _encode(self, item: Any) -> dict[Any, Tensor]:
        """One input's arguments, by name or by index, without a batch axis."""
        model = self._model
        if model.modality == "audio" and model.architecture.reads_codes:
            return sound_as_codes(model, item)
        if model.modality == "audio":
            extractor = _processor(model, "feature_extractor")
            encoded = extractor(item, sampling_rate=extractor.sampling_rate, return_tensors="pt")
        elif model.modality == "image" and not _is_processed("image", item, batched=False):
            encoded = _processor(model, "image_processor")(images=read_image(item), return_tensors="pt")
        else:
            return self._as_tensors(item)
        return {name: value[0] for name, value in model.accepted(**encoded).items()}

    def _as_tensors(self, item: Any) -> dict[Any, Tensor]:
        named = item if isinstance(item, Mapping) else dict(enumerate(item if isinstance(item, tuple) else [item]))
        try:
            tensors = {key: torch.as_tensor(value) for key, value in named.items()}
        except (TypeError, ValueError, RuntimeError):
            raise InterpError(
                f"{self._model.name} is not a Hugging Face text model, so give it the tensors that its "
                f"forward takes (a tensor, a tuple or a dict), not a {type(item).__name__}."
            ) from None
        return {key: x.to(self._model.dtype) if x.is_floating_point() else x for key, x in tensors.items()}

    def _placed(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        converts = value.is_floating_point() and self._model.modality != "tensor"
        return value.to(self._model.device, self._model.dtype if converts else None)

    def _frames(self) -> Frames | None:
        extractor, count = _processor(self._model, "feature_extractor"), frame_count(self._model)
        if not count or not (longest := getattr(extractor, "n_samples", None)):
            return None
        for index, clip in enumerate(self._items):
            if len(clip) > longest:
                raise InterpError(
                    f"Sound {index} lasts {len(clip) / extractor.sampling_rate:.1f} s, but this model hears "
                    f"{longest / extractor.sampling_rate:g} s. Cut it into pieces: interp never truncates."
                )
        real = [-(-len(clip) * count // longest) for clip in self._items]
        return Frames(count, longest / extractor.sampling_rate / count, real)


def audio_limits(model: Runner) -> tuple[int, int | None]:
    """An audio model's sampling rate, and the most samples in one input if there is a limit."""
    extractor = _processor(model, "feature_extractor")
    longest = longest_sound(model) if model.architecture.reads_codes else getattr(extractor, "n_samples", None)
    return extractor.sampling_rate, longest


def _processor(model: Runner, part: str) -> Any:
    if (processor := model.processor) is None:
        raise InterpError(
            f"{model.name} has no processor to prepare its inputs. Give `interp.load` a `processor`, "
            "or pass the tensors that the model takes, as a dict."
        )
    return getattr(processor, part, processor)


def frame_count(model: Runner) -> int | None:
    return getattr(model.architecture.config, "max_source_positions", None)


def _is_processed(modality: str, given: Any, batched: bool) -> bool:
    """A float tensor with all the axes that the model takes is what a processor returns."""
    axes = {"image": 3, "audio": 2}.get(modality)
    return axes is None or (isinstance(given, Tensor) and given.is_floating_point() and given.ndim == axes + batched)


def as_media_prompts(modality: str, inputs: Any) -> Sequence[Prompt]:
    return [item if isinstance(item, Prompt) else Prompt(item) for item in split_inputs(modality, inputs)]


def longest_sound(model: Runner) -> int:
    """The most samples that MusicGen takes. One position goes to the start token."""
    whole: Any = model.architecture.module
    return (model.architecture.config.max_position_embeddings - 1) * int(
        np.prod(whole.config.audio_encoder.upsampling_ratios)
    )


def sound_as_codes(model: Runner, samples: NDArray[np.float32]) -> dict[str, Tensor]:
    """MusicGen's arguments for a sound: a start token, EnCodec's codes in the delay pattern, and no text."""
    whole: Any = model.architecture.module
    config, codec = model.architecture.config, whole.audio_encoder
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
