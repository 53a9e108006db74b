"""Reads an image from a file, a PIL image or an array, as RGB."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from interp.errors import InterpError, first_line


def split_images(inputs: Any) -> list[Any]:
    """An array may be one image or a stack of them."""
    if isinstance(inputs, np.ndarray | torch.Tensor):
        channels_first = isinstance(inputs, torch.Tensor) and len(inputs) in (1, 3)
        stacked = inputs.ndim == 4 or (inputs.ndim == 3 and inputs.shape[-1] not in (1, 3, 4) and not channels_first)
        if stacked and inputs.ndim == 3 and len(inputs) == 3:
            raise InterpError(
                f"An array of shape {list(inputs.shape)} could be three grey images or one in colour. Pass a list "
                "of images, or put the channels last."
            )
        return list(inputs) if stacked else [inputs]
    return list(inputs) if isinstance(inputs, list | tuple) else [inputs]


def read_image(given: Any) -> Any:
    """A file, a PIL image or an array. Files are turned upright as their EXIF data say."""
    from PIL import Image, ImageOps

    if isinstance(given, str | os.PathLike):
        try:
            with Image.open(Path(given).expanduser()) as opened:
                return read_image(ImageOps.exif_transpose(opened))
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            reason = getattr(error, "strerror", None) or first_line(error)
            raise InterpError(f"Cannot read the image {str(given)!r:.200}: {reason}.") from error
    if not isinstance(given, Image.Image):
        return Image.fromarray(_bytes(given)).convert("RGB")
    if given.mode.startswith("I;16"):  # converting would clip all but the darkest pixels to white
        return read_image((np.asarray(given) >> 8).astype(np.uint8))
    return read_image(np.asarray(given)) if given.mode in ("I", "F") else given.convert("RGB")


def _bytes(given: Any) -> np.ndarray:
    if isinstance(given, torch.Tensor):
        given = (given.movedim(0, -1) if given.ndim == 3 and len(given) in (1, 3) else given).cpu().numpy()
    if not isinstance(given, np.ndarray) or given.ndim not in (2, 3) or given.shape[2:] not in ((), (1,), (3,), (4,)):
        got = f"shape {list(given.shape)}" if isinstance(given, np.ndarray) else f"a {type(given).__name__}"
        raise InterpError(
            f"An image is a file, a PIL image, or an array [height, width] or [height, width, 3]; not {got}."
        )
    top = 255 if given.dtype.kind in "iu" else 1
    if not (given.size and given.min() >= 0 and given.max() <= top):
        raise InterpError(
            f"An image array holds whole numbers from 0 to 255 or fractions from 0 to 1, but this {given.dtype} one "
            "does not. What has been through a processor goes in as {'pixel_values': tensor}."
        )
    pixels = np.rint(given * (255 / top)).astype(np.uint8)
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
