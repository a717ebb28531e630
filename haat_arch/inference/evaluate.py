"""`haat evaluate`: PSNR and SSIM by both protocols, with BasicSR's calculators."""

from __future__ import annotations

import os
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ..data.images import FORMATS, Picture, distinct_names, read_rgb8, write_picture
from ..data.listing import image_names
from ..data.prepare import benchmark_images, make_pair
from ..errors import UserError
from ..files import refuse_existing
from ..parallel import map_ahead
from ..plugin import require_basicsr
from .arrays import Upscaler
from .sheet import draw_sheet, telling_crops

Scores = dict[str, float]
PairReader = Callable[[], tuple[np.ndarray, np.ndarray]]


class Result(NamedTuple):
    dataset: str
    scale: int
    model: str
    images: dict[str, Scores]
    bicubic: dict[str, Scores]


def mean(images: dict[str, Scores]) -> Scores:
    rows = list(images.values())
    return {key: statistics.fmean(row[key] for row in rows) for key in rows[0]}


def evaluate(
    upscaler: Upscaler | None,
    label: str,
    folders: Sequence[Path],
    scale: int,
    save: Path | None = None,
    sheet: Path | None = None,
    overwrite: bool = False,
) -> list[Result]:
    """Score a network, or without one just bicubic, on each folder."""
    readers = [_pairs(folder, scale) for folder in folders]
    names = [_dataset_name(folder) for folder in folders]
    homes = [f"{name}_{n + 1}" if names.count(name) > 1 else name for n, name in enumerate(names)]
    if sheet and sheet.suffix.lower() not in FORMATS:
        raise UserError(f"--sheet {sheet}: the name must end in one of {' '.join(FORMATS)}")
    for home, pairs in zip(homes, readers, strict=True):
        for path in [sheet, *(save and save / home / f"{name}.png" for name in pairs)]:
            if path:
                refuse_existing(path, overwrite)
    require_basicsr()

    results, crops = [], []
    for dataset, home, pairs in zip(names, homes, readers, strict=True):
        result = Result(dataset, scale, label, {}, {})
        read = map_ahead(lambda reader: reader(), pairs.values(), 1)
        for name, pair in zip(tqdm(pairs, dataset, leave=False, disable=None), read, strict=True):
            if isinstance(pair, UserError):
                raise pair
            low, high = pair
            if min(high.shape[:2]) < (least := 4 * scale + 11):
                raise UserError(
                    f"{dataset}/{name}: too small to score; a side needs {least} pixels"
                )
            if upscaler and upscaler.net.in_chans == 1:
                low, high = _luma(low), (_luma(high) * 255).round().astype(np.uint8)
            output = baseline = bicubic(low, scale)
            result.bicubic[name] = result.images[name] = score(baseline, high, scale)
            if upscaler:
                upscaler.notify = partial(print, f"{name}:", file=sys.stderr)
                output = upscaler.enlarge(low, high.dtype)
                result.images[name] = score(output, high, scale)
            if save:
                write_picture(Picture(output), save / home / f"{name}.png")
            if sheet:
                crops.append((name, telling_crops(baseline, output, high)))
        results.append(result)
    if sheet:
        write_picture(draw_sheet(("bicubic", label, "original"), crops), sheet)
    return results


def score(output: np.ndarray, original: np.ndarray, scale: int) -> Scores:
    """Both protocols, for uint8 RGB. Of a single channel, which is Y, there is just one."""
    from basicsr.metrics import calculate_psnr, calculate_ssim

    bgr, scores = (output[..., ::-1], original[..., ::-1]), {}
    for channels, border in [("y", scale), ("rgb", 2 * scale)][: output.shape[2]]:
        for name, metric in ("psnr", calculate_psnr), ("ssim", calculate_ssim):
            value = metric(*bgr, border, test_y_channel=channels == "y")
            scores[f"{name}_{channels}"] = float(value)
    return scores


def bicubic(low: np.ndarray, scale: int) -> np.ndarray:
    from basicsr.utils.matlab_functions import imresize

    unit = low if low.dtype.kind == "f" else low.astype(np.float32) / 255
    return np.ascontiguousarray((imresize(unit, scale).clip(0, 1) * 255).round(), np.uint8)


def _luma(rgb: np.ndarray) -> np.ndarray:
    from basicsr.utils import rgb2ycbcr

    return rgb2ycbcr(rgb.astype(np.float32) / 255, y_only=True)[..., None]


def _dataset_name(folder: Path) -> str:
    folder = Path(os.path.abspath(folder))
    return folder.parent.name if folder.name.split("_x")[0] == "HR" else folder.name


def _pairs(folder: Path, scale: int) -> dict[str, PairReader]:
    """By name, a function that reads each LR and HR pair of a plain or a prepared folder."""
    low, high = folder / f"LR_x{scale}", folder / f"HR_x{scale}"
    if high.is_dir():
        if not (files := image_names(high)):
            raise UserError(f"{high}: no images in this folder")
        readers = [partial(_read_pair, low / name, high / name, scale) for name in files]
    elif any(folder.glob("HR_x*")):
        raise UserError(f"{folder} was not prepared for x{scale}")
    else:
        paths = benchmark_images(folder)
        files, readers = [p.name for p in paths], [partial(make_pair, p, scale) for p in paths]
    return dict(zip(distinct_names(map(Path, files)), readers, strict=True))


def _read_pair(low: Path, high: Path, scale: int) -> tuple[np.ndarray, np.ndarray]:
    small, large = read_rgb8(low), read_rgb8(high)
    if large.shape[:2] != (small.shape[0] * scale, small.shape[1] * scale):
        raise UserError(f"{high} is not {scale} times the size of {low}")
    return small, large
