"""PSNR on Y of `upscale` against Pillow's bicubic, on LR images made as people make them.

Each network's figure is the mean, and in brackets its smallest gain over bicubic on any image.
"""

from __future__ import annotations

import io
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageFilter

from haat_arch import load, upscale
from haat_arch.data.bicubic import crop_to_multiple, shrink
from haat_arch.data.listing import find_images
from haat_arch.data.picture import BYTE

from .common import header, row


def saved(image: np.ndarray, form: str, **options: int) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(image).save(file, form, **options)
    return np.asarray(Image.open(file).convert("RGB"))


def noisy(image: np.ndarray, levels: int) -> np.ndarray:
    return np.random.default_rng(0).normal(image, levels).round().clip(0, 255).astype(np.uint8)


def filtered(image: np.ndarray, how: ImageFilter.MultibandFilter) -> np.ndarray:
    return np.asarray(Image.fromarray(image).filter(how))


def usual_damage(high: np.ndarray, scale: int) -> Iterator[tuple[str, np.ndarray]]:
    clean = shrink(high, scale)
    yield "`haat prepare`", clean
    for form, quality in ("JPEG", 90), ("JPEG", 75), ("JPEG", 50), ("WEBP", 75):
        yield f"that, as {form} {quality}", saved(clean, form, quality=quality)
    yield "that, with noise of 10 levels", noisy(clean, 10)
    for name in "INTER_AREA", "INTER_LINEAR":
        how = getattr(cv2, name)
        yield f"OpenCV's `{name}`", cv2.resize(high, clean.shape[1::-1], interpolation=how)


def unseen_damage(high: np.ndarray, scale: int) -> Iterator[tuple[str, np.ndarray]]:
    """Kinds and strengths that `haat_arch.data.damage` does not make."""
    clean = shrink(high, scale)
    size = clean.shape[1::-1]
    yield "JPEG 15", saved(clean, "JPEG", quality=15)
    yield "JPEG 60, then 90", saved(saved(clean, "JPEG", quality=60), "JPEG", quality=90)
    yield "JPEG 30 before the reduction", shrink(saved(high, "JPEG", quality=30), scale)
    yield "AVIF 50", saved(clean, "AVIF", quality=50)
    yield "GIF", saved(clean, "GIF")
    yield "Noise of 25 levels", noisy(clean, 25)
    yield "A blur of 1 LR pixel", filtered(clean, ImageFilter.GaussianBlur(1))
    yield "An unsharp mask of 200%, radius 3", filtered(clean, ImageFilter.UnsharpMask(3, 200))
    yield "OpenCV's `INTER_NEAREST`", cv2.resize(high, size, interpolation=cv2.INTER_NEAREST)


def psnr_y(output: np.ndarray, original: np.ndarray, scale: int) -> float:
    from basicsr.metrics import calculate_psnr

    images = BYTE.for_metrics(output), BYTE.for_metrics(original)
    return calculate_psnr(*images, scale, test_y_channel=True)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="HR images")
    parser.add_argument("models", nargs="+", help="of one scale")
    parser.add_argument("--unseen", action="store_true", help="damage that no recipe trains on")
    args = parser.parse_args()
    reductions = unseen_damage if args.unseen else usual_damage
    nets = [load(model) for model in args.models]
    scale, scores = nets[0].upscale, dict[str, list[list[float]]]()
    for path in find_images(args.folder):
        high = np.array(crop_to_multiple(np.asarray(Image.open(path).convert("RGB")), scale))
        for label, low in reductions(high, scale):
            bicubic = Image.fromarray(low).resize(high.shape[1::-1], Image.Resampling.BICUBIC)
            outputs = [np.asarray(bicubic), *(upscale(low, net) for net in nets)]
            psnrs = [psnr_y(output, high, scale) for output in outputs]
            scores.setdefault(label, []).append(psnrs)
    header("LR made by", "Bicubic", *args.models)
    for label, images in scores.items():
        baseline, *columns = np.array(images).T
        cells = [f"{psnr.mean():.2f} ({(psnr - baseline).min():+.2f})" for psnr in columns]
        row(label, f"{baseline.mean():.2f}", *cells)


if __name__ == "__main__":
    main()
