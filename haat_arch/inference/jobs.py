"""Which file `haat upscale` writes for each of its inputs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..data.listing import distinct_names, find_images, is_image_name, real
from ..data.reading import read_header
from ..data.writing import FORMATS, lossless_suffix
from ..errors import UserError
from ..outputs import Inputs, is_network_output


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
