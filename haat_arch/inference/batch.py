"""`haat upscale`: many files, with reading and writing overlapping the network."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from ..data import images
from ..data.images import Picture
from ..data.listing import is_image_name
from ..errors import UserError
from ..files import refuse_existing
from ..parallel import map_ahead
from .arrays import Upscaler


class Job(NamedTuple):
    source: Path
    target: Path


def plan(inputs: Sequence[Path], out: str | None, file_format: str | None) -> list[Job]:
    """Give every picture an output of its own. Subfolders are mirrored."""
    home = Path(out or "upscaled")
    found: dict[Path, tuple[Path, Path]] = {}  # by real path: the file, and its name in the output
    for given in inputs:
        if given.is_dir():
            earlier = home.resolve() if given.resolve() in home.resolve().parents else None
            paths = [p for p in images.find_images(given) if earlier not in p.resolve().parents]
            if not paths:
                raise UserError(f"{given}: no images in this folder")
            found |= {path.resolve(): (path, path.relative_to(given)) for path in paths}
        else:
            found.setdefault(given.resolve(), (given, Path(given.name)))
    sources = [source for source, _ in found.values()]

    if out and is_image_name(home.name) and not out.endswith(("/", os.sep)) and not home.is_dir():
        if len(sources) > 1:
            raise UserError(f"-o {out} is one file, but there are {len(sources)} pictures")
        if home.suffix.lower() not in images.FORMATS or file_format:
            raise UserError(f"-o {out}: give one of {' '.join(images.FORMATS)}, and no --format")
        return [Job(sources[0], home)]
    names = images.distinct_names(name for _, name in found.values())
    targets = [home / f"{name}.{file_format or 'png'}" for name in names]
    return list(map(Job, sources, targets))


def upscale_files(jobs: Sequence[Job], upscaler: Upscaler, overwrite: bool) -> None:
    """Do every job that can be done. Each failure is named, and together they are an error."""
    inputs, scale = {job.source.resolve() for job in jobs}, upscaler.net.upscale

    def read(job: Job) -> Picture:
        if job.target.resolve() in inputs:
            raise UserError(f"{job.source}: its output would replace the input {job.target}")
        refuse_existing(job.target, overwrite)
        picture = images.read_picture(job.source)
        height, width, channels = picture.pixels.shape
        shape = height * scale, width * scale, channels
        images.check_format(job.target, shape, picture.pixels.dtype)
        return picture

    def enlarged() -> Iterator[tuple[Job, Picture | UserError]]:
        for done, (job, picture) in enumerate(zip(jobs, map_ahead(read, jobs, 1), strict=True)):
            upscaler.notify = lambda text, job=job: tqdm.write(f"{job.source}: {text}", sys.stderr)  # type: ignore[misc]
            upscaler.progress = lambda share, end=done + 1: bar.update(min(share, end - bar.n))  # type: ignore[misc]
            if isinstance(picture, Picture):
                try:
                    picture = picture._replace(pixels=upscaler(picture.pixels))
                except UserError as error:
                    picture = UserError(f"{job.source}: {error}")
            upscaler.progress(1)
            yield job, picture

    def write(result: tuple[Job, Picture | UserError]) -> None:
        job, picture = result
        if isinstance(picture, UserError):
            raise picture
        images.write_picture(picture, job.target)

    failures, layout = 0, "{l_bar}{bar}| {n:.1f}/{total} pictures [{elapsed}<{remaining}]"
    with tqdm(total=len(jobs), bar_format=layout, disable=None, leave=False) as bar:
        for error in filter(None, map_ahead(write, enlarged(), 1)):
            failures += 1
            tqdm.write(f"error: {error}", sys.stderr)
    if failures:
        raise UserError(f"{failures} of {len(jobs)} pictures were not upscaled")
    home = os.path.commonpath([job.target for job in jobs]) or os.curdir
    print(f"Wrote {home}" if len(jobs) == 1 else f"Wrote {len(jobs)} pictures to {home}")
