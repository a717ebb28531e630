"""Transparency: keep the hidden colours from showing as a fringe."""

import cv2
import numpy as np


def bleed(colour: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Replace the colour [H, W, C] of fully transparent pixels by that of visible ones nearby."""
    if alpha.all() or not alpha.any():
        return colour
    _, labels = cv2.distanceTransformWithLabels(
        (alpha == 0).astype(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    palette = np.zeros((labels.max() + 1, colour.shape[2]), colour.dtype)
    palette[labels[alpha > 0]] = colour[alpha > 0]
    return palette[labels]
