"""Run a network over a picture of any size, depth and channels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..data.picture import Levels, Picture
from ..devices import free_memory, has_fast_bf16, tf32, threads_shared_among
from ..errors import UserError, is_out_of_memory
from ..parallel import map_ahead
from . import memory, tiles
from .alpha import bleed

CPU = torch.device("cpu")
MAX_CHANNELS = 1024


class Listener:
    """Hears how the work on one picture goes."""

    def tiled(self, count: int, tile: int) -> None:
        """The picture is cut into tiles."""

    def advanced(self, share: float) -> None:
        """Another share of the picture is done."""


SILENT = Listener()


class Upscaler:
    """A network with HAAT's interface, on its device, and the way to run it.

    With `whole`, a picture is cut into tiles only if it does not fit in memory.
    """

    def __init__(
        self,
        net: Any,
        tile: int | None = None,
        precision: str = "auto",
        self_ensemble: bool = False,
        whole: bool = False,
    ) -> None:
        if precision not in ("auto", "fp32", "bf16"):
            raise UserError(f"precision must be auto, fp32 or bf16, got {precision!r}")
        if tile is not None and tile < 1:
            raise UserError(f"tile must be positive, got {tile}")
        self.net, self.precision, self.views = net, precision, 8 if self_ensemble else 1
        weight = next(net.parameters())
        self.device, self.dtype, self.unit = weight.device, weight.dtype, tiles.alignment(net)
        self.fixed_tiles = self.device == CPU and not whole
        self.tile = None if tile is None else tiles.round_up(tile, self.unit)

    def picture(
        self,
        picture: Picture,
        scale: float | None = None,
        peak: float | None = None,
        listener: Listener = SILENT,
    ) -> Picture:
        """The picture at `scale` times its size, stating a resolution that prints it as before."""
        scale = self.net.upscale if scale is None else scale
        passes = self.passes(scale)
        height, width, channels = picture.pixels.shape
        size = max(round(width * scale), 1), max(round(height * scale), 1)
        if channels > MAX_CHANNELS:
            raise UserError(f"{channels} channels are over the limit of {MAX_CHANNELS}")
        if picture.pixels.dtype.kind == "f" and not np.isfinite(picture.pixels).all():
            raise UserError("the picture has values that are NaN or infinite; fill them in first")
        # A network with a channel for it takes alpha as it takes the others.
        alpha_apart = picture.alpha and channels != self.net.in_chans
        pixels = bleed(picture.opaque, picture.pixels[..., -1]) if alpha_apart else picture.pixels
        levels = Levels.of([pixels], peak)

        for _ in range(passes):
            pixels = self.enlarge(pixels, levels, colour=not picture.bands, listener=listener)
        if pixels.shape[:2] != size[::-1]:
            pixels = _resized(pixels, size, levels)
        if alpha_apart:
            alpha = picture.pixels[..., -1:]
            pixels = np.dstack([pixels, _resized(alpha, size, Levels.of([alpha]))])
        dpi = picture.dpi[0] * size[0] / width, picture.dpi[1] * size[1] / height
        return picture._replace(pixels=pixels, dpi=dpi)

    def passes(self, scale: float) -> int:
        """How often the network runs to reach a scale."""
        if scale == self.net.upscale:
            return 1
        if not 1 < scale <= 64 or self.net.upscale == 1:
            wanted = "1, as the model is x1" if self.net.upscale == 1 else "above 1 and at most 64"
            raise UserError(f"the scale must be {wanted}, got {scale:g}")
        return math.ceil(math.log(scale, self.net.upscale) - 1e-9)

    def enlarge(
        self,
        pixels: np.ndarray,
        levels: Levels,
        dtype: np.dtype | None = None,
        colour: bool = True,
        listener: Listener = SILENT,
    ) -> np.ndarray:
        """One pass of the network over [H, W, C]. With `colour`, the first three are RGB."""
        (height, width, channels), scale = pixels.shape, self.net.upscale
        if self.net.in_chans not in (1, 3, channels):
            raise UserError(f"the model takes {self.net.in_chans} channels, not {channels}")
        tiles.check_region(self.net, height, width)
        dtype = np.dtype(dtype or pixels.dtype)
        shape = height * scale, width * scale, channels
        size = math.prod(shape) * dtype.itemsize
        if size > free_memory(CPU) / 2:
            raise UserError(f"the result, {shape[1]}x{shape[0]}, does not fit in memory")
        free = free_memory(self.device) - (size if self.device == CPU else 0)
        tile = self.tile or memory.fitting_tile(self.net, pixels.shape, free, self.fixed_tiles)
        tile = tile or max(height, width)
        workers = (
            memory.tiles_at_once(self.net, pixels.shape, free, tile) if self.fixed_tiles else 1
        )
        out = np.empty(shape, dtype)
        while True:
            try:
                self._fill(out, pixels, levels, tile, workers, colour, listener)
                return out
            except (MemoryError, RuntimeError) as error:  # others may have taken memory meanwhile
                if not is_out_of_memory(error):
                    raise
                tile, workers = tile // 2 // self.unit * self.unit, 1
                if self.tile or not tile:
                    raise UserError("out of memory; try a smaller --tile") from error

    def _fill(
        self,
        out: np.ndarray,
        pixels: np.ndarray,
        levels: Levels,
        tile: int,
        workers: int,
        colour: bool,
        listener: Listener,
    ) -> None:
        net, scale = self.net, self.net.upscale
        spans = [tiles.spans(length, tile, tiles.overlap(net)) for length in pixels.shape[:2]]
        boxes = list(itertools.product(*spans))
        if len(boxes) > 1:
            listener.tiled(len(boxes), tile)
        stages = list(getattr(net, "groups", [net]))
        calls = len(self._channel_groups(pixels.shape[2], colour)) * self.views * len(boxes)

        def report(*_: object) -> None:
            listener.advanced(1 / (calls * len(stages)))

        def enlarged(box: Sequence[tiles.Span]) -> np.ndarray:
            rows, columns = box
            piece = levels.to_unit(pixels[rows.start : rows.stop, columns.start : columns.stop])
            return self._run(piece, colour, self._wants_bf16(out.dtype))

        with ExitStack() as stack, tf32(False):
            stack.callback(net.train, net.training)
            net.eval()
            if listener is not SILENT:
                for stage in stages:
                    stack.enter_context(stage.register_forward_hook(report))
            results: Iterator[np.ndarray | UserError] = map(enlarged, boxes)
            if min(workers, len(boxes)) > 1:
                stack.enter_context(threads_shared_among(min(workers, len(boxes))))
                results = stack.enter_context(closing(map_ahead(enlarged, boxes, workers)))
            for (rows, columns), new in zip(boxes, results, strict=True):
                if isinstance(new, UserError):
                    raise new
                down, across = rows.weights(scale), columns.weights(scale)
                kept = np.s_[: len(down), : len(across)]
                place = out[rows.start * scale :, columns.start * scale :]
                _blend(place[kept], new[kept], down, across, levels)

    @torch.no_grad()
    def _run(self, piece: np.ndarray, colour: bool, bf16: bool) -> np.ndarray:
        """[H, W, C] -> [H', W', C], both floats."""
        x = torch.from_numpy(piece).to(self.device, self.dtype).permute(2, 0, 1)
        with torch.autocast(self.device.type, torch.bfloat16) if bf16 else nullcontext():
            y = self._predict(x, colour)
        if not y.sum().isfinite():
            raise UserError("the network's output is not finite")
        return y.float().permute(1, 2, 0).cpu().numpy()

    def _wants_bf16(self, dtype: np.dtype) -> bool:
        if self.precision != "auto":
            return self.precision == "bf16"
        suits = dtype == np.uint8 and getattr(self.net, "supports_bf16", True)
        return suits and has_fast_bf16(self.device)

    def _channel_groups(self, channels: int, colour: bool) -> list[slice]:
        """The channels that go through the network together."""
        if channels == self.net.in_chans:
            return [slice(0, channels)]
        together = 3 if colour and channels > 3 and self.net.in_chans == 3 else 1
        return [slice(0, together), *(slice(at, at + 1) for at in range(together, channels))]

    def _predict(self, x: Tensor, colour: bool) -> Tensor:
        """[C, H, W] -> [C, H', W'], whatever channels the network has, averaged over the views."""
        outputs = []
        for group in self._channel_groups(len(x), colour):
            total = self._view(x[group], 0)
            for view in range(1, self.views):
                total += self._view(x[group], view)
            outputs.append(total / self.views if self.views > 1 else total)
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _view(self, x: Tensor, view: int) -> Tensor:
        """The bits of `view` say: flip the rows, flip the columns, transpose."""
        flips, transposed = [axis for axis in (1, 2) if view & axis], view >= 4
        x = x.flip(flips) if flips else x
        x = x.mT if transposed else x
        if len(x) == self.net.in_chans:
            y = self.net(x[None])[0]
        else:  # one channel, which a network for colour sees as grey
            y = self.net(x.expand(1, 3, -1, -1)).mean(1)
        y = y.mT if transposed else y
        return y.flip(flips) if flips else y


def _blend(
    place: np.ndarray, new: np.ndarray, down: np.ndarray, across: np.ndarray, levels: Levels
) -> None:
    """Write a tile into its place, fading in over the tiles above it and to its left."""
    top, left = int((down < 1).sum()), int((across < 1).sum())
    for edge in np.s_[:top, :], np.s_[top:, :left]:
        weights = down[edge[0], None, None] * across[edge[1], None]
        new[edge] = weights * new[edge] + (1 - weights) * levels.to_unit(place[edge])
    for start in range(0, len(new), 64):  # in strips that stay in cache
        place[start : start + 64] = _stored(new[start : start + 64], levels, place.dtype)


def _stored(unit: np.ndarray, levels: Levels, dtype: np.dtype) -> np.ndarray:
    """Floats beyond 0 to 1 are measurements, whose true extremes may lie beyond those seen."""
    if dtype.kind == "f" and levels != (0, 1):
        return (unit * levels.peak + levels.low).astype(dtype)
    return levels.from_unit(unit, dtype)


def _resized(pixels: np.ndarray, size: tuple[int, int], levels: Levels) -> np.ndarray:
    """Lanczos when it reduces. Cubic when it enlarges, which leaves flat areas as they are."""
    planes = []
    for channel in range(pixels.shape[2]):
        plane = levels.to_unit(pixels[..., channel])
        if size[0] <= plane.shape[1] and size[1] <= plane.shape[0]:
            plane = np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.LANCZOS))
        else:
            plane = cv2.resize(plane, size, interpolation=cv2.INTER_CUBIC)
        planes.append(_stored(plane, levels, pixels.dtype))
    return np.dstack(planes)
