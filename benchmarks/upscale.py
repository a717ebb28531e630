"""Whole `haat upscale` commands: the bundled weights, then DRCT's against a plain spandrel loop."""

from __future__ import annotations

import os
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

UPSCALE = ["-m", "haat_arch", "upscale"]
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


def write_inputs(home: Path, count: int, sides: range, large: list[int]) -> list[str]:
    """A folder of small pictures, and a folder with one large one. Returns their names."""
    small = np.random.default_rng(0).choice(sides, (count, 2)).tolist()
    many = f"{count} files of {sides[0]} to {sides[-1]} px a side"
    jobs, photo = {many: small, "{}x{}".format(*large): [large]}, data.coffee()
    for job, sizes in jobs.items():
        (home / job).mkdir()
        for n, (width, height) in enumerate(sizes):
            mosaic = np.tile(photo, (height // len(photo) + 1, width // photo.shape[1] + 1, 1))
            cv2.imwrite(str(home / job / f"{n}.png"), mosaic[-height:, -width:])
    return list(jobs)


def run_python(arguments: list[str], home: Path) -> tuple[float, int]:
    """Seconds and peak bytes."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], cwd=home, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {arguments}")
    return time.perf_counter() - began, usage.ru_maxrss * 1024


def time_bundled(home: Path, model: str, count: int) -> None:
    header(f"Input, {Path(model).name}", "s", "Peak GB")
    for job in write_inputs(home, count, range(32, 161), [4000, 3000]):
        seconds, peak = run_python([*UPSCALE, job, "--model", model, "-o", f"ours {job}"], home)
        row(job, f"{seconds:.1f}", f"{peak / 1e9:.2f}")


def time_drct(home: Path, count: int) -> None:
    header("Input, DRCT", "haat upscale, s", "spandrel loop, s", "Ratio", "Largest difference")
    torch.save({"params": network("DRCT").state_dict()}, home / "drct.pth")
    for job in write_inputs(home, count, range(17, 33), [200, 150]):
        ours, _ = run_python([*UPSCALE, job, "--model", "drct.pth", "-o", f"ours {job}"], home)
        theirs, _ = run_python(["-c", SPANDREL_LOOP, job, f"theirs {job}"], home)
        firsts = [cv2.imread(str(home / f"{who} {job}" / "0.png")) for who in ("ours", "theirs")]
        difference = np.ptp(np.array(firsts), axis=0).max()
        row(job, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}", difference)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="photo-x4", help="a bundled name or an absolute path")
    args = parser.parse_args()
    print(machine("cuda" if torch.cuda.is_available() else "cpu"))
    with tempfile.TemporaryDirectory() as home:
        time_bundled(Path(home), args.model, 200)
        time_drct(Path(home), 50)


if __name__ == "__main__":
    main()
