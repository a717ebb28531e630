"""Upscale an array of pixels."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from ..checkpoint.files import BUNDLED, PathLike
from ..checkpoint.loading import load
from ..devices import free_memory, has_fast_bf16, pick_device, tf32
from ..errors import UserError
from ..haat_arch import HAAT
from . import tiles
from .alpha import bleed, enlarge_alpha

Model = HAAT | PathLike | None

_load_bundled = functools.cache(load)


def upscale(
    array: np.ndarray,
    model: Model = None,
    *,
    scale: int | None = None,
    tile: int | None = None,
    device: str | torch.device | None = None,
    precision: str = "auto",
) -> np.ndarray:
    """Enlarge a picture: [H, W] or [H, W, C] in RGB order, uint8 or uint16, to the same kind.

    Args:
        array: Grey, grey with alpha, RGB or RGBA.
        model: A network, a checkpoint or a bundled name. By default, the bundled one for `scale`.
        scale: 4 by default. With a model, it must be the model's.
        tile: Distance between tiles. By default, tiles are used only when memory is short.
        device: By default a network's own, and for a checkpoint a GPU if there is one.
        precision: "fp32", "bf16", or "auto": bf16 for 8-bit pictures on a GPU that has it.
    """
    return Upscaler(model, scale, tile, device, precision)(array)


class Upscaler:
    """A network on its device. `progress` hears each share of a picture as it is done."""

    def __init__(
        self,
        model: Model = None,
        scale: int | None = None,
        tile: int | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
        self_ensemble: bool = False,
    ) -> None:
        if precision not in ("auto", "fp32", "bf16"):
            raise UserError(f"precision must be auto, fp32 or bf16, got {precision!r}")
        if tile is not None and tile < 1:
            raise UserError(f"tile must be positive, got {tile}")
        if isinstance(model, torch.nn.Module):
            self.net = model.to(pick_device(device)) if device else model
        else:
            name = f"tiny-x{scale or 4}" if model is None else os.fspath(model)
            if model is None and name not in BUNDLED:
                raise UserError(f"no x{scale} model is bundled, only {', '.join(BUNDLED)}")
            self.net = (_load_bundled if name in BUNDLED else load)(
                name, device=pick_device(device)
            )
        if scale not in (None, self.net.upscale):
            raise UserError(f"the scale is {scale}, but the model is x{self.net.upscale}")
        self.device, self.unit = next(self.net.parameters()).device, tiles.alignment(self.net)
        self.tile = tile and tiles.round_up(tile, self.unit)
        self.precision, self.views = precision, 8 if self_ensemble else 1
        self.progress: Callable[[float], object] = lambda share: None
        self.notify: Callable[[str], object] = lambda message: None

    def __call__(self, array: np.ndarray) -> np.ndarray:
        if not isinstance(array, np.ndarray) or array.dtype not in (np.uint8, np.uint16):
            kind = getattr(array, "dtype", type(array).__name__)
            raise UserError(f"expected an array of uint8 or uint16, got {kind}")
        if array.ndim not in (2, 3) or not array.size or np.atleast_3d(array).shape[2] > 4:
            raise UserError(f"expected [H, W] or [H, W, 1 to 4 channels], got {list(array.shape)}")
        pixels = np.atleast_3d(array)
        if pixels.shape[2] in (1, 3) or pixels.shape[2] == self.net.in_chans:
            out = self.enlarge(pixels, array.dtype)
        else:
            alpha = np.ascontiguousarray(pixels[..., -1])
            out = self.enlarge(bleed(pixels[..., :-1], alpha), array.dtype, spare_channels=1)
            out[..., -1] = enlarge_alpha(alpha, self.net.upscale)
        return out if array.ndim == 3 else out[..., 0]

    def enlarge(self, pixels: np.ndarray, dtype: np.dtype, spare_channels: int = 0) -> np.ndarray:
        """[H, W, C] of integers, or of floats in [0, 1] -> integers of `dtype`."""
        (height, width, channels), scale = pixels.shape, self.net.upscale
        if self.net.in_chans not in (1, 3, channels):
            raise UserError(f"the model takes {self.net.in_chans} channels, not {channels}")
        tiles.check_region(self.net, height, width)
        shape = height * scale, width * scale, channels + spare_channels
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if size > free_memory(torch.device("cpu")) / 2:
            raise UserError(f"the result, {shape[1]}x{shape[0]}, does not fit in memory")
        free = free_memory(self.device) - (size if self.device.type == "cpu" else 0)
        tile = self.tile or tiles.fitting_tile(self.net, height, width, free)
        out = np.empty(shape, dtype)
        while True:
            try:
                self._fill(out[..., :channels], pixels, tile or max(height, width))
                return out
            except torch.OutOfMemoryError as error:  # others may have taken GPU memory meanwhile
                tile = (tile or max(height, width)) // 2 // self.unit * self.unit
                if self.tile or not tile:
                    raise UserError("out of memory; try a smaller --tile") from error

    def _fill(self, out: np.ndarray, pixels: np.ndarray, tile: int) -> None:
        net, scale, top = self.net, self.net.upscale, np.iinfo(out.dtype).max
        boxes = list(
            itertools.product(*(tiles.spans(n, tile, self.unit) for n in pixels.shape[:2]))
        )
        if len(boxes) > 1:
            self.notify(f"{len(boxes)} tiles (--tile {tile})")
        automatic = self.precision == "auto" and top == 255 and has_fast_bf16(self.device)
        blocks = list(getattr(net, "groups", [net]))
        share = 1 / (len(boxes) * len(blocks) * self.views)

        def report(*_: object) -> None:
            self.progress(share)

        with ExitStack() as stack, torch.no_grad(), tf32(False):
            stack.callback(net.train, net.training)
            net.eval()
            if automatic or self.precision == "bf16":
                stack.enter_context(torch.autocast(self.device.type, torch.bfloat16))
            for block in blocks:
                stack.enter_context(block.register_forward_hook(report))
            for rows, columns in boxes:
                piece = pixels[rows.start : rows.stop, columns.start : columns.stop]
                x = torch.from_numpy(piece.astype(np.float32)).to(self.device).permute(2, 0, 1)
                y = self._predict(x if piece.dtype.kind == "f" else x / top)
                if not y.sum().isfinite():
                    raise UserError("the network's output is not finite")
                down, across = rows.weights(scale), columns.weights(scale)
                y = y[:, : len(down), : len(across)].float().clamp_(0, 1).mul_(top)
                new = y.permute(1, 2, 0).cpu().numpy()
                old = out[rows.start * scale :, columns.start * scale :][: len(down), : len(across)]
                if rows.shared or columns.shared:
                    new -= old
                    new *= (down[:, None] * across)[..., None]
                    new += old
                old[...] = np.rint(new, out=new)

    def _predict(self, x: Tensor) -> Tensor:
        """[C, H, W] -> [C, H', W'], whatever channels the network has, averaged over the views."""
        total = self._view(x, 0)
        for view in range(1, self.views):
            total += self._view(x, view)
        return total.div_(self.views)

    def _view(self, x: Tensor, view: int) -> Tensor:
        flips = [axis for axis in (1, 2) if view & axis]
        x = x.flip(flips) if flips else x
        x = (x.mT if view & 4 else x).to(next(self.net.parameters()).dtype)
        if len(x) == self.net.in_chans:
            y = self.net(x[None])[0]
        elif len(x) == 1:
            y = self.net(x.expand(1, 3, -1, -1)).mean(1)
        else:
            y = torch.cat([self.net(channel[None, None])[0] for channel in x])
        y = y.mT if view & 4 else y
        return y.flip(flips) if flips else y
