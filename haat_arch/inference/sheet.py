"""A picture of zoomed crops side by side."""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..data.images import Picture

CROP, ZOOM, CAPTION, GAP = 128, 3, 28, 6


def telling_crops(
    baseline: np.ndarray, output: np.ndarray, original: np.ndarray
) -> list[np.ndarray]:
    """The same square of each, where the baseline is furthest from the original."""
    side = min(CROP, *original.shape[:2])
    error = np.abs(baseline.astype(np.float32) - original).sum(2)
    sums = cv2.blur(error, (side, side), anchor=(0, 0))
    sums = sums[: len(error) - side + 1, : error.shape[1] - side + 1]
    top, left = np.unravel_index(sums.argmax(), sums.shape)
    return [x[top : top + side, left : left + side].copy() for x in (baseline, output, original)]


def draw_sheet(columns: Sequence[str], rows: Sequence[tuple[str, list[np.ndarray]]]) -> Picture:
    side = CROP * ZOOM
    size = len(columns) * (side + GAP) + GAP, len(rows) * (side + CAPTION) + GAP
    sheet = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(16)
    for row, (name, crops) in enumerate(rows):
        for column, (title, crop) in enumerate(zip(columns, crops, strict=True)):
            x, y = GAP + column * (side + GAP), row * (side + CAPTION)
            caption = f"{name}: {title}".encode("ascii", "replace").decode()
            pen.text((x, y + 6), " ".join(caption.split()), "black", font)
            zoomed = cv2.resize(crop, (side, side), interpolation=cv2.INTER_NEAREST)
            sheet.paste(Image.fromarray(zoomed), (x, y + CAPTION))
    return Picture(np.asarray(sheet))
