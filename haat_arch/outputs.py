"""We replace only what we wrote, and write neither over nor into our inputs.

Each output carries a stamp in its metadata. The stamp holds the file's size, so a file that another
program has saved again is no longer ours, even if the metadata came along.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from .data.listing import real
from .errors import UserError

STAMP = re.compile(rb"haat (\w+) ([0-9a-f]{16}) (\d{13})")
WINDOW = 256  # a stamp lies within this many bytes of a file's start or end


class Stamp(NamedTuple):
    command: str
    job: str = "0" * 16  # equal for two outputs that would come out the same

    @classmethod
    def of_job(cls, command: str, *facts: object) -> Stamp:
        return cls(command, hashlib.sha256(ascii(facts).encode()).hexdigest()[:16])

    def text(self, size: int) -> bytes:
        """The stamp for a file of `size` bytes. Its length does not depend on that."""
        return f"haat {self.command} {self.job} {size:013d}".encode()

    def appended_to(self, data: bytes) -> bytes:
        return data + self.text(len(data) + len(self.text(0)))


def read_stamp(path: Path) -> Stamp | None:
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb", buffering=0) as file:
            start, size = file.read(WINDOW), os.fstat(file.fileno()).st_size
            file.seek(max(size - WINDOW, 0))
            end = file.read()
    except OSError:
        return None
    for command, job, stated_size in STAMP.findall(start + b"\n" + end):
        if int(stated_size) == size:
            return Stamp(command.decode(), job.decode())
    return None


def written_by(path: Path) -> str | None:
    """The command that wrote a file, if it is ours."""
    stamp = read_stamp(path)
    return stamp.command if stamp else None


def is_network_output(path: Path) -> bool:
    return written_by(path) in ("upscale", "evaluate", "lam")


def claim(path: Path, command: str, overwrite: bool, is_ours: bool | None = None) -> None:
    """Refuse an existing file, unless that command wrote it and may `overwrite` it."""
    if not os.path.lexists(path):
        return
    if not (written_by(path) == command if is_ours is None else is_ours):
        raise UserError(f"{path} exists and was not written by haat {command}; choose another name")
    if not overwrite:
        raise UserError(f"{path} exists; pass --overwrite to replace it")


class Inputs:
    """The files that a command reads, and the folders that it found them in."""

    def __init__(self, files: Iterable[Path], folders: Iterable[Path] = ()) -> None:
        self.files = {real(path) for path in files}
        self.folders = {real(folder) for folder in folders}

    def keep_out(self, output: Path) -> None:
        if real(output) in self.files:
            raise UserError(f"{output}: this output would replace the input of that name")
        if real(output.parent) in self.folders:
            raise UserError(
                f"{output}: this output would land among the inputs; use another folder"
            )
