"""MATLAB's bicubic reduction, as DIV2K and the standard benchmarks use it."""

import cv2
import numpy as np


def crop_to_multiple(image: np.ndarray, multiple: int) -> np.ndarray:
    return image[: image.shape[0] // multiple * multiple, : image.shape[1] // multiple * multiple]


def shrink(image: np.ndarray, scale: int) -> np.ndarray:
    """Reduce [H, W, C], cropped to a multiple of the scale, to an array of the same type.

    Height goes first, then width, and integers are rounded after each. At a whole scale every
    output pixel has the same weights, so each pass is one filter. For 8 bits, float32 is exact:
    the weights are short binary fractions at x2, x4 and x8, and no sum comes near a tie at x3.
    """
    reach = 2 * scale
    x = np.abs(np.arange(-reach, reach + scale) - (scale - 1) / 2) / scale
    cubic = np.where(x <= 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    weights = cubic * (x < 2) / scale

    cropped = crop_to_multiple(image, scale)
    # OpenCV limits the channels of an image.
    groups = [cropped[..., first : first + 4] for first in range(0, image.shape[2], 4)]
    lower = (_reduce_axis(np.ascontiguousarray(group), weights, scale, 0) for group in groups)
    return np.dstack([_reduce_axis(group, weights, scale, 1) for group in lower])


def _reduce_axis(image: np.ndarray, weights: np.ndarray, scale: int, axis: int) -> np.ndarray:
    dtype, reach = image.dtype, 2 * scale
    if dtype == np.uint8:
        weights, depth = weights.astype(np.float32), cv2.CV_32F
    else:
        image, depth = image.astype(np.float64), cv2.CV_64F
    one, rounding = np.ones(1, weights.dtype), 0 if dtype.kind == "f" else 0.5
    across, down, anchor = (weights, one, (reach, 0)) if axis else (one, weights, (0, reach))
    whole = cv2.sepFilter2D(image, depth, across, down, None, anchor, rounding, cv2.BORDER_REFLECT)
    kept = whole[:, ::scale] if axis else whole[::scale]
    if dtype.kind == "i":
        kept = np.floor(kept)  # the cast rounds towards zero
    if dtype.kind != "f":
        kept = kept.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return kept.astype(dtype)
