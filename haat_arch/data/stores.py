"""Where prepared images go: LMDBs or folders, which appear only when all of them are whole."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import lmdb
import numpy as np

from ..errors import UserError
from ..files import PARTIAL, exclusive
from ..outputs import Stamp, claim
from .listing import real
from .ownership import is_prepared
from .picture import Picture
from .writing import encode, lossless_suffix, plain_tiff


class Record(NamedTuple):
    key: str
    suffix: str
    shape: tuple[int, ...]
    data: bytes


def is_plain(pixels: np.ndarray) -> bool:
    """8-bit RGB, which is all that format 1 could hold."""
    return pixels.dtype == np.uint8 and pixels.shape[2] == 3


class FolderStore:
    """PNG files, or TIFF for what PNG cannot hold."""

    suffix = ""

    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        path.mkdir()

    @staticmethod
    def encode(key: str, pixels: np.ndarray) -> Record:
        suffix = lossless_suffix(pixels.shape[2], pixels.dtype)
        picture = Picture(pixels, bands=pixels.shape[2] != 3)
        return Record(
            key, suffix, pixels.shape, encode(picture, Path(f"a{suffix}"), Stamp("prepare"))
        )

    def add(self, records: Sequence[Record]) -> None:
        for record in records:
            (self.path / f"{record.key}{record.suffix}").write_bytes(record.data)

    def close(self) -> None:
        pass


class LmdbStore(FolderStore):
    """BasicSR's LMDB layout. The values are BMP or plain TIFF, decoded at the speed of a copy."""

    suffix = ".lmdb"

    def __init__(self, path: Path, size: int) -> None:
        super().__init__(path, size)
        self.database = lmdb.open(str(path), map_size=2 * size + 2**26, sync=False)
        self.index = (path / "meta_info.txt").open("w", encoding="ascii")

    @staticmethod
    def encode(key: str, pixels: np.ndarray) -> Record:
        if is_plain(pixels):
            data = cv2.imencode(".bmp", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes()
            return Record(key, ".bmp", pixels.shape, data)
        picture = Picture(pixels, bands=pixels.shape[2] != 3)
        return Record(key, ".tiff", pixels.shape, plain_tiff(picture))

    def add(self, records: Sequence[Record]) -> None:
        with self.database.begin(write=True) as transaction:
            for key, suffix, (height, width, channels), data in records:
                transaction.put(key.encode("ascii"), data)
                self.index.write(f"{key}{suffix} ({height},{width},{channels}) 0\n")

    def close(self) -> None:
        self.index.close()
        self.database.sync(True)
        self.database.close()


@contextmanager
def staged(
    out: Path,
    family: str,
    names: Collection[str],
    sources: Sequence[Path],
    size: int,
    overwrite: bool,
) -> Iterator[Path]:
    """A hidden folder for the stores `names`, which move to `out` on success.

    They replace our earlier stores there whose names match `family`, so that all scales agree.
    """
    try:
        out.mkdir(parents=True, exist_ok=True)
        old = []
        for entry in sorted(out.iterdir()):
            if re.fullmatch(family, entry.name):
                is_ours = is_prepared(entry)
                if is_ours or entry.name in names:
                    claim(entry, "prepare", overwrite, is_ours)
                    old.append(entry)
        replaced = set(map(real, old))
        for folder in {source.parent for source in sources}:
            if replaced & {real(folder), *real(folder).parents}:
                raise UserError(f"{folder} is a source and would be replaced; use another --out")

        stage = out / PARTIAL
        with exclusive(out):
            shutil.rmtree(stage, ignore_errors=True)  # left by a run that was killed
            if size > (free := shutil.disk_usage(out).free):
                raise UserError(f"{out}: needs {size / 1e9:.2f} GB, has {free / 1e9:.2f} GB free")
            try:
                (stage / "new").mkdir(parents=True)
                yield stage / "new"
                # HR leaves first and arrives last, so old and new are never usable as a pair.
                for entry in old:
                    os.rename(entry, stage / entry.name)
                for entry in sorted((stage / "new").iterdir(), reverse=True):
                    os.rename(entry, out / entry.name)
            finally:
                shutil.rmtree(stage, ignore_errors=True)
    except (OSError, lmdb.Error) as error:
        raise UserError(f"cannot write to {out}: {error}") from error
