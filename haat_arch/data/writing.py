"""Write pictures so that they show in the same colours and print at the size that they state."""

from __future__ import annotations

import io
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from PIL import Image

from ..errors import UserError, first_line
from ..files import atomic_write
from ..outputs import Stamp
from .picture import Picture

PNG_HEADER_END, PNG_TRAILER, JFIF_HEADER_END = 33, 12, 20
# What a PNG's colour tags hold when they describe sRGB, which is what no tag at all means.
SRGB_TAGS = {
    b"gAMA": (45455,),
    b"cHRM": (31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000),
    b"cICP": (0x010D0001,),
}


def _png(picture: Picture, stamp: Stamp | None) -> bytes:
    def chunk(name: bytes, body: bytes) -> bytes:
        return (
            struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        )

    pixels = np.ascontiguousarray(picture.pixels)
    data = imagecodecs.png_encode(pixels, level=1, filter=imagecodecs.PNG.FILTER.UP, strategy=3)
    per_metre = (min(round(dpi / 0.0254), 2**31 - 1) for dpi in picture.dpi)
    tags = [*picture.colour_tags, (b"pHYs", struct.pack(">IIB", *per_metre, 1))]
    if picture.icc:
        tags.append((b"iCCP", b"icc\0\0" + zlib.compress(picture.icc)))
    parts = [data[:PNG_HEADER_END], *(chunk(*tag) for tag in tags)]
    parts += [data[PNG_HEADER_END:-PNG_TRAILER], data[-PNG_TRAILER:]]
    if stamp:
        size = sum(map(len, parts)) + len(chunk(b"tEXt", b"Software\0" + stamp.text(0)))
        parts.insert(-1, chunk(b"tEXt", b"Software\0" + stamp.text(size)))
    return b"".join(parts)


def _tiff(picture: Picture, stamp: Stamp | None, compression: str | None = "zlib") -> bytes:
    import tifffile

    pixels, buffer = picture.pixels, io.BytesIO()
    colour = picture.opaque.shape[2] >= 3 and not picture.bands
    extra = ["unspecified"] * (pixels.shape[2] - (3 if colour else 1))
    if picture.alpha:
        extra[-1] = "unassalpha"
    tifffile.imwrite(
        buffer,
        pixels if pixels.shape[2] > 1 else pixels[..., 0],
        photometric="rgb" if colour else "minisblack",
        planarconfig="contig" if pixels.shape[2] > 1 else None,
        extrasamples=extra,
        compression=compression,
        predictor=bool(compression) and pixels.dtype.kind != "f" and pixels.itemsize < 8,
        iccprofile=picture.icc,
        resolution=picture.dpi,
        resolutionunit="inch",
        metadata=None,
    )
    return stamp.appended_to(buffer.getvalue()) if stamp else buffer.getvalue()


def plain_tiff(picture: Picture) -> bytes:
    return _tiff(picture, None, compression=None)


def _through_pillow(picture: Picture, name: str, **options: Any) -> bytes:
    pixels, buffer = picture.pixels, io.BytesIO()
    image = Image.fromarray(pixels if pixels.shape[2] > 1 else pixels[..., 0])
    dpi = [min(value, 65535) for value in picture.dpi]
    image.save(buffer, name, icc_profile=picture.icc, dpi=tuple(dpi), **options)
    return buffer.getvalue()


def _jpeg(picture: Picture, stamp: Stamp | None) -> bytes:
    data = _through_pillow(picture, "JPEG", quality=95, subsampling=0)
    if not stamp:
        return data
    comment = b"\xff\xfe" + struct.pack(">H", 2 + len(stamp.text(0)))
    comment += stamp.text(len(data) + len(comment) + len(stamp.text(0)))
    return data[:JFIF_HEADER_END] + comment + data[JFIF_HEADER_END:]


def _webp(picture: Picture, stamp: Stamp | None) -> bytes:
    if not stamp:
        return _through_pillow(picture, "WEBP", lossless=True, exact=True)
    xmp = b'<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="' + stamp.text(0) + b'"/>'
    data = _through_pillow(picture, "WEBP", lossless=True, exact=True, xmp=xmp)
    return data.replace(stamp.text(0), stamp.text(len(data)))


def _bmp(picture: Picture, stamp: Stamp | None) -> bytes:
    data = _through_pillow(picture, "BMP")
    return stamp.appended_to(data) if stamp else data


class Format(NamedTuple):
    encode: Callable[[Picture, Stamp | None], bytes]
    alpha: bool = True
    dtypes: tuple[str, ...] = ("uint8",)
    longest_side: int = 2**31 - 1


FORMATS = {
    ".png": Format(_png, dtypes=("uint8", "uint16")),
    ".tif": Format(_tiff),
    ".tiff": Format(_tiff),
    ".webp": Format(_webp, longest_side=16383),
    ".jpg": Format(_jpeg, alpha=False, longest_side=65500),
    ".jpeg": Format(_jpeg, alpha=False, longest_side=65500),
    ".bmp": Format(_bmp, alpha=False),
}


def lossless_suffix(channels: int, dtype: str | np.dtype) -> str:
    """PNG if it can hold so many channels, alpha aside, of that type."""
    return ".png" if channels in (1, 3) and dtype in FORMATS[".png"].dtypes else ".tiff"


def check_format(path: Path, picture: Picture, scale: float = 1) -> None:
    """Refuse a file name whose format cannot hold the picture, enlarged by `scale`."""
    form, (height, width, channels) = FORMATS[path.suffix.lower()], picture.opaque.shape
    dtype, problem, advice = picture.pixels.dtype, None, "PNG or TIFF"
    if form.encode is not _png and not picture.icc and not _tags_say_srgb(picture):
        problem, advice = "this picture's colour tags", "PNG"
    elif form.encode is _tiff:
        pass
    elif lossless_suffix(channels, dtype) != ".png":
        problem, advice = f"{channels} channels of {dtype}", "TIFF"
    elif picture.alpha and not form.alpha:
        problem = "transparency"
    elif dtype not in form.dtypes:
        problem = "16 bits"
    elif max(height, width) * scale > form.longest_side:
        problem = f"a side over {form.longest_side} pixels"
    elif form.encode is _bmp and picture.icc and b"sRGB" not in picture.icc.replace(b"\0", b""):
        problem = "a colour profile"
    if problem:
        raise UserError(f"{path}: this format cannot hold {problem}; use {advice}")


def _tags_say_srgb(picture: Picture) -> bool:
    for name, body in picture.colour_tags:
        if wanted := SRGB_TAGS.get(name):
            if len(body) != 4 * len(wanted):
                return False
            if not np.allclose(np.frombuffer(body, ">u4"), wanted, rtol=0, atol=100):
                return False
    return True


def encode(picture: Picture, path: Path, stamp: Stamp | None = None) -> bytes:
    check_format(path, picture)
    try:
        return FORMATS[path.suffix.lower()].encode(picture, stamp)
    except (MemoryError, OSError, RuntimeError, ValueError) as error:
        raise UserError(f"cannot write {path}: {first_line(error)}") from error


def write_picture(picture: Picture, path: Path, stamp: Stamp | None = None) -> None:
    data = encode(picture, path, stamp)
    with atomic_write(path, durable=False) as file:
        file.write(data)
