"""Whole commands on a set of Urban100's size: 100 pictures of 1024x768, at x4."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from pathlib import Path

import cv2
import numpy as np
import torch
from skimage import data
from spandrel.architectures.SPAN import SPAN

from .common import header, machine, row

COMMANDS = [
    "evaluate bicubic set",
    "evaluate tiny-x4 set --against span.pth --table latex --sheet sheet.png",
    "lam tiny-x4 set/0.png --at 500 300 --against span.pth -o lam.png",
    "info tiny-x4 --size 320x180",
]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100)
    count = parser.parse_args().images
    print(machine("cuda" if torch.cuda.is_available() else "cpu"))
    header("haat", "s")
    with tempfile.TemporaryDirectory() as name:
        folder, mosaic = Path(name), np.tile(data.astronaut(), (2, 2, 1))
        (folder / "set").mkdir()
        for n in range(count):
            cv2.imwrite(str(folder / "set" / f"{n}.png"), np.roll(mosaic, 7 * n, (0, 1))[:768])
        torch.save(SPAN(num_in_ch=3, num_out_ch=3, upscale=4).state_dict(), folder / "span.pth")
        for command in COMMANDS:
            began = time.perf_counter()
            arguments = [sys.executable, "-m", "haat_arch", *command.split()]
            subprocess.run(arguments, cwd=folder, check=True, stdout=subprocess.DEVNULL)
            row(f"`{command}`", f"{time.perf_counter() - began:.0f}")


if __name__ == "__main__":
    main()
