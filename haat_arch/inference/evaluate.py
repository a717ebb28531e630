"""`haat evaluate`: run models over data sets, and score them all by the same code."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ..data.layouts import DataSet, Reductions, find_test_set
from ..data.listing import distinct_names
from ..data.originals import Original, originals_of
from ..data.picture import Levels, Picture
from ..data.reading import read_header
from ..data.writing import FORMATS, lossless_suffix, write_picture
from ..errors import UserError
from ..outputs import Inputs, Stamp, claim
from ..parallel import map_ahead
from ..plugin import require_basicsr
from .scoring import Scores, bicubic, score
from .sheet import draw_sheet, telling_crops
from .upscaler import Listener, Upscaler

BICUBIC = "bicubic"
STAMP = Stamp("evaluate")


class Entrant(NamedTuple):
    label: str
    upscaler: Upscaler | None = None  # None: bicubic interpolation


class Result(NamedTuple):
    dataset: str  # numbered, if several have one name
    own_name: str
    scale: int
    lr: str  # where the LR images came from
    peak: float
    scores: dict[str, dict[str, Scores]]  # by model, in the order given, and by image

    @property
    def model(self) -> str:
        return next(iter(self.scores))

    @property
    def rivals(self) -> list[str]:
        return [label for label in self.scores if label not in (self.model, BICUBIC)]

    @property
    def size(self) -> int:
        return len(self.scores[BICUBIC])

    @property
    def protocol(self) -> str:
        """The one that comparisons use: Y, unless the data has no such thing."""
        return "y" if "psnr_y" in next(iter(self.scores[self.model].values())) else "rgb"


class TestSet(NamedTuple):
    name: str
    own_name: str
    lr: str
    images: dict[str, Original]
    channels: int  # that are read
    dtypes: set[str]


@dataclass
class TileNote(Listener):
    image: str

    def tiled(self, count: int, tile: int) -> None:
        tqdm.write(f"{self.image}: {count} tiles (--tile {tile})", sys.stderr)


@dataclass
class Evaluation:
    """The first entrant is the model under test. Bicubic is always scored too."""

    entrants: Sequence[Entrant]
    scale: int
    lr: Reductions = None
    peak: float | None = None
    save: Path | None = None
    sheet: Path | None = None
    overwrite: bool = False
    crops: list[tuple[str, list[np.ndarray]]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.networks = {label: upscaler for label, upscaler in self.entrants if upscaler}
        channels = {upscaler.net.in_chans for upscaler in self.networks.values()}
        for label, upscaler in self.networks.items():
            if upscaler.net.upscale != self.scale:
                raise UserError(
                    f"the scale is {self.scale}, but {label} is x{upscaler.net.upscale}"
                )
        if len(channels) > 1:
            raise UserError(
                "the models differ in their channels, so their scores would not compare"
            )
        self.channels = next(iter(channels), None)

    def run(self, folders: Sequence[Path]) -> list[Result]:
        if isinstance(self.lr, Path) and len(folders) > 1:
            raise UserError("--lr DIR serves one data set, but there are several")
        found = [find_test_set(folder, [self.scale], self.lr) for folder in folders]
        names = _distinct([dataset.name for dataset in found])
        sets = [self._describe(*both) for both in zip(names, found, strict=True)]
        files = [path for dataset in found for path in dataset.files()]
        self._claim_outputs(sets, Inputs(files, [*folders, *(path.parent for path in files)]))
        require_basicsr()

        results = [self._score_set(test_set) for test_set in sets]
        if self.sheet:
            columns = BICUBIC, *self.networks, "original"
            write_picture(draw_sheet(columns, self.crops), self.sheet, STAMP)
        return results

    def _describe(self, name: str, dataset: DataSet) -> TestSet:
        headers = [read_header(path) for path in dataset.images]
        counts = {header.sample_channels for header in headers}
        if len(counts) > 1 and counts != {1, 3}:
            raise UserError(f"{name}: its images have {sorted(counts)} channels; keep them apart")
        channels = max(counts)
        if self.channels not in (None, 1, 3):
            channels = self.channels  # with alpha, if that makes up the number
        names = distinct_names(Path(path.name) for path in dataset.images)
        images = dict(zip(names, originals_of(dataset), strict=True))
        dtypes = {header.dtype for header in headers}
        return TestSet(name, dataset.name, dataset.origin(self.scale), images, channels, dtypes)

    def _saved_path(self, test_set: TestSet, image: str) -> Path:
        assert self.save
        suffixes = {lossless_suffix(test_set.channels, dtype) for dtype in test_set.dtypes}
        return self.save / test_set.name / (image + max(suffixes))

    def _claim_outputs(self, sets: Sequence[TestSet], inputs: Inputs) -> None:
        outputs = []
        if self.sheet:
            if self.sheet.suffix.lower() not in FORMATS:
                raise UserError(f"--sheet {self.sheet}: end the name in one of {' '.join(FORMATS)}")
            outputs.append(self.sheet)
        if self.save:
            outputs += [self._saved_path(each, image) for each in sets for image in each.images]
        for path in outputs:
            inputs.keep_out(path)
            claim(path, "evaluate", self.overwrite)

    def _score_set(self, test_set: TestSet) -> Result:
        levels = Levels.of([])
        if test_set.dtypes != {"uint8"}:
            images = (original.read(test_set.channels) for original in test_set.images.values())
            levels = Levels.of(images, self.peak)
        scores: dict[str, dict[str, Scores]] = {label: {} for label, _ in self.entrants}
        scores.setdefault(BICUBIC, {})
        pairs = self._pairs(test_set, levels)
        shown = tqdm(pairs, test_set.name, len(test_set.images), leave=False, disable=None)
        for image, low, high in shown:
            outputs = {BICUBIC: bicubic(low, levels, self.scale, high.dtype)}
            for label, upscaler in self.networks.items():
                colour, note = test_set.channels == 3, TileNote(image)
                outputs[label] = upscaler.enlarge(low, levels, high.dtype, colour, note)
            for label, output in outputs.items():
                scores[label][image] = score(output, high, levels, self.scale)
            if self.save:
                picture = Picture(outputs[self.entrants[0].label], bands=test_set.channels != 3)
                write_picture(picture, self._saved_path(test_set, image), STAMP)
            if self.sheet:
                self.crops.append((image, telling_crops([*outputs.values(), high], levels)))
        return Result(
            test_set.name, test_set.own_name, self.scale, test_set.lr, levels.peak, scores
        )

    def _pairs(
        self, test_set: TestSet, levels: Levels
    ) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        def read(image: str) -> tuple[str, np.ndarray, np.ndarray]:
            original = test_set.images[image]
            high = original.read(test_set.channels)
            if high.shape[2] != test_set.channels:
                found = f"has {high.shape[2]} channels, and the model takes {test_set.channels}"
                raise UserError(f"{original.path}: {found}")
            low = original.reduced(high, self.scale)
            high = high[: low.shape[0] * self.scale, : low.shape[1] * self.scale]
            if min(high.shape[:2]) < (least := 4 * self.scale + 11):
                raise UserError(f"{original.path}: too small to score; a side needs {least} pixels")
            if self.channels == 1 and test_set.channels == 3:
                # The LR image stays unrounded, as in BasicSR.
                luma = _luma(levels.to_unit(low))
                low = luma * np.float32(levels.peak) + np.float32(levels.low)
                high = levels.from_unit(_luma(levels.to_unit(high)), high.dtype)
            return image, low, high

        for pair in map_ahead(read, test_set.images, 1):
            if isinstance(pair, UserError):
                raise pair
            yield pair


def _luma(rgb: np.ndarray) -> np.ndarray:
    from basicsr.utils import rgb2ycbcr

    return rgb2ycbcr(rgb, y_only=True)[..., None]


def _distinct(names: Sequence[str]) -> list[str]:
    return [f"{name}_{n + 1}" if names.count(name) > 1 else name for n, name in enumerate(names)]


def labels_of(models: Sequence[str]) -> list[str]:
    """File names, or where two are alike, the paths from where they part."""
    names = [Path(model).name for model in models]
    labels = []
    for model, name in zip(models, names, strict=True):
        alike = {os.path.abspath(m) for m, n in zip(models, names, strict=True) if n == name}
        labels.append(os.path.relpath(model, os.path.commonpath(alike)) if len(alike) > 1 else name)
    return _distinct(labels)
