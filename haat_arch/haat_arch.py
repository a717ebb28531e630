"""HAAT: Hybrid Attention Aggregation Transformer (Lai et al., arXiv 2411.18003).

This file needs only torch and einops. Copied into the ``archs`` folder of BasicSR, traiNNer-redux
or neosr, it registers itself there. Equation numbers are the paper's.

Axis letters:
    B images    H, W height and width    C channels    T pixels of the batch, B * H * W
    G windows   N pixels of a window     A heads       D width of a head

Between the first convolution and the upsampler, a feature map is a [T, C] matrix. A way of cutting
it into windows is a table of row numbers (`Windows`), made once per forward pass.
"""

from __future__ import annotations

import contextlib
import importlib
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

SCALES = (1, 2, 3, 4, 8)
DIV2K_MEAN = (0.4488, 0.4371, 0.4040)
RECOMPUTE_ABOVE = 2**22  # numbers in all groups' maps, for which training would keep 1.5 GB
FORMAT_VERSION = 1
SAVED_SETTINGS = ("grid_interval", "grid_region", "img_range", "bicubic_skip")  # no shape has them


# Windows: which pixels attend to which


class Windows(NamedTuple):
    """A partition of the pixels into G sets of N, within which attention runs."""

    source: Tensor  # [G, N] the row that each slot reads
    target: Tensor  # [G, N] the row that it writes; T for a slot of padding
    image: Tensor  # [G] the image that each window lies in
    kind: Tensor  # [G] the mask that each window takes
    masks: Tensor | None  # [kinds, N or 1, N] added to the scores
    pairs: Tensor  # [N, N] the row of `offsets` that leads from a key to a query
    offsets: Tensor  # [offsets, 2] every (down, right) step within a window

    def part(self, which: slice) -> Windows:
        own = self.source[which], self.target[which], self.image[which], self.kind[which]
        return Windows(*own, self.masks, self.pairs, self.offsets)


class Layout(NamedTuple):
    """The three partitions that the blocks share."""

    batch: int
    plain: Windows
    shifted: Windows
    grid: Windows


def cross(rows: Tensor, columns: Tensor) -> Tensor:
    """Add up per-axis tables [Gy, Ny] and [Gx, Nx] to the table [G, N] of the plane."""
    return (rows[:, None, :, None] + columns[None, :, None, :]).flatten(2).flatten(0, 1)


def partition(
    ys: Tensor, xs: Tensor, shape: Sequence[int], kind: Tensor, masks: Tensor | None
) -> Windows:
    """Make a window of every run of rows in `ys` with every run of columns in `xs`."""
    batch, height, width = shape
    images = torch.arange(batch, device=ys.device)[:, None, None]
    rows = images * (height * width) + cross(ys * width, xs)
    padding = cross((ys >= height).long(), (xs >= width).long()) > 0
    source = torch.where(padding, images * (height * width), rows)
    target = torch.where(padding, batch * height * width, rows)

    # Numbered row by row in the (2 ny - 1) x (2 nx - 1) table, offsets subtract as places do.
    ny, nx = ys.shape[1], xs.shape[1]
    dy, dx = (torch.arange(1 - n, n, device=ys.device) for n in (ny, nx))
    place = cross(dy[None, ny - 1 :] * (2 * nx - 1), dx[None, nx - 1 :])[0]
    return Windows(
        source=source.flatten(0, 1),
        target=target.flatten(0, 1),
        image=images[:, 0].expand(-1, kind.shape[0]).flatten(),
        kind=kind.repeat(batch),
        masks=masks,
        pairs=place[:, None] - place[None, :] + (ny - 1) * (2 * nx - 1) + (nx - 1),
        offsets=torch.stack(torch.meshgrid(dy, dx, indexing="ij"), -1).flatten(0, 1),
    )


def square_windows(shape: Sequence[int], size: int, shift: int, device: torch.device) -> Windows:
    """Swin's windows. Shifted ones wrap around the image, and a mask parts what wrapped."""
    runs = [torch.arange(n // size, device=device)[:, None] * size for n in shape[1:]]
    within = torch.arange(size, device=device)
    ys, xs = (run + within + shift for run in runs)
    ys, xs = (torch.where(at < n, at, at - n) for at, n in ((ys, shape[1]), (xs, shape[2])))

    # Four kinds of window: inner, last column, last row and corner.
    last_row, last_column = ((run == run[-1]).long() for run in runs)
    kind = cross(2 * last_row, last_column)[:, 0]
    wrapped = torch.stack([within * 0, (within >= size - shift).long()])
    piece = cross(2 * wrapped, wrapped)
    masks = (piece[:, :, None] != piece[:, None, :]) * -100.0
    return partition(ys, xs, shape, kind, masks if shift else None)


def grid_windows(shape: Sequence[int], interval: int, region: int, device: torch.device) -> Windows:
    """Grid-MSA's groups: the pixels of a region that lie `interval` apart."""

    def runs(length: int) -> Tensor:
        steps = torch.sym_min(region // interval, (length + interval - 1) // interval)
        starts = torch.arange((length + region - 1) // region, device=device) * region
        firsts = starts[:, None] + torch.arange(interval, device=device)
        return firsts.flatten()[:, None] + torch.arange(steps, device=device) * interval

    ys, xs = runs(shape[1]), runs(shape[2])
    padding = cross((ys >= shape[1]).long(), (xs >= shape[2]).long()) > 0
    # Finite, so that a group of nothing but padding gives no NaN.
    masks = padding[:, None, :] * -1e4
    return partition(ys, xs, shape, torch.arange(masks.shape[0], device=device), masks)


def chunks(count: int, numbers_each: int, device: torch.device, least: int = 1) -> list[slice]:
    """Cut a job so that its temporaries stay in cache (CPU) or bounded (GPU).

    Autograd keeps temporaries anyway, and a traced graph must fit any size: both get one chunk.
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return [slice(0, None)]
    budget = 2**19 * torch.get_num_threads() if device.type == "cpu" else 2**24
    step = max(least, budget // numbers_each)
    return [slice(start, start + step) for start in range(0, max(count, 1), step)]


def map_windows(
    function: Callable[[Tensor, Windows], Tensor], windows: Windows, *maps: Tensor
) -> Tensor:
    """Apply a function [G, N, C] -> [G, N, C'] to the windows of the concatenated maps [T, C]."""
    (count, size), pixels = windows.source.shape, maps[0].shape[0]
    out = None
    for which in chunks(count, size * sum(x.shape[1] for x in maps), maps[0].device):
        part = windows.part(which)
        x = torch.cat([x.index_select(0, part.source.flatten()) for x in maps], -1)
        y = function(x.unflatten(0, part.source.shape), part)
        if out is None:
            out = y.new_empty(pixels + 1, y.shape[-1])  # padding lands in the spare row
        out.index_copy_(0, part.target.flatten(), y.flatten(0, 1))
    assert out is not None
    return out[:-1]


# The primitives that take nearly all the time and memory


def eager_cpu(x: Tensor) -> bool:
    return x.device.type == "cpu" and not (torch.compiler.is_compiling() or torch.jit.is_tracing())


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on [G, N, C]. On a CPU it runs as a 1x1 convolution, to reach oneDNN.

    PyTorch's fp32 matrix product goes to MKL, which runs at half speed on AMD processors.
    """
    if not (eager_cpu(x) and x.dtype == torch.float32) or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    image = x.contiguous()[None].permute(0, 3, 1, 2)
    # Dilation does nothing to a 1x1 kernel, but selects oneDNN on a single thread too.
    image = F.conv2d(image, weight[:, :, None, None], bias, dilation=2)
    return image.permute(0, 2, 3, 1).squeeze(0)


def masked(bias: Tensor, windows: Windows) -> Tensor:
    """The bias [A, N, N] with each window's mask: [G or 1, A, N, N]."""
    if windows.masks is None:
        return bias[None]
    return bias + windows.masks.to(bias.dtype)[windows.kind, None]


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, windows: Windows, scale: float) -> Tensor:
    """softmax(scale q k^T + bias + mask) v, for q, k, v [G, A, N, D] and a bias [A, N, N]."""
    bias = bias.to(q.dtype)
    if eager_cpu(q) and bias.requires_grad:
        return LeanAttention.apply(q, k, v, bias, windows, scale)
    return F.scaled_dot_product_attention(q, k, v, masked(bias, windows), scale=scale)


class LeanAttention(torch.autograd.Function):
    """PyTorch's fused CPU attention, with the bias gradient that it lacks. Keeps no scores."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, windows: Windows, scale: float
    ) -> Tensor:
        out = attend(q, k, v, bias.detach(), windows, scale)
        ctx.save_for_backward(q, k, v, out, bias)
        ctx.windows, ctx.scale = windows, scale
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        *saved, bias = ctx.saved_tensors
        dq, dk, dv = (torch.empty_like(d_out) for _ in range(3))
        d_bias = torch.zeros_like(bias, dtype=torch.promote_types(bias.dtype, torch.float32))
        for which in chunks(len(d_out), bias.numel(), bias.device):
            q, k, v, out, do = (x[which].contiguous() for x in (*saved, d_out))
            scores = ((q * ctx.scale) @ k.mT).add_(masked(bias, ctx.windows.part(which)))
            weights = scores.softmax(-1)
            d_scores = (do @ v.mT).sub_((do * out).sum(-1, keepdim=True)).mul_(weights)
            dq[which] = d_scores @ k * ctx.scale
            dk[which] = d_scores.mT @ q * ctx.scale
            dv[which] = weights.mT @ do
            d_bias += d_scores.sum(0)
        return dq, dk, dv, d_bias, None, None


def keep_attention() -> Any:
    """Checkpointing that recomputes all but the attention, which is the costly part on a CPU."""
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    return create_selective_checkpoint_contexts([attention])


# Layers


class Linear(nn.Linear):
    """A linear layer with Swin's initialisation."""

    def reset_parameters(self) -> None:
        nn.init.trunc_normal_(self.weight, std=0.02)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class MLP(nn.Module):
    def __init__(self, width: int, ratio: float) -> None:
        super().__init__()
        hidden = int(width * ratio + 1e-6)
        self.fc1, self.fc2 = Linear(width, hidden), Linear(hidden, width)

    def hidden(self, x: Tensor) -> Tensor:
        return F.gelu(self.fc1(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.hidden(x))


class Attention(nn.Module):
    """What window and grid attention share: the projections into heads and back.

    Fused kernels want heads whose width is a multiple of 8, so the weights are padded with zeros
    as they are used. That changes no result.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.head_width = heads, math.ceil(width / heads)
        self.scale, self.spare = self.head_width**-0.5, -self.head_width % 8
        self.qkv = Linear(width, 3 * heads * self.head_width)
        self.proj = Linear(heads * self.head_width, width)
        self.attend = attend  # the seam for custom kernels

    def padded(self, x: Tensor) -> Tensor:
        """Widen each head along the last axis."""
        return F.pad(x.unflatten(-1, (-1, self.head_width)), (0, self.spare)).flatten(-2)

    def into_heads(self, layer: Linear) -> Callable[[Tensor], tuple[Tensor, ...]]:
        """The layer as a function [G, N, C] -> one or more [G, A, N, D]."""
        weight, bias = self.padded(layer.weight.T).T.contiguous(), self.padded(layer.bias)
        shape = (-1, self.heads, self.head_width + self.spare)
        return lambda x: tuple(
            y.transpose(1, 2) for y in linear(x, weight, bias).unflatten(-1, shape).unbind(2)
        )

    def from_heads(self) -> Callable[[Tensor], Tensor]:
        """The output projection as a function [G, A, N, D] -> [G, N, C]."""
        weight = self.padded(self.proj.weight)
        return lambda x: linear(x.transpose(1, 2).flatten(2), weight, self.proj.bias)


def position_bias(table: Tensor, windows: Windows) -> Tensor:
    """Spread one value for each offset and head [offsets, A] over the scores [A, N, N]."""
    index = windows.pairs.flatten().expand(table.shape[1], -1)
    return table.T.contiguous().gather(1, index).unflatten(1, windows.pairs.shape)


class WindowAttention(Attention):
    """W-MSA, or SW-MSA when the windows are shifted: equations 3 and 4, and the STL's attention."""

    def __init__(self, width: int, heads: int, window_size: int) -> None:
        super().__init__(width, heads)
        table = torch.empty((2 * window_size - 1) ** 2, heads)
        self.position_table = nn.Parameter(nn.init.trunc_normal_(table, std=0.02))

    def on(self, windows: Windows) -> Callable[[Tensor, Windows], Tensor]:
        """The attention as a function of some of the windows, [G, N, C] -> [G, N, C]."""
        to_qkv, project = self.into_heads(self.qkv), self.from_heads()
        bias = position_bias(self.position_table, windows)

        def attention(x: Tensor, part: Windows) -> Tensor:
            q, k, v = to_qkv(x)
            return project(self.attend(q, k, v, bias, part, self.scale))

        return attention

    def forward(self, x: Tensor, windows: Windows) -> Tensor:  # [T, C] -> [T, C]
        return map_windows(self.on(windows), windows, x)


class OffsetBias(nn.Sequential):
    """A position bias for groups of any size: an MLP over the offset, on a log scale."""

    def __init__(self, heads: int) -> None:
        last = nn.Linear(32, heads, bias=False)  # softmax would cancel a bias
        super().__init__(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), last)

    def forward(self, windows: Windows) -> Tensor:  # -> [A, N, N]
        offsets = windows.offsets.to(self[0].weight)  # type: ignore[arg-type]
        return position_bias(super().forward(offsets.sign() * offsets.abs().log1p()), windows)


class GridAttention(Attention):
    """Grid-MSA (equation 5): two attentions in a row, which meet in an intermediate feature G."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width // 2, heads)
        self.g = Linear(width, heads * self.head_width)
        self.bias1, self.bias2 = OffsetBias(heads), OffsetBias(heads)

    def forward(self, x: Tensor, windows: Windows) -> Tensor:  # all of F [T, C] -> [T, C / 2]
        to_qkv, to_g = self.into_heads(self.qkv), self.into_heads(self.g)
        project = self.from_heads()
        bias1, bias2 = self.bias1(windows), self.bias2(windows)

        def attention(f: Tensor, part: Windows) -> Tensor:
            _, f_g = f.chunk(2, -1)
            (q, k, v), (g,) = to_qkv(f_g), to_g(f)
            v = self.attend(g, k, v, bias1, part, self.scale)
            return project(self.attend(q, g, v, bias2, part, self.scale))

        return map_windows(attention, windows, x)


class ChannelAttention(nn.Module):
    """The gate of CA (equation 6): one factor for each image and channel."""

    def __init__(self, width: int, squeeze_factor: int) -> None:
        super().__init__()
        self.squeeze = nn.Linear(width, width // squeeze_factor)
        self.excite = nn.Linear(width // squeeze_factor, width)

    def forward(self, x: Tensor, batch: int) -> Tensor:  # [T, C] -> [B, C]
        return self.excite(self.squeeze(x.unflatten(0, (batch, -1)).mean(1)).relu()).sigmoid()


class DenseLayer(nn.Module):
    """Equation 1, up to its activation: a Swin layer (STL), then the 1x1 transition."""

    def __init__(
        self, width: int, out: int, heads: int, window_size: int, mlp_ratio: float, drop_path: float
    ) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.norm1, self.attn = nn.LayerNorm(width), WindowAttention(width, heads, window_size)
        self.norm2, self.mlp = nn.LayerNorm(width), MLP(width, mlp_ratio)
        self.transition = nn.Linear(width, out)

    def dropper(self, like: Tensor, batch: int) -> Callable[[Tensor, Windows], Tensor]:
        """Stochastic depth: draw the images that skip one branch."""
        if not self.training or self.drop_path == 0:
            return lambda x, part: x
        keep = like.new_empty(batch, 1, 1).bernoulli_(1 - self.drop_path) / (1 - self.drop_path)
        return lambda x, part: x * keep[part.image]

    def forward(self, maps: Sequence[Tensor], windows: Windows, batch: int) -> Tensor:
        """[T, C] and the earlier layers' [T, growth] -> [T, out]"""
        attention = self.attn.on(windows)
        drop_attention, drop_mlp = self.dropper(maps[0], batch), self.dropper(maps[0], batch)
        # Only the transition reads the MLP's output, so its last layer and the transition
        # multiply into one thin matrix: transition(x + fc2(h)) = transition(x) + folded(h).
        weight, fc2 = self.transition.weight, self.mlp.fc2
        folded = weight @ fc2.weight, weight @ fc2.bias

        def layer(x: Tensor, part: Windows) -> Tensor:
            x = x + drop_attention(attention(self.norm1(x), part), part)
            mlp = linear(self.mlp.hidden(self.norm2(x)), *folded)
            return linear(x, weight, self.transition.bias) + drop_mlp(mlp, part)

        return map_windows(layer, windows, *maps)


class SDRCB(nn.Module):
    """Swin-Dense-Residual-Connected Block: equations 1 and 2."""

    def __init__(
        self,
        dim: int,
        growth: int,
        heads: int,
        window_size: int,
        mlp_ratio: float,
        drop_path: float,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for j in range(5):
            width, out = dim + j * growth, growth if j < 4 else dim
            ratio = mlp_ratio if j < 3 else 1
            self.layers.append(
                DenseLayer(width, out, heads - width % heads, window_size, ratio, drop_path)
            )

    def forward(self, z: Tensor, layout: Layout) -> Tensor:  # [T, C] -> [T, C]
        maps = [z]
        for j in range(4):
            windows = layout.shifted if j % 2 else layout.plain
            maps.append(F.leaky_relu(self.layers[j](maps, windows, layout.batch), 0.2))  # (1)
        z5 = self.layers[4](maps, layout.plain, layout.batch)
        del maps
        return z.add(z5, alpha=0.2)  # (2)


class HGAB(nn.Module):
    """Hybrid Grid Attention Block: equations 3 to 9. It starts as the identity."""

    def __init__(
        self,
        dim: int,
        window_size: int,
        window_heads: int,
        grid_heads: int,
        squeeze_factor: int,
        mlp_ratio: float,
    ) -> None:
        super().__init__()
        self.w_msa = WindowAttention(dim // 4, window_heads, window_size)
        self.sw_msa = WindowAttention(dim // 4, window_heads, window_size)
        self.grid_msa = GridAttention(dim, grid_heads)
        self.ca = ChannelAttention(dim, squeeze_factor)
        self.norm1, self.mlp, self.norm2 = nn.LayerNorm(dim), MLP(dim, mlp_ratio), nn.LayerNorm(dim)
        nn.init.zeros_(self.norm1.weight)
        nn.init.zeros_(self.norm2.weight)

    def forward(self, f: Tensor, layout: Layout) -> Tensor:  # [T, C] -> [T, C]
        f_w1, f_w2, _, _ = f.chunk(4, -1)
        x_w1 = self.w_msa(f_w1, layout.plain)  # (3)
        x_w2 = self.sw_msa(f_w2, layout.shifted)  # (4)
        x_g = self.grid_msa(f, layout.grid)  # (5)
        gate = self.ca(f, layout.batch)

        def mix(both: Tensor, part: Windows) -> Tensor:
            f_in, x = both.chunk(2, -1)
            x_c = f_in * gate[part.image, None]  # (6)
            f_m = self.norm1(x + x_c) + f_in  # (7), (8)
            return self.norm2(self.mlp(f_m)) + f_m  # (9)

        return map_windows(mix, layout.plain, f, x_w1, x_w2, x_g)


class Upsampler(nn.Sequential):
    """Convolutions and pixel shuffles. They run in strips, as their features are the largest."""

    HALO = 3  # input rows that an output row depends on, each way

    def __init__(self, dim: int, out: int, scale: int, direct: bool) -> None:
        layers: list[nn.Module]
        if direct:
            layers = [conv3x3(dim, out * scale**2), nn.PixelShuffle(scale)]
        else:
            layers = [conv3x3(dim, 64), nn.LeakyReLU(0.01)]
            for factor in [3] if scale == 3 else [2] * int(math.log2(scale)):
                layers += [conv3x3(64, 64 * factor**2), nn.PixelShuffle(factor)]
            layers.append(conv3x3(64, out))
        super().__init__(*layers)
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:  # [B, C, H, W] -> [B, out, scale H, scale W]
        strips = []
        for rows in chunks(x.shape[2], x[:, :, 0].numel(), x.device, least=24):
            top = max(rows.start - self.HALO, 0)
            bottom = rows.stop and rows.stop + self.HALO  # None in a chunk that is the whole
            y = super().forward(x[:, :, top:bottom])[:, :, (rows.start - top) * self.scale :]
            strips.append(y[:, :, : rows.stop and (rows.stop - rows.start) * self.scale])
        return torch.cat(strips, 2)


def conv3x3(width: int, out: int) -> nn.Conv2d:
    return nn.Conv2d(width, out, 3, padding=1)


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Reflect [B, C, H, W] at the bottom and right; where the image runs out, repeat its edge."""
    for axis in (2, 3):
        length = x.shape[axis]
        at = torch.arange((length + multiple - 1) // multiple * multiple, device=x.device)
        x = x.index_select(axis, torch.minimum(at, 2 * (length - 1) - at).clamp(min=0))
    return x


# The network


class HAAT(nn.Module):
    """The whole network. The defaults are the paper's.

    Args:
        upscale: 1, 2, 3, 4 (the default) or 8. `scale` is another name for it.
        in_chans: Channels of the input and of the output.
        embed_dim: Channels C of the feature map.
        num_groups: Groups of one SDRCB and one HGAB.
        num_heads: A Swin layer has `num_heads - width % num_heads` heads.
        window_size: Side of an attention window.
        growth: Channels that each dense layer adds.
        mlp_ratio: Hidden width over width, in the HGAB and in Swin layers 1 to 3.
        grid_interval: Distance between the pixels of a Grid-MSA group.
        grid_region: Side of the regions that Grid-MSA spans. Best kept at the training patch.
        grid_heads: Heads of Grid-MSA.
        window_heads: Heads of the HGAB's W-MSA and SW-MSA.
        squeeze_factor: Channel attention narrows C by this factor.
        drop_path_rate: Stochastic depth, rising from zero in the first group towards this rate.
        img_range: Factor on the input, which is in [0, 1], after its mean is taken off.
        use_checkpoint: Recompute each block in the backward pass, to save memory.
        hgab: False leaves the HGABs out, which gives DRCT.
        upsampler: "pixelshuffle", or "pixelshuffledirect" for one convolution and one shuffle.
        bicubic_skip: Predict the difference from bicubic interpolation, starting at zero.
    """

    mean: Tensor

    def __init__(
        self,
        upscale: int | None = None,
        *,
        scale: int | None = None,
        in_chans: int = 3,
        embed_dim: int = 180,
        num_groups: int = 6,
        num_heads: int = 6,
        window_size: int = 16,
        growth: int = 32,
        mlp_ratio: float = 2,
        grid_interval: int = 4,
        grid_region: int = 64,
        grid_heads: int = 3,
        window_heads: int = 2,
        squeeze_factor: int = 16,
        drop_path_rate: float = 0.1,
        img_range: float = 1.0,
        use_checkpoint: bool = False,
        hgab: bool = True,
        upsampler: str = "pixelshuffle",
        bicubic_skip: bool = False,
    ) -> None:
        self.upscale = next(given for given in (upscale, scale, 4) if given is not None)
        check_settings({**locals(), "upscale": self.upscale})
        super().__init__()
        self.in_chans, self.embed_dim, self.window_size = in_chans, embed_dim, window_size
        self.grid_interval, self.grid_region = grid_interval, grid_region
        self.img_range, self.bicubic_skip = img_range, bicubic_skip
        self.growth, self.use_checkpoint = growth, use_checkpoint
        mean = torch.tensor(DIV2K_MEAN if in_chans == 3 else [0.0])
        self.register_buffer("mean", mean.view(-1, 1, 1), persistent=False)

        self.conv_first, self.norm_first = conv3x3(in_chans, embed_dim), nn.LayerNorm(embed_dim)
        self.groups = nn.ModuleList()
        for g in range(num_groups):
            drop_path = drop_path_rate * 6 * g / (6 * num_groups - 1)
            group = nn.ModuleDict()
            group["sdrcb"] = SDRCB(embed_dim, growth, num_heads, window_size, mlp_ratio, drop_path)
            if hgab:
                group["hgab"] = HGAB(
                    embed_dim, window_size, window_heads, grid_heads, squeeze_factor, mlp_ratio
                )
            self.groups.append(group)
        self.norm_last, self.conv_body = nn.LayerNorm(embed_dim), conv3x3(embed_dim, embed_dim)
        self.upsampler = Upsampler(embed_dim, in_chans, self.upscale, upsampler != "pixelshuffle")
        if bicubic_skip:
            for weight_or_bias in list(self.upsampler.parameters())[-2:]:
                nn.init.zeros_(weight_or_bias)

    def forward(self, image: Tensor) -> Tensor:
        """[B, in_chans, H, W] in [0, 1] -> [B, in_chans, upscale H, upscale W]"""
        if image.ndim != 4 or image.shape[1] != self.in_chans:
            raise ValueError(f"HAAT takes [B, {self.in_chans}, H, W], got {list(image.shape)}")
        x = pad_to_multiple((image - self.mean) * self.img_range, self.window_size)
        f0 = self.conv_first(x.contiguous(memory_format=torch.channels_last))
        x = self.upsampler(self.conv_body(self.deep_features(f0)).add_(f0))

        height, width = image.shape[2] * self.upscale, image.shape[3] * self.upscale
        x = x.narrow(2, 0, height).narrow(3, 0, width).contiguous() / self.img_range
        if self.bicubic_skip:
            return x + F.interpolate(image, scale_factor=self.upscale, mode="bicubic")
        return x + self.mean

    def deep_features(self, f0: Tensor) -> Tensor:  # [B, C, H, W] -> [B, C, H, W]
        batch, _, height, width = f0.shape
        shape = (batch, height, width)
        layout = Layout(
            batch,
            square_windows(shape, self.window_size, 0, f0.device),
            square_windows(shape, self.window_size, self.window_size // 2, f0.device),
            grid_windows(shape, self.grid_interval, self.grid_region, f0.device),
        )
        # Under autocast, the running sum of the blocks stays in the weights' precision.
        x = self.norm_first(rearrange(f0, "b c h w -> (b h w) c").to(self.mean.dtype))
        large = eager_cpu(x) and x.numel() * len(self.groups) > RECOMPUTE_ABOVE
        keep: Any = {} if self.use_checkpoint else {"context_fn": keep_attention}
        for group in self.groups:
            for block in group.children():
                if torch.is_grad_enabled() and (self.use_checkpoint or large):
                    x = checkpoint(block, x, layout, use_reentrant=False, **keep)
                else:
                    x = block(x, layout)
        return self.norm_last(x).view(*shape, -1).permute(0, 3, 1, 2)

    def get_extra_state(self) -> Tensor:
        """The format version and the settings that no shape reveals, for the state dict."""
        values = [FORMAT_VERSION, *(getattr(self, name) for name in SAVED_SETTINGS)]
        return torch.tensor(values, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Adopt nothing, as the constructor wins, but point out weights that will not suit."""
        for name, saved in zip(SAVED_SETTINGS, state.tolist()[1:], strict=False):
            own = getattr(self, name)
            if name != "grid_region" and not math.isclose(saved, own, rel_tol=1e-2):
                warnings.warn(
                    f"weights for {name}={saved:g} loaded into {name}={own}", stacklevel=2
                )


def check_settings(given: dict[str, Any]) -> None:
    """Refuse impossible constructor arguments, naming the rule and the value."""

    def require(name: str, rule: str, holds: bool) -> None:
        if not holds:
            raise ValueError(f"HAAT: {name} must be {rule}, got {given[name]!r}")

    for name in (
        *("upscale", "in_chans", "embed_dim", "num_groups", "num_heads", "window_size", "growth"),
        *("grid_interval", "grid_region", "grid_heads", "window_heads", "squeeze_factor"),
    ):
        require(name, "a positive integer", type(given[name]) is int and given[name] > 0)
    for name in ("mlp_ratio", "drop_path_rate", "img_range"):
        number = isinstance(given[name], int | float) and not isinstance(given[name], bool)
        require(name, "a finite number", number and math.isfinite(given[name]))
    for name in ("use_checkpoint", "hgab", "bicubic_skip"):
        require(name, "true or false", isinstance(given[name], bool))

    dim, upscale, interval = given["embed_dim"], given["upscale"], given["grid_interval"]
    upsamplers = ("pixelshuffle", "pixelshuffledirect")
    require("upscale", f"one of {SCALES}", upscale in SCALES)
    require("scale", f"equal to upscale ({upscale})", given["scale"] in (None, upscale))
    require("upsampler", f"one of {upsamplers}", given["upsampler"] in upsamplers)
    require("window_size", "even, to shift by half", given["window_size"] % 2 == 0)
    require("num_heads", f"at most embed_dim ({dim})", given["num_heads"] <= dim)
    require("mlp_ratio", f"at least 1 / embed_dim ({dim})", given["mlp_ratio"] * dim >= 1)
    require("drop_path_rate", "in [0, 1)", 0 <= given["drop_path_rate"] < 1)
    require("img_range", "positive", given["img_range"] > 0)
    rule = f"a multiple of grid_interval ({interval})"
    require("grid_region", rule, given["grid_region"] % interval == 0)
    if given["hgab"]:
        require("embed_dim", "a multiple of 4, for the HGAB's split", dim % 4 == 0)
        for name, most in (
            ("window_heads", dim // 4),
            ("grid_heads", dim // 2),
            ("squeeze_factor", dim),
        ):
            require(name, f"at most {most} with embed_dim {dim}", given[name] <= most)


def register() -> None:
    """Add HAAT to each framework that is already imported.

    A copy of this file in a fork replaces the installed package's entry, never the reverse.
    """
    for host in ("basicsr", "traiNNer", "neosr"):
        if host in sys.modules:
            with contextlib.suppress(ImportError, AttributeError):  # some forks have no registry
                registry = importlib.import_module(f"{host}.utils.registry").ARCH_REGISTRY
                entries = getattr(registry, "_obj_map", {})
                taken = [name for name in entries if name.lower() == "haat"]
                if not taken or __name__ != "haat_arch.haat_arch":
                    for name in taken:
                        del entries[name]
                    registry.register()(HAAT)


register()
