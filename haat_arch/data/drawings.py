"""Rendered text, line art and flat colours to train on: `python -m haat_arch.data.drawings DIR`.

Photographs have few of these, and a network that never saw them makes them ring. Each picture
follows from its number. The fonts are those inside Pillow and OpenCV.
"""

from __future__ import annotations

import random
import string
from argparse import ArgumentParser
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..console import show

SIDE = 384
FINE = 3 * SIDE  # drawn at this size and reduced, which smooths the edges as a renderer does
OPENCV_FONTS = (
    cv2.FONT_HERSHEY_SIMPLEX,
    cv2.FONT_HERSHEY_DUPLEX,
    cv2.FONT_HERSHEY_TRIPLEX,
    cv2.FONT_HERSHEY_TRIPLEX | cv2.FONT_ITALIC,
)

Colour = tuple[int, ...]


def drawing(number: int) -> np.ndarray:
    """8-bit RGB [SIDE, SIDE, 3]: in turn a page of text, a screen of panels, and line art."""
    chance = random.Random(number)
    draw = (_page, _screen, _line_art)[number % 3]
    return np.asarray(draw(chance).resize((SIDE, SIDE), Image.Resampling.BOX))


def _page(chance: random.Random, width: int = FINE, height: int = FINE) -> Image.Image:
    paper = _colour(chance)
    page, top = Image.new("RGB", (width, height), paper), chance.randint(0, 60)
    while top < height:
        size, ink, left = chance.randint(70, 220), _ink(chance, paper), chance.randint(-20, 120)
        font = chance.choice([None, None, None, *OPENCV_FONTS])
        for _ in range(chance.randint(1, 4)):
            page = _with_text(page, _words(chance), (left, top), size, ink, font)
            top += int(size * 1.25)
        top += chance.randint(0, size)
    return page


def _with_text(
    page: Image.Image, text: str, at: tuple[int, int], size: int, ink: Colour, font: int | None
) -> Image.Image:
    """`font` is one of OpenCV's, or None for Pillow's."""
    if font is None:
        ImageDraw.Draw(page).text(at, text, ink, ImageFont.load_default(size))
        return page
    pixels, baseline = np.array(page), (at[0], at[1] + size)
    cv2.putText(pixels, text, baseline, font, size / 32, ink, max(size // 14, 1), cv2.LINE_AA)
    return Image.fromarray(pixels)


def _screen(chance: random.Random) -> Image.Image:
    screen = Image.new("RGB", (FINE, FINE), _colour(chance))
    for _ in range(chance.randint(1, 6)):
        left, top = _point(chance)
        width, height = chance.randint(250, 900), chance.randint(150, 600)
        if chance.random() < 0.6:
            screen.paste(_page(chance, width, height), (left, top))
            fill, radius = None, 0
        else:
            fill, radius = _colour(chance), chance.randint(0, 70)
        box, border = (left, top, left + width, top + height), chance.choice([0, 6, 12, 24])
        ImageDraw.Draw(screen).rounded_rectangle(box, radius, fill, _colour(chance), border)
    return screen


def _line_art(chance: random.Random) -> Image.Image:
    paper = _colour(chance)
    sheet = Image.new("RGB", (FINE, FINE), paper)
    pen, ink = ImageDraw.Draw(sheet), _ink(chance, paper)
    for _ in range(chance.randint(4, 20)):
        curve, width, kind = _curve(chance), chance.randint(4, 22), chance.random()
        if kind < 0.3:  # a shape
            pen.polygon(curve.ravel().tolist(), _colour(chance))
            curves = [np.vstack([curve, curve[:1]])]
        elif kind < 0.45:  # hatching
            angle = chance.uniform(0, np.pi)
            step = np.array([np.cos(angle), np.sin(angle)]) * chance.randint(30, 70)
            curves = [curve + n * step for n in range(chance.randint(3, 10))]
        else:
            curves = [curve]
        for each in curves:
            pen.line(each.ravel().tolist(), ink, width, joint="curve")
    return sheet


def _curve(chance: random.Random) -> np.ndarray:
    """Points [n, 2] on a straight line, or on a Bezier curve of degree 2 or 3."""
    points = np.array([_point(chance) for _ in range(chance.randint(2, 4))], float)[:, None]
    along = np.linspace(0, 1, 2 if len(points) == 2 else 64)[:, None]
    while len(points) > 1:
        points = (1 - along) * points[:-1] + along * points[1:]
    return points[0]


def _point(chance: random.Random) -> tuple[int, int]:
    return chance.randint(-FINE // 5, FINE), chance.randint(-FINE // 5, FINE)


def _words(chance: random.Random) -> str:
    letters = string.ascii_lowercase * 4 + string.ascii_uppercase + string.digits + ".,:;()/-=%"
    return " ".join("".join(chance.choices(letters, k=chance.randint(1, 8))) for _ in range(10))


def _colour(chance: random.Random) -> Colour:
    """White, black, a grey, or any colour, often at the ends of its range."""
    kind = chance.random()
    if kind < 0.5:
        return (chance.choice([255, 255, 255, 0, chance.randint(0, 255)]),) * 3
    if kind < 0.6:
        return tuple(chance.choice([0, 255]) for _ in range(3))
    return tuple(chance.randint(0, 255) for _ in range(3))


def _ink(chance: random.Random, paper: Colour) -> Colour:
    """A colour that can be read on the paper."""
    while True:
        ink = _colour(chance)
        if abs(sum(ink) - sum(paper)) >= 3 * 80:
            return ink


def main() -> None:
    parser = ArgumentParser(prog="python -m haat_arch.data.drawings", description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--count", type=int, default=150)
    args = parser.parse_args()
    try:
        args.folder.mkdir(parents=True)
        for number in range(args.count):
            Image.fromarray(drawing(number)).save(args.folder / f"drawing_{number:04}.png")
    except OSError as error:
        parser.exit(1, f"error: {error}\n")
    show(f"Wrote {args.count} pictures to {args.folder}")


if __name__ == "__main__":
    main()
