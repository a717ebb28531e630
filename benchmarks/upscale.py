"""`haat upscale` against a plain spandrel loop, end to end, with the same DRCT weights."""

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

from .common import header, machine, network, row

SPANDREL_LOOP = """
import pathlib, sys, cv2, spandrel, torch
device = "cuda" if torch.cuda.is_available() else "cpu"
model = spandrel.ModelLoader().load_from_file("drct.pth").eval().to(device)
pathlib.Path(sys.argv[2]).mkdir()
for path in pathlib.Path(sys.argv[1]).iterdir():
    x = torch.from_numpy(cv2.imread(str(path))).to(device).flip(2).permute(2, 0, 1)[None] / 255
    y = (model(x)[0].permute(1, 2, 0).flip(2) * 255).round().byte().cpu().numpy()
    cv2.imwrite(f"{sys.argv[2]}/{path.name}", y)
"""


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=200)
    parser.add_argument("--small", type=int, default=32, help="the largest side of a small file")
    parser.add_argument("--large", type=int, nargs=2, default=[300, 200], metavar=("W", "H"))
    args = parser.parse_args()
    sides = np.random.default_rng(0).integers(args.small // 2 + 1, args.small + 1, (args.files, 2))
    jobs = {f"{args.files} files": sides.tolist(), "{}x{}".format(*args.large): [args.large]}
    print(machine("cuda" if torch.cuda.is_available() else "cpu"))
    header("Input", "haat upscale, s", "spandrel loop, s", "Ratio", "Largest difference")
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        torch.save({"params": network("DRCT").state_dict()}, home / "drct.pth")
        for job, sizes in jobs.items():
            (home / job).mkdir()
            for n, size in enumerate(sizes):
                cv2.imwrite(str(home / job / f"{n}.png"), cv2.resize(data.coffee(), size))
            commands = {
                "ours": ["-m", "haat_arch", "upscale", "--model", "drct.pth", job, "-o"],
                "theirs": ["-c", SPANDREL_LOOP, job],
            }
            times, firsts = [], []
            for who, command in commands.items():
                began = time.perf_counter()
                command = [sys.executable, *command, f"{who} {job}"]
                subprocess.run(command, cwd=home, check=True, stdout=subprocess.DEVNULL)
                times.append(time.perf_counter() - began)
                firsts.append(np.array(cv2.imread(str(home / f"{who} {job}" / "0.png")), int))
            difference = np.abs(firsts[0] - firsts[1]).max()
            row(job, *(f"{t:.1f}" for t in times), f"{times[1] / times[0]:.2f}", difference)


if __name__ == "__main__":
    main()
