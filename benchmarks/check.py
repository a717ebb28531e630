"""Check every path of a device against float64 on the CPU: values and gradients.

On a GPU: fp32 and bf16, plain, Triton and compiled. With TRITON_INTERPRET=1: the kernel on a CPU.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from haat_arch import haat_arch as arch
from haat_arch import kernels
from haat_arch.kernels.attention import attend

CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU
TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 5e-2}
DTYPES = list(TOLERANCE) if DEVICE != CPU else [torch.float32]  # the interpreter has no bf16


def with_gradients(out: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    probe = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return [out, *torch.autograd.grad((out * probe).sum(), inputs)]


def agree(label: str, got: list[Tensor], wanted: list[Tensor], dtype: torch.dtype) -> bool:
    errors = [(a.to(b) - b).norm() / b.norm() for a, b in zip(got, wanted, strict=True)]
    worst = torch.stack(errors).max().item()
    print(f"{'ok' if worst < TOLERANCE[dtype] else 'FAILED'} {label}, {dtype}: off by {worst:.1e}")
    return worst < TOLERANCE[dtype]


def check_attention(
    label: str, shape: tuple[int, int, int], partition: Callable, width: int, dtype: torch.dtype
) -> bool:
    blank = torch.zeros(*shape, 1)
    count, pixels, _ = partition(blank).cut(blank).shape
    inputs = [torch.randn(count, pixels, 3, 2, width), torch.randn(2, pixels, pixels)]

    def run(function: Callable, device: torch.device, precision: torch.dtype) -> list[Tensor]:
        qkv, bias = (x.to(dtype).to(device, precision).requires_grad_() for x in inputs)
        out = function(*qkv.permute(2, 0, 3, 1, 4), bias, partition(blank.to(device)))
        return with_gradients(out, [qkv, bias])

    wanted = run(arch.attend, CPU, torch.float64)
    return agree(f"{label} attention, width {width}", run(attend, DEVICE, dtype), wanted, dtype)


def check_network(triton: bool, compiled: bool, dtype: torch.dtype) -> bool:
    small = {"embed_dim": 8, "growth": 4, "window_size": 4, "grid_interval": 2, "grid_heads": 1}
    small |= {"num_heads": 1, "window_heads": 1, "squeeze_factor": 1}
    net = arch.HAAT(2, num_groups=1, **({} if DEVICE != CPU else small)).eval()  # type: ignore[arg-type]
    for weight in net.parameters():
        weight.data += torch.randn_like(weight) * (0.2 if weight.ndim == 1 else 0.05)
    x = torch.rand(2, 3, 70, 45) if DEVICE != CPU else torch.rand(1, 3, 4, 7)

    def results(run: Callable, model: torch.nn.Module, image: Tensor) -> list[Tensor]:
        out, *gradients = with_gradients(run(image), list(model.parameters()))
        return [out, torch.cat([gradient.flatten() for gradient in gradients])]

    exact = copy.deepcopy(net).double()
    wanted = results(exact, exact, x.double())
    model = (kernels.enable(net) if triton else net).to(DEVICE)
    backend = "inductor" if DEVICE != CPU else "aot_eager"
    run = torch.compile(model, fullgraph=True, backend=backend) if compiled else model
    cast = torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
    label = f"network{', Triton' * triton}{', compiled' * compiled}"
    return agree(label, results(cast(run), model, x.to(DEVICE)), wanted, dtype)


def main() -> bool:
    torch.manual_seed(0)
    cases = [
        ("plain", (1, 16, 16), lambda x: arch.square_windows(x, 16), 30),
        ("shifted", (1, 20, 20), lambda x: arch.square_windows(x, 10, shifted=True), 53),
        ("many windows", (5, 4, 4), lambda x: arch.square_windows(x, 2, shifted=True), 8),
        ("grid", (1, 8, 14), lambda x: arch.grid_windows(x, 2, 10), 122),
    ]
    networks = [(True, True, DTYPES[-1])]
    if DEVICE != CPU:
        networks += [(triton, False, dtype) for triton in (False, True) for dtype in DTYPES]
    torch.backends.cudnn.allow_tf32 = False
    results = [check_attention(*case, dtype) for case in cases for dtype in DTYPES]
    return all(results + [check_network(*case) for case in networks])


if __name__ == "__main__":
    sys.exit(not main())
