"""`haat_arch.upscale`, for arrays and PIL images."""

from __future__ import annotations

import functools
import os
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from ..checkpoint.files import BUNDLED, PathLike
from ..data.picture import Picture
from ..devices import pick_device
from ..errors import UserError
from .networks import Model, adapt
from .upscaler import Upscaler


def upscale(
    array: Any,
    model: nn.Module | PathLike | None = None,
    *,
    scale: float | None = None,
    tile: int | None = None,
    device: str | torch.device | None = None,
    precision: str = "auto",
    peak: float | None = None,
) -> Any:
    """Enlarge a picture, [H, W] or [H, W, C] in RGB order or a PIL image, to the same kind.

    Args:
        array: Integers or floats: grey or RGB, with or without alpha, or five or more bands.
        model: A network, a checkpoint or a bundled name. By default, photo-x4 or photo-x2.
        scale: The model's, or 4. Any other factor above 1 is reached by reducing a larger one.
        tile: Distance between tiles. By default, it follows from the picture's size and the memory.
        device: By default a network's own, and for a checkpoint a GPU if there is one.
        precision: "fp32", "bf16", or "auto": bf16 for 8-bit pictures where it is fast.
        peak: The value of white in data of more than 8 bits. By default it is taken from the data.
    """
    if isinstance(model, nn.Module):
        net = adapt(model.to(pick_device(device)) if device else model)
    elif model is None or model in BUNDLED:
        net = _bundled(os.fspath(model or default_model(scale)), pick_device(device))
    else:
        net = Model(model).open().to(pick_device(device))
    upscaler = Upscaler(net, tile, precision)
    if isinstance(array, Image.Image):
        return _to_pillow(upscaler.picture(_from_pillow(array), scale, peak), array)

    if not isinstance(array, np.ndarray) or array.dtype.kind not in "uif":
        kind = getattr(array, "dtype", type(array).__name__)
        raise UserError(f"expected a PIL image or an array of integers or floats, got {kind}")
    is_channels_first = array.ndim == 3 and len(array) <= 4 and min(array.shape[1:]) > 4
    if array.ndim not in (2, 3) or not array.size or is_channels_first:
        raise UserError(f"expected [H, W] or [H, W, channels], got {list(array.shape)}")
    pixels = upscaler.picture(Picture.of_array(array), scale, peak).pixels
    return pixels if array.ndim == 3 else pixels[..., 0]


def default_model(scale: float | None) -> str:
    """The bundled network for everyday pictures of that scale, or else of the next larger one."""
    return "photo-x2" if scale and scale <= 2 else "photo-x4"


@functools.cache
def _bundled(name: str, device: torch.device) -> Any:
    return Model(name).open().to(device)


def _from_pillow(image: Image.Image) -> Picture:
    if image.mode not in ("L", "LA", "RGB", "RGBA", "I;16", "I", "F"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return Picture.of_array(np.asarray(image))


def _to_pillow(picture: Picture, source: Image.Image) -> Image.Image:
    pixels = picture.pixels
    image = Image.fromarray(pixels if pixels.shape[2] > 1 else pixels[..., 0])
    if "icc_profile" in source.info and source.mode not in ("CMYK", "LAB"):
        image.info["icc_profile"] = source.info["icc_profile"]
    if "dpi" in source.info:
        image.info["dpi"] = tuple(dpi * image.width / source.width for dpi in source.info["dpi"])
    return image
