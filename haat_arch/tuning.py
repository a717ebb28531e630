"""Train any network in bf16, and compiled. This needs no BasicSR."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .haat_arch import DenseLayer


def compile_blocks(net: nn.Module, cuda_graphs: bool = False, **settings: Any) -> None:
    """Blocks of one kind share their compiled code. Another network is compiled whole."""
    groups: Any = getattr(net, "groups", ())
    blocks = [block for group in groups for block in group.children()]
    if cuda_graphs:  # torch takes a repeated block for a loop that never calls backward
        warnings.filterwarnings("ignore", "Unable to hit fast path of CUDAGraphs")
    for block in blocks or [net]:
        block.compile(mode="reduce-overhead" if cuda_graphs else None, **settings)


def use_bf16(net: nn.Module, device: torch.device, cast_together: bool = False) -> None:
    """Only the network is cast: losses see fp32, and so does validation."""
    # Recomputation would cast them one by one, and so take another path than the first pass.
    is_together = cast_together and not getattr(net, "use_checkpoint", False)
    weights = _weights_for_bf16(net) if is_together else []
    net.forward = functools.partial(_in_bf16, net, net.forward, device, weights)


def _weights_for_bf16(net: nn.Module) -> list[nn.Parameter]:
    """Those of all linear layers, and of the Swin layers' norms, which only linear layers read."""
    layers: list[nn.Module] = [layer for layer in net.modules() if type(layer) is nn.Linear]
    for dense in net.modules():
        if isinstance(dense, DenseLayer):
            layers += [part for part in dense.children() if type(part) is nn.LayerNorm]
    return [weight for layer in layers for weight in layer.parameters(recurse=False)]


def _in_bf16(
    net: nn.Module,
    forward: Callable,
    device: torch.device,
    weights: list[nn.Parameter],
    *inputs: Any,
    **keywords: Any,
) -> Any:
    if not net.training:
        return forward(*inputs, **keywords)
    learning = [weight for weight in weights if weight.requires_grad]
    copies = WithCopies(learning) if learning else contextlib.nullcontext()
    with torch.autocast(device.type, torch.bfloat16), copies:
        output = forward(*inputs, **keywords)
    return tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, output)


class WithCopies(TorchFunctionMode):
    """Hands layers bf16 copies of their weights, made together.

    Autocast would make each by itself, and its gradient too: a sixth of a GPU's launches. It would
    also run the norms in fp32, and keep their inputs so: a tenth of the memory.
    """

    def __init__(self, weights: list[nn.Parameter]) -> None:
        super().__init__()
        self.copies = dict(zip(map(id, weights), CastTogether.apply(*weights), strict=True))

    def __torch_function__(
        self, function: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear:
            args = [self.copies.get(id(argument), argument) for argument in args]
        if function is F.layer_norm and kwargs:
            copies = {name: self.copies.get(id(kwargs[name])) for name in ("weight", "bias")}
            if all(copy is not None for copy in copies.values()):
                with torch.autocast(args[0].device.type, enabled=False):
                    return function(args[0].bfloat16(), *args[1:], **(kwargs | copies))
        return function(*args, **(kwargs or {}))


class CastTogether(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)  # a layer that was not called gets no gradient
        return tuple(_cast(list(weights), torch.bfloat16))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        cast = iter(_cast([each for each in gradients if each is not None], torch.float32))
        return tuple(None if each is None else next(cast) for each in gradients)


def _cast(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    if copies:
        torch._foreach_copy_(copies, tensors)
    return copies
