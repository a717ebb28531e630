"""Cut an image that does not fit in memory into overlapping tiles, and blend their outputs."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..errors import UserError
from ..haat_arch import HAAT

LARGEST_ALIGNED_REGION = 256
LARGEST_GROUP = 96**2  # pixels that attend to each other


class Span(NamedTuple):
    """A tile's extent along one axis, in input pixels."""

    start: int
    stop: int
    shared: int  # with the tile before
    trim: int  # left to the next tile

    def weights(self, scale: int) -> np.ndarray:
        """How far each kept output pixel replaces the tile before: a ramp in mid-overlap."""
        at = (np.arange((self.stop - self.trim - self.start) * scale, dtype="f4") + 0.5) / scale
        return ((at / self.shared - 3 / 8) * 4).clip(0, 1) if self.shared else np.ones_like(at)


def has_grid(net: Any) -> bool:
    return hasattr(net, "grid_region") and any(
        "grid_msa" in name for name, _ in net.named_modules()
    )


def alignment(net: Any) -> int:
    """Tiles that start on multiples of this have the whole image's windows and grid regions."""
    has_regions = has_grid(net) and net.grid_region <= LARGEST_ALIGNED_REGION
    return math.lcm(net.window_size, net.grid_region if has_regions else 1)


def overlap(net: Any) -> int:
    """Input pixels that neighbouring tiles share. A HAAT with small windows sees less far."""
    is_short_sighted = isinstance(net, HAAT) and net.window_size <= 8
    return round_up(32 if is_short_sighted else 64, alignment(net))


def round_up(length: int, unit: int) -> int:
    return -(-length // unit) * unit


def spans(length: int, tile: int, overlap: int) -> list[Span]:
    """Tiles `tile` apart, each running on into the next."""
    starts = range(0, max(length - overlap, 1), tile)
    return [
        Span(
            start,
            min(start + tile + overlap, length),
            overlap if start else 0,
            0 if start == starts[-1] else overlap * 3 // 8,
        )
        for start in starts
    ]


def check_region(net: Any, height: int, width: int) -> None:
    """Grid-MSA's memory is quadratic in the area of a region, so a huge one is refused."""
    if not has_grid(net):
        return
    area = min(net.grid_region, height) * min(net.grid_region, width)
    if area > LARGEST_GROUP * net.grid_interval**2:
        side = math.isqrt(LARGEST_GROUP) * net.grid_interval
        raise UserError(f"grid_region {net.grid_region} is too large here; the limit is {side}")
