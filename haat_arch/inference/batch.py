"""`haat upscale`: many files, with reading and writing overlapping the network."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from .. import __version__
from ..checkpoint.files import checksum
from ..data.listing import distinct_names, find_images, is_image_name, real
from ..data.picture import Picture
from ..data.reading import read_header, read_picture
from ..data.writing import FORMATS, check_format, lossless_suffix, write_picture
from ..errors import UserError, first_line
from ..outputs import Inputs, Stamp, claim, is_network_output, read_stamp
from ..parallel import map_ahead
from .upscaler import Listener, Upscaler


class Job(NamedTuple):
    source: Path
    target: Path


def plan(inputs: Sequence[Path], out: str | None, file_format: str | None) -> list[Job]:
    """Give every picture an output of its own. Subfolders are mirrored."""
    destination = Path(out or "upscaled")
    found: dict[Path, tuple[Path, Path]] = {}  # by real path: the file, and its name in the output
    folders: list[Path] = []
    for given in inputs:
        if os.path.isdir(given):
            paths = _without_earlier_output(given, destination)
            if not paths:
                raise UserError(f"{given}: no images in this folder")
            found |= {real(path): (path, path.relative_to(given)) for path in paths}
            folders += {given, *(path.parent for path in paths)}
        else:
            found.setdefault(real(given), (given, Path(given.name)))
    sources = [source for source, _ in found.values()]

    names_a_file = out and is_image_name(destination.name) and not out.endswith(("/", os.sep))
    if names_a_file and not destination.is_dir():
        if len(sources) > 1:
            raise UserError(f"-o {out} is one file, but there are {len(sources)} pictures")
        if destination.suffix.lower() not in FORMATS or file_format:
            raise UserError(f"-o {out}: give one of {' '.join(FORMATS)}, and no --format")
        targets = [destination]
    else:
        names = distinct_names(name for _, name in found.values())
        suffixes = [f".{file_format}" if file_format else _default_suffix(s) for s in sources]
        targets = [destination / (name + end) for name, end in zip(names, suffixes, strict=True)]
    guard = Inputs(sources, folders)
    for target in targets:
        guard.keep_out(target)
    return list(map(Job, sources, targets))


def _without_earlier_output(folder: Path, destination: Path) -> list[Path]:
    """An output folder may lie below an input folder, as long as all that it holds is ours."""
    paths, inside = find_images(folder), real(destination)
    if real(folder) not in inside.parents:
        return paths
    earlier = {path for path in paths if inside in real(path.parent / "_").parents}
    for path in sorted(earlier):
        if not is_network_output(path):
            raise UserError(f"{destination} holds {path}, which is an input; use another folder")
    return [path for path in paths if path not in earlier]


def _default_suffix(source: Path) -> str:
    if source.suffix.lower() in (".tif", ".tiff"):
        with suppress(UserError):  # reading it will report that
            header = read_header(source)
            return lossless_suffix(header.channels, header.dtype)
    return ".png"


class Work(NamedTuple):
    job: Job
    stamp: Stamp
    picture: Picture | None  # None if an earlier run has written this very output


@dataclass
class Progress(Listener):
    """Moves the bar through one picture."""

    bar: tqdm
    source: Path
    end: int

    def tiled(self, count: int, tile: int) -> None:
        tqdm.write(f"{self.source}: {count} tiles (--tile {tile})", sys.stderr)

    def advanced(self, share: float) -> None:
        self.bar.update(min(share, self.end - self.bar.n))


@dataclass
class Batch:
    upscaler: Upscaler
    scale: float | None = None
    peak: float | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        net = self.upscaler.net
        self.factor = self.scale or net.upscale
        self.upscaler.passes(self.factor)  # refuses a bad scale once, and not for each file
        network = type(net).__module__, type(net).__name__, checksum(net.state_dict())
        self.settings = __version__, network, self.factor, self.peak, self.upscaler.precision

    def run(self, jobs: Sequence[Job]) -> None:
        """Do every job that can be done. Each failure is named, and together they are an error."""
        failures = finished = 0
        layout = "{l_bar}{bar}| {n:.1f}/{total} pictures [{elapsed}<{remaining}]"
        with tqdm(total=len(jobs), bar_format=layout, disable=None, leave=False) as bar:
            for outcome in map_ahead(self._write, self._enlarged(jobs, bar), 1):
                if isinstance(outcome, UserError):
                    failures += 1
                    tqdm.write(f"error: {outcome}", sys.stderr)
                elif not outcome:
                    finished += 1
        if failures:
            raise UserError(f"{failures} of {len(jobs)} pictures were not upscaled")
        place = os.path.commonpath([job.target for job in jobs]) or os.curdir
        if finished:
            print(
                f"Wrote {len(jobs) - finished} pictures to {place}; {finished} were there already"
            )
        else:
            print(f"Wrote {place}" if len(jobs) == 1 else f"Wrote {len(jobs)} pictures to {place}")

    def _read(self, job: Job) -> Work:
        try:
            facts = job.source.stat()
        except OSError as error:
            raise UserError(f"{job.source}: unreadable image ({error.strerror})") from error
        source = job.source.name, facts.st_size, facts.st_mtime_ns
        stamp = Stamp.of_job("upscale", self.settings, source)
        if not self.overwrite and read_stamp(job.target) == stamp:
            return Work(job, stamp, None)
        claim(job.target, "upscale", self.overwrite)
        picture = read_picture(job.source)
        check_format(job.target, picture, self.factor)
        return Work(job, stamp, picture)

    def _enlarged(self, jobs: Sequence[Job], bar: tqdm) -> Iterator[Work | UserError]:
        for index, work in enumerate(map_ahead(self._read, jobs, 1)):
            progress = Progress(bar, jobs[index].source, index + 1)
            if isinstance(work, Work) and work.picture is not None:
                try:
                    picture = self.upscaler.picture(work.picture, self.scale, self.peak, progress)
                    work = work._replace(picture=picture)
                except (MemoryError, UserError) as error:
                    work = UserError(f"{jobs[index].source}: {first_line(error)}")
            progress.advanced(1)
            yield work

    def _write(self, work: Work | UserError) -> bool:
        if isinstance(work, UserError):
            raise work
        if work.picture is not None:
            write_picture(work.picture, work.job.target, work.stamp)
        return work.picture is not None
