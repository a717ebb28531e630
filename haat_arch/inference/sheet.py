"""Pictures side by side, with captions."""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..data.picture import BYTE, Levels, Picture

CROP, SIDE, CAPTION, GAP = 128, 384, 28, 6


def telling_crops(images: Sequence[np.ndarray], levels: Levels) -> list[np.ndarray]:
    """The same square of each, where the first is furthest from the last, as 8-bit RGB."""
    baseline, original = images[0], images[-1]
    side = min(CROP, *original.shape[:2])
    error = np.abs(baseline.astype(np.float32) - original).sum(2, dtype=np.float32)
    sums = cv2.blur(error, (side, side), anchor=(0, 0))
    sums = sums[: len(error) - side + 1, : error.shape[1] - side + 1]
    top, left = np.unravel_index(sums.argmax(), sums.shape)
    return [for_display(image[top : top + side, left : left + side], levels) for image in images]


def for_display(pixels: np.ndarray, levels: Levels) -> np.ndarray:
    shown = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]
    return BYTE.from_unit(levels.to_unit(shown), np.dtype(np.uint8))


def draw_sheet(columns: Sequence[str], rows: Sequence[tuple[str, list[np.ndarray]]]) -> Picture:
    return draw_grid(
        [
            [(f"{name}: {title}", crop) for title, crop in zip(columns, crops, strict=True)]
            for name, crops in rows
        ]
    )


def draw_grid(rows: Sequence[Sequence[tuple[str, np.ndarray]]]) -> Picture:
    """Rows of captions and 8-bit RGB images, each enlarged to fill its square."""
    size = len(rows[0]) * (SIDE + GAP) + GAP, len(rows) * (SIDE + CAPTION) + GAP
    sheet, font = Image.new("RGB", size, "white"), ImageFont.load_default(16)
    for row, cells in enumerate(rows):
        for column, (caption, image) in enumerate(cells):
            cell = Image.new("RGB", (SIDE, CAPTION + SIDE), "white")  # a long caption ends at it
            text = " ".join(caption.encode("ascii", "replace").decode().split())
            ImageDraw.Draw(cell).text((0, 6), text, "black", font)
            zoom = SIDE / max(image.shape[:2])
            zoomed = cv2.resize(
                image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_NEAREST_EXACT
            )
            cell.paste(Image.fromarray(zoomed), (0, CAPTION))
            sheet.paste(cell, (GAP + column * (SIDE + GAP), row * (SIDE + CAPTION)))
    return Picture(np.asarray(sheet))
