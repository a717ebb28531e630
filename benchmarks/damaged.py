"""PSNR on Y of `upscale` against Pillow's bicubic, on LR images made as people make them."""

from __future__ import annotations

import io
import statistics
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from haat_arch import load, upscale
from haat_arch.data.bicubic import crop_to_multiple, shrink
from haat_arch.data.listing import find_images
from haat_arch.data.picture import BYTE
from haat_arch.inference.scoring import score

from .common import header, row


def reductions(high: np.ndarray, scale: int) -> Iterator[tuple[str, np.ndarray]]:
    clean = shrink(high, scale)
    yield "`haat prepare`", clean
    for form, quality in ("JPEG", 90), ("JPEG", 75), ("JPEG", 50), ("WEBP", 75):
        file = io.BytesIO()
        Image.fromarray(clean).save(file, form, quality=quality)
        yield f"that, as {form} {quality}", np.asarray(Image.open(file))
    noisy = np.random.default_rng(0).normal(clean, 10)
    yield "that, with noise of 10 levels", noisy.round().clip(0, 255).astype(np.uint8)
    for name in "INTER_AREA", "INTER_LINEAR":
        size = clean.shape[1], clean.shape[0]
        yield f"OpenCV's `{name}`", cv2.resize(high, size, interpolation=getattr(cv2, name))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="HR images")
    parser.add_argument("models", nargs="+", help="of one scale")
    args = parser.parse_args()
    nets = [load(model) for model in args.models]
    scale, scores = nets[0].upscale, dict[str, list[list[float]]]()
    for path in find_images(args.folder):
        high = np.array(crop_to_multiple(np.asarray(Image.open(path).convert("RGB")), scale))
        for label, low in reductions(high, scale):
            bicubic = Image.fromarray(low).resize(high.shape[1::-1], Image.Resampling.BICUBIC)
            outputs = [np.asarray(bicubic), *(upscale(low, net) for net in nets)]
            psnrs = [score(output, high, BYTE, scale)["psnr_y"] for output in outputs]
            scores.setdefault(label, []).append(psnrs)
    header("LR made by", "Bicubic", *args.models)
    for label, images in scores.items():
        row(label, *(f"{statistics.fmean(column):.2f}" for column in zip(*images, strict=True)))


if __name__ == "__main__":
    main()
