"""timm's Muon, with its matrices orthogonalised in stacks, in a precision that suits the device.

timm takes one matrix at a time, in some 25 launches each, and a GPU's host cannot keep up. It also
takes them in bf16, which older devices only emulate.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from timm.optim import muon
from torch import Tensor

from ..devices import has_fast_bf16


class Muon(muon.Muon):
    keeps_only_tensors = True  # so the trainer can undo a step

    @torch.no_grad()
    def step(self, closure: Callable | None = None) -> Any:
        if closure is not None:
            return super().step(closure)
        taken: dict[Tensor, Tensor | None] = {}
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if self._stacks(weight, group)]:
                self._step_together(weights, group)
                taken |= {weight: weight.grad for weight in weights}
        for weight in taken:  # timm does the rest, and passes over these
            weight.grad = None
        super().step()
        for weight, gradient in taken.items():
            weight.grad = gradient

    def _stacks(self, weight: Tensor, group: dict[str, Any]) -> bool:
        """timm's variants are left to it, and so is the first step, which sets up the state."""
        is_usual = group["algo"] == "muon" and group["conv_mode"] == "flatten"
        is_usual = is_usual and not group["scale_eps"]
        is_ready = weight.grad is not None and "momentum_buffer" in self.state.get(weight, ())
        return is_usual and is_ready

    def _step_together(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        updates = [self.state[weight]["momentum_buffer"] for weight in weights]
        torch._foreach_lerp_(updates, gradients, 1 - group["momentum"])
        if group["nesterov"]:
            updates = list(torch._foreach_lerp(gradients, updates, group["momentum"]))
        matrices = _orthogonalised([update.flatten(1) for update in updates], group)
        rule = group["adjust_lr_fn"]
        rates = [group["lr"] * (muon.get_lr_scale(m.shape, rule) if rule else 1) for m in matrices]
        updates = [m.view_as(weight) for m, weight in zip(matrices, weights, strict=True)]
        torch._foreach_mul_(updates, rates)
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(weights, updates)


def size_step(device: torch.device) -> int:
    """Sides are padded to a multiple of this, so that matrices of about one size share a stack.

    Zeros do not change the iteration, but on a CPU they would cost more than the calls.
    """
    return 256 if device.type == "cuda" else 1


def _orthogonalised(matrices: list[Tensor], group: dict[str, Any]) -> list[Tensor]:
    coefficients = muon.resolve_ns_coefficients(group["ns_coefficients"], muon._COEFFICIENTS)
    results = [torch.empty_like(m, memory_format=torch.contiguous_format) for m in matrices]
    step = size_step(matrices[0].device)
    dtype = torch.bfloat16 if has_fast_bf16(matrices[0].device) else torch.float32
    by_size = defaultdict(list)
    for matrix, result in zip(matrices, results, strict=True):
        is_tall = matrix.shape[0] > matrix.shape[1]
        source, target = (matrix.T, result.T) if is_tall else (matrix, result)
        size = tuple(-(-side // step) * step for side in source.shape)
        by_size[size].append((source, target))

    for size, pairs in by_size.items():
        stack = matrices[0].new_zeros(len(pairs), *size)
        for slot, (source, _) in zip(stack, pairs, strict=True):
            slot[: source.shape[0], : source.shape[1]] = source
        stack = muon.zeropower_via_newtonschulz(
            stack,
            group["ns_steps"],
            coefficients,
            group["eps"],
            group["safety_factor"],
            dtype=dtype,
        )
        for slot, (_, target) in zip(stack, pairs, strict=True):
            target.copy_(slot[: target.shape[0], : target.shape[1]])
    return results
