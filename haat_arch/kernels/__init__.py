"""Optional Triton kernels. They have not run on a GPU yet, so nothing turns them on unasked."""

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
