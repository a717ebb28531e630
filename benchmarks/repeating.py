"""Pictures with repeating structure, where a distant pixel is of use: one for each HR image."""

from __future__ import annotations

from argparse import ArgumentParser
from pathlib import Path

import numpy as np
from PIL import Image

from haat_arch.data.listing import find_images

SIDE = 256


def repeating(image: np.ndarray, chance: np.random.Generator) -> np.ndarray:
    """A piece with sides of 9 to 48 pixels, as wallpaper. It is the most varied one of eight."""
    height, width = chance.integers(9, 49, 2).tolist()
    corners = chance.integers(0, (image.shape[0] - height, image.shape[1] - width), (8, 2))
    pieces = [image[top : top + height, left : left + width] for top, left in corners]
    piece = max(pieces, key=lambda each: each.std((0, 1)).sum())
    return np.pad(piece, ((0, SIDE - height), (0, SIDE - width), (0, 0)), "wrap")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="HR images")
    parser.add_argument("out", type=Path, help="a new folder")
    args = parser.parse_args()
    args.out.mkdir(parents=True)
    chance = np.random.default_rng(0)
    for number, path in enumerate(find_images(args.folder)):
        image = np.asarray(Image.open(path).convert("RGB"))
        Image.fromarray(repeating(image, chance)).save(args.out / f"{number:04}.png")


if __name__ == "__main__":
    main()
