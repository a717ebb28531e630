"""HAAT: Hybrid Attention Aggregation Transformer (Lai et al., arXiv 2411.18003).

This file needs only torch and einops. Copied into the ``archs`` folder of BasicSR, traiNNer-redux
or neosr, it registers itself there. It runs from the whole to the parts: the network, its two
blocks, their layers, windows, and last the code that is only for speed. Equation numbers are the
paper's.

Axis letters:
    B images    H, W height and width    C channels
    G windows   N pixels of a window     A heads       D width of a head

A block maps [B, H, W, C] to [B, H, W, C]. The layers that attend work on windows, [G, N, C].
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import math
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

SCALES = (1, 2, 3, 4, 8)
BRANCHES = ("window", "shifted", "grid", "channel")
DIV2K_MEAN = (0.4488, 0.4371, 0.4040)
FORMAT_VERSION = 2
SAVED_SETTINGS = ("grid_interval", "grid_region", "img_range", "bicubic_skip", "repeat_edges")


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
        use_checkpoint: Recompute each group in the backward pass, to save memory.
        hgab: False leaves the HGABs out, which gives DRCT.
        branches: The HGAB's branches: any of "window", "shifted", "grid" and "channel".
        upsampler: "pixelshuffle", or "pixelshuffledirect" for one convolution and one shuffle.
        bicubic_skip: Predict the difference from bicubic interpolation, starting at zero.
        repeat_edges: Convolutions pad with the edge, and not zeros, so flat colours stay flat.
        init: The starting weights: "drct", or "local", with which small networks learn sooner.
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
        branches: Sequence[str] = BRANCHES,
        upsampler: str = "pixelshuffle",
        bicubic_skip: bool = False,
        repeat_edges: bool = False,
        init: str = "drct",
    ) -> None:
        super().__init__()
        if upscale is None:
            upscale = default_scale() if scale is None else scale
        self.upscale, self.in_chans, self.embed_dim = upscale, in_chans, embed_dim
        self.window_size, self.growth = window_size, growth
        self.grid_interval, self.grid_region = grid_interval, grid_region
        self.img_range, self.bicubic_skip = img_range, bicubic_skip
        self.use_checkpoint, self.repeat_edges = use_checkpoint, repeat_edges

        require_counts(upscale=upscale, in_chans=in_chans, embed_dim=embed_dim, growth=growth)
        require_counts(num_groups=num_groups, num_heads=num_heads, window_size=window_size)
        require_counts(grid_interval=grid_interval, grid_region=grid_region, grid_heads=grid_heads)
        require_counts(window_heads=window_heads, squeeze_factor=squeeze_factor)
        require_numbers(mlp_ratio=mlp_ratio, drop_path_rate=drop_path_rate, img_range=img_range)
        require_flags(use_checkpoint=use_checkpoint, hgab=hgab)
        require_flags(bicubic_skip=bicubic_skip, repeat_edges=repeat_edges)
        require(scale in (None, upscale), f"equal to upscale ({upscale})", scale=scale)
        require(window_size % 2 == 0, "even, to shift by half", window_size=window_size)
        require(0 <= drop_path_rate < 1, "in [0, 1)", drop_path_rate=drop_path_rate)
        require(img_range > 0, "positive", img_range=img_range)
        require(init in ("drct", "local"), "'drct' or 'local'", init=init)

        mean = torch.tensor(DIV2K_MEAN if in_chans == 3 else [0.0])
        self.register_buffer("mean", mean.view(-1, 1, 1), persistent=False)
        self.conv_first = conv3x3(in_chans, embed_dim)
        self.norm_first = nn.LayerNorm(embed_dim)
        self.groups = nn.ModuleList()
        for g in range(num_groups):
            drop_path = drop_path_rate * 6 * g / (6 * num_groups - 1)
            blocks: OrderedDict[str, nn.Module] = OrderedDict()
            blocks["sdrcb"] = SDRCB(embed_dim, growth, num_heads, window_size, mlp_ratio, drop_path)
            if hgab:
                blocks["hgab"] = HGAB(
                    embed_dim,
                    branches=branches,
                    window_size=window_size,
                    window_heads=window_heads,
                    grid_interval=grid_interval,
                    grid_region=grid_region,
                    grid_heads=grid_heads,
                    squeeze_factor=squeeze_factor,
                    mlp_ratio=mlp_ratio,
                )
            self.groups.append(nn.Sequential(blocks))
        self.norm_last = nn.LayerNorm(embed_dim)
        self.conv_body = conv3x3(embed_dim, embed_dim)
        self.upsampler = make_upsampler(upsampler, embed_dim, in_chans, upscale)

        if repeat_edges:
            for layer in self.modules():
                if isinstance(layer, nn.Conv2d):
                    layer.padding_mode = "replicate"
        if bicubic_skip:
            _, conv_last = self.outer_layers()
            for parameter in conv_last.parameters():
                nn.init.zeros_(parameter)
        if init == "local":
            init_local(self)

    def forward(self, image: Tensor) -> Tensor:
        """[B, in_chans, H, W] in [0, 1] -> [B, in_chans, upscale H, upscale W]"""
        if image.ndim != 4 or (not is_traced() and image.shape[1] != self.in_chans):
            raise ValueError(f"HAAT takes [B, {self.in_chans}, H, W], got {list(image.shape)}")
        x = pad_to_multiple((image - self.mean) * self.img_range, self.window_size)
        x = x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)  # channels last in memory
        with without_fp16(x):
            f0 = self.conv_first(x)
            x = self.conv_body(self.deep_features(f0)) + f0
            x = in_strips(self.upsampler, x, axis=2)

        height, width = image.shape[2] * self.upscale, image.shape[3] * self.upscale
        x = x.narrow(2, 0, height).narrow(3, 0, width).contiguous() / self.img_range
        if self.bicubic_skip:
            return x + F.interpolate(image, scale_factor=self.upscale, mode="bicubic")
        return x + self.mean

    def deep_features(self, f0: Tensor) -> Tensor:  # [B, C, H, W] -> [B, C, H, W]
        # Under autocast, the running sum of the blocks stays in the weights' precision.
        x = self.norm_first(f0.permute(0, 2, 3, 1).to(self.mean.dtype))
        for group in self.groups:
            if self.use_checkpoint and torch.is_grad_enabled():
                x = checkpoint(group, x, use_reentrant=False)
            else:
                x = group(x)
        return self.norm_last(x).permute(0, 3, 1, 2)

    def outer_layers(self) -> tuple[nn.Module, nn.Module]:
        """The layers that read and write the picture, which Muon leaves to AdamW."""
        convs = [layer for layer in self.upsampler.modules() if isinstance(layer, nn.Conv2d)]
        return self.conv_first, convs[-1] if convs else self.upsampler

    def get_extra_state(self) -> Tensor:
        """The format version and the settings that no shape reveals, for the state dict."""
        values = [FORMAT_VERSION, *(getattr(self, name) for name in SAVED_SETTINGS)]
        return torch.tensor(values, dtype=torch.float32, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Adopt nothing, as the constructor wins, but point out weights that will not suit."""
        for name, saved in zip(SAVED_SETTINGS, saved_values(state), strict=False):
            own = getattr(self, name)
            if name != "grid_region" and not math.isclose(saved, own, rel_tol=1e-2):
                message = f"weights for {name}={saved:g} loaded into {name}={own}"
                warnings.warn(message, stacklevel=2)


# Blocks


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
        require(heads <= dim, f"at most embed_dim ({dim})", num_heads=heads)
        self.window_size = window_size
        self.layers = nn.ModuleList()
        for j in range(5):
            width = dim + j * growth
            out = growth if j < 4 else dim
            ratio = mlp_ratio if j < 3 else 1
            self.layers.append(
                DenseLayer(width, out, heads - width % heads, window_size, ratio, drop_path)
            )

    def forward(self, z: Tensor) -> Tensor:  # [B, H, W, C] -> [B, H, W, C]
        plain = square_windows(z, self.window_size)
        shifted = square_windows(z, self.window_size, shifted=True)
        maps = [z]
        for j, layer in enumerate(self.layers[:-1]):
            z_j = map_windows(layer, shifted if j % 2 else plain, *maps)  # (1)
            maps.append(F.leaky_relu(z_j, 0.2))
        z_5 = map_windows(self.layers[-1], plain, *maps)  # (1), with no activation, as in DRCT
        return z.add(z_5, alpha=0.2)  # (2)


class HGAB(nn.Module):
    """Hybrid Grid Attention Block: equations 3 to 9. A branch that is off gives zeros."""

    def __init__(
        self,
        dim: int,
        *,
        branches: Sequence[str],
        window_size: int,
        window_heads: int,
        grid_interval: int,
        grid_region: int,
        grid_heads: int,
        squeeze_factor: int,
        mlp_ratio: float,
    ) -> None:
        super().__init__()
        known = isinstance(branches, list | tuple | set) and all(b in BRANCHES for b in branches)
        require(known, f"a list of any of {', '.join(BRANCHES)}", branches=branches)
        require(dim % 4 == 0, "a multiple of 4, for the HGAB's split", embed_dim=dim)
        if "window" in branches or "shifted" in branches:
            require(window_heads <= dim // 4, "at most embed_dim / 4", window_heads=window_heads)
        rule = f"a multiple of grid_interval ({grid_interval})"
        require(grid_region % grid_interval == 0, rule, grid_region=grid_region)
        self.window_size = window_size
        self.grid_interval, self.grid_region = grid_interval, grid_region

        square = dim // 4, window_heads, window_size
        self.w_msa = WindowAttention(*square) if "window" in branches else None
        self.sw_msa = WindowAttention(*square) if "shifted" in branches else None
        self.grid_msa = GridAttention(dim, grid_heads) if "grid" in branches else None
        self.ca = ChannelAttention(dim, squeeze_factor) if "channel" in branches else None
        self.norm1 = nn.LayerNorm(dim)
        self.mlp = MLP(dim, mlp_ratio)
        self.norm2 = nn.LayerNorm(dim)
        nn.init.zeros_(self.norm1.weight)  # so that the block starts as the identity
        nn.init.zeros_(self.norm2.weight)

    def forward(self, f: Tensor) -> Tensor:  # [B, H, W, C] -> [B, H, W, C]
        f_m = self.norm1(self.mix_attention(f)) + f  # (7), (8)
        return self.norm2(in_strips(self.mlp, f_m, axis=1)) + f_m  # (9)

    def mix_attention(self, f: Tensor) -> Tensor:  # [B, H, W, C] -> [B, H, W, C]
        """The Mix Attention Layer, up to its norm."""
        quarter = f.shape[-1] // 4
        f_w1, f_w2, f_g = f.split([quarter, quarter, 2 * quarter], -1)
        if self.w_msa is None:
            x_w1 = torch.zeros_like(f_w1)
        else:
            x_w1 = map_windows(self.w_msa, square_windows(f, self.window_size), f_w1)  # (3)
        if self.sw_msa is None:
            x_w2 = torch.zeros_like(f_w2)
        else:
            shifted = square_windows(f, self.window_size, shifted=True)
            x_w2 = map_windows(self.sw_msa, shifted, f_w2)  # (4)
        if self.grid_msa is None:
            x_g = torch.zeros_like(f_g)
        else:
            grid = grid_windows(f, self.grid_interval, self.grid_region)
            x_g = map_windows(self.grid_msa, grid, f)  # (5)
        x_c = 0 if self.ca is None else self.ca(f)  # (6)
        return torch.cat([x_w1, x_w2, x_g], -1) + x_c  # (7)


# Layers


class DenseLayer(nn.Module):
    """Equation 1, up to its activation: a Swin layer (STL), then the 1x1 transition."""

    def __init__(
        self, width: int, out: int, heads: int, window_size: int, mlp_ratio: float, drop_path: float
    ) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = WindowAttention(width, heads, window_size)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = MLP(width, mlp_ratio)
        self.drop = DropPath(drop_path)
        self.transition = nn.Linear(width, out)

    def forward(self, x: Tensor, windows: Windows) -> Tensor:  # [G, N, C] -> [G, N, out]
        x = x + self.drop(self.attn(self.norm1(x), windows), windows)
        x = x + self.drop(self.mlp(self.norm2(x)), windows)
        return self.transition(x)


class WindowAttention(nn.Module):
    """W-MSA, or SW-MSA when the windows are shifted: equations 3 and 4, and the STL's attention."""

    def __init__(self, width: int, heads: int, window_size: int) -> None:
        super().__init__()
        self.heads, inner = heads, heads * math.ceil(width / heads)
        self.qkv = swin_linear(width, 3 * inner)
        self.proj = swin_linear(inner, width)
        table = torch.empty((2 * window_size - 1) ** 2, heads)  # a row for each offset
        self.position_table = nn.Parameter(nn.init.trunc_normal_(table, std=0.02))
        self.attend = attend  # a custom kernel can take its place

    def forward(self, x: Tensor, windows: Windows) -> Tensor:  # [G, N, C] -> [G, N, C]
        q, k, v = split_heads(self.qkv(x), 3, self.heads)
        bias = position_bias(self.position_table, windows)
        return self.proj(join_heads(self.attend(q, k, v, bias, windows)))


class GridAttention(nn.Module):
    """Grid-MSA (equation 5): two attentions in a row, which meet in an intermediate feature G."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        require(heads <= dim // 2, "at most embed_dim / 2", grid_heads=heads)
        self.heads, inner = heads, heads * math.ceil(dim // 2 / heads)
        self.qkv = swin_linear(dim // 2, 3 * inner)
        self.proj = swin_linear(inner, dim // 2)
        self.g = swin_linear(dim, inner)
        self.bias1, self.bias2 = offset_mlp(heads), offset_mlp(heads)
        self.attend = attend

    def forward(self, f: Tensor, windows: Windows) -> Tensor:  # all of F [G, N, C] -> [G, N, C / 2]
        _, f_g = f.chunk(2, -1)
        q, k, v = split_heads(self.qkv(f_g), 3, self.heads)
        (g,) = split_heads(self.g(f), 1, self.heads)
        offsets = once(all_offsets, windows.rows, windows.columns, f.device).to(f.dtype)
        offsets = offsets.sign() * offsets.abs().log1p()
        v = self.attend(g, k, v, position_bias(self.bias1(offsets), windows), windows)
        x = self.attend(q, g, v, position_bias(self.bias2(offsets), windows), windows)
        return self.proj(join_heads(x))


class ChannelAttention(nn.Module):
    """CA (equation 6): one factor for each image and channel."""

    def __init__(self, dim: int, squeeze_factor: int) -> None:
        super().__init__()
        require(squeeze_factor <= dim, f"at most embed_dim ({dim})", squeeze_factor=squeeze_factor)
        self.squeeze = nn.Linear(dim, dim // squeeze_factor)
        self.excite = nn.Linear(dim // squeeze_factor, dim)

    def forward(self, f: Tensor) -> Tensor:  # [B, H, W, C] -> [B, H, W, C]
        gate = self.excite(self.squeeze(f.mean((1, 2))).relu()).sigmoid()
        return f * gate[:, None, None]


class MLP(nn.Module):
    def __init__(self, width: int, ratio: float) -> None:
        super().__init__()
        hidden = int(width * ratio + 1e-6)
        require(hidden > 0, f"at least 1 / {width}", mlp_ratio=ratio)
        self.fc1 = swin_linear(width, hidden)
        self.act = nn.GELU()
        self.fc2 = swin_linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:  # [..., C] -> [..., C]
        return self.fc2(self.act(self.fc1(x)))


class DropPath(nn.Module):
    """Stochastic depth: in training, each image skips the branch at this rate."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor, windows: Windows) -> Tensor:  # [G, N, C] -> [G, N, C]
        if not self.training or self.rate == 0:
            return x
        keep = (torch.rand(windows.batch, 1, device=x.device) >= self.rate) / (1 - self.rate)
        return (x.reshape(windows.batch, -1) * keep.to(x.dtype)).view(x.shape)


def make_upsampler(kind: str, dim: int, out: int, upscale: int) -> nn.Sequential:
    """[B, C, H, W] -> [B, out, upscale H, upscale W]"""
    kinds = ("pixelshuffle", "pixelshuffledirect")
    require(kind in kinds, f"one of {kinds}", upsampler=kind)
    require(upscale in SCALES, f"one of {SCALES}", upscale=upscale)
    if kind == "pixelshuffledirect":
        return nn.Sequential(conv3x3(dim, out * upscale**2), nn.PixelShuffle(upscale))
    layers = [conv3x3(dim, 64), nn.LeakyReLU(0.01)]
    factors = [3] if upscale == 3 else [2] * int(math.log2(upscale))
    for factor in factors:
        layers += [conv3x3(64, 64 * factor**2), nn.PixelShuffle(factor)]
    return nn.Sequential(*layers, conv3x3(64, out))


def offset_mlp(heads: int) -> nn.Sequential:
    """A position bias for groups of any size: [offsets, 2] -> [offsets, A]."""
    last = nn.Linear(32, heads, bias=False)  # softmax would cancel a bias
    return nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), last)


def conv3x3(width: int, out: int) -> nn.Conv2d:
    return nn.Conv2d(width, out, 3, padding=1)


def swin_linear(width: int, out: int) -> nn.Linear:
    """A linear layer with Swin's starting weights."""
    layer = nn.Linear(width, out)
    nn.init.trunc_normal_(layer.weight, std=0.02)
    nn.init.zeros_(layer.bias)
    return layer


@torch.no_grad()
def init_local(net: HAAT) -> None:
    """Starting weights with which every layer works on local detail from the first step."""
    filters = net.conv_first.weight
    filters -= filters.mean((2, 3), keepdim=True)  # they answer to edges, and not to brightness
    neighbours = itertools.cycle(
        [(0, 1), (1, 0), (0, -1), (-1, 0), (1, 1), (-1, 1), (-1, -1), (1, -1)]
    )
    offsets = all_offsets(net.window_size, net.window_size, filters.device).float()

    for name, layer in net.named_modules():
        if isinstance(layer, nn.Linear) and name.endswith(("qkv", "proj", ".g", "fc1", "fc2")):
            layer.weight.normal_(std=layer.in_features**-0.5)
    for layer in net.modules():
        if isinstance(layer, WindowAttention | GridAttention):
            queries_and_keys, _ = layer.qkv.weight.split(2 * layer.proj.in_features)
            queries_and_keys *= 0.3  # so that position decides at first
        if isinstance(layer, WindowAttention):  # each head looks at one neighbour, as a tap does
            for head in range(layer.heads):
                distance = (offsets - offsets.new_tensor(next(neighbours))).norm(dim=1)
                layer.position_table[:, head] = -2 * distance
        if isinstance(layer, DenseLayer):  # x + attn(x) is then a difference between neighbours
            _, _, values = layer.attn.qkv.weight.chunk(3)
            layer.attn.proj.weight.copy_(-nn.init.orthogonal_(values).T)
        if isinstance(layer, SDRCB):
            layer.get_parameter("layers.4.transition.weight").mul_(4)  # against equation 2's 0.2
        if isinstance(layer, HGAB):
            layer.norm1.weight.fill_(0.2)
            layer.norm2.weight.fill_(0.2)


# Windows: which pixels attend to which


class Windows(NamedTuple):
    """A way to cut maps of one size into G windows of N pixels, within which attention runs."""

    batch: int
    height: int
    width: int
    rows: int  # of pixels in a window
    columns: int
    interval: int = 1  # between the pixels of a window
    shift: int = 0
    pieces: Tensor | None = None  # [G, N]: a pixel attends only to those with its own number
    penalty: float = 0.0  # added to the scores between pieces

    def regions(self) -> tuple[int, int]:
        """How many regions cover the map, down and across. Each holds interval**2 windows."""
        down = ceil_div(self.height, self.rows * self.interval)
        return down, ceil_div(self.width, self.columns * self.interval)

    def padding(self) -> tuple[int, int]:
        """The rows and columns that complete the last regions."""
        down, across = self.regions()
        below = down * self.rows * self.interval - self.height
        return below, across * self.columns * self.interval - self.width

    def is_padded(self) -> bool:
        return is_traced() or self.padding() != (0, 0)  # a graph must serve any size

    def cut(self, x: Tensor) -> Tensor:  # [B, H, W, C] -> [G, N, C]
        if self.is_padded():
            below, right = self.padding()
            x = F.pad(x, (0, 0, 0, right, 0, below))
        if self.shift:
            x = x.roll((-self.shift, -self.shift), (1, 2))
        axes = {"i": self.rows, "j": self.columns, "p": self.interval, "q": self.interval}
        return rearrange(x, "b (y i p) (x j q) c -> (b y x p q) (i j) c", **axes)

    def join(self, x: Tensor) -> Tensor:  # [G, N, C] -> [B, H, W, C]
        down, across = self.regions()
        axes = {"y": down, "x": across, "i": self.rows, "p": self.interval, "q": self.interval}
        x = rearrange(x, "(b y x p q) (i j) c -> b (y i p) (x j q) c", **axes)
        if self.shift:
            x = x.roll((self.shift, self.shift), (1, 2))
        return x.narrow(1, 0, self.height).narrow(2, 0, self.width) if self.is_padded() else x


def square_windows(x: Tensor, size: int, shifted: bool = False) -> Windows:
    """Swin's windows. Shifted ones wrap around the map, and what wrapped is a piece of its own."""
    batch, height, width, _ = x.shape
    windows = Windows(batch, height, width, size, size, shift=size // 2 if shifted else 0)
    if shifted or windows.is_padded():
        return windows._replace(pieces=once(number_pieces, windows, x.device), penalty=-100.0)
    return windows


def grid_windows(x: Tensor, interval: int, region: int) -> Windows:
    """Grid-MSA's groups: the pixels of a region that lie `interval` apart."""
    batch, height, width, _ = x.shape
    rows = at_most(ceil_div(height, interval), region // interval)
    columns = at_most(ceil_div(width, interval), region // interval)
    windows = Windows(batch, height, width, rows, columns, interval)
    if windows.is_padded():
        return windows._replace(pieces=once(number_pieces, windows, x.device), penalty=-1e4)
    return windows


def number_pieces(windows: Windows, device: torch.device) -> Tensor:
    """[G, N]: 0 for padding, and 1 to 4 by whether a pixel wraps around upwards and leftwards."""
    top = torch.arange(windows.height, device=device) < windows.shift
    left = torch.arange(windows.width, device=device) < windows.shift
    numbers = 1 + 2 * top.int()[:, None] + left.int()
    return windows.cut(numbers[None, :, :, None].expand(windows.batch, -1, -1, -1))[:, :, 0]


def map_windows(layer: nn.Module, windows: Windows, *maps: Tensor) -> Tensor:
    """Run a layer [G, N, C] -> [G, N, C'] on the windows of the concatenated maps [B, H, W, C]."""
    with fast_linear(maps[0]):
        if count := windows_at_a_time(layer, windows, maps):
            return map_in_chunks(layer, windows, maps, count)
        return windows.join(layer(windows.cut(torch.cat(maps, -1)), windows))


def all_offsets(rows: int, columns: int, device: torch.device) -> Tensor:
    """Every step (down, right) from one pixel of a window to another, row by row: [offsets, 2]."""
    down = torch.arange(1 - rows, rows, device=device)
    right = torch.arange(1 - columns, columns, device=device)
    return torch.stack(torch.meshgrid(down, right, indexing="ij"), -1).flatten(0, 1)


def offset_numbers(rows: int, columns: int, device: torch.device) -> Tensor:
    """[N N]: for each query and key, the row of `all_offsets` that leads from key to query."""
    down, right = (torch.arange(n, device=device) for n in (rows, columns))
    place = (down[:, None] * (2 * columns - 1) + right).flatten()
    return ((place + place[-1])[:, None] - place).flatten()


def position_bias(table: Tensor, windows: Windows) -> Tensor:
    """Spread one value for each offset and head [offsets, A] over the scores [A, N, N]."""
    heads, pixels = table.shape[1], windows.rows * windows.columns
    numbers = once(offset_numbers, windows.rows, windows.columns, table.device)
    # The gradient is a sum of many terms, too many for 16 bits.
    values = table.flatten().to(torch.promote_types(table.dtype, torch.float32))
    return values.view(-1, heads).T.gather(1, numbers.expand(heads, -1)).view(heads, pixels, pixels)


def split_heads(x: Tensor, parts: int, heads: int) -> list[Tensor]:
    """[G, N, parts A D] -> `parts` of [G, A, N, D]"""
    x = x.reshape(x.shape[0], x.shape[1], parts, heads, -1)
    return [part.transpose(1, 2) for part in x.unbind(2)]


def join_heads(x: Tensor) -> Tensor:  # [G, A, N, D] -> [G, N, A D]
    return x.transpose(1, 2).flatten(2)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, windows: Windows) -> Tensor:
    """softmax(q k^T / sqrt(D) + bias + mask) v, for q, k, v [G, A, N, D] and a bias [A, N, N]."""
    bias = bias.to(q.dtype)
    if fusing_pays(q):
        return fused_attention(q, k, v, bias, windows.pieces, windows.penalty)
    scores = (q * int(q.shape[-1]) ** -0.5) @ k.transpose(2, 3)
    return (scores + with_mask(bias, windows.pieces, windows.penalty)).softmax(-1) @ v


def with_mask(bias: Tensor, pieces: Tensor | None, penalty: float) -> Tensor:
    """The bias [A, N, N] with each window's mask: [G or 1, A, N, N]."""
    if pieces is None:
        return bias[None]
    apart = pieces[:, None, :, None] != pieces[:, None, None, :]
    return torch.add(bias, apart.to(bias.dtype), alpha=penalty)


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Reflect [B, C, H, W] at the bottom and right; where the image runs out, repeat its edge."""
    for axis in (2, 3):
        length = x.shape[axis]
        at = torch.arange(ceil_div(length, multiple) * multiple, device=x.device)
        x = x.index_select(axis, torch.minimum(at, 2 * (length - 1) - at).clamp(min=0))
    return x


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def at_most(size: Any, limit: int) -> Any:
    """`min`, also for `torch.jit.trace`, whose sizes are tensors and which records no `if`."""
    return size.clamp(max=limit) if torch.jit.is_tracing() else min(size, limit)


def is_traced() -> bool:
    """Whether a graph is being recorded, for a compiler or for export."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


# Checks, and what the host frameworks need


def require(holds: bool, rule: str, **setting: object) -> None:
    """Refuse an impossible constructor argument, naming the rule and the value."""
    if not holds:
        name, value = setting.popitem()
        raise ValueError(f"HAAT: {name} must be {rule}, got {value!r}")


def require_counts(**settings: Any) -> None:
    for name, value in settings.items():
        require(type(value) is int and value > 0, "a positive integer", **{name: value})


def require_numbers(**settings: Any) -> None:
    for name, value in settings.items():
        number = isinstance(value, int | float) and not isinstance(value, bool)
        require(number and math.isfinite(value), "a finite number", **{name: value})


def require_flags(**settings: Any) -> None:
    for name, value in settings.items():
        require(isinstance(value, bool), "true or false", **{name: value})


def saved_values(extra_state: Tensor) -> list[float]:
    """The values of SAVED_SETTINGS, and any that follow. Format 1 has no `repeat_edges`."""
    values = extra_state.flatten().tolist()
    if values[:1] == [1]:
        values.insert(5, 0.0)
    return values[1:]


def without_fp16(x: Tensor) -> contextlib.AbstractContextManager:
    """Turn a GPU's fp16 autocast into bf16, or into fp32 if it has none.

    In fp16 the blocks' first gradients vanish, and trained activations overflow. DataParallel and
    traiNNer-redux pick it unasked.
    """
    is_autocast = x.is_cuda and torch.is_autocast_enabled("cuda")
    if not is_autocast or torch.get_autocast_dtype("cuda") != torch.float16:
        return contextlib.nullcontext()
    if torch.cuda.get_device_capability(x.device)[0] < 8:
        return torch.autocast("cuda", enabled=False)
    return torch.autocast("cuda", torch.bfloat16)


def default_scale() -> int:
    """neosr passes no scale, and leaves its networks to look it up."""
    if __name__.startswith("neosr."):
        return importlib.import_module("neosr.archs.arch_util").net_opt()[0]
    return 4


def register(network: type[nn.Module] = HAAT) -> None:
    """Add the network, under its class's name, to each framework that is already imported.

    A copy of this file replaces the installed package's entry of that name, never the reverse.
    """
    for host in ("basicsr", "traiNNer", "neosr"):
        if host in sys.modules:
            with contextlib.suppress(ImportError, AttributeError):  # some forks have no registry
                registry = importlib.import_module(f"{host}.utils.registry").ARCH_REGISTRY
                entries = getattr(registry, "_obj_map", {})
                taken = [name for name in entries if name.lower() == network.__name__.lower()]
                if not taken or __name__ != "haat_arch.haat_arch":
                    for name in taken:
                        del entries[name]
                    registry.register()(network)


register()


# Only for speed and memory. Nothing below changes a result or passes over a layer.
#
# Inference runs a layer on a few windows or rows at a time, so that its temporaries stay in cache
# on a CPU and bounded on a GPU. Where that could show, the layer runs whole, as in training: if it
# has a hook, holds a class that is not in LOCAL_LAYERS, or is seen to look further than it should.

LOCAL_LAYERS = {
    *(DenseLayer, WindowAttention, GridAttention, MLP, DropPath, nn.Sequential, nn.Identity),
    *(nn.Linear, nn.Conv2d, nn.PixelShuffle, nn.LayerNorm, nn.RMSNorm, nn.Dropout),
    *(nn.GELU, nn.ReLU, nn.LeakyReLU, nn.SiLU),
}


def once(make: Callable[..., Tensor], *sizes: Any) -> Tensor:
    """`make(*sizes)`, for a table that depends on no weight. On a GPU, it is kept for next time."""
    if is_traced() or sizes[-1].type != "cuda":
        return make(*sizes)
    return kept_table(make, *sizes)


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def kept_table(make: Callable[..., Tensor], *sizes: Any) -> Tensor:
    return make(*sizes)


def reach(layer: nn.Module) -> int | None:
    """How many rows a layer's convolutions look each way, or None if it has to run whole."""
    hooks = nn.modules.module
    if torch.is_grad_enabled() or is_traced():  # autograd keeps the temporaries anyway
        return None
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return None
    rows = 0
    for part in layer.modules():
        hooked = part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part)
        if hooked or part.training or type(part) not in LOCAL_LAYERS:
            return None
        if isinstance(part, nn.Conv2d):
            half = part.dilation[0] * (part.kernel_size[0] - 1) / 2
            if part.stride[0] != 1 or part.padding[0] != half or part.padding_mode == "circular":
                return None
            rows += int(half)
    return rows


def chunk_size(numbers_each: int, device: torch.device) -> int:
    budget = 2**19 * torch.get_num_threads() if device.type == "cpu" else 2**26
    return max(1, budget // numbers_each)


def windows_at_a_time(layer: nn.Module, windows: Windows, maps: Sequence[Tensor]) -> int | None:
    """The size of a chunk, or None for all windows at once."""
    if reach(layer) != 0 or maps[0].is_meta:
        return None
    pixels, channels = windows.rows * windows.columns, sum(x.shape[-1] for x in maps)
    count = chunk_size(pixels * max(channels, pixels), maps[0].device)  # features, or scores
    if windows.batch * windows.height * windows.width <= 2 * count * pixels:
        return None
    probe = maps[0].new_zeros(2, 4, channels)  # two windows of 2x2 pixels
    probe[0] = math.nan  # it spreads to every output that depends on it
    try:
        other = layer(probe, Windows(batch=1, height=2, width=4, rows=2, columns=2))[1]
    except (RuntimeError, ValueError):  # the layer counts on its usual windows
        return None
    return None if other.isnan().any() else count


def map_in_chunks(layer: nn.Module, windows: Windows, maps: Sequence[Tensor], count: int) -> Tensor:
    """`map_windows`, `count` windows at a time. Only the maps are ever whole."""
    shape, flat = maps[0].shape[:3], [x.flatten(0, 2) for x in maps]
    # Cutting a map of pixel numbers tells where each slot reads and writes. Padding gets 0.
    numbers = torch.arange(1, shape.numel() + 1, device=maps[0].device).view(*shape, 1)
    slots = windows.cut(numbers)[:, :, 0]
    out = None
    for which, pieces in chunks_of(windows, len(slots), count, slots.device):
        targets = slots[which].flatten()
        sources = (targets - 1).clamp_(min=0)
        x = torch.cat([x.index_select(0, sources) for x in flat], -1)
        if windows.is_padded():
            x.masked_fill_(targets[:, None] == 0, 0)
        y = layer(x.unflatten(0, (len(which), -1)), windows._replace(pieces=pieces))
        if out is None:
            out = y.new_empty(1 + shape.numel(), y.shape[-1])
        out.index_copy_(0, targets, y.flatten(0, 1))
    assert out is not None
    return out[1:].view(*shape, -1)


def chunks_of(
    windows: Windows, total: int, count: int, device: torch.device
) -> list[tuple[Tensor, Tensor | None]]:
    """The numbers of each chunk's windows, and their pieces."""
    numbers, pieces = torch.arange(total, device=device), windows.pieces
    if pieces is None:
        return [(which, None) for which in numbers.split(count)]
    unmasked: list[tuple[Tensor, Tensor | None]] = []
    if device.type == "cpu":  # where a mask costs time. Most windows are of one piece.
        is_parted = (pieces != pieces[:, :1]).any(1)
        unmasked = [(which, None) for which in numbers[~is_parted].split(count) if len(which)]
        numbers = numbers[is_parted]
    return unmasked + [(which, pieces[which]) for which in numbers.split(count) if len(which)]


def in_strips(layer: nn.Module, x: Tensor, axis: int) -> Tensor:
    """`layer(x)`, a few rows at a time. `axis` is H, which the layer may enlarge."""
    with fast_linear(x):
        halo, height = reach(layer), x.shape[axis]
        if halo is None or x.is_meta:
            return layer(x)
        rows = max(chunk_size(x.numel() // height, x.device), 8 * halo)
        if height <= 2 * rows + 2 or looks_further(layer, x, axis, halo):
            return layer(x)
        strips = []
        for start in range(0, height, rows):
            stop = min(start + rows, height)
            top, bottom = max(start - halo, 0), min(stop + halo, height)
            y = layer(x.narrow(axis, top, bottom - top))
            scale = y.shape[axis] // (bottom - top)
            strips.append(y.narrow(axis, (start - top) * scale, (stop - start) * scale))
        return torch.cat(strips, axis)


def looks_further(layer: nn.Module, x: Tensor, axis: int, halo: int) -> bool:
    """Whether NaN in the rows just beyond the halo reaches the output of the row between them."""
    probe = x[:1].narrow(axis, 0, 2 * halo + 3).narrow(axis + 1, 0, min(x.shape[axis + 1], 8))
    probe = torch.full_like(probe, math.nan)
    probe.narrow(axis, 1, 2 * halo + 1).zero_()
    return bool(layer(probe).chunk(2 * halo + 3, axis)[halo + 1].isnan().any())


def fast_linear(x: Tensor) -> contextlib.AbstractContextManager:
    """Within this, linear layers take the faster of the CPU's two matrix products."""
    fp32_cpu = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if fp32_cpu and not is_traced() and convolving_pays():
        return LinearAsConvolution()
    return contextlib.nullcontext()


def convolving_pays() -> bool:
    """Without AVX-512, oneDNN is level with MKL in inference, and behind it in training."""
    return not torch.is_grad_enabled() or torch.backends.cpu.get_cpu_capability() == "AVX512"


class LinearAsConvolution(TorchFunctionMode):
    """Computes `F.linear` as a 1x1 convolution, which goes to oneDNN.

    PyTorch's fp32 matrix product goes to MKL, which runs at half speed on AMD processors.
    """

    def __torch_function__(
        self, function: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not F.linear or kwargs or types or args[0].numel() < 2**15:
            return function(*args, **(kwargs or {}))
        x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        if weight.ndim != 2 or weight.layout != torch.strided:
            return function(*args)
        image = x.reshape(1, -1, x.shape[-2], x.shape[-1]).contiguous().permute(0, 3, 1, 2)
        # Dilation does nothing to a 1x1 kernel, but selects oneDNN on a single thread too.
        image = F.conv2d(image, weight[:, :, None, None], bias, dilation=2)
        return image.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def fusing_pays(q: Tensor) -> bool:
    """A CPU's fused attention is slow in bf16, and in training on small windows."""
    if torch.jit.is_tracing():  # fvcore counts only plain products
        return False
    if not q.is_cpu:
        return True
    if q.dtype == torch.bfloat16:
        return q.shape[2] > 256  # where the scores would take too much memory
    return q.shape[2] > 64 or not torch.is_grad_enabled()


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, pieces: Tensor | None, penalty: float
) -> Tensor:
    """`attend`, in a form that PyTorch's fused kernels accept."""
    if q.is_cuda:
        with without_cudnn_attention():
            return attention_with_spare_lanes(q, k, v, bias, pieces, penalty)
    if q.is_cpu and torch.is_grad_enabled() and not is_traced():
        return LeanAttention.apply(q, k, v, bias, pieces, penalty)
    mask = with_mask(bias, pieces, penalty)
    is_large = not is_traced() and q.shape[2] >= 128 and q.shape[3] >= 40
    if is_large and q.is_cpu and q.dtype == torch.float32 and q.shape[0] * bias.numel() <= 2**24:
        return attention_as_convolutions(q, k, v, mask)
    return F.scaled_dot_product_attention(q, k, v, mask)


def attention_as_convolutions(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Both products by oneDNN, as for linear layers. Each head of each window is a group."""

    def product(x: Tensor, y: Tensor) -> Tensor:  # [N, G, A, K], [G, A, M, K] -> [N, G, A, M]
        image = x.reshape(1, len(x), 1, -1).permute(0, 3, 1, 2)
        filters = y.reshape(-1, y.shape[-1], 1, 1)
        image = F.conv2d(image, filters, groups=y.shape[0] * y.shape[1], dilation=2)
        return image.permute(0, 2, 3, 1).reshape(len(x), *y.shape[:3])

    scores = product(q.permute(2, 0, 1, 3), k * q.shape[-1] ** -0.5)
    scores += mask.permute(2, 0, 1, 3)
    return product(scores.softmax(-1), v.mT).permute(1, 2, 0, 3)


def attention_with_spare_lanes(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, pieces: Tensor | None, penalty: float
) -> Tensor:
    """A GPU's kernels want heads of a multiple of 8, so they are widened with zeros.

    Five of the new lanes stand in for the mask, which would take [G, A, N, N]. A query marks the
    lane of its piece, and a key puts the penalty in all the others.
    """
    width, marks = int(q.shape[-1]), 0 if pieces is None else 5
    scale, spare = width**-0.5, marks + -(width + marks) % 8
    if spare:
        lanes = q.new_zeros(3, q.shape[0], 1, q.shape[2], spare)
        if pieces is not None:
            own = pieces[:, None, :, None] == torch.arange(spare, device=q.device)
            lanes[0], lanes[1] = own, ~own * (penalty / scale)
        lanes = lanes.expand(-1, -1, q.shape[1], -1, -1)
        q, k, v = (torch.cat(pair, -1) for pair in zip((q, k, v), lanes, strict=True))
    return F.scaled_dot_product_attention(q, k, v, bias[None], scale=scale)[..., :width]


def without_cudnn_attention() -> contextlib.AbstractContextManager:
    """cuDNN makes a plan for each new shape, and in inference every picture brings some."""
    if torch.is_grad_enabled() or is_traced():
        return contextlib.nullcontext()
    return sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


class LeanAttention(torch.autograd.Function):
    """PyTorch's fused CPU attention, with the bias gradient and second derivatives that it lacks.

    It keeps no scores: the backward pass works them out again, a few windows at a time.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(
        q: Tensor, k: Tensor, v: Tensor, bias: Tensor, pieces: Tensor | None, penalty: float
    ) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, with_mask(bias.detach(), pieces, penalty))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        *tensors, ctx.penalty = inputs
        ctx.save_for_backward(*tensors, output)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        *qkv, bias, pieces, output = ctx.saved_tensors
        scale, count = output.shape[-1] ** -0.5, chunk_size(bias.numel(), bias.device)
        dq, dk, dv = [], [], []
        d_bias = torch.zeros_like(bias, dtype=torch.promote_types(bias.dtype, torch.float32))
        for start in range(0, len(output), count):
            which = slice(start, start + count)
            q, k, v, out, d_out = (x[which].contiguous() for x in (*qkv, output, d_output))
            mask = with_mask(bias, None if pieces is None else pieces[which], ctx.penalty)
            weights = ((q * scale) @ k.mT + mask).softmax(-1)
            d_scores = (d_out @ v.mT - (d_out * out).sum(-1, keepdim=True)) * weights
            dq.append(d_scores @ k * scale)
            dk.append(d_scores.mT @ q * scale)
            dv.append(weights.mT @ d_out)
            d_bias = d_bias + d_scores.sum(0)
        return torch.cat(dq), torch.cat(dk), torch.cat(dv), d_bias, None, None
