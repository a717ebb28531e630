"""How much memory a network needs for a picture, and so how large and how many its tiles can be."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .. import haat_arch as arch
from . import tiles

# Pixels in work on a CPU. With a fixed number, the picture does not depend on the machine's memory.
CPU_PIXELS = 640_000
CPU_TILE_OVERLAPS = 16  # the most that a CPU's tile needs to be, for little work to be repeated
WORKSPACE = 2**29  # bytes for one chunk's temporaries, whatever the size of the image
MOST_AT_ONCE = 8  # beyond that, the threads wait for the interpreter
PROBE_SIDE = 64
STOCK_PARTS = {arch.HAAT, arch.SDRCB, arch.HGAB, arch.ChannelAttention, nn.ModuleList}

_measured: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


def fitting_tile(net: Any, shape: Sequence[int], free: int, fixed: bool = False) -> int | None:
    """The largest tile that fits in `free` bytes, or None if the image does.

    With `fixed`, it also keeps to the CPU's limits.
    """
    height, width = (tiles.round_up(length, net.window_size) for length in shape[:2])
    if height * width <= (2 * PROBE_SIDE) ** 2:
        return None
    pixels = min(_fitting_pixels(net, shape, free), CPU_PIXELS if fixed else math.inf)
    if height * width <= pixels:
        return None
    unit, overlap = tiles.alignment(net), tiles.overlap(net)
    side = int(max(math.sqrt(pixels), pixels / min(height, width)))
    tile = max((side - overlap) // unit, 2) * unit
    return min(tile, CPU_TILE_OVERLAPS * overlap) if fixed else tile


def tiles_at_once(net: Any, shape: Sequence[int], free: int, tile: int) -> int:
    """How many tiles a CPU works on side by side, which keeps its cores busier than one does."""
    if not is_stock(net):  # only our own network is known to be safe on several threads
        return 1
    area = math.prod(min(tile + tiles.overlap(net), length) for length in shape[:2])
    room = int(min(_fitting_pixels(net, shape, free), CPU_PIXELS) // area)
    return max(min(room, torch.get_num_threads(), MOST_AT_ONCE), 1)


def _fitting_pixels(net: Any, shape: Sequence[int], free: int) -> float:
    outputs = 8 * max(shape[2] - net.in_chans, 0) * net.upscale**2  # of the further bands
    return max(0.8 * free - WORKSPACE, 0) / (bytes_per_pixel(net) + outputs)


def is_stock(net: nn.Module) -> bool:
    return all(type(part) in STOCK_PARTS | arch.LOCAL_LAYERS for part in net.modules())


def bytes_per_pixel(net: Any) -> int:
    """A bound on the peak memory for each input pixel. Another network than ours is measured."""
    if is_stock(net):
        blocks = 5.2 * net.embed_dim + 4 * net.growth + 32
        output = 2 * net.embed_dim + 5 * net.in_chans * net.upscale**2
        return int(4 * max(blocks, 7.2 * net.embed_dim + 16, output))
    if net not in _measured:
        side = tiles.round_up(PROBE_SIDE, net.window_size)
        _measured[net] = peak_bytes(net, side, side) // side**2
    return _measured[net]


@torch.no_grad()
def peak_bytes(net: Any, height: int, width: int) -> int:
    """The most that the tensors of one forward pass hold at a time."""
    image = next(net.parameters()).new_zeros(1, net.in_chans, height, width)
    was_training = net.training
    with _Ledger() as ledger:
        net.eval()(image)
    net.train(was_training)
    return ledger.peak


class _Ledger(TorchDispatchMode):
    """Follows the memory that operators allocate, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        given = {id(x.untyped_storage()) for x in tree_leaves(args) if torch.is_tensor(x)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if id(storage) not in given and id(storage) not in self.alive:
                self.alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, id(storage))
        self.peak = max(self.peak, sum(self.alive.values()))
        return result
