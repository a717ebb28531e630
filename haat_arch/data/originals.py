"""An HR image with its LR images, as `haat prepare` and `haat evaluate` read them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from .bicubic import shrink
from .layouts import DataSet
from .pairing import check_alignment
from .reading import read_picture


class Original(NamedTuple):
    path: Path
    reductions: dict[int, Path]  # the user's, by scale

    def read(self, channels: int | None = None, keep_alpha: bool = False) -> np.ndarray:
        picture = read_picture(self.path, strict=True)
        return picture.pixels if keep_alpha and picture.alpha else picture.samples(channels)

    def reduced(self, high: np.ndarray, scale: int) -> np.ndarray:
        """The user's LR image if there is one, and otherwise the bicubic reduction."""
        require_size(self.path, high.shape, scale)
        if scale not in self.reductions:
            return shrink(high, scale)
        low = read_picture(self.reductions[scale], strict=True).samples(high.shape[2])
        if high.shape[2] == 1 and low.dtype == np.uint8:
            low = low[..., :1]
        if low.shape[2] != high.shape[2]:
            raise UserError(f"{self.path} and {self.reductions[scale]} differ in their channels")
        check_alignment(high, low, scale, self.path)
        return low


def originals_of(dataset: DataSet) -> list[Original]:
    return [
        Original(path, {scale: paths[index] for scale, paths in dataset.reductions.items()})
        for index, path in enumerate(dataset.images)
    ]


def require_size(path: Path, shape: Sequence[int], least: int) -> None:
    if min(shape[:2]) < least:
        raise UserError(f"{path}: {shape[1]}x{shape[0]} is too small; a side needs {least} pixels")
