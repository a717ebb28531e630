"""`haat lam`: local attribution maps (Gu and Dong, CVPR 2021).

The input moves from a blurred copy of itself to the sharp one. Along that path, each pixel is
credited with its share of the change in how much detail one patch of the output has.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..data.bicubic import shrink
from ..data.originals import require_size
from ..data.picture import Levels
from ..data.reading import read_picture
from ..data.writing import FORMATS, write_picture
from ..devices import tf32
from ..errors import UserError
from ..outputs import Inputs, Stamp, claim
from .sheet import SIDE, draw_grid, for_display

SIGMA, KERNEL = 1.2, 9  # the blur at the path's start, in input pixels
RED = np.array([200, 0, 0], np.float32)


class Patch(NamedTuple):
    """A square of the output."""

    left: int
    top: int
    side: int


def detail(output: Tensor, patch: Patch) -> Tensor:
    """The size of the gradient of [C, H, W], summed over the patch and the channels."""
    x = output[:, patch.top :, patch.left :][:, : patch.side + 1, : patch.side + 1]
    down, right = x[:, 1:, :-1] - x[:, :-1, :-1], x[:, :-1, 1:] - x[:, :-1, :-1]
    return torch.linalg.vector_norm(torch.stack([down, right]), dim=0).sum()


def blurred(image: np.ndarray, sigma: float) -> np.ndarray:
    if sigma == 0:
        return image
    return np.dstack(
        [cv2.GaussianBlur(x, (KERNEL, KERNEL), sigma) for x in image.transpose(2, 0, 1)]
    )


def attribution(
    net: Any, image: np.ndarray, patch: Patch, steps: int = 50, label: str = ""
) -> np.ndarray:
    """For an input [H, W, C] in [0, 1], each pixel's share [H, W] of the detail's change."""
    weight = next(net.parameters())
    total: np.ndarray = np.zeros(image.shape)
    path = [blurred(image, SIGMA * (1 - step / steps)) for step in range(steps + 1)]
    with tf32(False):
        for start, end in tqdm(itertools.pairwise(path), label, steps, leave=False, disable=None):
            x = torch.from_numpy((start + end) / 2).to(weight).permute(2, 0, 1).requires_grad_()
            (slope,) = torch.autograd.grad(detail(net(x[None])[0], patch), x)
            total += slope.permute(1, 2, 0).cpu().numpy() * (end - start)
    return total.sum(2)


def diffusion_index(shares: np.ndarray) -> float:
    """100 (1 - Gini): near 0 if one pixel does all the work, and 100 if all do the same."""
    ordered = np.sort(np.abs(shares), axis=None)
    if not ordered.any():
        return 0.0
    count = len(ordered)
    gini = ((2 * np.arange(1, count + 1) - count - 1) * ordered).sum() / (count * ordered.sum())
    return float(100 * (1 - gini))


def draw_maps(
    nets: Mapping[str, Any],
    source: Path,
    at: tuple[int, int],
    out: Path,
    *,
    size: int,
    patch_side: int,
    steps: int,
    overwrite: bool,
) -> dict[str, float]:
    """Draw each network's map for the patch around a point of an HR image. Gives their indices."""
    if out.suffix.lower() not in FORMATS:
        raise UserError(f"-o {out}: end the name in one of {' '.join(FORMATS)}")
    Inputs([source]).keep_out(out)
    claim(out, "lam", overwrite)
    kinds = {(net.upscale, net.in_chans) for net in nets.values()}
    if len(kinds) > 1:
        raise UserError("the models differ in scale or channels, so their maps would not compare")
    ((scale, channels),) = kinds
    high, low, patch = _surroundings(source, at, scale, channels, size, patch_side)
    levels = Levels.of([high])
    image, original = levels.to_unit(low), for_display(high, levels)

    indices = {}
    maps = [(f"{source.name} at {at[0]}, {at[1]}", _boxed(original, patch))]
    overlays = [("input", _boxed(_enlarged(for_display(low, levels), scale), patch))]
    for label, net in nets.items():
        shares = np.abs(attribution(net.requires_grad_(False), image, patch, steps, label))
        if not np.isfinite(shares).all():
            raise UserError(f"{label}: its gradient is not finite")
        indices[label] = diffusion_index(shares)
        # The square root lets the faint pixels show, which are the ones that tell of reach.
        strength = _enlarged(np.sqrt(shares / max(shares.max(), 1e-30))[..., None], scale)
        faded = np.full_like(original, 128) + original.mean(2, keepdims=True) / 2
        for row, caption, ground in (
            (maps, f"DI {indices[label]:.2f}: {label}", np.full_like(original, 255)),
            (overlays, "over the picture", faded),
        ):
            row.append((caption, _boxed(ground + strength * (RED - ground), patch)))
    write_picture(draw_grid([maps, overlays]), out, Stamp("lam"))
    return indices


def _surroundings(
    source: Path, at: tuple[int, int], scale: int, channels: int, size: int, side: int
) -> tuple[np.ndarray, np.ndarray, Patch]:
    """The HR square around a point, its reduction, and the patch within it."""
    high = read_picture(source, strict=True).samples(channels)
    if channels == 1 and high.shape[2] == 3:
        high = high.mean(2, keepdims=True).astype(high.dtype)
    if high.shape[2] != channels:
        raise UserError(f"{source}: has {high.shape[2]} channels, and the model takes {channels}")
    if not (0 <= at[0] < high.shape[1] and 0 <= at[1] < high.shape[0]):
        raise UserError(
            f"--at {at[0]} {at[1]} lies outside the {high.shape[1]}x{high.shape[0]} image"
        )
    require_size(source, high.shape, side + 2 * scale)
    if size < side + 2 * scale:
        raise UserError(f"--size must be at least {side + 2 * scale} for a patch of {side}")
    low, spans, corner = shrink(high, scale), [], []
    for centre, length in (at[1], low.shape[0]), (at[0], low.shape[1]):
        extent = min(size // scale, length)
        start = min(max(centre // scale - extent // 2, 0), length - extent)
        spans.append((start, start + extent))
        corner.append(min(max(centre - start * scale - side // 2, 0), extent * scale - side - 1))
    (top, bottom), (left, right) = spans
    square = high[top * scale : bottom * scale, left * scale : right * scale]
    return square, low[top:bottom, left:right], Patch(corner[1], corner[0], side)


def _enlarged(image: np.ndarray, scale: int) -> np.ndarray:
    return image.repeat(scale, 0).repeat(scale, 1)


def _boxed(image: np.ndarray, patch: Patch) -> np.ndarray:
    zoom = SIDE / max(image.shape[:2])
    shown = cv2.resize(
        image.astype(np.uint8), None, fx=zoom, fy=zoom, interpolation=cv2.INTER_NEAREST_EXACT
    )
    start = round(patch.left * zoom), round(patch.top * zoom)
    end = round((patch.left + patch.side) * zoom), round((patch.top + patch.side) * zoom)
    return cv2.rectangle(shown, start, end, (0, 90, 255), 2)
