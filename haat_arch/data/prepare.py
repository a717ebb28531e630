"""Turn folders of HR images into training sub-images and benchmark pairs."""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from tqdm import tqdm

from ..errors import UserError
from ..parallel import cores, map_ahead
from .bicubic import crop_to_multiple, shrink
from .images import distinct_names, find_images, read_rgb8, read_size
from .listing import image_names
from .stores import FolderStore, LmdbStore, Record, staged

FORMAT_VERSION = 1


class Cut(NamedTuple):
    """One image to write: a box of the source, reduced by `scale`, into the store `store`."""

    store: str
    key: str
    scale: int
    top: int
    left: int
    height: int
    width: int


Plan = Callable[[int, int, int], Iterator[Cut]]  # a source's number, height and width -> its cuts


def prepare_train(
    sources: Sequence[Path],
    out: Path,
    scales: Sequence[int] = (2, 3, 4),
    patch: int = 480,
    stride: int | None = None,
    folders: bool = False,
    overwrite: bool = False,
) -> None:
    """Write aligned sub-images to HR.lmdb, LR_x2.lmdb and so on, or to folders of those names."""
    unit = math.lcm(*scales)
    stride = stride or max(patch // 2 // unit, 1) * unit
    for name, value in ("--patch", patch), ("--stride", stride):
        if value % unit:
            raise UserError(f"{name} must be a multiple of {unit} at these scales, got {value}")
    if stride > patch:
        raise UserError(f"--stride must be at most --patch ({patch}), got {stride}")
    found: dict[Path, Path] = {}
    for source in sources:
        if not (images := find_images(source)):
            raise UserError(f"{source}: no images in this folder")
        found.update({path.resolve(): path for path in images})
    paths = list(found.values())

    def spans(length: int) -> list[tuple[int, int]]:
        length -= length % unit
        last = max(length - patch, 0)
        return [(start, min(patch, length)) for start in [*range(0, last, stride), last]]

    def plan(number: int, height: int, width: int) -> Iterator[Cut]:
        # BasicSR's keys are ASCII and end at the first dot. The number keeps them apart.
        name = re.sub(r"[^A-Za-z0-9-]+", "-", paths[number].stem)[:40]
        for top, rows in spans(height):
            for left, columns in spans(width):
                key = f"{number:07d}_{name}_{top:05d}_{left:05d}"
                yield Cut("HR", key, 1, top, left, rows, columns)
                for scale in sorted(set(scales)):
                    yield Cut(f"LR_x{scale}", key, scale, top, left, rows, columns)

    store = FolderStore if folders else LmdbStore
    _write(paths, plan, unit, store, out, rf"(HR|LR_x\d+){re.escape(store.suffix)}", overwrite)


def prepare_test(
    source: Path, out: Path, scales: Sequence[int] = (2, 3, 4), overwrite: bool = False
) -> None:
    """Write HR_x2 and LR_x2 and so on, with each image cropped to a multiple of that scale."""
    paths = benchmark_images(source)
    names = distinct_names(Path(path.name) for path in paths)

    def plan(number: int, height: int, width: int) -> Iterator[Cut]:
        for scale in sorted(set(scales)):
            box = 0, 0, height - height % scale, width - width % scale
            yield Cut(f"HR_x{scale}", names[number], 1, *box)
            yield Cut(f"LR_x{scale}", names[number], scale, *box)

    _write(paths, plan, max(scales), FolderStore, out, r"[HL]R_x\d+", overwrite)


def benchmark_images(folder: Path) -> list[Path]:
    """The images in a folder's HR subfolder or else directly in it. Others often hold LR copies."""
    folder = folder / "HR" if (folder / "HR").is_dir() else folder
    if not (names := image_names(folder)):
        raise UserError(f"{folder}: no images directly in this folder")
    if deeper := len(find_images(folder)) - len(names):
        print(f"{folder}: leaving out {deeper} images in subfolders", file=sys.stderr)
    return [folder / name for name in names]


def make_pair(path: Path, scale: int) -> tuple[np.ndarray, np.ndarray]:
    """The LR and HR images that `prepare_test` would write, in RGB."""
    image = read_rgb8(path)
    _require_size(path, image.shape, scale)
    return shrink(image, scale), crop_to_multiple(image, scale)


def _require_size(path: Path, shape: Sequence[int], least: int) -> None:
    if min(shape[:2]) < least:
        raise UserError(f"{path}: {shape[1]}x{shape[0]} is too small; a side needs {least} pixels")


def _write(
    paths: list[Path],
    plan: Plan,
    least_side: int,
    store: type[FolderStore],
    out: Path,
    ours: str,
    overwrite: bool,
) -> None:
    """Carry out a plan. Bad images are named and left out, which is an error at the end."""
    sizes: dict[str, int] = {}  # bytes for each store
    readable, failures = [], 0

    def measure(number: int) -> list[Cut]:
        _require_size(paths[number], size := read_size(paths[number]), least_side)
        return list(plan(number, *size))

    def convert(number: int) -> dict[str, list[Record]]:
        images = {1: cv2.cvtColor(read_rgb8(paths[number]), cv2.COLOR_RGB2BGR)}
        records: dict[str, list[Record]] = {}
        for cut in plan(number, *images[1].shape[:2]):
            if cut.scale not in images:
                images[cut.scale] = shrink(images[1], cut.scale)
            top, left, rows, columns = (n // cut.scale for n in cut[3:])
            piece = images[cut.scale][top : top + rows, left : left + columns]
            records.setdefault(cut.store, []).append(store.encode(cut.key, piece))
        return records

    def succeeded(results: Iterator, total: int, label: str) -> Iterator[tuple]:
        nonlocal failures
        for at, result in enumerate(tqdm(results, label, total, unit="image", disable=None)):
            if isinstance(result, UserError):
                failures += 1
                tqdm.write(f"error: {result}", sys.stderr)
            else:
                yield at, result

    measured = map_ahead(measure, range(len(paths)), cores())
    for number, cuts in succeeded(measured, len(paths), "checking"):
        readable.append(number)
        for cut in cuts:
            size = 3 * cut.height * cut.width // cut.scale**2 + 4096
            sizes[cut.store] = sizes.get(cut.store, 0) + size

    with staged(out, ours, paths, sum(sizes.values()), overwrite) as stage, ExitStack() as stack:
        stores = {
            name: stack.enter_context(closing(store(stage / f"{name}{store.suffix}", size)))
            for name, size in sizes.items()
        }
        converted, written = map_ahead(convert, readable, cores()), {}
        for at, records in succeeded(converted, len(readable), "preparing"):
            for name, batch in records.items():
                stores[name].add(batch)
            written[readable[at]] = str(paths[readable[at]])
        if not written:
            raise UserError("none of the images could be used")
        if "HR" in stores:
            manifest = {"format": FORMAT_VERSION, "sources": written}
            (stores["HR"].path / ".sources.json").write_text(json.dumps(manifest, indent=1))
    print(f"Prepared {len(written)} images in {out}")
    if failures:
        raise UserError(f"{failures} of {len(paths)} images were left out")
