"""PSNR and SSIM by BasicSR's calculators, and whether a difference in them is real."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..data.picture import Levels

Scores = dict[str, float]

RESAMPLES = 10_000


def score(output: np.ndarray, original: np.ndarray, levels: Levels, scale: int) -> Scores:
    """Both protocols. One channel is scored as Y, and other counts than three as RGB is."""
    from basicsr.metrics import calculate_psnr, calculate_ssim

    channels, scores = output.shape[2], {}
    borders = {"y": scale, "rgb": 2 * scale}
    if channels != 3:
        del borders["rgb" if channels == 1 else "y"]
    images = levels.for_metrics(output), levels.for_metrics(original)
    for protocol, border in borders.items():
        for name, metric in ("psnr", calculate_psnr), ("ssim", calculate_ssim):
            value = metric(*images, border, test_y_channel=protocol == "y")
            scores[f"{name}_{protocol}"] = float(value)
    return scores


def mean(images: Mapping[str, Scores]) -> Scores:
    rows = list(images.values())
    return {key: statistics.fmean(row[key] for row in rows) for key in rows[0]}


def bicubic(low: np.ndarray, levels: Levels, scale: int, dtype: np.dtype) -> np.ndarray:
    from basicsr.utils.matlab_functions import imresize

    return levels.from_unit(imresize(levels.to_unit(low), scale), dtype)


class Lead(NamedTuple):
    """By how much one model's PSNR lies above another's."""

    mean: float
    low: float  # the 95% interval of the mean, from resampling the images
    high: float
    won: float  # the share of the images; a tie counts as half

    @classmethod
    def of(cls, ours: Mapping[str, Scores], theirs: Mapping[str, Scores], key: str) -> Lead:
        pairs = [(ours[name][key], theirs[name][key]) for name in ours]
        leads = np.array([0.0 if one == other else one - other for one, other in pairs])
        generator = np.random.default_rng(0)
        with np.errstate(invalid="ignore"):  # a perfect image scores infinity
            means = [generator.choice(leads, len(leads)).mean() for _ in range(RESAMPLES)]
            low, high = np.percentile(means, [2.5, 97.5])
            return cls(float(leads.mean()), low, high, float(np.sign(leads).mean() + 1) / 2)
