"""Triton programs for attention within windows, with a learned bias and a mask between pieces.

No score ever reaches memory. The backward programs recompute the scores from the saved
log-denominators, and the bias gradient is summed over the windows in registers.

q, k and v come with their strides over windows (g), heads (a) and pixels (n). Outputs and their
gradients are laid out as [G, N, A, D]. Positions `i` are queries and `j` are keys. Strides are
constants, so that the compiler sees how wide a load can be.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

INTERPRETED = not isinstance(tl.sum, triton.JITFunction)

# fmt: off


@triton.jit
def _load(
    base: tensor, stride: constexpr, at: tensor, N: constexpr, D: constexpr, LANES: constexpr,
) -> tensor:
    lane = tl.arange(0, LANES)[None, :]
    return tl.load(base + at[:, None] * stride + lane, (at[:, None] < N) & (lane < D), 0.0)


@triton.jit
def _store(
    out: tensor, g: tensor, a: tensor, heads: constexpr, at: tensor, value: tensor,
    N: constexpr, D: constexpr, LANES: constexpr,
) -> None:
    lane = tl.arange(0, LANES)[None, :]
    place = ((g * N + at[:, None]) * heads + a) * D + lane
    tl.store(out + place, value.to(out.dtype.element_ty), (at[:, None] < N) & (lane < D))


@triton.jit
def _store_bias(
    d_bias: tensor, part: tensor, i: tensor, j: tensor, value: tensor, N: constexpr,
) -> None:
    place = (part * N + i[:, None]) * N + j[None, :]
    tl.store(d_bias + place, value, (i[:, None] < N) & (j[None, :] < N))


@triton.jit
def _product(x: tensor, y: tensor) -> tensor:
    return tl.dot(x.to(y.dtype), y, input_precision="ieee")


@triton.jit
def _scores(
    qs: tensor, ks: tensor, bias: tensor, pieces: tensor, penalty: tensor,
    scale: tensor, g: tensor, a: tensor, i: tensor, j: tensor,
    N: constexpr, MASKED: constexpr,
) -> tensor:
    inside = (i[:, None] < N) & (j[None, :] < N)
    scores = _product(qs, tl.trans(ks)) * scale
    scores += tl.load(bias + (a * N + i[:, None]) * N + j[None, :], inside, 0.0).to(tl.float32)
    if MASKED:
        own, other = tl.load(pieces + g * N + i, i < N, 0), tl.load(pieces + g * N + j, j < N, 0)
        scores += tl.where(own[:, None] != other[None, :], penalty, 0.0)
    return tl.where(j[None, :] < N, scores, float("-inf"))


@triton.jit
def _score_gradients(
    scores: tensor, vs: tensor, d_out: tensor, log_sum: tensor, delta: tensor,
    g: tensor, a: tensor, heads: constexpr, i: tensor,
    N: constexpr, D: constexpr, LANES: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """The softmax weights, the gradient of the scores, and that of these queries' outputs."""
    row = (g * heads + a) * N + i
    dos = _load(d_out + (g * N * heads + a) * D, heads * D, i, N, D, LANES)
    weights = tl.exp(scores - tl.load(log_sum + row, i < N, float("inf"))[:, None])
    d_weights = _product(dos, tl.trans(vs))
    return weights, weights * (d_weights - tl.load(delta + row, i < N, 0.0)[:, None]), dos


@triton.jit
def _place(heads: constexpr, BLOCK: constexpr) -> tuple[tensor, tensor, tensor]:
    """This program's window, head and block of pixels."""
    number = tl.program_id(0).to(tl.int64)
    return number // heads, number % heads, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def forward(
    q: tensor, q_g: constexpr, q_a: constexpr, q_n: constexpr,
    k: tensor, k_g: constexpr, k_a: constexpr, k_n: constexpr,
    v: tensor, v_g: constexpr, v_a: constexpr, v_n: constexpr,
    bias: tensor, pieces: tensor, penalty: tensor, scale: tensor, heads: constexpr,
    out: tensor, log_sum: tensor,
    N: constexpr, D: constexpr, LANES: constexpr, BLOCK: constexpr, MASKED: constexpr,
) -> None:
    g, a, i = _place(heads, BLOCK)
    qs = _load(q + g * q_g + a * q_a, q_n, i, N, D, LANES)
    peak = tl.full((BLOCK,), float("-inf"), tl.float32)
    total, mixed = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK, LANES), tl.float32)
    for start in range(0, N, BLOCK):
        j = start + tl.arange(0, BLOCK)
        ks = _load(k + g * k_g + a * k_a, k_n, j, N, D, LANES)
        vs = _load(v + g * v_g + a * v_a, v_n, j, N, D, LANES)
        scores = _scores(qs, ks, bias, pieces, penalty, scale, g, a, i, j, N, MASKED)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = total * shrink + tl.sum(weights, 1)
        mixed = mixed * shrink[:, None] + _product(weights, vs)
        peak = higher
    _store(out, g, a, heads, i, mixed / total[:, None], N, D, LANES)
    tl.store(log_sum + (g * heads + a) * N + i, peak + tl.log(total), i < N)


@triton.jit
def backward_kv(
    q: tensor, q_g: constexpr, q_a: constexpr, q_n: constexpr,
    k: tensor, k_g: constexpr, k_a: constexpr, k_n: constexpr,
    v: tensor, v_g: constexpr, v_a: constexpr, v_n: constexpr,
    bias: tensor, pieces: tensor, penalty: tensor, scale: tensor, heads: constexpr,
    d_out: tensor, log_sum: tensor, delta: tensor, dk: tensor, dv: tensor,
    N: constexpr, D: constexpr, LANES: constexpr, BLOCK: constexpr, MASKED: constexpr,
) -> None:
    g, a, j = _place(heads, BLOCK)
    ks = _load(k + g * k_g + a * k_a, k_n, j, N, D, LANES)
    vs = _load(v + g * v_g + a * v_a, v_n, j, N, D, LANES)
    dks, dvs = tl.zeros((BLOCK, LANES), tl.float32), tl.zeros((BLOCK, LANES), tl.float32)
    for start in range(0, N, BLOCK):
        i = start + tl.arange(0, BLOCK)
        qs = _load(q + g * q_g + a * q_a, q_n, i, N, D, LANES)
        scores = _scores(qs, ks, bias, pieces, penalty, scale, g, a, i, j, N, MASKED)
        weights, d_scores, dos = _score_gradients(
            scores, vs, d_out, log_sum, delta, g, a, heads, i, N, D, LANES)
        dks += _product(tl.trans(d_scores), qs)
        dvs += _product(tl.trans(weights), dos)
    _store(dk, g, a, heads, j, dks * scale, N, D, LANES)
    _store(dv, g, a, heads, j, dvs, N, D, LANES)


@triton.jit
def backward_q(
    q: tensor, q_g: constexpr, q_a: constexpr, q_n: constexpr,
    k: tensor, k_g: constexpr, k_a: constexpr, k_n: constexpr,
    v: tensor, v_g: constexpr, v_a: constexpr, v_n: constexpr,
    bias: tensor, pieces: tensor, penalty: tensor, scale: tensor, heads: constexpr,
    d_out: tensor, log_sum: tensor, delta: tensor, out: tensor, dq: tensor,
    N: constexpr, D: constexpr, LANES: constexpr, BLOCK: constexpr, MASKED: constexpr,
) -> None:
    """Also fills `delta`, the product of each query's output with its gradient."""
    g, a, i = _place(heads, BLOCK)
    qs = _load(q + g * q_g + a * q_a, q_n, i, N, D, LANES)
    outs = _load(out + (g * N * heads + a) * D, heads * D, i, N, D, LANES).to(tl.float32)
    outs *= _load(d_out + (g * N * heads + a) * D, heads * D, i, N, D, LANES)
    tl.store(delta + (g * heads + a) * N + i, tl.sum(outs, 1), i < N)
    tl.debug_barrier()  # other threads read it below
    dqs = tl.zeros((BLOCK, LANES), tl.float32)
    for start in range(0, N, BLOCK):
        j = start + tl.arange(0, BLOCK)
        ks = _load(k + g * k_g + a * k_a, k_n, j, N, D, LANES)
        vs = _load(v + g * v_g + a * v_a, v_n, j, N, D, LANES)
        scores = _scores(qs, ks, bias, pieces, penalty, scale, g, a, i, j, N, MASKED)
        _, d_scores, _dos = _score_gradients(
            scores, vs, d_out, log_sum, delta, g, a, heads, i, N, D, LANES)
        dqs += _product(d_scores, ks)
    _store(dq, g, a, heads, i, dqs * scale, N, D, LANES)


@triton.jit
def backward_bias(
    q: tensor, q_g: constexpr, q_a: constexpr, q_n: constexpr,
    k: tensor, k_g: constexpr, k_a: constexpr, k_n: constexpr,
    v: tensor, v_g: constexpr, v_a: constexpr, v_n: constexpr,
    bias: tensor, pieces: tensor, penalty: tensor, scale: tensor, heads: constexpr,
    d_out: tensor, log_sum: tensor, delta: tensor, d_bias: tensor, windows: tensor, splits: tensor,
    N: constexpr, D: constexpr, LANES: constexpr, BLOCK: constexpr, MASKED: constexpr,
) -> None:
    split, a, i = _place(heads, BLOCK)
    j = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    total, g = tl.zeros((BLOCK, BLOCK), tl.float32), split
    while g < windows:
        qs = _load(q + g * q_g + a * q_a, q_n, i, N, D, LANES)
        ks = _load(k + g * k_g + a * k_a, k_n, j, N, D, LANES)
        vs = _load(v + g * v_g + a * v_a, v_n, j, N, D, LANES)
        scores = _scores(qs, ks, bias, pieces, penalty, scale, g, a, i, j, N, MASKED)
        _, d_scores, _dos = _score_gradients(
            scores, vs, d_out, log_sum, delta, g, a, heads, i, N, D, LANES)
        total += d_scores
        g += splits
    _store_bias(d_bias, split * heads + a, i, j, total, N)


@triton.jit
def backward_small(
    q: tensor, q_g: constexpr, q_a: constexpr, q_n: constexpr,
    k: tensor, k_g: constexpr, k_a: constexpr, k_n: constexpr,
    v: tensor, v_g: constexpr, v_a: constexpr, v_n: constexpr,
    bias: tensor, pieces: tensor, penalty: tensor, scale: tensor, heads: constexpr,
    d_out: tensor, log_sum: tensor, dq: tensor, dk: tensor, dv: tensor, d_bias: tensor,
    windows: tensor, splits: tensor,
    N: constexpr, D: constexpr, LANES: constexpr, BLOCK: constexpr, MASKED: constexpr,
) -> None:
    """All four gradients in one pass, for windows that fit in a block."""
    split, a, i = _place(heads, BLOCK)
    total, g = tl.zeros((BLOCK, BLOCK), tl.float32), split
    while g < windows:
        qs = _load(q + g * q_g + a * q_a, q_n, i, N, D, LANES)
        ks = _load(k + g * k_g + a * k_a, k_n, i, N, D, LANES)
        vs = _load(v + g * v_g + a * v_a, v_n, i, N, D, LANES)
        dos = _load(d_out + (g * N * heads + a) * D, heads * D, i, N, D, LANES)
        scores = _scores(qs, ks, bias, pieces, penalty, scale, g, a, i, i, N, MASKED)
        log_sums = tl.load(log_sum + (g * heads + a) * N + i, i < N, float("inf"))
        weights, d_weights = tl.exp(scores - log_sums[:, None]), _product(dos, tl.trans(vs))
        d_scores = weights * (d_weights - tl.sum(weights * d_weights, 1)[:, None])
        _store(dq, g, a, heads, i, _product(d_scores, ks) * scale, N, D, LANES)
        _store(dk, g, a, heads, i, _product(tl.trans(d_scores), qs) * scale, N, D, LANES)
        _store(dv, g, a, heads, i, _product(tl.trans(weights), dos), N, D, LANES)
        total += d_scores
        g += splits
    _store_bias(d_bias, split * heads + a, i, i, total, N)
