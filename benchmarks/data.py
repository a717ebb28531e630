"""Preparing 2K images, sampling from the result and checking a large set, against BasicSR."""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import os
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from skimage import data

from haat_arch.data.prepare import prepare_train
from haat_arch.parallel import cores

from .common import header, machine, row

STORES = {1: "HR", 2: "LR_x2", 3: "LR_x3", 4: "LR_x4"}


def mosaic(seed: int) -> np.ndarray:
    """2040x1356, DIV2K's usual size, from pieces of photographs at their own resolution."""
    random, photos = np.random.default_rng(seed), (data.astronaut(), data.coffee(), data.rocket())

    def piece() -> np.ndarray:
        top, left = random.integers(0, 60, 2)
        return photos[random.integers(3)][top : top + 339, left : left + 408]

    return np.vstack([np.hstack([piece() for _ in range(5)]) for _ in range(4)])


def cut_with_basicsr(path: Path) -> None:
    from basicsr.utils.matlab_functions import imresize

    torch.set_num_threads(1)
    image: Any = cv2.imread(str(path))
    tops, lefts = ([*range(0, n - 480, 240), n - 480] for n in image.shape[:2])
    for scale, store in STORES.items():
        small = image
        if scale > 1:
            small = (imresize(image / np.float32(255), 1 / scale).clip(0, 1) * 255).round()
        for top in tops:
            for left in lefts:
                piece = small[top // scale :, left // scale :][: 480 // scale, : 480 // scale]
                name = f"stock/{store}/{path.stem}_{top}_{left}.png"
                cv2.imwrite(name, piece.astype(np.uint8), [cv2.IMWRITE_PNG_COMPRESSION, 3])


def prepare_with_basicsr() -> None:
    from basicsr.utils.lmdb_util import make_lmdb_from_imgs

    for store in STORES.values():
        os.makedirs(f"stock/{store}")
    with multiprocessing.get_context("fork").Pool(cores()) as pool:
        pool.map(cut_with_basicsr, sorted(Path("photos").iterdir()), 1)
    for store in STORES.values():
        names = sorted(os.listdir(f"stock/{store}"))
        keys, settings = [n[:-4] for n in names], {"n_thread": cores(), "map_size": 2**40}
        folder = f"stock/{store}"
        make_lmdb_from_imgs(folder, f"{folder}.lmdb", names, keys, 5000, 1, True, **settings)


def seconds(function: Callable[[], object]) -> float:
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        function()
    return time.perf_counter() - began


def options(gt: str, lq: str) -> dict[str, Any]:
    folders = {"dataroot_gt": gt, "dataroot_lq": lq, "io_backend": {"type": "lmdb"}}
    sampling = {"phase": "train", "scale": 4, "gt_size": 256, "use_hflip": True, "use_rot": True}
    return {"name": "benchmark", **folders, **sampling}


def our_data_set(opt: dict[str, Any]) -> Any:
    from haat_arch.training.dataset import ImagePairs
    from haat_arch.training.sections import Data, filled

    return ImagePairs(filled(Data, opt | {"type": "PairedImageDataset"}, key="train"), opt["scale"])


def sampling_rate(kind: Any, home: str) -> float:
    """In a loader's worker, whose own start is left out."""
    dataset = kind(options(f"{home}/HR.lmdb", f"{home}/LR_x4.lmdb"))
    order = np.random.default_rng(0).integers(len(dataset), size=808).tolist()
    batches = iter(torch.utils.data.DataLoader(dataset, 8, sampler=order, num_workers=1))
    next(batches)
    return 800 / seconds(lambda: sum(1 for _ in batches))


def checking_time(count: int) -> float:
    for folder, side in ("gt", 256), ("lq", 64):
        os.mkdir(folder)
        content = cv2.imencode(".png", np.zeros((side, side, 3), np.uint8))[1].tobytes()
        for n in range(count):
            Path(f"{folder}/{n}.png").write_bytes(content)
    return seconds(lambda: our_data_set(options("gt", "lq")))


def main() -> None:
    from basicsr.data.paired_image_dataset import PairedImageDataset

    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=12)
    parser.add_argument("--pairs", type=int, default=140_000)
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.mkdir("photos")
        for n in range(args.images):
            cv2.imwrite(f"photos/{n}.png", mosaic(n))
        header("Prepared by", "Images a second", "MB an image", "Samples a second: stock", "Ours")
        jobs = {
            "stock": prepare_with_basicsr,
            "ours": lambda: prepare_train([Path("photos")], Path("ours")),
        }
        for home, job in jobs.items():
            speed = args.images / seconds(job)
            size = sum(path.stat().st_blocks * 512 for path in Path(home).glob("*.lmdb/*"))
            rates = [sampling_rate(kind, home) for kind in (PairedImageDataset, our_data_set)]
            row(home, f"{speed:.2f}", f"{size / args.images / 1e6:.1f}", *map(round, rates))
        print(f"\nChecking {args.pairs:,} pairs of PNG files: {checking_time(args.pairs):.1f} s")


if __name__ == "__main__":
    main()
