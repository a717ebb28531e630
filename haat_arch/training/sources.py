"""The images behind a `dataroot`: a folder or an LMDB, listed from their headers."""

from __future__ import annotations

import functools
import json
import os
import re
from pathlib import Path

import cv2
import lmdb
import numpy as np

from ..data.listing import SUFFIXES, find_images, image_names
from ..data.ownership import MANIFEST
from ..data.picture import Picture
from ..data.prepare import FORMAT_VERSION
from ..data.reading import Header, decode, read_header, read_picture
from ..errors import UserError


class Folder:
    def __init__(self, root: str, recursive: bool = False) -> None:
        self.root = root
        if recursive:
            self.names = [str(path.relative_to(root)) for path in find_images(Path(root))]
        else:
            self.names = image_names(root)

    def label(self, name: str) -> str:
        return os.path.join(self.root, name)

    def path(self, name: str) -> str:
        """What BasicSR's samples give as `gt_path` or `lq_path`."""
        return self.label(name)

    def header(self, name: str) -> Header:
        return read_header(self.label(name))

    def read(self, name: str) -> Picture:
        return read_picture(self.label(name), strict=True)

    def select(self, listed: list[str]) -> list[str]:
        return listed


class Lmdb(Folder):
    """Its names are the keys with the suffix that `meta_info.txt` gives them."""

    def __init__(self, root: str) -> None:
        self.root, self.real_path, self.headers = root, os.path.realpath(root), {}
        index = os.path.join(root, "meta_info.txt")
        for line in read_lines(index):
            if not (match := re.match(r"(.+\.\w+) \((\d+), ?(\d+)(?:, ?(\d+))?", line)):
                raise UserError(
                    f"{index}: expected 'key.png (height,width,channels) 1', got {line!r}"
                )
            self.headers[match[1]] = Header(int(match[2]), int(match[3]), int(match[4] or 3))
        self.names = sorted(self.headers, key=self.path)

    def label(self, name: str) -> str:
        return f"{self.path(name)} in {self.root}"

    def path(self, name: str) -> str:
        return name.rpartition(".")[0]

    def header(self, name: str) -> Header:
        """The index does not give the type of the values."""
        return self.headers[name]

    def read(self, name: str) -> Picture:
        try:
            with _database(self.real_path).begin(buffers=True) as transaction:
                data = transaction.get(self.path(name).encode()) or b""
                if data[:2] != b"BM":
                    return decode(bytes(data), self.label(name), strict=True)
                # Our own values. OpenCV copies them straight from the page cache.
                bgr = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
        except lmdb.Error as error:
            raise UserError(f"{self.label(name)}: {error}") from error
        if bgr is None:
            raise UserError(f"{self.label(name)}: unreadable image")
        return Picture(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB, dst=bgr))

    def select(self, listed: list[str]) -> list[str]:
        """A list may give a key with any suffix, or with none."""
        by_key = {self.path(name): name for name in self.names}
        found = [by_key.get(entry) or by_key.get(self.path(entry)) for entry in listed]
        for entry, name in zip(listed, found, strict=True):
            if name is None:
                raise UserError(f"meta_info_file lists {entry}, which is not in {self.root}")
        return [name for name in found if name]


@functools.cache
def _database(real_path: str) -> lmdb.Environment:
    """A process may open an LMDB only once. Without locks, forked workers can share it."""
    return lmdb.open(real_path, readonly=True, lock=False, readahead=False)


def open_source(key: str, root: str, recursive: bool = False) -> Folder:
    if not os.path.isdir(root):
        raise UserError(f"{key}: no such folder: {root} (see datasets/README.md)")
    if os.path.isfile(manifest := os.path.join(root, MANIFEST)):
        try:
            version = json.loads(Path(manifest).read_bytes())["format"]
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{manifest} is damaged; prepare the data again") from error
        if version > FORMAT_VERSION:
            raise UserError(f"{root}: format {version} is from a later release; upgrade haat")
    return Lmdb(root) if root.endswith(".lmdb") else Folder(root, recursive)


def listed_names(meta_info_file: str) -> list[str]:
    """Each line's file name, without what follows it: `(96,96,3) 1` or `96 96 3`."""
    suffixes = "|".join(map(re.escape, SUFFIXES))
    lines = read_lines(meta_info_file)
    matches = (re.match(rf".+?({suffixes})(?=[\s,]|$)|\S+", line, re.I) for line in lines)
    return [match[0] for match in matches if match]


def read_lines(path: str) -> list[str]:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    return [line.strip() for line in lines if line.strip()]
