"""BasicSR's PairedImageDataset, checked before the first step and faster to sample."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import lmdb
import numpy as np
from basicsr.data import build_dataset
from basicsr.data.paired_image_dataset import PairedImageDataset
from basicsr.data.transforms import augment, paired_random_crop
from basicsr.utils import bgr2ycbcr, get_root_logger, imfrombytes, img2tensor
from torchvision.transforms.functional import normalize

from ..errors import UserError
from ..option_file import Options
from .pairs import find_pairs, is_lmdb


def make_dataset(opt: Options) -> Any:
    backend = opt.get("io_backend", {}).get("type", "disk")
    if opt["type"] == "PairedImageDataset" and backend in ("disk", "lmdb"):
        return CheckedPairs(opt)
    try:
        dataset = build_dataset(opt)
    except (AssertionError, KeyError, OSError, ValueError) as error:
        raise UserError(f"data set {opt['name']}: {error!r}") from error
    if not len(dataset):
        raise UserError(f"data set {opt['name']}: no images")
    return dataset


@functools.cache
def _database(real_path: str) -> lmdb.Environment:
    """A process may open an LMDB only once. Without locks, forked workers can share it."""
    return lmdb.open(real_path, readonly=True, lock=False, readahead=False)


class CheckedPairs(PairedImageDataset):
    """Gives the samples that its parent would, but crops before it converts to float."""

    def __init__(self, opt: Options) -> None:  # the parent's pairing is quadratic
        self.opt, self.lmdb = opt, is_lmdb(opt)
        self.pairs, small = find_pairs(opt)
        self.roots = {side: os.path.realpath(opt[f"dataroot_{side}"]) for side in ("lq", "gt")}
        skipped = f"; skipped {small:,} smaller than gt_size" if small else ""
        get_root_logger().info(f"Data set {opt['name']}: {len(self.pairs):,} pairs{skipped}")
        # A set that is scored is small, and must not fail hours into the run.
        for index in [0] if opt["phase"] == "train" else range(len(self.pairs)):
            self._read("lq", index)
            self._read("gt", index)

    def __len__(self) -> int:
        return len(self.pairs)

    def _read(self, side: str, index: int) -> np.ndarray:
        name, size = (getattr(self.pairs[index], field) for field in (side, f"{side}_size"))
        label = f"{name} in {self.opt[f'dataroot_{side}']}" if self.lmdb else name
        try:
            if self.lmdb:
                with _database(self.roots[side]).begin(buffers=True) as transaction:
                    data = transaction.get(name.encode())
                    image = imfrombytes(data) if data else None
            else:
                content = Path(name).read_bytes()
                image = imfrombytes(content) if content else None
        except (OSError, lmdb.Error) as error:
            raise UserError(f"{label}: {error}") from error
        if image is None or image.shape[:2] != size:
            raise UserError(f"{label}: unreadable image, or not of the size in its header")
        return image

    def __getitem__(self, index: int) -> dict[str, Any]:
        opt, pair, scale = self.opt, self.pairs[index], self.opt["scale"]
        lq = self._read("lq", index)
        gt = self._read("gt", index)[: lq.shape[0] * scale, : lq.shape[1] * scale]
        images = [gt, lq]
        if opt["phase"] == "train":
            crops = paired_random_crop(gt, lq, opt["gt_size"], scale, pair.gt)
            flips = opt.get("use_hflip", False), opt.get("use_rot", False)
            images = augment([np.ascontiguousarray(crop) for crop in crops], *flips)
        if opt.get("color") == "y":
            images = [bgr2ycbcr(x.astype(np.float32) / 255, y_only=True)[..., None] for x in images]
            tensors = img2tensor(images)
        else:
            tensors = [x.contiguous().float().div_(255) for x in img2tensor(images, float32=False)]
        if "mean" in opt or "std" in opt:
            tensors = [normalize(x, opt.get("mean", [0]), opt.get("std", [1])) for x in tensors]
        return {"lq": tensors[1], "gt": tensors[0], "lq_path": pair.lq, "gt_path": pair.gt}
