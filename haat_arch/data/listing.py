"""Which files count as images, and names that keep them apart."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ..errors import UserError

SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"),
    # There is no decoder for these. Listed, they are reported rather than passed over.
    *(".heic", ".heif", ".jxl", ".jp2", ".ppm", ".pgm"),
)


def is_image_name(name: str) -> bool:
    """False for stray files, such as Thumbs.db and macOS's ._photo.png."""
    return name.lower().endswith(SUFFIXES) and not name.startswith("._")


def real(path: str | Path) -> Path:
    """`Path.resolve`, which before Python 3.13 raises on a link to itself."""
    return Path(os.path.realpath(path))


def list_folder(folder: str | Path) -> tuple[list[str], list[str]]:
    """The names of the images and of the visible subfolders directly in a folder, sorted."""
    images, folders = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                    if is_image_name(entry.name):
                        images.append(entry.name)
                elif not entry.name.startswith("."):
                    folders.append(entry.name)
    except OSError as error:
        raise UserError(f"{folder}: cannot list this folder: {error.strerror}") from error
    return sorted(images), sorted(folders)


def image_names(folder: str | Path) -> list[str]:
    return list_folder(folder)[0]


def find_images(folder: Path) -> list[Path]:
    """The images in a folder and below it, sorted. Links are followed, each folder once."""
    found, seen, pending = [], set(), [folder]
    while pending:
        current = pending.pop()
        if real(current) not in seen:
            seen.add(real(current))
            images, folders = list_folder(current)
            found += [current / name for name in images]
            pending += [current / name for name in reversed(folders)]
    return sorted(found)


def distinct_names(paths: Iterable[Path]) -> list[str]:
    """A name for each file, free of its extension unless another file would get the same."""
    paths = list(paths)
    sharing = Counter(str(path.with_suffix("")).casefold() for path in paths)
    names, taken = [], {stem for stem, count in sharing.items() if count == 1}
    tries: Counter[str] = Counter()
    for path in paths:
        name = str(path.with_suffix(""))
        if sharing[name.casefold()] > 1:
            base = name = f"{name}_{path.suffix[1:]}"
            while name.casefold() in taken:
                tries[base] += 1
                name = f"{base}_{tries[base] + 1}"
            taken.add(name.casefold())
        names.append(name)
    return names
