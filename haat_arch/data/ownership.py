"""Recognise the folders that `haat prepare` wrote, in this release or an earlier one."""

from __future__ import annotations

import os
import re
from pathlib import Path

import numpy as np

from ..errors import UserError
from ..outputs import written_by
from .bicubic import shrink
from .listing import image_names
from .reading import read_picture

MANIFEST = ".sources.json"
STORE_NAME = re.compile(r"(HR|[HL]R_x\d+)(\.lmdb)?")
SUB_IMAGE = re.compile(r"\d{7}_[A-Za-z0-9-]*_\d{5,}_\d{5,}\.(png|bmp|tiff)( .*)?")
LMDB_FILES = {"data.mdb", "lock.mdb", "meta_info.txt"}
LITTER = ("Thumbs.db", ".DS_Store", MANIFEST)


def is_prepared(folder: Path) -> bool:
    """Whether we wrote a folder and all that is in it."""
    if not (STORE_NAME.fullmatch(folder.name) and folder.is_dir()):
        return False
    names = [name for name in os.listdir(folder) if name not in LITTER]
    if folder.suffix == ".lmdb":
        if "meta_info.txt" not in names or not LMDB_FILES.issuperset(names):
            return False
        keys = (folder / "meta_info.txt").read_text("ascii", "replace").splitlines()
        return all(map(SUB_IMAGE.fullmatch, keys))
    if all(map(SUB_IMAGE.fullmatch, names)):
        return bool(names)
    return all(written_by(folder / name) == "prepare" for name in names) or _is_format_1_test_set(
        folder, names
    )


def _is_format_1_test_set(folder: Path, names: list[str]) -> bool:
    """These had no stamps. They lie beside our lock file, and LR is our reduction of HR."""
    match = re.fullmatch(r"[HL]R_x(\d+)", folder.name)
    if not match or not (folder.parent / ".lock").exists():
        return False
    high, low = (folder.with_name(f"{side}_x{match[1]}") for side in ("HR", "LR"))
    try:
        if not set(names) <= set(image_names(high)) & set(image_names(low)):
            return False
        return all(
            np.array_equal(
                shrink(read_picture(high / name).pixels, int(match[1])),
                read_picture(low / name).pixels,
            )
            for name in names
        )
    except UserError:
        return False
