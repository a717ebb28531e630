"""BasicSR's PairedImageDataset, checked before the first step, faster, and at any depth."""

from __future__ import annotations

import os
import random
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from basicsr.data import build_dataset
from basicsr.utils import get_root_logger, rgb2ycbcr
from torch.utils.data import Dataset
from torchvision.transforms.functional import normalize

from ..data.bicubic import shrink
from ..data.damage import Damage
from ..data.pairing import check_alignment
from ..data.picture import Levels
from ..data.stores import is_plain
from ..errors import UserError
from .pairs import Pair, find_pairs
from .run import Run
from .schema import is_read_by_us
from .sections import Data
from .sources import open_source
from .stream import seed_cpu, widened

SPOT_CHECKS = 32  # training pairs of each kind whose pixels are compared before the first step
LEVEL_SAMPLES = 256


def make_datasets(run: Run) -> dict[str, Any]:
    """By key. An optional set whose folder is not there is left out."""
    datasets = {}
    for key, data in run.recipe.datasets.items():
        root = data.dataroot_gt or data.dataroot_lq
        if data.optional and not os.path.exists(root):
            get_root_logger().info(f"Data set {data.name}: left out, as there is no {root}")
        else:
            datasets[key] = _make_dataset(run, data)
    return datasets


def _make_dataset(run: Run, data: Data) -> Any:
    opt = run.data_options(data)
    if is_read_by_us(data.type, (data.io_backend or {}).get("type")):
        return ImagePairs(data, run.recipe.general.scale, run.recipe.channels, opt)
    try:
        dataset = build_dataset(opt)
    except (AssertionError, KeyError, OSError, ValueError) as error:
        raise UserError(f"data set {data.name}: {error!r}") from error
    if not len(dataset):
        raise UserError(f"data set {data.name}: no images")
    return dataset


def spread[Item](items: Sequence[Item], count: int) -> Sequence[Item]:
    """At most `count`, from all over."""
    return items[:: max(-(-len(items) // count), 1)]


class ImagePairs(Dataset):
    """Gives the samples that BasicSR would. Without `dataroot_lq`, it makes the LR images."""

    def __init__(self, data: Data, scale: int, channels: int = 3, opt: Any = None) -> None:
        self.data, self.scale, self.channels = data, scale, channels
        self.opt = opt  # BasicSR's models look here for the name
        has_lr = data.type == "PairedImageDataset"
        self.gt = open_source("dataroot_gt", data.dataroot_gt, recursive=not has_lr)
        self.lq = open_source("dataroot_lq", data.dataroot_lq) if has_lr else None
        found = find_pairs(data, scale, self.gt, self.lq)
        patch = data.gt_size if data.phase == "train" else scale
        self.pairs = [pair for pair in found if min(pair.header[:2]) >= patch]
        if not self.pairs:
            problem = f"every image is smaller than gt_size ({patch})" if found else "no images"
            raise UserError(f"{data.dataroot_gt}: {problem}")

        shares = data.damage if isinstance(data.damage, dict) else {}
        self.damage = None if data.damage is False else Damage(**shares)
        self.levels, self.fingerprint = Levels.of([]), 0
        self._inspect()
        origin = data.dataroot_lq if has_lr else "reductions made as they are needed"
        skipped = len(found) - len(self.pairs)
        get_root_logger().info(
            f"Data set {data.name}: {len(self.pairs):,} pairs"
            + (f"; skipped {skipped:,} smaller than gt_size" if skipped else "")
            + f"; LR from {origin}; peak {self.levels.peak:g}"
        )

    def _inspect(self) -> None:
        """Read a set that is scored whole, as it must not fail hours into the run."""
        training, chosen = self.data.phase == "train", list(self.pairs)
        if training:  # sides that are no multiples of the scale are the ones that get stretched
            odd = [p for p in chosen if p.header.height % self.scale or p.header.width % self.scale]
            deep = [p for p in chosen if p.header.dtype != "uint8" or p.gt.endswith(".tiff")]
            chosen = [*spread(chosen, SPOT_CHECKS), *spread(odd, SPOT_CHECKS)]
            chosen += spread(deep, LEVEL_SAMPLES)
        extremes, failure = [], None
        for pair in dict.fromkeys(chosen):
            try:
                high, low = self._read(pair)
            except UserError as error:
                if not training:
                    raise
                failure = error  # it is named and replaced when it is drawn
                continue
            self._check(pair, high, low)
            extremes.append(np.array([high.min(), high.max()], high.dtype))
            if not training:
                self.fingerprint = zlib.crc32(high.tobytes() + low.tobytes(), self.fingerprint)
        if failure and not extremes:
            raise failure
        self.levels = Levels.of(extremes, self.data.peak)

    def _check(self, pair: Pair, high: np.ndarray, low: np.ndarray) -> None:
        self._require_channels(pair, high, low)
        if self.lq and self.data.check_alignment:
            check_alignment(high, low, self.scale, self.gt.label(pair.gt))

    def _require_channels(self, pair: Pair, high: np.ndarray, low: np.ndarray) -> None:
        for found in high.shape[2], low.shape[2]:
            if found != self.channels and (found, self.channels) != (3, 1):
                raise UserError(
                    f"{self.gt.label(pair.gt)}: this pair has {found} channels, and network_g "
                    f"takes {self.channels}; set its in_chans"
                )

    def _read_high(self, pair: Pair) -> np.ndarray:
        high = self.gt.read(pair.gt).samples(self.channels)
        if high.shape[:2] != pair.header[:2]:
            raise UserError(f"{self.gt.label(pair.gt)}: not of the size in its header")
        return high

    def _read(self, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
        high = self._read_high(pair)
        if self.lq is None or pair.lq is None:
            return high, self._reduced(high, pair)
        low = self.lq.read(pair.lq).samples(self.channels)
        if low.shape[:2] != (high.shape[0] // self.scale, high.shape[1] // self.scale):
            raise UserError(f"{self.lq.label(pair.lq)}: not of the size in its header")
        return high, low

    def _reduced(self, high: np.ndarray, pair: Pair) -> np.ndarray:
        if self.damage is None:
            return shrink(high, self.scale)
        if not is_plain(high):
            raise UserError(f"{self.gt.label(pair.gt)}: damage is only for 8-bit RGB")
        if self.data.phase != "train":  # a set that is scored gets the same damage every time
            seed_cpu(zlib.crc32(os.fsencode(pair.gt)))
        return self.damage.reduce(high, self.scale)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return widened(self.narrow_sample(index))

    def narrow_sample(self, index: int) -> dict[str, Any]:
        """A sample whose 8-bit pictures are still bytes, so a quarter as much travels to a GPU."""
        pair, training = self.pairs[index], self.data.phase == "train"
        high, low = self._patch(pair) if training else self._read(pair)
        self._require_channels(pair, high, low)
        high = high[: low.shape[0] * self.scale, : low.shape[1] * self.scale]
        gt_path = self.gt.path(pair.gt)
        lq_path = self.lq.path(pair.lq) if self.lq and pair.lq else gt_path
        sample: dict[str, Any] = {"lq": self._tensor(low), "gt": self._tensor(high)}
        if not training:
            sample["gt_dtype"] = high.dtype.name
        return {**sample, "lq_path": lq_path, "gt_path": gt_path}

    def _patch(self, pair: Pair) -> tuple[np.ndarray, ...]:
        if self.damage is None:
            return self._augmented(*self._cropped(*self._read(pair)))
        # Damage is slow, so it is done to the patch alone.
        high, side = self._read_high(pair), self.data.gt_size
        top, left = (random.randint(0, length - side) for length in high.shape[:2])
        (high,) = self._augmented(high[top : top + side, left : left + side])
        return high, self._reduced(high, pair)

    # These two draw their random numbers as BasicSR's paired_random_crop and augment do.

    def _cropped(self, high: np.ndarray, low: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scale, side = self.scale, self.data.gt_size // self.scale
        top, left = random.randint(0, low.shape[0] - side), random.randint(0, low.shape[1] - side)
        high = high[top * scale : (top + side) * scale, left * scale : (left + side) * scale]
        return high, low[top : top + side, left : left + side]

    def _augmented(self, *images: np.ndarray) -> tuple[np.ndarray, ...]:
        if self.data.use_hflip and random.random() < 0.5:
            images = tuple(x[:, ::-1] for x in images)
        if self.data.use_rot and random.random() < 0.5:
            images = tuple(x[::-1] for x in images)
        if self.data.use_rot and random.random() < 0.5:
            images = tuple(x.swapaxes(0, 1) for x in images)
        if self.data.shuffle_channels and random.random() < self.data.shuffle_channels:
            order = random.sample(range(self.channels), self.channels)
            # RGB that feeds a network of one channel stays as it is, to give the same Y.
            images = tuple(x[..., order] if x.shape[2] == len(order) else x for x in images)
        return images

    def _tensor(self, pixels: np.ndarray) -> torch.Tensor:
        if pixels.shape[2] == 3 and (self.data.color == "y" or self.channels == 1):
            planes = rgb2ycbcr(self.levels.to_unit(pixels), y_only=True)[None]
        elif pixels.dtype == np.uint8 and not (self.data.mean or self.data.std):
            planes = pixels.transpose(2, 0, 1).copy()
        else:
            planes = self.levels.to_unit(pixels.transpose(2, 0, 1))
        tensor = torch.from_numpy(planes)
        if self.data.mean or self.data.std:
            return normalize(tensor, self.data.mean or [0], self.data.std or [1])
        return tensor
