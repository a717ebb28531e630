"""Turn folders of HR images into training sub-images and benchmark pairs."""

from __future__ import annotations

import json
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ..console import show
from ..errors import UserError
from ..outputs import Inputs
from ..parallel import cores, map_ahead
from .layouts import DataSet, Reductions, find_test_set, find_training_sets
from .listing import distinct_names, real
from .originals import Original, originals_of, require_size
from .ownership import MANIFEST
from .reading import read_header
from .stores import FolderStore, LmdbStore, Record, is_plain, staged

FORMAT_VERSION = 2  # 8-bit RGB alone is still written as format 1


class Cut(NamedTuple):
    """One image to write: a box of the source, reduced by `scale`, into the store `store`."""

    store: str
    key: str
    scale: int
    top: int
    left: int
    height: int
    width: int


def prepare_train(
    sources: Sequence[Path],
    out: Path,
    scales: Sequence[int] = (2, 3, 4),
    patch: int = 480,
    stride: int | None = None,
    folders: bool = False,
    overwrite: bool = False,
    lr: Reductions = None,
    keep_alpha: bool = False,
) -> None:
    """Write aligned sub-images to HR.lmdb, LR_x2.lmdb and so on, or to folders of those names."""
    scales, unit = sorted(set(scales)), math.lcm(*scales)
    stride = stride or max(patch // 2 // unit, 1) * unit
    for name, value in ("--patch", patch), ("--stride", stride):
        if value % unit:
            raise UserError(f"{name} must be a multiple of {unit} at these scales, got {value}")
    if stride > patch:
        raise UserError(f"--stride must be at most --patch ({patch}), got {stride}")
    datasets = [found for source in sources for found in find_training_sets(source, scales, lr)]
    unique = {real(each.path): each for dataset in datasets for each in originals_of(dataset)}
    originals = list(unique.values())

    def spans(length: int) -> list[tuple[int, int]]:
        length -= length % unit
        last = max(length - patch, 0)
        return [(start, min(patch, length)) for start in [*range(0, last, stride), last]]

    def plan(number: int, height: int, width: int) -> Iterator[Cut]:
        # BasicSR's keys are ASCII and end at the first dot. The number keeps them apart.
        name = re.sub(r"[^A-Za-z0-9-]+", "-", originals[number].path.stem)[:40]
        for top, rows in spans(height):
            for left, columns in spans(width):
                key = f"{number:07d}_{name}_{top:05d}_{left:05d}"
                yield Cut("HR", key, 1, top, left, rows, columns)
                for scale in scales:
                    yield Cut(f"LR_x{scale}", key, scale, top, left, rows, columns)

    store = FolderStore if folders else LmdbStore
    _announce(datasets, out)
    Job(originals, plan, unit, store, keep_alpha).write(out, r"HR|LR_x\d+", overwrite)


def prepare_test(
    source: Path,
    out: Path,
    scales: Sequence[int] = (2, 3, 4),
    overwrite: bool = False,
    lr: Reductions = None,
    keep_alpha: bool = False,
) -> None:
    """Write HR_x2 and LR_x2 and so on, with each image cropped to a multiple of that scale."""
    scales = sorted(set(scales))
    dataset = find_test_set(source, scales, lr)
    names = distinct_names(Path(path.name) for path in dataset.images)

    def plan(number: int, height: int, width: int) -> Iterator[Cut]:
        for scale in scales:
            box = 0, 0, height - height % scale, width - width % scale
            yield Cut(f"HR_x{scale}", names[number], 1, *box)
            yield Cut(f"LR_x{scale}", names[number], scale, *box)

    _announce([dataset], out)
    job = Job(originals_of(dataset), plan, max(scales), FolderStore, keep_alpha)
    job.write(out, r"[HL]R_x\d+", overwrite)


def _announce(datasets: Sequence[DataSet], out: Path) -> None:
    """Say whose LR images are used, once it is sure that the output lies apart from them."""
    folders = {path.parent for dataset in datasets for path in dataset.files()}
    Inputs([], folders).keep_out(out / "HR")
    for dataset in datasets:
        for scale in dataset.reductions:
            show(f"{dataset.name}: the LR images at x{scale} come from {dataset.origin(scale)}")


@dataclass
class Job:
    """Bad images are named and left out, which is an error once the rest is written."""

    originals: list[Original]
    plan: Callable[[int, int, int], Iterator[Cut]]  # an image's number, height and width
    least_side: int
    store: type[FolderStore]
    keep_alpha: bool
    failures: int = 0

    def write(self, out: Path, family: str, overwrite: bool) -> None:
        sizes: Counter[str] = Counter()  # bytes for each store
        readable = []
        for number, own in self._each(self._measure, range(len(self.originals)), "checking"):
            readable.append(number)
            sizes.update(own)

        suffix, written, version = self.store.suffix, {}, 1
        family, names = f"({family}){re.escape(suffix)}", [name + suffix for name in sizes]
        sources = [
            path for each in self.originals for path in (each.path, *each.reductions.values())
        ]
        with (
            staged(out, family, names, sources, sum(sizes.values()), overwrite) as stage,
            ExitStack() as stack,
        ):
            stores = {
                name: stack.enter_context(closing(self.store(stage / f"{name}{suffix}", size)))
                for name, size in sizes.items()
            }
            for number, (records, plain) in self._each(self._convert, readable, "preparing"):
                for name, batch in records.items():
                    stores[name].add(batch)
                written[number] = str(self.originals[number].path)
                version = version if plain else FORMAT_VERSION
            if not written:
                raise UserError("none of the images could be used")
            if "HR" in stores:
                manifest = {"format": version, "sources": written}
                (stores["HR"].path / MANIFEST).write_text(json.dumps(manifest, indent=1))
        show(f"Prepared {len(written)} images in {out}")
        if self.failures:
            raise UserError(f"{self.failures} of {len(self.originals)} images were left out")

    def _each[Result](
        self, function: Callable[[int], Result], numbers: Sequence[int], label: str
    ) -> Iterator[tuple[int, Result]]:
        results = map_ahead(function, numbers, cores())
        shown = tqdm(results, label, len(numbers), unit="image", disable=None)
        for number, result in zip(numbers, shown, strict=True):
            if isinstance(result, UserError):
                self.failures += 1
                tqdm.write(f"error: {result}", sys.stderr)
            else:
                yield number, result

    def _measure(self, number: int) -> Counter[str]:
        header = read_header(path := self.originals[number].path)
        require_size(path, header[:2], self.least_side)
        channels = header.sample_channels + self.keep_alpha
        sizes: Counter[str] = Counter()
        for cut in self.plan(number, header.height, header.width):
            values = channels * cut.height * cut.width // cut.scale**2
            sizes[cut.store] += values * np.dtype(header.dtype).itemsize + 4096
        return sizes

    def _convert(self, number: int) -> tuple[dict[str, list[Record]], bool]:
        """The records for each store, and whether they are all 8-bit RGB."""
        original = self.originals[number]
        high = original.read(keep_alpha=self.keep_alpha)
        reduced: dict[int, np.ndarray] = {}
        records: dict[str, list[Record]] = {}
        for cut in self.plan(number, *high.shape[:2]):
            if cut.store.startswith("LR") and cut.scale not in reduced:
                reduced[cut.scale] = original.reduced(high, cut.scale)
            image = reduced[cut.scale] if cut.store.startswith("LR") else high
            top, left, rows, columns = (n // cut.scale for n in cut[3:])
            piece = image[top : top + rows, left : left + columns]
            records.setdefault(cut.store, []).append(self.store.encode(cut.key, piece))
        return records, all(map(is_plain, [high, *reduced.values()]))
