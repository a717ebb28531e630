"""The Triton attention as a PyTorch operator, with the signature of the network's `attend`."""

from __future__ import annotations

from typing import Any

import torch
import triton
from torch import Tensor

from .. import haat_arch
from . import programs

WIDEST_HEAD = 128
# A third stage overflows the 99 KiB of shared memory on consumer cards.
LAUNCH = {"num_stages": 2, "enable_fp_fusion": True}
BIAS_PROGRAMS = 2048  # the bias gradient is summed in enough parts to fill the GPU


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, windows: haat_arch.Windows) -> Tensor:
    runs_here = q.is_cuda or programs.INTERPRETED
    if not runs_here or q.shape[-1] > WIDEST_HEAD or q.dtype == torch.float64:
        return haat_arch.attend(q, k, v, bias, windows)
    return forward(q, k, v, bias.to(q.dtype), windows.pieces, windows.penalty)[0]


def constants(pixels: int, width: int, itemsize: int, masked: bool) -> dict[str, Any]:
    """The compile-time arguments. Blocks are smaller where a row takes more shared memory."""
    lanes = max(16, triton.next_power_of_2(width))
    most = 64 if lanes * itemsize <= 256 else 32
    block = min(most if itemsize < 4 else most // 2, max(16, triton.next_power_of_2(pixels)))
    return {"N": pixels, "D": width, "LANES": lanes, "BLOCK": block, "MASKED": masked}


def _arguments(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, pieces: Tensor | None, penalty: float
) -> tuple[list[Any], dict[str, Any], int]:
    """What every program takes first, its constants, and the number of blocks in a window."""
    _, heads, pixels, width = q.shape
    fixed = constants(pixels, width, q.element_size(), pieces is not None)
    pieces = bias if pieces is None else pieces.contiguous()  # any pointer, where it is not read
    views = []
    for x in q, k, v:  # read where the projection left them
        x = x if x.stride(3) == 1 else x.contiguous()
        views += [x, *x.stride()[:3]]
    shared = [bias.contiguous(), pieces, penalty, width**-0.5, heads]
    return [*views, *shared], fixed, triton.cdiv(pixels, fixed["BLOCK"])


def _like(q: Tensor) -> Tensor:
    """An empty [G, A, N, D] laid out as [G, N, A, D], the order that the projections use."""
    windows, heads, pixels, width = q.shape
    return q.new_empty(windows, pixels, heads, width).transpose(1, 2)


def _forward_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _like(q), q.new_empty(q.shape[:3], dtype=torch.float32)


@torch.library.custom_op("haat::attention", mutates_args=())
def forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, pieces: Tensor | None, penalty: float
) -> tuple[Tensor, Tensor]:
    """The output, and the log of each query's softmax denominator."""
    shared, fixed, blocks = _arguments(q, k, v, bias, pieces, penalty)
    out, log_sum = _forward_outputs(q)
    with torch.cuda.device_of(q):
        programs.forward[(len(q) * q.shape[1], blocks)](*shared, out, log_sum, **fixed, **LAUNCH)
    return out, log_sum


@torch.library.custom_op("haat::attention_backward", mutates_args=())
def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    pieces: Tensor | None,
    penalty: float,
    out: Tensor,
    log_sum: Tensor,
    d_out: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    shared, fixed, blocks = _arguments(q, k, v, bias, pieces, penalty)
    windows, heads = q.shape[:2]
    d_out = d_out.transpose(1, 2).contiguous().transpose(1, 2)
    dq, dk, dv = _like(q), _like(q), _like(q)
    splits = min(triton.cdiv(BIAS_PROGRAMS, heads * blocks**2), triton.cdiv(windows, 2))
    d_bias = bias.new_empty(splits, *bias.shape, dtype=torch.float32)
    shared, parts, fixed = [*shared, d_out, log_sum], (d_bias, windows, splits), fixed | LAUNCH
    with torch.cuda.device_of(q):
        if blocks == 1:
            programs.backward_small[(splits * heads, 1)](*shared, dq, dk, dv, *parts, **fixed)
        else:
            shared.append(torch.empty_like(log_sum))  # delta
            programs.backward_q[(windows * heads, blocks)](*shared, out, dq, **fixed)
            programs.backward_kv[(windows * heads, blocks)](*shared, dk, dv, **fixed)
            programs.backward_bias[(splits * heads, blocks, blocks)](*shared, *parts, **fixed)
    return dq, dk, dv, d_bias.sum(0).to(bias.dtype)


def _remember(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:-1], *output)
    ctx.penalty = inputs[-1]


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple:
    *inputs, out, log_sum = ctx.saved_tensors
    return *backward(*inputs, ctx.penalty, out, log_sum, d_out), None, None


forward.register_fake(_forward_outputs)
forward.register_autograd(_differentiate, setup_context=_remember)
backward.register_fake(
    lambda q, k, v, bias, *_: (_like(q), _like(q), _like(q), bias.new_empty(bias.shape))
)
