"""A picture in memory, and the range of its values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..errors import UserError

UNSTATED_DPI = (72.0, 72.0)


class Picture(NamedTuple):
    pixels: np.ndarray  # [H, W, C], as the file has them: integers or floats
    icc: bytes | None = None
    alpha: bool = False  # the last channel is transparency
    bands: bool = False  # the first three channels are measurements, not red, green and blue
    dpi: tuple[float, float] = UNSTATED_DPI
    colour_tags: tuple[tuple[bytes, bytes], ...] = ()  # PNG's chunks, such as gAMA and cICP

    @classmethod
    def of_array(cls, pixels: np.ndarray) -> Picture:
        """An array's channels are grey or RGB, then alpha; five or more are bands."""
        pixels = np.atleast_3d(pixels)
        return cls(pixels, alpha=pixels.shape[2] in (2, 4), bands=pixels.shape[2] > 4)

    @property
    def opaque(self) -> np.ndarray:
        return self.pixels[..., :-1] if self.alpha else self.pixels

    def samples(self, channels: int | None = None) -> np.ndarray:
        """The pixels as training and scoring see them, with `channels` channels if they can.

        Alpha counts only if it makes up that number. Grey becomes RGB if three channels are asked
        for, or if it has 8 bits, which is how BasicSR reads it.
        """
        pixels = self.pixels if self.pixels.shape[2] == channels else self.opaque
        if pixels.shape[2] == 1 and (channels == 3 or pixels.dtype == np.uint8):
            return pixels.repeat(3, 2)
        return pixels


class Levels(NamedTuple):
    """The values that a network sees as 0 and 1. PSNR is taken against their distance, the peak."""

    low: float
    high: float

    @classmethod
    def of(cls, images: Iterable[np.ndarray], peak: float | None = None) -> Levels:
        """For integers, the fewest of 8, 10, 12, ... bits that hold the data.

        For floats, 0 to 1 if that holds the data, and otherwise its range. `peak` overrides either.
        """
        low, high, kinds = 0.0, 0.0, set()
        for image in images:
            if image.dtype != np.uint8:
                low, high = min(low, float(image.min())), max(high, float(image.max()))
                kinds.add(image.dtype.kind == "f")
        if len(kinds) > 1:
            raise UserError("some images hold floats and others deep integers; keep them apart")
        if peak and kinds:
            low = low if low < -peak / 8 else 0.0  # less than that is a filter's overshoot
            return cls(low, low + peak)
        if True in kinds:
            return cls(low, max(high, 1.0))
        bits = max(int(high - low).bit_length(), 8)
        return cls(low, low + 2 ** (bits + bits % 2) - 1)

    @property
    def peak(self) -> float:
        return self.high - self.low

    def for_type(self, dtype: np.dtype) -> Levels:
        """Among deeper images, one of 8 bits keeps its own range."""
        return BYTE if dtype == np.uint8 else self

    def to_unit(self, pixels: np.ndarray) -> np.ndarray:
        low, high = self.for_type(pixels.dtype)
        unit = pixels.astype(np.float32, order="C")
        if low:
            unit -= np.float32(low)
        unit /= np.float32(high - low)
        return unit

    def from_unit(self, unit: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Clipped to the levels and, for integers, rounded."""
        low, high = self.for_type(dtype)
        values = unit.clip(0, 1).astype(np.promote_types(dtype, np.float32), copy=False)
        values *= high - low
        if low:
            values += low
        if np.dtype(dtype).kind != "f":
            np.rint(values.clip(max=np.iinfo(dtype).max, out=values), out=values)
        return values.astype(dtype, order="C")

    def for_metrics(self, pixels: np.ndarray) -> np.ndarray:
        """What BasicSR's calculators take: BGR, with a peak of 255."""
        values = pixels if pixels.dtype == np.uint8 else self.to_unit(pixels) * np.float64(255)
        return values[..., ::-1] if pixels.shape[2] == 3 else values


BYTE = Levels(0, 255)
