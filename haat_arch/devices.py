"""Choose a device and its precision, and see how much memory it has left."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from .errors import UserError, first_line


def pick_device(name: str | torch.device | None = None) -> torch.device:
    if not name:
        name = "mps" if torch.backends.mps.is_available() else "cpu"
        name = "cuda" if torch.cuda.is_available() else name
    try:
        return torch.empty(0, device=torch.device(name)).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise UserError(f"cannot use the device '{name}': {first_line(error)}") from error


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    ceiling = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    allowed = any(word in ceiling for word in ("ALL", "DEFAULT", "BF16", "FP16", "AMX", "AVX10"))
    return device.type == "cpu" and allowed and torch.cpu._is_avx512_bf16_supported()


def free_memory(device: torch.device) -> int:
    """Bytes that can be allocated now. On the CPU, a container's and a process's limits count."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free, used = psutil.virtual_memory().available, psutil.Process().memory_info()
    for limit in "memory.max", "memory/memory.limit_in_bytes":
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", limit).read_text()) - used.rss)
    if sys.platform == "linux":
        import resource

        for kind, taken in (resource.RLIMIT_DATA, used.data), (resource.RLIMIT_AS, used.vms):
            allowed, _ = resource.getrlimit(kind)
            if allowed != resource.RLIM_INFINITY:
                free = min(free, allowed - taken)
    return free


def keep_freed_memory() -> None:
    """Stop glibc from handing each freed tensor back to the kernel, to fault it in again later.

    It does hand back those of over 32 MB, so they get huge pages, if no tensor has been made yet.
    """
    if platform.libc_ver()[0] == "glibc":
        if Path("/sys/kernel/mm/transparent_hugepage").exists():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch's switch
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 2**25)


@contextlib.contextmanager
def threads_shared_among(workers: int) -> Iterator[None]:
    """Each thread that starts within this gets its share of PyTorch's threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(threads // workers)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Whether a GPU may round the inputs of fp32 products to 10 bits."""
    matmul: Any = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    settings: list[tuple[Any, str, Any, Any]]
    try:
        settings = [(each, "allow_tf32", each.allow_tf32, allowed) for each in (matmul, cudnn)]
    except RuntimeError:  # the caller uses PyTorch's newer switches, which do not mix with these
        wanted, newer = "tf32" if allowed else "ieee", (matmul, cudnn.conv)
        settings = [(each, "fp32_precision", each.fp32_precision, wanted) for each in newer]
    for backend, name, _, value in settings:
        setattr(backend, name, value)
    try:
        yield
    finally:
        for backend, name, before, _ in settings:
            setattr(backend, name, before)
