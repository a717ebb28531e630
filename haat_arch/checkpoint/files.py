"""Read and write .pth and .safetensors files. No code in them is run, and damage is noticed."""

from __future__ import annotations

import io
import json
import os
import pickle
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..errors import UserError, first_line, hint
from ..files import atomic_write

PathLike = str | os.PathLike[str]

BUNDLED = ("photo-x2", "photo-x4", "tiny-x2", "tiny-x3", "tiny-x4")


def locate(name: PathLike) -> Path:
    """The file that a path or a bundled model's name stands for."""
    path = Path(name).expanduser()
    if name in BUNDLED:
        path = Path(__file__).parent.with_name("weights") / f"{name}.safetensors"
    if not path.is_file():
        raise UserError(f"{name}: no such checkpoint file{hint(name, BUNDLED)}")
    return path


def read_file(name: PathLike) -> Any:
    """A file's contents. A .safetensors file reads as `{"params": tensors}` and our records."""
    path = locate(name)
    try:
        if path.suffix.lower() == ".safetensors":
            return _read_safetensors(path)
        _check_archive(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path}: not a checkpoint of tensors and plain values only") from error
    except Exception as error:  # a damaged archive can raise nearly anything
        raise UserError(f"{path}: damaged, or not a checkpoint ({first_line(error)})") from error


def write_file(contents: dict[str, Any], path: Path) -> None:
    """The inverse of `read_file`. For .safetensors, all but `params` must suit JSON."""
    with atomic_write(path) as file:
        if path.suffix.lower() == ".safetensors":
            tensors = {key: value.contiguous() for key, value in contents["params"].items()}
            records = {key: value for key, value in contents.items() if key != "params"}
            records["crc32"] = checksum(tensors)
            file.write(safetensors.torch.save(tensors, {"haat": json.dumps(records)}))
        else:
            buffer = io.BytesIO()  # torch.save would turn a full disk into an obscure error
            torch.save(contents, buffer)
            file.write(buffer.getbuffer())


def _check_archive(path: Path) -> None:
    """torch.load does not compare an archive's checksums."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            # torch.save can be told to write no checksums, and then writes zeros.
            summed = any(entry.CRC for entry in archive.infolist())
            if summed and (entry := archive.testzip()):
                raise ValueError(f"the checksum of {entry} is wrong")


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, "pt") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        records = json.loads((file.metadata() or {}).get("haat", "{}"))
    if "crc32" in records and records.pop("crc32") != checksum(tensors):
        raise ValueError("its checksum is wrong")
    return {**records, "params": tensors}


def checksum(tensors: Mapping[str, Tensor]) -> int:
    total = 0
    for key in sorted(tensors):
        total = zlib.crc32(
            tensors[key].detach().cpu().flatten().view(torch.uint8).numpy().data, total
        )
    return total
