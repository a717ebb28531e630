"""`haat upscale`: many files, with reading and writing overlapping the network."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from .. import __version__
from ..checkpoint.files import checksum
from ..console import show
from ..data.picture import Picture
from ..data.reading import read_header, read_picture
from ..data.writing import check_format, write_picture
from ..devices import free_memory, threads_shared_among
from ..errors import UserError, first_line
from ..outputs import Stamp, claim, read_stamp
from ..parallel import attempt, map_ahead
from . import memory
from .jobs import Job
from .upscaler import CPU, SILENT, Listener, Upscaler

SMALL = 256 * 256  # pixels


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
            for outcome in self._outcomes(jobs, bar):
                if isinstance(outcome, UserError):
                    failures += 1
                    tqdm.write(f"error: {outcome}", sys.stderr)
                elif not outcome:
                    finished += 1
        if failures:
            raise UserError(f"{failures} of {len(jobs)} pictures were not upscaled")
        place = os.path.commonpath([job.target for job in jobs]) or os.curdir
        if finished:
            show(f"Wrote {len(jobs) - finished} pictures to {place}; {finished} were there already")
        else:
            show(f"Wrote {place}" if len(jobs) == 1 else f"Wrote {len(jobs)} pictures to {place}")

    def _outcomes(self, jobs: Sequence[Job], bar: tqdm) -> Iterator[bool | UserError]:
        """For each job: whether it was written now, or why it failed."""
        small = self._small_jobs(jobs)
        if small:
            for outcome in self._side_by_side(small):
                bar.update()
                yield outcome
        done = set(small)
        others = [job for job in jobs if job not in done]
        yield from map_ahead(self._write, self._in_turn(others, bar), 1)

    def _small_jobs(self, jobs: Sequence[Job]) -> list[Job]:
        """The pictures that are too small to keep a CPU's cores busy, if there are many.

        Like sizes come together, as they share oneDNN's kernels. Only our own network is known to
        be safe on several threads.
        """
        areas = {}
        if self.upscaler.device == CPU and memory.is_stock(self.upscaler.net):
            for job in jobs:
                with suppress(UserError):  # reading it will report that
                    header = read_header(job.source)
                    areas[job] = header.height * header.width
        small = [job for job in sorted(areas, key=areas.__getitem__) if areas[job] <= SMALL]
        return small if len(small) >= 2 * memory.MOST_AT_ONCE else []

    def _side_by_side(self, jobs: Sequence[Job]) -> Iterator[bool | UserError]:
        def do(job: Job) -> bool:
            return self._write(self._enlarge(self._read(job), SILENT))

        each = memory.WORKSPACE + SMALL * memory.bytes_per_pixel(self.upscaler.net)
        room = free_memory(CPU) // (2 * each)  # so that none is tiled because of the others
        workers = max(min(torch.get_num_threads(), room, memory.MOST_AT_ONCE), 1)
        with threads_shared_among(workers):
            yield from map_ahead(do, jobs, workers)

    def _in_turn(self, jobs: Sequence[Job], bar: tqdm) -> Iterator[Work | UserError]:
        for job, work in zip(jobs, map_ahead(self._read, jobs, 1), strict=True):
            progress = Progress(bar, job.source, round(bar.n) + 1)
            if isinstance(work, Work):
                work = attempt(self._enlarge, work, progress)
            progress.advanced(1)
            yield work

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

    def _enlarge(self, work: Work, listener: Listener) -> Work:
        if work.picture is None:
            return work
        try:
            picture = self.upscaler.picture(work.picture, self.scale, self.peak, listener)
        except (MemoryError, UserError) as error:
            raise UserError(f"{work.job.source}: {first_line(error)}") from error
        return work._replace(picture=picture)

    def _write(self, work: Work | UserError) -> bool:
        if isinstance(work, UserError):
            raise work
        if work.picture is not None:
            write_picture(work.picture, work.job.target, work.stamp)
        return work.picture is not None
