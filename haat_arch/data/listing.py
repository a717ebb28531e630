"""Which files count as images."""

import os
from pathlib import Path

from ..errors import UserError

SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    # There may be no decoder for these. Listed, they are reported rather than passed over.
    *(".avif", ".heic", ".heif", ".jxl", ".jp2", ".ppm", ".pgm"),
)


def is_image_name(name: str) -> bool:
    """False for stray files, such as Thumbs.db and macOS's ._photo.png."""
    return name.lower().endswith(SUFFIXES) and not name.startswith("._")


def image_names(folder: str | Path) -> list[str]:
    """The names of the images directly in a folder, sorted."""
    try:
        with os.scandir(folder) as entries:
            return sorted(e.name for e in entries if is_image_name(e.name) and not e.is_dir())
    except OSError as error:
        raise UserError(f"{folder}: cannot list this folder: {error.strerror}") from error
