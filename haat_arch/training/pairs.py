"""List the image pairs of a data set, and check them from their headers."""

from __future__ import annotations

import os
import re
import struct
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ..data.listing import image_names
from ..errors import UserError, first_line
from ..option_file import Options

_PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


class Pair(NamedTuple):
    lq: str  # a path, or a key in an LMDB
    gt: str
    lq_size: tuple[int, int]  # height, width
    gt_size: tuple[int, int]


def is_lmdb(opt: Options) -> bool:
    kinds = {opt[key].endswith(".lmdb") for key in ("dataroot_lq", "dataroot_gt")}
    if len(kinds) > 1:
        raise UserError(f"{opt['dataroot_lq']} and {opt['dataroot_gt']}: only one is an LMDB")
    return kinds.pop()


def find_pairs(opt: Options) -> tuple[list[Pair], int]:
    """The usable pairs, sorted, and the number that are smaller than the training patch."""
    for key in "dataroot_gt", "dataroot_lq":
        if not os.path.isdir(opt[key]):
            raise UserError(f"{key}: no such folder: {opt[key]} (see datasets/README.md)")
    pairs = _lmdb_pairs(opt) if is_lmdb(opt) else _folder_pairs(opt)
    scale, patch = opt["scale"], opt["gt_size"] if opt["phase"] == "train" else 0
    for pair in pairs:
        (h, w), (height, width) = pair.lq_size, pair.gt_size
        if (height // scale, width // scale) != (h, w):
            raise UserError(
                f"{os.path.join(opt['dataroot_gt'], os.path.basename(pair.gt))} is "
                f"{width}x{height} and its LR image {w}x{h}, which is not a scale of {scale}"
            )
    usable = [pair for pair in pairs if min(pair.lq_size) * scale >= patch]
    if not usable:
        problem = f"every image is smaller than gt_size ({patch})" if pairs else "no images"
        raise UserError(f"{opt['dataroot_gt']}: {problem}")
    return usable, len(pairs) - len(usable)


def _folder_pairs(opt: Options) -> list[Pair]:
    lq_root, gt_root = opt["dataroot_lq"], opt["dataroot_gt"]
    lq_names = set(image_names(lq_root))
    by_stem: dict[str, list[str]] = {}
    for name in lq_names:
        by_stem.setdefault(os.path.splitext(name)[0], []).append(name)
    if listed := opt.get("meta_info_file"):
        gt_names = [re.sub(r" +\([\d, ]+\).*", "", line) for line in _lines(listed)]
    else:
        gt_names = image_names(gt_root)

    pairs, unused = [], set(lq_names)
    for name in gt_names:
        stem, suffix = os.path.splitext(os.path.basename(name))
        stem = opt.get("filename_tmpl", "{}").replace("{}", stem)
        matches = [stem + suffix] if stem + suffix in lq_names else by_stem.get(stem, [])
        gt = os.path.join(gt_root, name)
        if len(matches) != 1 or matches[0] not in unused:
            raise UserError(f"{gt} has no LR image of its own, {stem}{suffix} in {lq_root}")
        unused.remove(matches[0])
        lq = os.path.join(lq_root, matches[0])
        pairs.append(Pair(lq, gt, _size(lq), _size(gt)))
    if unused and not listed:
        raise UserError(f"{os.path.join(lq_root, min(unused))} has no HR image in {gt_root}")
    return pairs


def _size(path: str) -> tuple[int, int]:
    """Height and width as OpenCV will decode them, which is upright."""
    try:
        with open(path, "rb", buffering=0) as file:
            head = file.read(41)
        if head.startswith(_PNG) and head[37:] == b"IDAT":  # no metadata: five times as fast
            width, height = struct.unpack(">II", head[16:24])
            return height, width
        with Image.open(path) as image:
            turned = "exif" in image.info and image.getexif().get(0x112, 1) > 4
            return image.size if turned else (image.height, image.width)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"{path}: unreadable image ({first_line(error)})") from error


def _lmdb_pairs(opt: Options) -> list[Pair]:
    lq, gt = (_lmdb_sizes(opt[key]) for key in ("dataroot_lq", "dataroot_gt"))
    if lone := lq.keys() ^ gt.keys():
        raise UserError(f"{min(lone)} is in just one of {opt['dataroot_lq']}, {opt['dataroot_gt']}")
    return [Pair(key, key, lq[key], gt[key]) for key in sorted(gt)]


def _lmdb_sizes(folder: str) -> dict[str, tuple[int, int]]:
    index, sizes = os.path.join(folder, "meta_info.txt"), {}
    for line in _lines(index):
        if not (match := re.match(r"(.+)\.\w+ \((\d+), ?(\d+)", line)):
            raise UserError(f"{index}: expected 'key.png (height,width,channels) 1', got {line!r}")
        sizes[match[1]] = int(match[2]), int(match[3])
    return sizes


def _lines(path: str) -> list[str]:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    return [line.strip() for line in lines if line.strip()]
