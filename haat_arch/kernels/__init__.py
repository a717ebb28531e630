"""Optional Triton kernels. They save memory in training but no time, so they are opt-in."""

from __future__ import annotations

from torch import nn

from ..errors import require_extra


def enable(net: nn.Module) -> nn.Module:
    """Make a HAAT's attention use the Triton kernel for CUDA tensors."""
    require_extra("triton")
    from .attention import attend

    for module in net.modules():
        if hasattr(module, "attend"):
            module.attend = attend  # type: ignore[assignment]
    return net
