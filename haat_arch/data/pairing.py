"""Which LR image belongs to an HR image, and whether the two line up."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from ..errors import UserError
from .bicubic import crop_to_multiple

HR_MARK = re.compile(r"(?<![A-Za-z])(HR|GT|hr|gt)(?=(_s\d+)?$)")


def match_names(
    high: Sequence[str],
    low: Sequence[str],
    scale: int,
    folders: tuple[str | Path, str | Path],
    template: str | None = None,
) -> list[str]:
    """For each name in the HR folder, its own name in the LR folder."""
    free, by_stem = set(low), dict[str, list[str]]()
    for name in low:
        by_stem.setdefault(os.path.splitext(name)[0], []).append(name)
    matched = []
    for name in high:
        stem, suffix = os.path.splitext(name)
        wanted = [template.replace("{}", stem)] if template else _usual_stems(stem, scale)
        found = next((each for each in wanted if each in by_stem), wanted[0])
        matches = by_stem.get(found, [])
        if found + suffix in matches:
            matches = [found + suffix]
        if len(matches) != 1 or matches[0] not in free:
            raise UserError(
                f"{os.path.join(folders[0], name)} has no LR image of its own, "
                f"{found}{suffix} in {folders[1]}"
            )
        free.remove(matches[0])
        matched.append(matches[0])
    return matched


def _usual_stems(stem: str, scale: int) -> list[str]:
    """baby, babyx4, baby_x4, baby_LRBI_x4, and img_001_SRF_4_LR for img_001_SRF_4_HR."""
    stems = [stem, *(f"{stem}{end}{scale}" for end in ("x", "_x", "X", "_LRBI_x")), f"{stem}_LR"]
    stems.append(re.sub(r"_HR_x(?=\d$)", "_LRBI_x", stem))
    if mark := HR_MARK.search(stem):
        marks = ("LR", "LQ") if mark[0].isupper() else ("lr", "lq")
        stems += [HR_MARK.sub(other, stem) for other in marks]
    return stems


def split_mixed(names: Sequence[str]) -> tuple[list[str], list[str]] | None:
    """The HR and the LR names of a folder that holds both, told apart as in image_SRF_4.

    Other versions of a pair, such as `img_001_SRF_4_bicubic.png`, are in neither list.
    """
    stems = {name: os.path.splitext(name)[0] for name in names}
    marked = [name for name in names if HR_MARK.search(stems[name])]
    wanted = {stem for name in marked for stem in _usual_stems(stems[name], 1)[-2:]}
    low = [name for name in names if stems[name] in wanted]
    if not low:
        return None
    paired = {_without_last_word(stems[name]) for name in marked + low}
    unrelated = [name for name in names if _without_last_word(stems[name]) not in paired]
    return sorted(marked + unrelated), low


def _without_last_word(stem: str) -> str:
    return re.sub(r"[A-Za-z0-9]+$", "", stem) or stem


def check_sizes(high: Sequence[int], low: Sequence[int], scale: int, label: object) -> None:
    if (high[0] // scale, high[1] // scale) != (low[0], low[1]):
        raise UserError(
            f"{label} is {high[1]}x{high[0]} and its LR image {low[1]}x{low[0]}, "
            f"which is not a scale of {scale}"
        )


def check_alignment(high: np.ndarray, low: np.ndarray, scale: int, label: object) -> None:
    """Refuse an LR image that shows something else, or that was stretched to its size.

    Blur, noise, another brightness and a shift that is the same everywhere all pass.
    """
    check_sizes(high.shape, low.shape, scale, label)
    if min(low.shape[:2]) < 8:
        return
    large, small = _grey(high), _grey(low)
    cropped = _resized(crop_to_multiple(large, scale), small.shape)
    outlines = _resized(cropped, (8, 8)), _resized(small, (8, 8))
    has_outlines = outlines[0].std() > 0.1 * np.ptp(large) > 0 and outlines[1].std() > 0
    if has_outlines and abs(_correlation(*outlines)) < 0.3:
        raise UserError(f"{label} and its LR image do not show the same picture")
    if large.shape != crop_to_multiple(large, scale).shape:
        stretched = _resized(large, small.shape)
        miss_cropped, miss_stretched = (1 - _correlation(x, small) for x in (cropped, stretched))
        if miss_stretched < 0.8 * miss_cropped - 1e-5:
            raise UserError(
                f"{label} and its LR image are misaligned: the LR image was resized from the "
                f"whole picture, whose sides are no multiples of {scale}. Crop first, then "
                "reduce, as haat prepare does"
            )


def _grey(image: np.ndarray) -> np.ndarray:
    """The middle channel, which is green in a colour picture."""
    return image[..., (image.shape[2] - 1) // 2].astype(np.float32)


def _resized(image: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return cv2.resize(image, (shape[1], shape[0]), interpolation=cv2.INTER_AREA)


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    a, b = ((x - x.mean(dtype=np.float64)).astype(np.float64) for x in (one, other))
    return float((a * b).sum() / max(np.sqrt((a * a).sum() * (b * b).sum()), 1e-30))
