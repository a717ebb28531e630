"""Check every path of a device against float64 on the CPU: values and gradients.

On a GPU: fp32 and bf16, plain and with Triton, the recipes' own path, and inference in chunks. With
TRITON_INTERPRET=1: the kernel on a CPU.
"""

from __future__ import annotations

import copy
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from haat_arch import haat_arch as arch
from haat_arch import kernels, tuning
from haat_arch.kernels.attention import attend

CPU = torch.device("cpu")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 2e-2}
# A whole network's gradient in bf16 is off by about 5e-2 even under plain autocast on a CPU.
GRADIENT_TOLERANCE = TOLERANCE | {torch.bfloat16: 8e-2}
DTYPES = list(TOLERANCE) if DEVICE != CPU else [torch.float32]  # the interpreter has no bf16
SMALL: dict[str, Any] = {"embed_dim": 8, "growth": 4, "window_size": 4, "grid_interval": 2}
SMALL |= {"grid_heads": 1, "num_heads": 1, "window_heads": 1, "squeeze_factor": 1}


class Way(NamedTuple):
    """How a network is trained."""

    label: str
    dtype: torch.dtype = torch.bfloat16
    triton: bool = False
    compiled: bool = False
    cuda_graphs: bool = False
    distributed: bool = False


def with_gradients(out: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    probe = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    (out * probe).sum().backward()
    return [out, *(x.grad for x in inputs if x.grad is not None)]


def agree(
    label: str,
    got: list[Tensor],
    wanted: list[Tensor],
    dtype: torch.dtype,
    tolerance: dict[torch.dtype, float] = TOLERANCE,
) -> bool:
    errors = [(a.to(b) - b).norm() / b.norm() for a, b in zip(got, wanted, strict=True)]
    worst = torch.stack(errors).max().item()
    print(f"{'ok' if worst < tolerance[dtype] else 'FAILED'} {label}, {dtype}: off by {worst:.1e}")
    return worst < tolerance[dtype]


def check_attention(
    label: str, shape: tuple[int, int, int], partition: Callable, width: int, dtype: torch.dtype
) -> bool:
    blank = torch.zeros(*shape, 1)
    count, pixels, _ = partition(blank).cut(blank).shape
    inputs = [torch.randn(count, pixels, 3, 2, width), torch.randn(2, pixels, pixels)]

    def run(function: Callable, device: torch.device, precision: torch.dtype) -> list[Tensor]:
        qkv, bias = (x.to(dtype).to(device, precision, copy=True).requires_grad_() for x in inputs)
        out = function(*qkv.permute(2, 0, 3, 1, 4), bias, partition(blank.to(device)))
        return with_gradients(out, [qkv, bias])

    wanted = run(arch.attend, CPU, torch.float64)
    return agree(f"{label} attention, width {width}", run(attend, DEVICE, dtype), wanted, dtype)


def make_network() -> arch.HAAT:
    torch.manual_seed(0)
    net = arch.HAAT(2, num_groups=1, **({} if DEVICE != CPU else SMALL))
    for weight in net.parameters():
        weight.data += torch.randn_like(weight) * (0.2 if weight.ndim == 1 else 0.05)
    return net


def results(run: Callable, net: torch.nn.Module, image: Tensor) -> list[Tensor]:
    net.zero_grad()
    out, *gradients = with_gradients(run(image), list(net.parameters()))
    return [out, torch.cat([gradient.flatten() for gradient in gradients])]


def check_training(way: Way, image: Tensor, wanted: list[Tensor]) -> bool:
    """Through the functions that the trainer calls, in its order."""
    net = make_network().to(DEVICE)
    run = DistributedDataParallel(net) if way.distributed else net
    if way.triton:
        kernels.enable(net)
    if way.compiled:
        backend = "inductor" if DEVICE != CPU else "aot_eager"
        tuning.compile_blocks(net, way.cuda_graphs, fullgraph=True, backend=backend)
    if way.dtype == torch.bfloat16:
        tuning.use_bf16(net, DEVICE, cast_together=not way.compiled)
    for _ in range(3 if way.cuda_graphs else 1):  # a graph is replayed from the third step on
        got = results(run, net, image.to(DEVICE))
    output = agree(f"{way.label}, output", got[:1], wanted[:1], way.dtype)
    gradient = agree(f"{way.label}, gradient", got[1:], wanted[1:], way.dtype, GRADIENT_TOLERANCE)
    return output and gradient


@torch.no_grad()
def check_inference(dtype: torch.dtype) -> bool:
    """An image that goes in chunks, against the whole of it in fp32, which is checked before."""
    net, image = make_network().to(DEVICE).eval(), torch.rand(1, 3, 900, 1100, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        got = net(image)
    return agree("inference in chunks", [got], [net.train()(image)], dtype)


def check_skipped_step() -> bool:
    """The trainer leaves a step that is not finite to fused Adam, and does not wait to see."""
    weight = torch.ones(4, device=DEVICE, requires_grad=True)
    optimizer: Any = torch.optim.Adam([weight], fused=True)
    weight.grad = torch.full_like(weight, torch.nan)
    optimizer.found_inf, optimizer.grad_scale = torch.ones((), device=DEVICE), None
    optimizer.step()
    return agree("a skipped step", [weight], [torch.ones(4)], torch.float32)


def main(opt_in: bool) -> bool:
    """The defaults or, with `opt_in`, what has to pass here before it can become one."""
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    image = torch.rand(2, 3, 70, 45) if DEVICE != CPU else torch.rand(1, 3, 4, 7)
    exact = copy.deepcopy(make_network()).double()
    wanted, passed = results(exact, exact, image.double()), []
    if opt_in:
        cases = [
            ("plain", (1, 16, 16), lambda x: arch.square_windows(x, 16), 30),
            ("shifted", (1, 20, 20), lambda x: arch.square_windows(x, 10, shifted=True), 53),
            ("small", (1, 16, 24), lambda x: arch.square_windows(x, 8, shifted=True), 12),
            ("many windows", (5, 4, 4), lambda x: arch.square_windows(x, 2, shifted=True), 8),
            ("grid", (1, 8, 14), lambda x: arch.grid_windows(x, 2, 10), 122),
        ]
        passed += [check_attention(*case, dtype) for case in cases for dtype in DTYPES]
        ways = [Way("Triton, compiled", DTYPES[-1], triton=True, compiled=True)]
        if DEVICE != CPU:
            ways.append(Way("CUDA graphs", compiled=True, cuda_graphs=True))
    else:
        passed.append(check_skipped_step())
        ways = [Way("eager", dtype) for dtype in TOLERANCE]
        ways.append(Way("the recipes' path: compiled, DDP", compiled=True, distributed=True))

    with tempfile.TemporaryDirectory() as folder:
        backend = "gloo" if DEVICE == CPU else "nccl"
        dist.init_process_group(backend, f"file://{folder}/store", world_size=1, rank=0)
        passed += [check_training(way, image, wanted) for way in ways]
        dist.destroy_process_group()
    if not opt_in and DEVICE != CPU:
        passed += [check_inference(dtype) for dtype in DTYPES]
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main("--opt-in" in sys.argv))
