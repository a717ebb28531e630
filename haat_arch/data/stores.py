"""Where prepared images go: LMDBs or folders, which appear only when all of them are whole."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import lmdb
import numpy as np

from ..errors import UserError
from ..files import PARTIAL, exclusive

Record = tuple[str, tuple[int, ...], bytes]  # key, shape, encoded image


class FolderStore:
    """PNG files."""

    suffix, codec = "", ".png"

    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        path.mkdir()

    @classmethod
    def encode(cls, key: str, bgr: np.ndarray) -> Record:
        return key, bgr.shape, cv2.imencode(cls.codec, bgr)[1].tobytes()

    def add(self, records: Sequence[Record]) -> None:
        for key, _, data in records:
            (self.path / f"{key}{self.codec}").write_bytes(data)

    def close(self) -> None:
        pass


class LmdbStore(FolderStore):
    """BasicSR's LMDB layout. The values are BMP, which OpenCV decodes at the speed of a copy."""

    suffix, codec = ".lmdb", ".bmp"

    def __init__(self, path: Path, size: int) -> None:
        super().__init__(path, size)
        self.database = lmdb.open(str(path), map_size=2 * size + 2**26, sync=False)
        self.index = (path / "meta_info.txt").open("w", encoding="ascii")

    def add(self, records: Sequence[Record]) -> None:
        with self.database.begin(write=True) as transaction:
            for key, (height, width, channels), data in records:
                transaction.put(key.encode("ascii"), data)
                self.index.write(f"{key}{self.codec} ({height},{width},{channels}) 0\n")

    def close(self) -> None:
        self.index.close()
        self.database.sync(True)
        self.database.close()


@contextmanager
def staged(
    out: Path, ours: str, sources: Sequence[Path], size: int, overwrite: bool
) -> Iterator[Path]:
    """A hidden folder whose contents replace, on success, the entries of `out` matching `ours`."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        old = sorted(entry for entry in out.iterdir() if re.fullmatch(ours, entry.name))
        if old and not overwrite:
            raise UserError(f"{old[0]} exists; pass --overwrite to replace the prepared data")
        homes = {entry.resolve() for entry in old}
        for source in sources if old else ():
            if homes.intersection(source.resolve().parents):
                raise UserError(f"{source} is a source and would be replaced; use another --out")

        stage = out / PARTIAL
        with exclusive(out):
            shutil.rmtree(stage, ignore_errors=True)  # left by a run that was killed
            if size > (free := shutil.disk_usage(out).free):
                raise UserError(f"{out}: needs {size / 1e9:.2f} GB, has {free / 1e9:.2f} GB free")
            (stage / "new").mkdir(parents=True)
            try:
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
