"""Find, read and write pictures, keeping their channels, depth and colour profile."""

from __future__ import annotations

import io
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyvips
from PIL import BmpImagePlugin, Image, PngImagePlugin

from ..errors import UserError, first_line
from ..files import atomic_write
from .listing import is_image_name

MAX_PIXELS = 2**27

pyvips.cache_set_max(0)
pyvips.block_untrusted_set(True)
logging.getLogger("pyvips").setLevel(logging.ERROR)


class Picture(NamedTuple):
    pixels: np.ndarray  # [H, W, C], uint8 or uint16: grey or RGB, then alpha if there is any
    icc: bytes | None = None


class Format(NamedTuple):
    options: dict[str, Any]
    channels: tuple[int, ...] = (1, 2, 3, 4)
    deep: bool = True
    longest_side: int = 2**31 - 1


_TIFF = Format({"compression": "deflate", "predictor": "horizontal"})
_JPEG = Format({"Q": 95, "subsample_mode": "off"}, (1, 3), False, 65500)
FORMATS = {
    ".png": Format({"compression": 1, "filter": "up"}),
    ".tif": _TIFF,
    ".tiff": _TIFF,
    ".webp": Format({"lossless": True}, deep=False, longest_side=16383),
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".bmp": Format({}, (1, 3), False),
}


def find_images(folder: Path) -> list[Path]:
    """The images in a folder and below it, sorted. Links are followed, each folder once."""

    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename}: cannot list this folder: {error.strerror}")

    found, seen = [], set()
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(root)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [Path(root, name) for name in names if is_image_name(name)]
    return sorted(found)


def distinct_names(paths: Iterable[Path]) -> list[str]:
    """A name for each file, free of its extension unless another file would get the same."""
    paths = list(paths)
    sharing: dict[str, int] = {}
    for path in paths:
        stem = str(path.with_suffix("")).casefold()
        sharing[stem] = sharing.get(stem, 0) + 1
    names, taken = [], {stem for stem, count in sharing.items() if count == 1}
    for path in paths:
        name = str(path.with_suffix(""))
        if sharing[name.casefold()] > 1:
            base = name = f"{name}_{path.suffix[1:]}"
            while name.casefold() in taken:
                sharing[base] = sharing.get(base, 1) + 1
                name = f"{base}_{sharing[base]}"
            taken.add(name.casefold())
        names.append(name)
    return names


@contextmanager
def _opened(path: Path) -> Iterator[pyvips.Image]:
    """The picture with only its header checked. Decoding errors in the block name the file."""

    def check(width: int, height: int, frames: int) -> None:
        if width * height > MAX_PIXELS:
            raise UserError(f"{path}: {width}x{height} is over the limit of {MAX_PIXELS:,} pixels")
        if frames > 1:
            raise UserError(f"{path}: has {frames} frames or pages; save them as separate files")

    try:
        with path.open("rb") as file:
            magic = file.read(2)
        if magic == b"BM":  # libvips has no BMP codec
            with BmpImagePlugin.BmpImageFile(path) as bmp:
                check(*bmp.size, 1)
                mode = {"1": "L", "P": "RGB"}.get(bmp.mode, bmp.mode)
                image = _to_vips(np.atleast_3d(np.asarray(bmp.convert(mode))))
        else:
            source = pyvips.Source.new_from_file(os.fsencode(path))
            image = pyvips.Image.new_from_source(source, "", fail_on="error")
            frames = image.get("n-pages") if image.get_typeof("n-pages") else 1
            if magic == b"\x89P":  # libvips would show just the first frame of an animated PNG
                with PngImagePlugin.PngImageFile(path) as png:
                    frames = png.n_frames
            check(image.width, image.height, frames)
        yield image.autorot()
    except UserError:
        raise
    except (pyvips.Error, OSError, SyntaxError, ValueError) as error:
        detail = getattr(error, "strerror", None) or getattr(error, "detail", None) or error
        raise UserError(f"{path}: unreadable image ({first_line(detail)})") from error


def read_size(path: Path) -> tuple[int, int]:
    """Height and width, upright."""
    with _opened(path) as image:
        return image.height, image.width


def read_picture(path: Path) -> Picture:
    """Decode a picture and turn it upright. Palettes are expanded, and CMYK becomes RGB."""
    with _opened(path) as image:
        kinds = ("b-w", "grey16", "srgb", "rgb", "rgb16", "cmyk")
        if image.format not in ("uchar", "ushort") or image.interpretation not in kinds:
            raise UserError(f"{path}: {image.format} {image.interpretation} is not supported")
        icc = image.get("icc-profile-data") if image.get_typeof("icc-profile-data") else None
        if image.interpretation == "cmyk":
            top = 255 if image.format == "uchar" else 65535
            if icc:
                image, icc = image.icc_transform("srgb", depth=top.bit_length()), None
            else:
                rgb = ((top - image[:3]) * (top - image[3]) / top).rint().cast(image.format)
                image = rgb.bandjoin(image[4:]) if image.bands > 4 else rgb
        if image.bands > 4:
            raise UserError(f"{path}: has {image.bands} channels; at most 4 are supported")
        return Picture(image.numpy().reshape(image.height, image.width, image.bands), icc)


def read_rgb8(path: Path) -> np.ndarray:
    """A picture as training and scoring see it: [H, W, 3], 8 bits, without alpha."""
    pixels = read_picture(path).pixels
    pixels = pixels[..., :3] if pixels.shape[2] > 2 else pixels[..., [0, 0, 0]]
    if pixels.dtype == np.uint16:
        pixels = (pixels.astype(np.uint32) + 128) // 257
    return np.ascontiguousarray(pixels, np.uint8)


def check_format(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> Format:
    """The format that a file name asks for, if it can hold such a picture."""
    form = FORMATS[path.suffix.lower()]
    for fits, what in (
        (shape[2] in form.channels, "transparency"),
        (form.deep or dtype == np.uint8, "16 bits"),
        (max(shape[:2]) <= form.longest_side, f"a side over {form.longest_side} pixels"),
    ):
        if not fits:
            raise UserError(f"{path}: this format cannot hold {what}; use PNG or TIFF")
    return form


def encode(picture: Picture, path: Path) -> bytes:
    form = check_format(path, picture.pixels.shape, picture.pixels.dtype)
    if path.suffix.lower() == ".bmp":
        buffer, pixels = io.BytesIO(), picture.pixels
        Image.fromarray(pixels if pixels.shape[2] > 1 else pixels[..., 0]).save(buffer, "BMP")
        return buffer.getvalue()
    image = _to_vips(picture.pixels)
    if picture.icc:
        image.set_type(pyvips.GValue.blob_type, "icc-profile-data", picture.icc)
    try:
        return image.write_to_buffer(path.suffix.lower(), keep="icc", **form.options)
    except pyvips.Error as error:
        raise UserError(f"cannot write {path}: {first_line(error.detail or error)}") from error


def write_picture(picture: Picture, path: Path) -> None:
    data = encode(picture, path)
    with atomic_write(path, durable=False) as file:
        file.write(data)


def _to_vips(pixels: np.ndarray) -> pyvips.Image:
    kinds = ("b-w", "srgb") if pixels.dtype == np.uint8 else ("grey16", "rgb16")
    image = pyvips.Image.new_from_array(np.ascontiguousarray(pixels))
    return image.copy(interpretation=kinds[pixels.shape[2] > 2], xres=72 / 25.4, yres=72 / 25.4)
