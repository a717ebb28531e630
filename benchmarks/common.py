"""What the benchmarks share: the networks, fresh processes, clocks and tables."""

from __future__ import annotations

import importlib.metadata
import multiprocessing
import platform
import re
import resource
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import torch

from haat_arch.haat_arch import HAAT

PEERS = ("DRCT", "HAT")


def network(name: str, cache_masks: bool = False) -> torch.nn.Module:
    """Ours, or one of spandrel's, at its standard x4 size."""
    if name == "HAAT":
        return HAAT()
    from spandrel.architectures.DRCT import DRCT
    from spandrel.architectures.HAT import HAT

    shared: dict[str, Any] = {"upscale": 4, "upsampler": "pixelshuffle", "window_size": 16}
    shared |= {"embed_dim": 180, "depths": [6] * 6, "num_heads": [6] * 6, "mlp_ratio": 2}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        net = {"DRCT": DRCT, "HAT": HAT}[name](**shared)
    masks: dict[tuple, torch.Tensor] = {}
    for module in net.modules():
        if cache_masks and (build := getattr(module, "calculate_mask", None)):

            def cached(
                size: Sequence[int], *more: Any, build: Any = build, **named: Any
            ) -> torch.Tensor:
                if tuple(size) not in masks:
                    masks[tuple(size)] = build(size, *more, **named).to(
                        net.conv_first.weight.device
                    )
                return masks[tuple(size)]

            module.calculate_mask = cached
    return net


def fill_masks(net: torch.nn.Module, size: Sequence[int]) -> None:
    """Have DRCT build its mask for a size before it is compiled."""
    for module in net.modules():
        if hasattr(module, "calculate_mask") and module.shift_size:
            module.calculate_mask(size)  # type: ignore[operator]


def compile_peer(net: Any, cuda_graphs: bool) -> None:
    """Whole on a CPU. On a GPU a group at a time, as ours is, or it would take many minutes.

    The groups share their code only without stochastic depth, so there the peer is spared that.
    """
    if not net.conv_first.weight.is_cuda:
        net.compile(dynamic=False)
        return
    for module in list(net.modules()):
        if hasattr(module, "drop_path"):
            module.drop_path = torch.nn.Identity()
    for group in net.layers:
        group.compile(dynamic=False, mode="reduce-overhead" if cuda_graphs else None)


def isolated(function: Callable[..., dict], *arguments: Any) -> dict:
    """Call a function in a process of its own. Running out of memory gives an empty result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except (BrokenProcessPool, torch.OutOfMemoryError):
            return {}


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(
    function: Callable[[], object], patience: float = 2.0, repeat: bool = False
) -> tuple[float, float]:
    """The first call's time, and the median of those in the next `patience` seconds.

    A first call of over 20 s stands for the later ones too, unless `repeat` is set.
    """

    def seconds() -> float:
        began = now()
        function()
        return now() - began

    first = seconds()
    if first > 20 and not (repeat or torch.cuda.is_initialized()):
        return first, first
    later = [seconds()]
    while sum(later) < patience and len(later) < 50:
        later.append(seconds())
    return first, statistics.median(later)


def peak_bytes(device: str) -> int:
    """The allocator's peak on a GPU; on a CPU, that of the whole process."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    if (status := Path("/proc/self/status")).exists():  # ru_maxrss is inherited on Linux
        return int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def machine(device: str = "cpu") -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    cpu = f"{next(iter(names), platform.processor())}, {torch.get_num_threads()} threads"
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    shown = [
        f"{n} {installed[n]}" for n in ("torch", "triton", "spandrel", "basicsr") if n in installed
    ]
    hardware = torch.cuda.get_device_name() if device == "cuda" else cpu
    return f"{hardware}; Python {platform.python_version()}, {', '.join(shown)}"


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*titles: str) -> None:
    print()
    row(*titles)
    print("|---" * len(titles) + "|")
