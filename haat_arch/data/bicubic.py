"""MATLAB's bicubic reduction, as DIV2K and the standard benchmarks use it."""

import cv2
import numpy as np


def crop_to_multiple(image: np.ndarray, multiple: int) -> np.ndarray:
    return image[: image.shape[0] // multiple * multiple, : image.shape[1] // multiple * multiple]


def shrink(image: np.ndarray, scale: int) -> np.ndarray:
    """Reduce uint8 [H, W, C], cropped to a multiple of the scale.

    Height goes first, then width, with a rounding to 8 bits after each. At a whole scale every
    output pixel has the same weights, so each pass is one filter. It is exact in float32: the
    weights are short binary fractions at x2, x4 and x8, and no sum comes near a tie at x3.
    """
    reach = 2 * scale
    x = np.abs(np.arange(-reach, reach + scale) - (scale - 1) / 2) / scale
    cubic = np.where(x <= 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    weights, one = (cubic * (x < 2) / scale).astype(np.float32), np.ones(1, np.float32)

    def filtered(x: np.ndarray, across: np.ndarray, down: np.ndarray) -> np.ndarray:
        anchor = (reach, 0) if down is one else (0, reach)
        y = cv2.sepFilter2D(x, cv2.CV_32F, across, down, None, anchor, 0.5, cv2.BORDER_REFLECT)
        kept = y[:, ::scale] if down is one else y[::scale]
        return kept.clip(0, 255).astype(np.uint8)

    cropped = np.ascontiguousarray(crop_to_multiple(image, scale))
    return np.atleast_3d(filtered(filtered(cropped, one, weights), weights, one))
