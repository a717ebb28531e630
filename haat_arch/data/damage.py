"""LR images as people have them: resampled in many ways, blurred, sharpened, noisy, compressed.

All is drawn from Python's and NumPy's global generators, which the trainer seeds for each sample.
"""

from __future__ import annotations

import io
import math
import random
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image, ImageFilter

from .bicubic import crop_to_multiple, shrink

ANTIALIASED = (
    Image.Resampling.BOX,
    Image.Resampling.BILINEAR,
    Image.Resampling.HAMMING,
    Image.Resampling.LANCZOS,
)
# These keep the centre to half an HR pixel. INTER_NEAREST shifts further, which no network can see.
ALIASED = (cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_LANCZOS4, cv2.INTER_NEAREST_EXACT)
CROPPED_LATER = 0.25  # of the compressed pictures


@dataclass(frozen=True)
class Damage:
    """The share of samples that stay `clean`, and among the others, the share with each harm."""

    clean: float = 0.25
    other_filter: float = 0.35
    no_antialiasing: float = 0.2
    blur: float = 0.15
    sharpen: float = 0.1
    noise: float = 0.3
    jpeg: float = 0.45
    webp: float = 0.1

    def reduce(self, high: np.ndarray, scale: int) -> np.ndarray:
        """8-bit RGB [H, W, 3] -> the same, `scale` times smaller."""
        high = np.ascontiguousarray(crop_to_multiple(high, scale))
        if random.random() < self.clean:
            return shrink(high, scale)
        if random.random() < self.blur:
            high = _blurred(high, scale)
        low = self._resampled(high, scale)
        if random.random() < self.sharpen:
            low = _sharpened(low)
        if random.random() < self.noise:
            low = _noisy(low)
        codec = random.random()
        if codec < self.jpeg:
            quality, subsampling = random.randint(30, 97), random.choice([0, 1, 2, 2, 2])
            return _compressed(low, "JPEG", quality=quality, subsampling=subsampling)
        if codec < self.jpeg + self.webp:
            return _compressed(low, "WEBP", quality=random.randint(40, 95))
        return low

    def _resampled(self, high: np.ndarray, scale: int) -> np.ndarray:
        size, kind = (high.shape[1] // scale, high.shape[0] // scale), random.random()
        if kind < self.no_antialiasing:
            return cv2.resize(high, size, interpolation=random.choice(ALIASED))
        if kind < self.no_antialiasing + self.other_filter:
            return np.asarray(Image.fromarray(high).resize(size, random.choice(ANTIALIASED)))
        return shrink(high, scale)


def _blurred(image: np.ndarray, scale: int) -> np.ndarray:
    from basicsr.data.degradations import random_bivariate_Gaussian

    sigmas, turns = (0.2 * scale, 0.6 * scale), (-math.pi, math.pi)
    is_round = random.random() < 0.7
    kernel = random_bivariate_Gaussian(4 * scale + 1, sigmas, sigmas, turns, isotropic=is_round)
    return cv2.filter2D(image, -1, kernel)


def _sharpened(image: np.ndarray) -> np.ndarray:
    mask = ImageFilter.UnsharpMask(random.uniform(0.5, 2), random.randint(30, 150), threshold=0)
    return np.asarray(Image.fromarray(image).filter(mask))


def _noisy(image: np.ndarray) -> np.ndarray:
    from basicsr.data.degradations import random_add_gaussian_noise, random_add_poisson_noise

    unit = image.astype(np.float32) / 255
    if random.random() < 0.75:
        unit = random_add_gaussian_noise(unit, sigma_range=(0.5, 16), gray_prob=0.3)
    else:
        unit = random_add_poisson_noise(unit, scale_range=(0.05, 1), gray_prob=0.3)
    return np.rint(unit * 255).astype(np.uint8)


def _compressed(image: np.ndarray, form: str, **options: int) -> np.ndarray:
    """The codec's blocks start at the corner, unless the picture was cropped afterwards."""
    top, left = np.random.randint(0, 16, 2) if random.random() < CROPPED_LATER else (0, 0)
    padded, buffer = cv2.copyMakeBorder(image, top, 0, left, 0, cv2.BORDER_REFLECT), io.BytesIO()
    Image.fromarray(padded).save(buffer, form, **options)
    return np.asarray(Image.open(buffer).convert("RGB"))[top:, left:]
