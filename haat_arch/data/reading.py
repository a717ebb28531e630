"""Read pictures whole: every channel, at its depth, with what says how it looks and prints.

Pillow reads most formats. It would cut PNG's colours to 8 bits and knows few kinds of TIFF, so
those go to libpng and tifffile.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import imagecodecs
import numpy as np
import simplejpeg
from PIL import Image

from ..errors import UserError, first_line
from .picture import UNSTATED_DPI, Picture

MAX_PIXELS = 2**27
MAX_SAMPLES = 4 * MAX_PIXELS
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "AVIF", "TIFF")
COLOUR_TAGS = (b"cICP", b"cHRM", b"gAMA", b"sRGB")
PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
ORIENTATION = 0x112


class Header(NamedTuple):
    height: int  # upright
    width: int
    channels: int  # without alpha
    dtype: str = "uint8"

    @property
    def sample_channels(self) -> int:
        """The channels of `Picture.samples()`."""
        return 3 if self.channels == 1 and self.dtype == "uint8" else self.channels


def read_header(path: str | Path) -> Header:
    with _naming(path), open(path, "rb") as file:
        start = file.read(41)
        file.seek(0)
        if start.startswith(PNG_START) and start[37:] == b"IDAT":  # no metadata: 5 times as fast
            width, height = struct.unpack(">II", start[16:24])
            _check_size(width, height)
            return Header(height, width, *_png_samples(start))
        if start.startswith(TIFF_STARTS):
            with _tiff(file) as (page, _, channels):
                size = _upright_size(page.imagelength, page.imagewidth, _tiff_orientation(page))
                if page.photometric.name in ("MINISBLACK", "RGB") and page.bitspersample > 1:
                    return Header(*size, channels - _has_alpha(page), page.dtype.name)
                return Header(*size, 3, "uint16" if page.bitspersample == 16 else "uint8")
        with _pillow(file) as image:
            size = _upright_size(image.height, image.width, _orientation(image))
            return (
                Header(*size, *_png_samples(start)) if image.format == "PNG" else Header(*size, 3)
            )


def read_picture(path: str | Path, strict: bool = False) -> Picture:
    """Decode a picture and turn it upright. Palettes, CMYK, YCbCr and Lab become RGB.

    `strict` also refuses a JPEG whose damage the decoder would paint over.
    """
    with _naming(path):
        data = Path(path).read_bytes()
    return decode(data, path, strict)


def decode(data: bytes, name: str | Path, strict: bool = False) -> Picture:
    with _naming(name):
        if strict and data.startswith(b"\xff\xd8"):
            read = _decode_whole_jpeg
        elif data.startswith(TIFF_STARTS):
            read = _decode_tiff
        else:
            read = _decode_other
        picture = read(data)
        if picture.pixels.dtype.kind == "f" and not np.isfinite(picture.pixels).all():
            raise _Refused("has values that are NaN or infinite; fill them in first")
        return picture


class _Refused(Exception):
    """A picture that is whole, but that we do not take."""


@contextmanager
def _naming(path: str | Path) -> Iterator[None]:
    try:
        yield
    except _Refused as error:
        raise UserError(f"{path}: {error}") from error
    except Image.DecompressionBombError as error:
        raise UserError(f"{path}: is over the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{path}: unreadable image (not a whole {', '.join(FORMATS)})") from error
    except MemoryError as error:
        raise UserError(f"{path}: does not fit in memory") from error
    except Exception as error:  # a damaged file can make a decoder raise nearly anything
        detail = getattr(error, "strerror", None) or first_line(error)
        raise UserError(f"{path}: unreadable image ({detail})") from error


def _check_size(width: int, height: int, channels: int = 1, frames: int = 1) -> None:
    if width * height > MAX_PIXELS:
        raise _Refused(f"{width}x{height} is over the limit of {MAX_PIXELS:,} pixels")
    if width * height * channels > MAX_SAMPLES:
        raise _Refused(f"{width}x{height}x{channels} is over the limit of {MAX_SAMPLES:,} values")
    if frames > 1:
        raise _Refused(f"has {frames} frames or pages; save them as separate files")


def _upright_size(height: int, width: int, orientation: int) -> tuple[int, int]:
    return (width, height) if orientation in (5, 6, 7, 8) else (height, width)


def _upright(picture: Picture, orientation: int) -> Picture:
    pixels, dpi = picture.pixels, picture.dpi
    if orientation in (5, 6, 7, 8):
        pixels, dpi = pixels.swapaxes(0, 1), (dpi[1], dpi[0])
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return picture._replace(pixels=np.ascontiguousarray(pixels), dpi=dpi)


def _stated_dpi(across: float, down: float) -> tuple[float, float]:
    return (float(across), float(down)) if 1 < across < 1e9 and 1 < down < 1e9 else UNSTATED_DPI


def _from_cmyk(picture: Picture) -> Picture:
    cmyk, top = np.ascontiguousarray(picture.pixels[..., :4]), np.iinfo(picture.pixels.dtype).max
    if picture.icc:
        srgb = imagecodecs.cms_profile("srgb")
        spaces: Any = {"colorspace": "cmyk", "outcolorspace": "rgb", "intent": 1}
        rgb = imagecodecs.cms_transform(cmyk, picture.icc, srgb, **spaces)
    else:
        rgb = np.rint((top - cmyk[..., :3]) * (1 - cmyk[..., 3:] / np.float32(top)))
    pixels = np.dstack([rgb.astype(cmyk.dtype), picture.pixels[..., 4:]])
    return picture._replace(pixels=pixels, icc=None)


# Through Pillow


@contextmanager
def _pillow(file: BinaryIO) -> Iterator[Image.Image]:
    with Image.open(file, formats=FORMATS) as image:
        # A camera's JPEG may carry previews, and `_tiff` has counted a TIFF's pages.
        frames = 1 if image.format in ("MPO", "TIFF") else getattr(image, "n_frames", 1)
        _check_size(image.width, image.height, frames=frames)
        yield image


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ORIENTATION, 1) if "exif" in image.info else 1


def _decode_other(data: bytes) -> Picture:
    with _pillow(io.BytesIO(data)) as image:
        icc, cmyk = image.info.get("icc_profile") or None, image.mode == "CMYK"
        tags = _png_colour_tags(data) if image.format == "PNG" else ()
        dpi = _stated_dpi(*image.info.get("dpi", UNSTATED_DPI))
        orientation = _orientation(image)
        if image.format == "PNG":
            pixels = imagecodecs.png_decode(data)
        elif image.mode in ("L", "LA", "RGB", "RGBA", "CMYK"):
            pixels = np.asarray(image)
        elif image.mode == "1":
            pixels = np.asarray(image.convert("L"))
        else:
            icc = None if image.mode == "LAB" else icc
            pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    picture = Picture.of_array(pixels)._replace(icc=icc, dpi=dpi, colour_tags=tags)
    return _upright(_from_cmyk(picture._replace(alpha=False)) if cmyk else picture, orientation)


def _decode_whole_jpeg(data: bytes) -> Picture:
    picture = _decode_other(data)
    try:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        if "Corrupt" in str(error):  # its other complaints are about harmless habits of cameras
            raise
    return picture


def _png_samples(start: bytes) -> tuple[int, str]:
    depth, has_colour = start[24], start[25] & 2
    return 3 if has_colour else 1, "uint16" if depth == 16 else "uint8"


def _png_colour_tags(data: bytes) -> tuple[tuple[bytes, bytes], ...]:
    tags, at = {}, 8
    while (name := data[at + 4 : at + 8]) not in (b"IDAT", b""):
        end = at + 8 + int.from_bytes(data[at : at + 4], "big")
        if name in COLOUR_TAGS:
            tags[name] = data[at + 8 : end]
        at = end + 4
    return tuple(tags.items())


# Through tifffile


@contextmanager
def _tiff(file: BinaryIO) -> Iterator[tuple[Any, Any, int]]:
    """The main page, the series of planes that it begins, and their number of channels."""
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        series = tiff.series[0]
        page: Any = series.keyframe
        sizes = dict(zip(series.axes, series.shape, strict=True))
        channels = sizes.get("C", 1) * sizes.get("S", 1)
        pages: Any = tiff.pages
        frames = sum(not (each.keyframe.is_reduced or each.keyframe.is_mask) for each in pages)
        _check_size(page.imagewidth, page.imagelength, channels, frames // sizes.get("C", 1))
        yield page, series, channels


def _tiff_orientation(page: Any) -> int:
    return int(page.tags.valueof(ORIENTATION, 1))


def _has_alpha(page: Any) -> bool:
    """A further channel is transparency only if the file says so, and if it is the only one."""
    return len(page.extrasamples) == 1 and page.extrasamples[0] in (1, 2)


def _decode_tiff(data: bytes) -> Picture:
    with _tiff(io.BytesIO(data)) as (page, series, channels):
        kind = page.photometric.name
        if kind not in ("MINISBLACK", "MINISWHITE", "RGB", "SEPARATED") or page.bitspersample < 8:
            return _decode_other(data)  # Pillow turns a TIFF upright by itself
        if page.dtype.kind not in "uif":
            raise _Refused(f"values of the type {page.dtype} are not supported")
        pixels = series.asarray(maxworkers=1)
        pixels = np.moveaxis(pixels, [series.axes.index("Y"), series.axes.index("X")], [0, 1])
        pixels = pixels.reshape(page.imagelength, page.imagewidth, channels)
        per_inch = {"INCH": 1, "CENTIMETER": 2.54}.get(getattr(page.resolutionunit, "name", ""), 0)
        dpi = _stated_dpi(*(per_inch * value for value in page.resolution))
        picture = Picture(pixels, page.iccprofile, _has_alpha(page), kind.startswith("MINIS"), dpi)
        top = 1.0 if pixels.dtype.kind == "f" else 2**page.bitspersample - 1
        if picture.alpha and page.extrasamples[0] == 1:  # the colours were multiplied by it
            straight = picture.opaque * (top / np.maximum(pixels[..., -1:], top * 1e-6))
            pixels[..., :-1] = straight if top == 1.0 else np.rint(straight).clip(max=top)
        if kind == "MINISWHITE":
            pixels[..., 0] = top - pixels[..., 0]
        if kind == "SEPARATED":
            picture = _from_cmyk(picture)
        return _upright(picture, _tiff_orientation(page))
